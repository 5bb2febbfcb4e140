#ifndef WARPLINE_KERNELS_GEMM_PLAN_LOOPED_MEMORY_H_
#define WARPLINE_KERNELS_GEMM_PLAN_LOOPED_MEMORY_H_

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"

namespace warpline::kernels {

// A long range of device addresses behind which one small allocation repeats, so that a matrix of
// gigabytes can be read at its true shape without taking gigabytes.
class LoopedMemory {
 public:
  // On the current device. The period is at least `period` bytes, and `length` bytes can be read
  // from any offset within it.
  static absl::StatusOr<std::unique_ptr<LoopedMemory>> Create(int64_t period, int64_t length);

  LoopedMemory(const LoopedMemory&) = delete;
  LoopedMemory& operator=(const LoopedMemory&) = delete;
  ~LoopedMemory();

  // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver's addresses are integers.
  std::byte* data() const { return reinterpret_cast<std::byte*>(start_); }
  int64_t period() const { return period_; }

 private:
  LoopedMemory() = default;

  CUmemGenericAllocationHandle allocation_ = 0;
  CUdeviceptr start_ = 0;
  int64_t period_ = 0;
  int64_t reserved_ = 0;
  int64_t mapped_ = 0;
};

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_GEMM_PLAN_LOOPED_MEMORY_H_
