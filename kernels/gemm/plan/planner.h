#ifndef WARPLINE_KERNELS_GEMM_PLAN_PLANNER_H_
#define WARPLINE_KERNELS_GEMM_PLAN_PLANNER_H_

#include <cstdint>
#include <map>
#include <tuple>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "kernels/gemm/args.h"
#include "kernels/gemm/plan/plan.h"
#include "kernels/gemm/plan/trials.h"

namespace warpline::kernels {

// False for shapes that are left to our own kernel without a trial.
bool WorthPlanning(const GemmArgs& shape);

using SuggestAlgorithms = absl::FunctionRef<std::vector<cublasLtMatmulAlgo_t>(const GemmArgs&)>;

// The fastest of the suggested algorithms that beats our kernel at `shape` and gives its bits there
// and at both ends of the shape's bucket. An algorithm that fails is passed over.
absl::StatusOr<GemmPlan> ChoosePlan(const GemmArgs& shape, SuggestAlgorithms suggest,
                                    Trials& trials);

// Makes plans that pad no rows, and that give our kernel's bits at the very M of their shape. Only
// the first M of a bucket is timed; for the others, its winner's bits are checked again. Not
// thread-safe.
class ExactPlanner {
 public:
  absl::StatusOr<GemmPlan> Choose(GemmArgs shape, SuggestAlgorithms suggest, Trials& trials);

 private:
  std::map<std::tuple<int64_t, int64_t, int64_t, int64_t, DType, DType>, GemmPlan> winners_;
};

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_GEMM_PLAN_PLANNER_H_
