#ifndef WARPLINE_KERNELS_GEMM_CUDA_H_
#define WARPLINE_KERNELS_GEMM_CUDA_H_

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/gemm/args.h"

namespace warpline::kernels {

struct CudaGemmOptions {
  bool use_cublas = true;  // False runs our own kernel for every shape.
  // For a process whose GPU memory and streams belong to other code. Pointers then need only be
  // 16-byte aligned, launches can be captured in a CUDA graph, no row past M is touched, and a plan
  // serves only the values of M at which its bits were checked.
  bool guest = false;
};

enum class GemmEngine { kOwnKernel, kCublas };

// GEMM for one device, shared by its lanes. Thread-safe. An unseen shape runs on our own kernel,
// while a background thread looks for a faster cuBLASLt algorithm that gives the same bits.
class CudaGemm {
 public:
  static constexpr size_t kWorkspaceBytes = size_t{32} << 20;
  // On Blackwell, the copy engine can fault on a tensor that has less than this behind it (notes of
  // driver 595.71.05). So an allocation for operands, results or a workspace ends with this spare.
  static constexpr size_t kSlackBytes = size_t{128} << 10;

  // For the current device. Allocates everything that Run will use.
  static absl::StatusOr<std::unique_ptr<CudaGemm>> Create(const CudaGemmOptions& options);

  virtual ~CudaGemm() = default;

  // Queues the product without waiting or allocating. `workspace` is kWorkspaceBytes of device
  // memory that only `stream` uses.
  virtual absl::Status Run(const GemmArgs& args, void* workspace, cudaStream_t stream) = 0;

  // If not, Run may be given null for its workspace.
  virtual bool WantsWorkspace(const GemmArgs& args) = 0;

  // Waits until the shape of `args` is planned, and says what runs it. An error gives the reason
  // why it could not be planned; Run then uses our own kernel.
  virtual absl::StatusOr<GemmEngine> Plan(const GemmArgs& args) = 0;

  // Waits until every shape that has been run is planned.
  virtual void AwaitPlans() = 0;
};

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_GEMM_CUDA_H_
