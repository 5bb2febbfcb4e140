#include "server/store/temporary.h"

#include <utility>

#include "server/base/errors.h"

namespace warpline::server {
namespace {

constexpr size_t kMaxWrites = 65536;

}  // namespace

Temporary::Temporary(const Matrix& sent, std::shared_ptr<const Weights> weights)
    : sent_(sent), weights_(std::move(weights)) {}

absl::Status Temporary::BeginWrite(int64_t offset, int64_t bytes) {
  if (offset < 0 || bytes == 0 || offset > sent_.bytes() - bytes ||
      (offset | bytes) % ElementBytes(sent_.dtype) != 0) {
    return Invalid("write_temporary: ", bytes, " bytes at offset ", offset, " are not whole ",
                   DTypeName(sent_.dtype), " elements within the tensor's ", sent_.bytes(),
                   " bytes");
  }
  const Lock lock(mutex_);
  const auto after = writes_.lower_bound(offset + bytes);
  if (after != writes_.begin() && std::prev(after)->second > offset) {
    return Invalid("write_temporary: ", bytes, " bytes at offset ", offset,
                   " overlap an earlier write");
  }
  if (writes_.size() == kMaxWrites) {
    return Invalid("write_temporary: the limit is ", kMaxWrites, " writes; send larger parts");
  }
  writes_[offset] = offset + bytes;
  touched_ = Clock::now();
  return absl::OkStatus();
}

void Temporary::EndWrite(int64_t offset, int64_t bytes, bool written) {
  const Lock lock(mutex_);
  if (written) {
    written_ += bytes;
  } else {
    writes_.erase(offset);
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

}  // namespace warpline::server
