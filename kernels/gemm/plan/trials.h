#ifndef WARPLINE_KERNELS_GEMM_PLAN_TRIALS_H_
#define WARPLINE_KERNELS_GEMM_PLAN_TRIALS_H_

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/gemm/args.h"
#include "kernels/gemm/plan/plan.h"

namespace warpline::kernels {

// Runs plans on trial. A shape's pointers are never followed. For one thread at a time.
class Trials {
 public:
  virtual ~Trials() = default;

  // Makes operands for the calls that follow, which may differ from `shape` in M alone. Returns the
  // most rows, padding included, that there is room for, which may be zero.
  virtual absl::StatusOr<int64_t> Prepare(const GemmArgs& shape) = 0;

  // The time of one launch with a cold cache.
  virtual absl::StatusOr<float> Time(const GemmPlan& plan, const GemmArgs& shape) = 0;

  // A hash of the result's bits, on operands that show the order of summation.
  virtual absl::StatusOr<uint64_t> Digest(const GemmPlan& plan, const GemmArgs& shape) = 0;
};

using LaunchPlan = std::function<absl::Status(const GemmPlan& plan, const GemmArgs& args,
                                              void* workspace, cudaStream_t stream)>;

// Trials on the current device, with a stream and memory of their own: three times the L2 cache
// and 224 MiB. They may be used from another thread.
absl::StatusOr<std::unique_ptr<Trials>> CreateDeviceTrials(LaunchPlan launch);

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_GEMM_PLAN_TRIALS_H_
