#include "server/store/catalog.h"

#include <utility>

#include "server/base/quote.h"
#include "server/base/random.h"
#include "tensor/status_macros.h"

namespace warpline::server {

absl::Status NoSuchWeights(const std::string& id_or_name) {
  return absl::NotFoundError(absl::StrCat("weights: this server holds nothing called ",
                                          Quote(id_or_name),
                                          "; upload it, or list what is resident"));
}

Catalog::Catalog(WeightStore& store)
    : store_(store), unpublished_(store.capacity(), "--max-weights-bytes", "bytes of uploads") {}

absl::StatusOr<std::shared_ptr<Weights>> Catalog::Reserve(const std::string& connection,
                                                          const WeightsShape& shape,
                                                          Arena::End end) {
  // Lasting weights may fill the store. One-off operands share what those leave.
  const int64_t withheld = end == Arena::End::kHigh ? store_.lasting_bytes() : 0;
  WARPLINE_ASSIGN_OR_RETURN(
      Budget::Lease share,
      unpublished_.Take(connection, Arena::Footprint(shape.stored_bytes()), withheld));
  WARPLINE_ASSIGN_OR_RETURN(std::shared_ptr<Weights> weights, store_.Reserve(shape, end));
  weights->share = std::move(share);
  return weights;
}

absl::StatusOr<std::shared_ptr<Temporary>> Catalog::CreateTemporary(const std::string& connection,
                                                                    const Matrix& sent,
                                                                    const WeightsShape& stored) {
  WARPLINE_ASSIGN_OR_RETURN(std::shared_ptr<Weights> weights,
                            Reserve(connection, stored, Arena::End::kHigh));
  weights->id = "tmp-" + RandomId();
  const auto forget = [this](const Temporary* gone) {
    const std::unique_ptr<const Temporary> owner(gone);
    const Lock lock(mutex_);
    temporaries_.erase(gone->id());
  };
  std::shared_ptr<Temporary> temporary(new Temporary(sent, std::move(weights)), forget);
  const Lock lock(mutex_);
  temporaries_[temporary->id()] = temporary;
  return temporary;
}

absl::StatusOr<std::shared_ptr<Temporary>> Catalog::FindTemporary(const std::string& id) const {
  const Lock lock(mutex_);
  if (const auto it = temporaries_.find(id); it != temporaries_.end()) {
    if (std::shared_ptr<Temporary> temporary = it->second.lock()) return temporary;
  }
  return NoSuchWeights(id);
}

absl::StatusOr<std::shared_ptr<const Weights>> Catalog::Use(const std::string& id_or_name) const {
  if (auto weights = store_.Find(id_or_name)) {
    weights->NoteUse();
    return weights;
  }
  WARPLINE_ASSIGN_OR_RETURN(const auto temporary, FindTemporary(id_or_name));
  // The missing part still holds what was in the store before, which is somebody else's.
  if (const int64_t missing = temporary->missing_bytes(); missing > 0) {
    return absl::FailedPreconditionError(absl::StrCat("weights: ", missing, " bytes of ",
                                                      Quote(id_or_name), " are not written yet"));
  }
  WARPLINE_RETURN_IF_ERROR(temporary->weights()->CheckNotRoundedAway("b"));
  temporary->weights()->NoteUse();
  return temporary->weights();
}

}  // namespace warpline::server
