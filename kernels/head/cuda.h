#ifndef WARPLINE_KERNELS_HEAD_CUDA_H_
#define WARPLINE_KERNELS_HEAD_CUDA_H_

#include <cuda_runtime_api.h>

#include "absl/status/status.h"
#include "kernels/head/args.h"

namespace warpline::kernels {

// Loads the kernels on the current device. Left to their first launch, that would allocate, and
// wait for other streams.
absl::Status LoadLogitsKernels();

// Queues the work without waiting or allocating. Thread-safe.
absl::Status LaunchLogits(const LogitsArgs& args, cudaStream_t stream);

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_HEAD_CUDA_H_
