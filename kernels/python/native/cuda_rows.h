// The small kernels around the sampler. They read options where the caller keeps them, so nothing
// waits for the GPU, and a CUDA graph sees new values at each replay. All are thread-safe.
#ifndef WARPLINE_KERNELS_PYTHON_NATIVE_CUDA_ROWS_H_
#define WARPLINE_KERNELS_PYTHON_NATIVE_CUDA_ROWS_H_

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "kernels/python/native/call.h"
#include "kernels/python/native/launch.h"

namespace warpline::library {

class RowKernels {
 public:
  // Loads the kernels on the current device.
  static absl::StatusOr<std::unique_ptr<RowKernels>> Create();

  explicit RowKernels(bool starts_early) : starts_early_(starts_early) {}

  // Copies `bytes` as kernel arguments. Unlike a copy from host memory, that never waits, leaves
  // the source free at once, and can be captured. `to` has room up to the next multiple of 16
  // bytes.
  absl::Status Upload(std::span<const std::byte> bytes, void* to, cudaStream_t stream) const;

  // Each row's parameters start as `common`, and take the options of `call`, which are all on the
  // device. An option out of range is left out, and its row's status becomes kBadOption.
  //
  // Every row gets a mask if the launch has masks, and at least one edit if it has edits, because
  // the host has chosen the sampler's kernels by that.
  absl::Status Prepare(const RowsCall& call, const kernels::RowParams& common, const Launch& launch,
                       cudaStream_t stream) const;

  absl::Status Finish(const RowsCall& call, const Launch& launch, cudaStream_t stream) const;

 private:
  const bool starts_early_;  // Whether a kernel may start before the one ahead of it has ended.
};

}  // namespace warpline::library

#endif  // WARPLINE_KERNELS_PYTHON_NATIVE_CUDA_ROWS_H_
