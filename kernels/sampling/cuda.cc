#include "kernels/sampling/cuda.h"

#include "kernels/cuda/status.h"
#include "kernels/sampling/cuda_launch.h"
#include "kernels/sampling/cuda_plan.h"

namespace warpline::kernels {
namespace sampling {
namespace {

class Sampler final : public CudaSampler {
 public:
  explicit Sampler(const Limits& limits) : limits_(limits) {}

  bool needs_workspace() const override { return !limits_.has_clusters(); }

  absl::Status Run(const SampleArgs& args, void* workspace, cudaStream_t stream) override {
    return Serve({args, {}, workspace, stream});
  }

  absl::Status Draw(const SampleArgs& args, const SameDraw& same, void* workspace,
                    cudaStream_t stream) override {
    Call call = {args, same, workspace, stream};
    call.args.params = nullptr;
    call.args.host_params = &same.params;
    return Serve(call);
  }

 private:
  absl::Status Serve(const Call& call) const {
    if (call.args.rows == 0) return absl::OkStatus();
    const Needs needs = NeedsOf(call.args);
    const Plan plan = ChoosePlan(call.args, needs, limits_);
    return LaunchRows(call, needs, plan, limits_);
  }

  const Limits limits_;
};

}  // namespace
}  // namespace sampling

absl::StatusOr<std::unique_ptr<CudaSampler>> CudaSampler::Create() {
  WARPLINE_ASSIGN_OR_RETURN(const sampling::Limits limits, sampling::PrepareKernels());
  return std::make_unique<sampling::Sampler>(limits);
}

}  // namespace warpline::kernels
