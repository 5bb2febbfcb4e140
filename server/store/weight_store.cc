#include "server/store/weight_store.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "server/base/quote.h"

namespace warpline::server {

WeightStore::WeightStore(std::vector<std::shared_ptr<std::byte>> memory, int64_t capacity)
    : memory_(std::move(memory)), capacity_(capacity), arena_(capacity) {}

absl::StatusOr<std::shared_ptr<const Weights>> WeightStore::Reserve(const Matrix& matrix,
                                                                    Arena::End end) {
  const std::optional<int64_t> offset = arena_.Allocate(matrix.bytes(), end);
  if (!offset) {
    const int64_t resident = published_bytes_;
    const int64_t passing = used() - resident;
    const bool may_clear = passing > 0 && resident + matrix.bytes() <= capacity_;
    return absl::ResourceExhaustedError(absl::StrCat(
        "the store has no free run of ", matrix.bytes(), " bytes: of --max-weights-bytes (",
        capacity_, "), resident weights take ", resident, " and calls in progress ", passing,
        may_clear ? "; try again" : "; delete some weights"));
  }
  auto* weights = new Weights{matrix};
  weights->one_off = end == Arena::End::kHigh;
  for (const auto& memory : memory_) weights->data.push_back(memory.get() + *offset);
  return std::shared_ptr<const Weights>(weights, [this, offset = *offset](const Weights* freed) {
    arena_.Free(offset, freed->bytes());
    delete freed;
  });
}

StoredWeights WeightStore::Publish(const std::string& id, std::shared_ptr<const Weights> weights,
                                   const std::string& name) {
  const Lock lock(mutex_);
  StoredWeights& stored = by_id_[id];
  if (stored.weights == nullptr) {
    published_bytes_ += Arena::Footprint(weights->bytes());
    stored = {id, {}, std::move(weights)};
  }
  if (!name.empty()) {
    stored.names.push_back(name);
    id_by_name_[name] = id;
  }
  return stored;
}

std::shared_ptr<const Weights> WeightStore::Find(const std::string& id_or_name) const {
  const Lock lock(mutex_);
  auto stored = by_id_.find(id_or_name);
  if (stored == by_id_.end()) {
    const auto named = id_by_name_.find(id_or_name);
    if (named == id_by_name_.end()) return nullptr;
    stored = by_id_.find(named->second);
  }
  return stored->second.weights;
}

absl::Status WeightStore::Delete(const std::string& id) {
  const Lock lock(mutex_);
  const auto stored = by_id_.find(id);
  if (stored == by_id_.end() ? id_by_name_.contains(id) : !stored->second.names.empty()) {
    return absl::FailedPreconditionError(
        absl::StrCat("id: ", Quote(id), " was preloaded, and cannot be deleted"));
  }
  if (stored == by_id_.end()) {
    return absl::NotFoundError(absl::StrCat("id: this server holds no weights ", Quote(id)));
  }
  published_bytes_ -= Arena::Footprint(stored->second.weights->bytes());
  by_id_.erase(stored);
  return absl::OkStatus();
}

std::vector<StoredWeights> WeightStore::List() const {
  const Lock lock(mutex_);
  std::vector<StoredWeights> all;
  all.reserve(by_id_.size());
  for (const auto& [id, stored] : by_id_) all.push_back(stored);
  return all;
}

}  // namespace warpline::server
