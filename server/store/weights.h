#ifndef WARPLINE_SERVER_STORE_WEIGHTS_H_
#define WARPLINE_SERVER_STORE_WEIGHTS_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "kernels/head/transform.h"
#include "server/backend/backend.h"
#include "server/base/errors.h"
#include "server/engine/budget.h"
#include "server/store/arena.h"
#include "server/store/screen_state.h"
#include "warpline/dtype.h"

namespace warpline::server {

struct Matrix {
  DType dtype = DType::kF16;
  int64_t rows = 0;
  int64_t columns = 0;

  int64_t row_bytes() const { return columns * ElementBytes(dtype); }
  int64_t bytes() const { return rows * row_bytes(); }
  bool operator==(const Matrix&) const = default;
};

// A matrix, with the steps that make logits of its sums. In memory, a bias follows the matrix.
struct WeightsShape : Matrix {
  bool has_bias = false;
  float scale = 1;     // 1 is none.
  float soft_cap = 0;  // 0 is none.

  bool is_plain() const { return !has_bias && scale == 1 && soft_cap == 0; }
  int64_t bias_offset() const { return AlignUp(bytes()); }
  int64_t stored_bytes() const { return has_bias ? bias_offset() + rows * sizeof(float) : bytes(); }
  bool operator==(const WeightsShape&) const = default;
};

// The error for values, not all zero, that rounding to `dtype` has made so.
inline absl::Status RoundedAway(absl::string_view subject, DType dtype) {
  return Invalid(subject, " rounds to zero in ", DTypeName(dtype),
                 dtype == DType::kF16 ? ", whose smallest is 6e-08; scale it up or use bf16"
                                      : "; scale it up");
}

// The store's block of memory on each device.
using StoreMemory = std::vector<std::shared_ptr<std::byte>>;

// Weights with a copy on every device. Their memory is freed with the last handle, so a job that
// holds one outlasts a delete.
class Weights : public WeightsShape {
 public:
  Weights(const WeightsShape& shape, const StoreMemory& memory, std::unique_ptr<Arena::Range> range)
      : WeightsShape(shape), memory_(memory), range_(std::move(range)) {}

  int devices() const { return static_cast<int>(memory_.size()); }
  const Arena::Range& range() const { return *range_; }

  // These three are good for one launch only: the store may move any range between launches.
  std::byte* Locate(const Arena::Range& range, int device) const {
    return memory_[device].get() + range.offset();
  }
  std::byte* data(int device) const { return Locate(*range_, device); }
  kernels::HeadTransform transform(int device) const {
    const auto* bias = reinterpret_cast<const float*>(data(device) + bias_offset());
    return {has_bias ? bias : nullptr, scale, soft_cap};
  }

  // Lanes say what became of each part that they rounded from f32. A matrix whose values were all
  // too small for its type is an error, which names `field`.
  void NoteRounded(bool kept_a_value) const {
    (kept_a_value ? kept_a_value_ : lost_a_part_) = true;
  }
  absl::Status CheckNotRoundedAway(absl::string_view field) const {
    return lost_a_part_ && !kept_a_value_ ? RoundedAway(absl::StrCat(field, ": every value"), dtype)
                                          : absl::OkStatus();
  }

  ScreenState& screen() const { return screen_; }

  // When a request last named them. The clock's epoch if none has.
  Clock::time_point last_used() const { return last_used_; }
  void NoteUse() const { last_used_ = Clock::now(); }

  // The next three are set before anyone can find the weights.

  // Empty for a B that was sent with its call.
  std::string id;
  // Sent for one call, and never published.
  bool one_off = false;
  // Counts the memory against the connection that asked for it, until it is published or free.
  Budget::Lease share;

 private:
  const StoreMemory& memory_;
  const std::unique_ptr<Arena::Range> range_;
  mutable ScreenState screen_;
  mutable std::atomic<Clock::time_point> last_used_;
  mutable std::atomic<bool> kept_a_value_ = false;
  mutable std::atomic<bool> lost_a_part_ = false;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_STORE_WEIGHTS_H_
