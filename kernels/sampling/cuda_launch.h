// Launches the sampler's kernels as a plan says.
#ifndef WARPLINE_KERNELS_SAMPLING_CUDA_LAUNCH_H_
#define WARPLINE_KERNELS_SAMPLING_CUDA_LAUNCH_H_

#include <cuda_runtime_api.h>

#include "absl/status/statusor.h"
#include "kernels/sampling/args.h"
#include "kernels/sampling/cuda.h"
#include "kernels/sampling/cuda_plan.h"

namespace warpline::kernels::sampling {

// Loads the kernels on the current device, and lets them use all of its shared memory.
absl::StatusOr<Limits> PrepareKernels();

// The arguments of CudaSampler::Run or Draw. There is at least one row.
struct Call {
  SampleArgs args;
  SameDraw same;  // Used if `args.params` is null. Then `args.host_params` is its `params`.
  void* workspace = nullptr;
  cudaStream_t stream = nullptr;
};

// Serves every row by the plan nearest to `wish` that fits. `needs` is NeedsOf(call.args).
absl::Status LaunchRows(const Call& call, const Needs& needs, const Plan& wish,
                        const Limits& limits);

}  // namespace warpline::kernels::sampling

#endif  // WARPLINE_KERNELS_SAMPLING_CUDA_LAUNCH_H_
