#include "kernels/gemm/cuda.h"

#include <cublasLt.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "kernels/cuda/status.h"
#include "kernels/gemm/mma/gemm.h"
#include "kernels/gemm/plan/cache.h"
#include "kernels/gemm/plan/cublas.h"
#include "kernels/gemm/plan/planner.h"
#include "kernels/gemm/plan/trials.h"

namespace warpline::kernels {
namespace {

constexpr size_t kMaxPlans = 1024;
constexpr size_t kMaxExactPlans = 8192;

// As the operands of the trials are.
bool WellAligned(const GemmArgs& args) {
  const auto bits = [](const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
  return (bits(args.a) | bits(args.b) | bits(args.c)) % 256 == 0;
}

class PlannedGemm final : public CudaGemm {
 public:
  PlannedGemm(const MmaGemm& own, bool without_66) : own_(own), without_66_(without_66) {}

  // Without cuBLASLt or memory for trials, our own kernel still serves every shape.
  void StartPlanning() {
    planning_ = [this]() -> absl::Status {
      WARPLINE_RETURN_IF_ERROR(CreateTrials());
      plans_.emplace(kMaxPlans, [this](const GemmArgs& shape) {
        return ChoosePlan(shape, std::bind_front(&PlannedGemm::Suggest, this), *trials_);
      });
      return absl::OkStatus();
    }();
  }

  // A guest takes the trials' memory only once a shape needs it.
  void StartPlanningAsGuest(int device) {
    guest_ = true;
    const auto suggest = std::bind_front(&PlannedGemm::Suggest, this);
    auto make_plan = [this, device, suggest, planner = ExactPlanner()](
                         const GemmArgs& shape) mutable -> absl::StatusOr<GemmPlan> {
      if (trials_ == nullptr) {
        // Otherwise this thread's waits would break a capture on any other.
        cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
        WARPLINE_RETURN_IF_CUDA_ERROR(cudaThreadExchangeStreamCaptureMode(&mode));
        WARPLINE_RETURN_IF_CUDA_ERROR(cudaSetDevice(device));
        WARPLINE_RETURN_IF_ERROR(CreateTrials());
      }
      WARPLINE_ASSIGN_OR_RETURN(GemmPlan plan, planner.Choose(shape, suggest, *trials_));
      // A guest allocates a workspace for each call that needs one.
      if (plan) plan->needs_workspace = cublas_->NeedsWorkspace(shape, plan->algorithm);
      return plan;
    };
    plans_.emplace(kMaxExactPlans, std::move(make_plan), PlanCache::Rows::kExact);
  }

  absl::Status Run(const GemmArgs& args, void* workspace, cudaStream_t stream) override {
    if (args.m == 0 || args.n == 0) return absl::OkStatus();
    const GemmPlan plan = FindPlan(args);
    const bool can_run = plan.has_value() && (workspace != nullptr || !plan->needs_workspace);
    if (can_run && Launch(plan, args, workspace, stream).ok()) return absl::OkStatus();
    return Launch({}, args, workspace, stream);
  }

  bool WantsWorkspace(const GemmArgs& args) override {
    const GemmPlan plan = FindPlan(args);
    return plan.has_value() ? plan->needs_workspace : args.k != AlignedStride(args.k);
  }

  absl::StatusOr<GemmEngine> Plan(const GemmArgs& args) override {
    WARPLINE_RETURN_IF_ERROR(planning_);
    if (!HasPlan(args)) return GemmEngine::kOwnKernel;
    WARPLINE_ASSIGN_OR_RETURN(const GemmPlan plan, plans_->Await(args));
    return plan.has_value() ? GemmEngine::kCublas : GemmEngine::kOwnKernel;
  }

  void AwaitPlans() override {
    if (plans_.has_value()) plans_->AwaitAll();
  }

 private:
  absl::Status CreateTrials() {
    WARPLINE_ASSIGN_OR_RETURN(cublas_, CublasGemm::Create());
    WARPLINE_ASSIGN_OR_RETURN(trials_,
                              CreateDeviceTrials(std::bind_front(&PlannedGemm::Launch, this)));
    return absl::OkStatus();
  }

  std::vector<cublasLtMatmulAlgo_t> Suggest(const GemmArgs& shape) const {
    return cublas_->Suggest(shape, without_66_);
  }

  bool HasPlan(const GemmArgs& args) const {
    return plans_.has_value() && args.m > 0 && WorthPlanning(args) &&
           (!guest_ || WellAligned(args));
  }

  GemmPlan FindPlan(const GemmArgs& args) {
    return HasPlan(args) ? plans_->Find(args) : GemmPlan();
  }

  absl::Status Launch(const GemmPlan& plan, const GemmArgs& args, void* workspace,
                      cudaStream_t stream) {
    return plan.has_value() ? cublas_->Run(args, *plan, workspace, stream)
                            : own_.Run(args, workspace, stream);
  }

  const MmaGemm own_;
  const bool without_66_;
  bool guest_ = false;
  absl::Status planning_;
  std::optional<CublasGemm> cublas_;
  std::unique_ptr<Trials> trials_;
  std::optional<PlanCache> plans_;  // Last, since its thread uses the rest.
};

}  // namespace

absl::StatusOr<std::unique_ptr<CudaGemm>> CudaGemm::Create(const CudaGemmOptions& options) {
  WARPLINE_ASSIGN_OR_RETURN(const DeviceLimits limits, CurrentDeviceLimits());
  WARPLINE_ASSIGN_OR_RETURN(const MmaGemm own, MmaGemm::Create(limits));
  int device = 0;
  int compute_major = 0;
  WARPLINE_RETURN_IF_CUDA_ERROR(cudaGetDevice(&device));
  WARPLINE_RETURN_IF_CUDA_ERROR(
      cudaDeviceGetAttribute(&compute_major, cudaDevAttrComputeCapabilityMajor, device));
  auto gemm = std::make_unique<PlannedGemm>(
      own, options.use_cublas && HasFaultyAlgorithm(compute_major, cublasLtGetVersion()));
  if (options.use_cublas && options.guest) gemm->StartPlanningAsGuest(device);
  if (options.use_cublas && !options.guest) gemm->StartPlanning();
  return gemm;
}

}  // namespace warpline::kernels
