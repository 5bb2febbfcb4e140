#ifndef WARPLINE_KERNELS_GEMM_MMA_GEMM_H_
#define WARPLINE_KERNELS_GEMM_MMA_GEMM_H_

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>

#include "absl/status/statusor.h"
#include "kernels/gemm/args.h"
#include "kernels/gemm/driver.h"
#include "kernels/gemm/mma/kernel.h"
#include "kernels/gemm/mma/tiling.h"

namespace warpline::kernels {

absl::StatusOr<DeviceLimits> CurrentDeviceLimits();

// Our own tensor-core GEMM, whose bits define the result on a device. Thread-safe.
class MmaGemm {
 public:
  // For the current device.
  static absl::StatusOr<MmaGemm> Create(const DeviceLimits& limits);

  // As CudaGemm::Run, for `m` and `n` above zero.
  absl::Status Run(const GemmArgs& args, void* workspace, cudaStream_t stream) const;

  // As Run, but does nothing if `*only_if`, in device memory, is 0 once the work before it in
  // `stream` has ended. K is a multiple of 8, from 8 to kMaxF32SumK.
  absl::Status RunIf(const uint32_t* only_if, const GemmArgs& args, cudaStream_t stream) const {
    return RunAligned(args, stream, only_if);
  }

 private:
  explicit MmaGemm(const DeviceLimits& limits) : limits_(limits) {}

  absl::Status RunInPanels(const GemmArgs& args, void* workspace, cudaStream_t stream) const;
  // Rows of `a` and `b` are AlignedStride(k) elements apart.
  absl::Status RunAligned(const GemmArgs& args, cudaStream_t stream,
                          const uint32_t* only_if = nullptr) const;
  absl::StatusOr<OperandMap> Map(const void* operand, int64_t rows, int64_t k, int tile_rows) const;

  DeviceLimits limits_;
  DriverFunction<decltype(cuTensorMapEncodeTiled)> encode_{"cuTensorMapEncodeTiled"};
};

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_GEMM_MMA_GEMM_H_
