#include "server/store/catalog.h"

#include <utility>

#include "server/base/quote.h"
#include "server/base/random.h"
#include "server/ops/operand.h"
#include "tensor/status_macros.h"

namespace warpline::server {
namespace {

constexpr size_t kMaxWrites = 65536;

}  // namespace

Temporary::Temporary(std::string id, const Matrix& sent, Room room)
    : id_(std::move(id)), sent_(sent), room_(std::move(room)) {}

absl::Status Temporary::Claim(int64_t offset, int64_t bytes) {
  if (offset < 0 || bytes == 0 || offset > sent_.bytes() - bytes ||
      (offset | bytes) % ElementBytes(sent_.dtype) != 0) {
    return Invalid("write_temporary: ", bytes, " bytes at offset ", offset, " are not whole ",
                   DTypeName(sent_.dtype), " elements within the tensor's ", sent_.bytes(),
                   " bytes");
  }
  const Lock lock(mutex_);
  const auto after = claims_.lower_bound(offset + bytes);
  if (after != claims_.begin() && std::prev(after)->second > offset) {
    return Invalid("write_temporary: ", bytes, " bytes at offset ", offset,
                   " overlap an earlier write");
  }
  if (claims_.size() == kMaxWrites) {
    return Invalid("write_temporary: the limit is ", kMaxWrites, " writes; send larger parts");
  }
  claims_[offset] = offset + bytes;
  touched_ = Clock::now();
  return absl::OkStatus();
}

void Temporary::Settle(int64_t offset, int64_t bytes, bool written) {
  const Lock lock(mutex_);
  if (written) {
    written_ += bytes;
  } else {
    claims_.erase(offset);
  }
  touched_ = Clock::now();
}

int64_t Temporary::missing_bytes() const {
  const Lock lock(mutex_);
  return sent_.bytes() - written_;
}

std::optional<Clock::time_point> Temporary::incomplete_since() const {
  const Lock lock(mutex_);
  return written_ < sent_.bytes() ? std::optional(touched_) : std::nullopt;
}

Catalog::Catalog(WeightStore& store)
    : store_(store), unpublished_(store.capacity(), "--max-weights-bytes", "bytes of uploads") {}

absl::StatusOr<Room> Catalog::Reserve(const std::string& connection, const Matrix& matrix,
                                      Arena::End end) {
  // Lasting weights may fill the store. One-off operands share what those leave.
  const int64_t withheld = end == Arena::End::kHigh ? store_.published_bytes() : 0;
  Room room;
  WARPLINE_ASSIGN_OR_RETURN(
      room.share, unpublished_.Take(connection, Arena::Footprint(matrix.bytes()), withheld));
  WARPLINE_ASSIGN_OR_RETURN(room.weights, store_.Reserve(matrix, end));
  return room;
}

absl::StatusOr<std::shared_ptr<Temporary>> Catalog::CreateTemporary(const std::string& connection,
                                                                    const Matrix& sent,
                                                                    DType stored) {
  WARPLINE_ASSIGN_OR_RETURN(
      Room room, Reserve(connection, {stored, sent.rows, sent.columns}, Arena::End::kHigh));
  const auto forget = [this](const Temporary* gone) {
    const std::unique_ptr<const Temporary> owner(gone);
    const Lock lock(mutex_);
    temporaries_.erase(gone->id());
  };
  std::shared_ptr<Temporary> temporary(new Temporary("tmp-" + RandomId(), sent, std::move(room)),
                                       forget);
  const Lock lock(mutex_);
  temporaries_[temporary->id()] = temporary;
  return temporary;
}

absl::StatusOr<std::shared_ptr<Temporary>> Catalog::FindTemporary(const std::string& id) const {
  const Lock lock(mutex_);
  if (const auto it = temporaries_.find(id); it != temporaries_.end()) {
    if (std::shared_ptr<Temporary> temporary = it->second.lock()) return temporary;
  }
  return absl::NotFoundError(absl::StrCat("weights: this server holds nothing called ", Quote(id),
                                          "; upload it, or list what is resident"));
}

absl::StatusOr<std::shared_ptr<const Weights>> Catalog::Find(const std::string& id_or_name) const {
  if (auto weights = store_.Find(id_or_name)) return weights;
  WARPLINE_ASSIGN_OR_RETURN(const auto temporary, FindTemporary(id_or_name));
  // The missing part still holds what was in the store before, which is somebody else's.
  if (const int64_t missing = temporary->missing_bytes(); missing > 0) {
    return absl::FailedPreconditionError(absl::StrCat("weights: ", missing, " bytes of ",
                                                      Quote(id_or_name), " are not written yet"));
  }
  return temporary->weights();
}

}  // namespace warpline::server
