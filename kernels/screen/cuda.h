#ifndef WARPLINE_KERNELS_SCREEN_CUDA_H_
#define WARPLINE_KERNELS_SCREEN_CUDA_H_

#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "kernels/screen/args.h"

namespace warpline::kernels {

// The screen for one device. It owns no device memory, and no method waits or allocates.
// Thread-safe.
class CudaScreen {
 public:
  // Enough for any launch. CudaGemm's workspace is larger, and the two may share it.
  static constexpr int64_t kMaxWorkspaceBytes = int64_t{24} << 20;

  // Enough for one launch.
  static int64_t WorkspaceBytes(const ScreenArgs& args);

  // Whether the screen should be quicker than the GEMM for these rows, and take at most 1.7 times
  // as long if it falls back. With no rows, whether that holds for any. It reads only the head's
  // shape.
  static bool Pays(const ScreenedHead& head, std::span<const RowParams> rows);

  // For the current device.
  static absl::StatusOr<std::unique_ptr<CudaScreen>> Create();

  virtual ~CudaScreen() = default;

  virtual absl::Status Build(const BuildScreenArgs& args, cudaStream_t stream) const = 0;

  // `workspace` is 256-byte aligned device memory that only `stream` uses. It may hold anything.
  virtual absl::Status Run(const ScreenArgs& args, void* workspace, cudaStream_t stream) const = 0;
};

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_SCREEN_CUDA_H_
