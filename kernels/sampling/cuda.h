#ifndef WARPLINE_KERNELS_SAMPLING_CUDA_H_
#define WARPLINE_KERNELS_SAMPLING_CUDA_H_

#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/sampling/args.h"

namespace warpline::kernels {

// A draw whose rows all have the same options. It travels with the launch, so nothing has to be
// written to the device beforehand. Pointers are to the device's memory.
struct SameDraw {
  // Row i's number is data[i * stride].
  struct Numbers {
    const uint64_t* data = nullptr;
    int64_t stride = 0;
  };

  RowParams params;         // For a token alone: no mask, edits, log-probabilities or list.
  bool keys_by_row = true;  // Whether row i's key is `params.row_key` plus i.
  Numbers seeds;            // If set, these two replace the seed and the step in `params`.
  Numbers steps;
  int64_t* tokens = nullptr;    // One for each row; -1 for a bad row.
  int32_t* statuses = nullptr;  // A RowStatus for each row.
};

// The sampler for one device. Thread-safe.
//
// Run and Draw queue the work for any number of rows, without waiting or allocating, and can be
// captured in a graph. Their `workspace` is kWorkspaceBytes of device memory, 256-byte aligned,
// which only the stream's work uses. Its contents do not matter, and are lost.
class CudaSampler {
 public:
  static constexpr int64_t kWorkspaceBytes = int64_t{16} << 20;

  // For the current device. Loads every kernel that Run and Draw will use.
  static absl::StatusOr<std::unique_ptr<CudaSampler>> Create();

  virtual ~CudaSampler() = default;

  // Only a GPU without clusters does. Otherwise `workspace` may be null.
  virtual bool needs_workspace() const = 0;

  virtual absl::Status Run(const SampleArgs& args, void* workspace, cudaStream_t stream) = 0;

  // Of `args`, this takes only the input, its kind and shape, and the head.
  virtual absl::Status Draw(const SampleArgs& args, const SameDraw& same, void* workspace,
                            cudaStream_t stream) = 0;
};

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_SAMPLING_CUDA_H_
