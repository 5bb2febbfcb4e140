#ifndef WARPLINE_KERNELS_SAMPLING_CUDA_H_
#define WARPLINE_KERNELS_SAMPLING_CUDA_H_

#include <cuda_runtime_api.h>

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/sampling/args.h"

namespace warpline::kernels {

// The sampler for one device. Thread-safe.
class CudaSampler {
 public:
  // For the current device. Loads every kernel that Run will use.
  static absl::StatusOr<std::unique_ptr<CudaSampler>> Create();

  virtual ~CudaSampler() = default;

  // Queues the work for any number of rows, without waiting or allocating.
  virtual absl::Status Run(const SampleArgs& args, cudaStream_t stream) = 0;
};

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_SAMPLING_CUDA_H_
