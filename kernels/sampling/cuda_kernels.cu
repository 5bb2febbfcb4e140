// A row is the work of one cluster, or of a relay. Neither waits for another row's blocks, so any
// number of launches can share the GPU.
#include "kernels/sampling/cuda_draw.cuh"
#include "kernels/sampling/cuda_kernels.h"
#include "kernels/sampling/cuda_report.cuh"

namespace warpline::kernels::sampling {
namespace {

// Shared memory cannot be initialised, and RowParams has defaults.
__device__ Scratch& BlockScratch() {
  __shared__ alignas(Scratch) char bytes[sizeof(Scratch)];
  return *reinterpret_cast<Scratch*>(bytes);
}

// Here and below, a vote shows the compiler that a warp stays together.
__device__ bool IsCalledOff(const SampleArgs& args) {
  if (args.only_if == nullptr) return false;
  AwaitEarlierKernel();
  return __all_sync(kAllLanes, *args.only_if == 0);
}

// Blocks to a multiprocessor: of the simplest kernel, and of the others. With more, they spill
// registers and are slower.
constexpr int kResidentIfPlain = 3;
constexpr int kResident = 2;

template <typename RowType, bool kSpread>
constexpr int kResidentInDraw = RowType::kIsEdited || kSpread ? kResident : kResidentIfPlain;

// For launches whose rows all want a token and nothing else. kSpread is Plan::spread.
template <typename RowType, bool kSpread = false>
__global__ __launch_bounds__(kThreads, (kResidentInDraw<RowType, kSpread>)) void DrawKernel(
    const SampleArgs args, const __grid_constant__ Launch launch) {
  extern __shared__ __align__(16) char memory[];
  if (IsCalledOff(args)) return;
  Selector<RowType> selector(args, launch, BlockScratch(), memory);
  const RowParams& params = selector.scratch.params;
  const bool goes_on = selector.template StartSurvey<Spans::kNever, /*kLoadsAhead=*/kSpread>(
      args, launch, [&](const RowParams& row) {
        const int k = EffectiveTopK(row);
        return Survey{.k = k, .quad_groups = kSpread && WantsQuadGroups(k, args.vocabulary)};
      });
  if (!goes_on) return;
  // What depends only on the parameters is worked out while the blocks' messages travel.
  if (Thread() == kThreads - 1) selector.scratch.first_word = FirstWord(params);
  const int k = EffectiveTopK(params);
  const int groups = selector.GroupsFor(k);
  const Floor floor(args.kind, params.temperature, params.min_p);
  const RowStatus status = selector.FinishSurvey(args.kind);
  const auto finish = [&](int token) {
    if (Thread() != 0 || Team::rank() != 0) return;
    if (args.params == nullptr) {
      launch.same.tokens[Deal::row()] = token;
      launch.same.statuses[Deal::row()] = static_cast<int32_t>(status);
    } else {
      args.results[Deal::row()].token = token;
      args.results[Deal::row()].status = status;
    }
  };
  if (status != RowStatus::kOk) return finish(-1);

  const auto make_weigher = [&] {
    return Weigher(args.kind, selector.max_value(), params.temperature, params.min_p);
  };
  Shortlist list = {floor.Under(selector.max_value())};
  if (kSpread && k > kLargestKForWholeGroups && groups > 0) {
    const Key key = DrawFromSpread(selector, args.kind, list.cut, k, groups, make_weigher(), list);
    if (key != 0) return finish(selector.row.TokenOf(key));
  } else {
    list = MakeShortlist(selector, list.cut, k, groups);
  }
  if (list.candidates > 0 && !selector.Concentrate(list.candidates)) return;
  const Weigher weigher = make_weigher();
  CutAtTopK(selector, list, k, /*always=*/false);
  finish(selector.row.TokenOf(DrawFrom(selector, list, k, weigher)));
}

// For any rows, or with Spans::kRaw for those that need at most raw log-probabilities of logits.
template <typename RowType, Spans kSpans>
__global__ __launch_bounds__(kThreads, kResident) void ReportKernel(const SampleArgs args,
                                                                    const Launch launch) {
  extern __shared__ __align__(16) char memory[];
  if (IsCalledOff(args)) return;
  if (launch.second) {
    AwaitEarlierKernel();
    const bool serves = NeedsSecondLaunch(args.params[Deal::row()], launch.defers_raw) &&
                        args.results[Deal::row()].status == RowStatus::kOk;
    if (!__all_sync(kAllLanes, serves)) return;
  }
  Selector<RowType> selector(args, launch, BlockScratch(), memory);
  Report<kSpans>(args, launch, selector);
}

template <typename RowType>
RowKernel KernelFor(Skill skill) {
  if (skill == Skill::kReportAny) return ReportKernel<RowType, Spans::kIfAsked>;
  if (skill == Skill::kReportRaw) return ReportKernel<RowType, Spans::kRaw>;
  return skill == Skill::kDrawSpread ? DrawKernel<RowType, !RowType::kIsEdited>
                                     : DrawKernel<RowType>;
}

}  // namespace

RowKernel KernelFor(DType dtype, bool editor, Skill skill) {
  const auto of = [&]<typename Element>(Element) {
    return editor ? KernelFor<Row<Element, true>>(skill) : KernelFor<Row<Element, false>>(skill);
  };
  if (dtype == DType::kF32) return of(float{});
  return dtype == DType::kF16 ? of(__half{}) : of(__nv_bfloat16{});
}

}  // namespace warpline::kernels::sampling
