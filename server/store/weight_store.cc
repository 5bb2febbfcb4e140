#include "server/store/weight_store.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "server/base/errors.h"
#include "server/base/quote.h"
#include "server/store/compaction.h"
#include "tensor/status_macros.h"

namespace warpline::server {

absl::Status CheckName(absl::string_view field, const std::string& name) {
  constexpr size_t kLongest = 255;
  constexpr size_t kIdDigits = 32;
  const auto plain = [](char c) {
    return absl::ascii_isalnum(c) || c == '_' || c == '-' || c == '.';
  };
  if (name.empty() || name.size() > kLongest || !std::ranges::all_of(name, plain)) {
    return Invalid(field, ": ", Quote(name), " is not a name. A name has 1 to ", kLongest,
                   " letters, digits, '_', '-' and '.'");
  }
  const std::string_view digits = std::string_view(name).substr(name.starts_with("tmp-") ? 4 : 0);
  if (digits.size() == kIdDigits && std::ranges::all_of(digits, absl::ascii_isxdigit)) {
    return Invalid(field, ": ", Quote(name), " has the form of an id; choose another name");
  }
  return absl::OkStatus();
}

WeightStore::WeightStore(StoreMemory memory, int64_t capacity)
    : memory_(std::move(memory)), capacity_(capacity), arena_(capacity) {}

absl::StatusOr<std::shared_ptr<Weights>> WeightStore::Reserve(const WeightsShape& shape,
                                                              Arena::End end) {
  std::unique_ptr<Arena::Range> range = arena_.Allocate(shape.stored_bytes(), end);
  if (range == nullptr) {
    const int64_t lasting = lasting_bytes_;
    const int64_t passing = used() - lasting;
    const std::string message = absl::StrCat(
        "the store has no room for ", shape.stored_bytes(), " bytes: of --max-weights-bytes (",
        capacity_, "), resident weights take ", lasting, " and calls in progress ", passing);
    return lasting + Arena::Footprint(shape.stored_bytes()) <= capacity_
               ? Retryable(absl::ResourceExhaustedError(message))
               : absl::ResourceExhaustedError(message + "; delete some weights");
  }
  auto weights = std::make_shared<Weights>(shape, memory_, std::move(range));
  weights->one_off = end == Arena::End::kHigh;
  return weights;
}

Jobs WeightStore::JobsToPlace(const Arena::Range& range) {
  return range.placed() ? Jobs() : Jobs{MakeCompactionJob(arena_, memory_)};
}

absl::Status WeightStore::CheckNaming(const Naming& naming) const {
  const Lock lock(mutex_);
  return CheckNamingLocked(naming);
}

absl::StatusOr<StoredWeights> WeightStore::Publish(
    const std::string& id, const absl::StatusOr<std::shared_ptr<Weights>>& written,
    const Naming& naming) {
  const Lock lock(mutex_);
  WARPLINE_RETURN_IF_ERROR(CheckNamingLocked(naming));
  if (!by_id_.contains(id)) {
    WARPLINE_RETURN_IF_ERROR(written.status());
    if (std::ssize(by_id_) == kMaxTensors) {
      return absl::ResourceExhaustedError(absl::StrCat(
          "the store holds ", kMaxTensors, " tensors, which is its limit; delete some"));
    }
    (*written)->id = id;
    (*written)->share = {};
    by_id_[id] = {{.weights = *written, .published = Clock::now()}};
  }
  Entry& entry = by_id_[id];
  if (naming.name.empty()) {
    entry.put_without_name = true;
  } else if (!entry.names.contains(naming.name)) {
    if (by_name_.contains(naming.name)) RemoveName(naming.name);
    by_name_[naming.name] = {id, naming.preloaded};
    entry.names.insert(naming.name);
    entry.preloaded |= naming.preloaded;
  }
  Recount(entry);
  return entry;
}

std::shared_ptr<const Weights> WeightStore::Find(const std::string& id_or_name) const {
  const Lock lock(mutex_);
  const auto found = by_id_.find(IdOf(id_or_name));
  return found == by_id_.end() ? nullptr : found->second.weights;
}

std::optional<WeightStore::Held> WeightStore::TakeHold(const std::string& id_or_name) {
  const Lock lock(mutex_);
  const auto found = by_id_.find(IdOf(id_or_name));
  if (found == by_id_.end()) return std::nullopt;
  Entry& entry = found->second;
  ++entry.holds;
  return Held{entry, Hold([this, &entry] {
                const Lock relock(mutex_);
                --entry.holds;
                Recount(entry);
              })};
}

absl::Status WeightStore::Delete(const std::string& id_or_name) {
  const Lock lock(mutex_);
  const auto found = by_id_.find(IdOf(id_or_name));
  if (found == by_id_.end() || !found->second.lasting()) {
    return absl::NotFoundError(
        absl::StrCat("id: this server holds no weights ", Quote(id_or_name)));
  }
  Entry& entry = found->second;
  const auto named = by_name_.find(id_or_name);
  if (named == by_name_.end() ? entry.preloaded : named->second.preloaded) {
    return absl::FailedPreconditionError(
        absl::StrCat("id: ", Quote(id_or_name), " was preloaded, and cannot be deleted"));
  }
  if (named != by_name_.end()) {
    RemoveName(id_or_name);
    return absl::OkStatus();
  }
  for (const std::string& name : std::exchange(entry.names, {})) by_name_.erase(name);
  entry.put_without_name = false;
  Recount(entry);
  return absl::OkStatus();
}

std::vector<StoredWeights> WeightStore::List() const {
  const Lock lock(mutex_);
  std::vector<StoredWeights> all;
  for (const auto& [id, entry] : by_id_) {
    if (entry.lasting()) all.push_back(entry);
  }
  return all;
}

bool WeightStore::HoldsAny(const WeightsShape& like) const {
  const Lock lock(mutex_);
  return std::ranges::any_of(by_id_,
                             [&like](const auto& one) { return *one.second.weights == like; });
}

std::map<std::string, std::string> WeightStore::IdsByName() const {
  const Lock lock(mutex_);
  std::map<std::string, std::string> ids;
  for (const auto& [name, named] : by_name_) ids[name] = named.id;
  return ids;
}

const std::string& WeightStore::IdOf(const std::string& id_or_name) const {
  const auto named = by_name_.find(id_or_name);
  return named == by_name_.end() ? id_or_name : named->second.id;
}

absl::Status WeightStore::CheckNamingLocked(const Naming& naming) const {
  if (naming.name.empty()) return absl::OkStatus();
  const auto named = by_name_.find(naming.name);
  if (named != by_name_.end() && named->second.preloaded) {
    return absl::FailedPreconditionError(
        absl::StrCat("name: ", Quote(naming.name),
                     " was given by --preload, and cannot be moved; choose another name"));
  }
  if (named == by_name_.end() && std::ssize(by_name_) == kMaxNames) {
    return absl::ResourceExhaustedError(
        absl::StrCat("name: the store has ", kMaxNames, " names, which is its limit; delete some"));
  }
  return absl::OkStatus();
}

void WeightStore::RemoveName(const std::string& name) {
  Entry& entry = by_id_.at(by_name_.extract(name).mapped().id);
  entry.names.erase(name);
  Recount(entry);
}

void WeightStore::Recount(Entry& entry) {
  if (std::exchange(entry.counted, entry.lasting()) != entry.lasting()) {
    lasting_bytes_ += (entry.lasting() ? 1 : -1) * entry.weights->range().bytes();
  }
  if (!entry.lasting() && entry.holds == 0) by_id_.erase(by_id_.find(entry.weights->id));
}

}  // namespace warpline::server
