// A row is the work of one cluster. Clusters never wait for one another, so any number of launches
// can share the GPU.
#include <span>

#include "kernels/cuda/status.h"
#include "kernels/sampling/cuda_draw.cuh"
#include "kernels/sampling/cuda_launch.h"
#include "kernels/sampling/cuda_report.cuh"

namespace warpline::kernels::sampling {
namespace {

// Shared memory cannot be initialised, and RowParams has defaults.
__device__ Scratch& BlockScratch() {
  __shared__ alignas(Scratch) char bytes[sizeof(Scratch)];
  return *reinterpret_cast<Scratch*>(bytes);
}

template <typename RowType, bool kSpread>
constexpr int kResidentInDraw = RowType::kIsEdited || kSpread ? kResident : kResidentIfPlain;

// For launches whose rows all want a token and nothing else. kSpread is Plan::spread.
template <typename RowType, bool kSpread = false>
__global__ __launch_bounds__(kThreads, (kResidentInDraw<RowType, kSpread>)) void DrawKernel(
    const SampleArgs args, const Launch launch) {
  extern __shared__ __align__(16) char memory[];
  Selector<RowType> selector(args, launch.layout, BlockScratch(), memory);
  const RowParams& params = selector.scratch.params;
  selector.template StartSurvey<Spans::kNever, /*kLoadsAhead=*/kSpread>(
      args, launch, [&](const RowParams& row) {
        const int k = EffectiveTopK(row);
        return Survey{.k = k, .quad_groups = kSpread && WantsQuadGroups(k, args.vocabulary)};
      });
  // What depends only on the parameters is worked out while the blocks' messages travel.
  if (Thread() == kThreads - 1) selector.scratch.first_word = FirstWord(params);
  const int k = EffectiveTopK(params);
  const int groups = selector.GroupsFor(k);
  const Floor floor(args.kind, params.temperature, params.min_p);
  const RowStatus status = selector.FinishSurvey(args.kind);
  const auto finish = [&](int token) {
    if (Thread() != 0 || Team::rank() != 0) return;
    args.results[selector.RowIndex()].token = token;
    args.results[selector.RowIndex()].status = status;
  };
  if (status != RowStatus::kOk) return finish(-1);

  const auto make_weigher = [&] {
    return Weigher(args.kind, selector.max_value(), params.temperature, params.min_p);
  };
  Shortlist list = {floor.Under(selector.max_value())};
  if (kSpread && k > kLargestKForWholeGroups && groups > 0) {
    const Key key = DrawFromSpread(selector, list.cut, k, groups, make_weigher(), list);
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
  if (launch.second) {
    const int64_t index = Selector<RowType>::RowIndex();
    const bool serves =
        NeedsSecondLaunch(args.params[index]) && args.results[index].status == RowStatus::kOk;
    // The vote shows the compiler that a warp stays together.
    if (!__all_sync(kAllLanes, serves)) return;
  }
  Selector<RowType> selector(args, launch.layout, BlockScratch(), memory);
  Report<kSpans>(args, launch, selector);
}

using RowKernel = void (*)(SampleArgs, Launch);

template <typename RowType>
RowKernel KernelFor(const Needs& needs, const Plan& plan) {
  if (needs.more_than_raw) return ReportKernel<RowType, Spans::kIfAsked>;
  if (needs.reports) return ReportKernel<RowType, Spans::kRaw>;
  return plan.spread ? DrawKernel<RowType, !RowType::kIsEdited> : DrawKernel<RowType>;
}

RowKernel KernelFor(DType dtype, const Needs& needs, const Plan& plan) {
  const auto of = [&]<typename Element>(Element) {
    return needs.editor ? KernelFor<Row<Element, true>>(needs, plan)
                        : KernelFor<Row<Element, false>>(needs, plan);
  };
  if (dtype == DType::kF32) return of(float{});
  return dtype == DType::kF16 ? of(__half{}) : of(__nv_bfloat16{});
}

absl::Status Queue(RowKernel kernel, const SampleArgs& args, const Plan& plan, const Launch& launch,
                   cudaStream_t stream) {
  cudaLaunchAttribute cluster[] = {{.id = cudaLaunchAttributeClusterDimension},
                                   {.id = cudaLaunchAttributeClusterSchedulingPolicyPreference}};
  cluster[0].val.clusterDim = {static_cast<unsigned>(plan.blocks_per_row), 1, 1};
  cluster[1].val.clusterSchedulingPolicyPreference = cudaClusterSchedulingPolicyLoadBalancing;
  const cudaLaunchConfig_t config = {.gridDim = dim3(args.rows * plan.blocks_per_row),
                                     .blockDim = dim3(kThreads),
                                     .dynamicSmemBytes = static_cast<size_t>(launch.layout.end),
                                     .stream = stream,
                                     .attrs = cluster,
                                     .numAttrs = plan.blocks_per_row > 1 ? 2U : 0U};
  WARPLINE_RETURN_IF_CUDA_ERROR(cudaLaunchKernelEx(&config, kernel, args, launch));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<int> PrepareKernels() {
  // No plan needs more than the largest inboxes beside the largest share of a row.
  const int most_bytes =
      Layout::For(kMaxTilesPerBlock * kTile, {}, /*has_edits=*/true, /*has_spans=*/false).end +
      MaxTiles(kMaxVocabulary) * (2 * sizeof(uint64_t) + sizeof(SpanMessage));
  const cudaLaunchConfig_t largest = {.gridDim = dim3(kMaxBlocksPerRow),
                                      .blockDim = dim3(kThreads),
                                      .dynamicSmemBytes = static_cast<size_t>(most_bytes)};
  int most_blocks = kMaxBlocksPerRow;
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
    // Plain and edited rows each draw, report raw or report anything; plain ones also spread.
    for (int variant = 0; variant < 7; ++variant) {
      const Needs needs = {
          .editor = variant >= 4, .reports = variant % 4 == 1, .more_than_raw = variant % 4 == 2};
      const RowKernel kernel = KernelFor(dtype, needs, {.spread = variant == 3});
      WARPLINE_RETURN_IF_CUDA_ERROR(
          cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most_bytes));
      WARPLINE_RETURN_IF_CUDA_ERROR(
          cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
      int blocks = 0;
      WARPLINE_RETURN_IF_CUDA_ERROR(
          cudaOccupancyMaxPotentialClusterSize(&blocks, kernel, &largest));
      if (blocks < most_blocks) most_blocks = blocks;
    }
  }
  return most_blocks;
}

Needs NeedsOf(const SampleArgs& args) {
  Needs needs = {.editor = args.head.changes_sums()};
  for (const RowParams& row : std::span(args.host_params, args.rows)) {
    needs.editor |= UsesEdits(row);
    needs.edits |= row.edit_count > 0;
    needs.reports |= row.task != RowTask::kDraw || NeedsKeptSet(row) ||
                     (row.top_logprobs >= 0 && !NeedsSecondLaunch(row));
    needs.more_than_raw |= row.task == RowTask::kTop || NeedsKeptSet(row);
    needs.second_launch |= NeedsSecondLaunch(row);
  }
  needs.more_than_raw |= needs.reports && (args.kind == InputKind::kProbs || needs.second_launch);
  return needs;
}

absl::Status LaunchRows(const SampleArgs& args, const Plan& plan, cudaStream_t stream) {
  const Needs needs = NeedsOf(args);
  Launch launch = {Layout::For(args.vocabulary, plan, needs.edits, /*has_spans=*/needs.reports)};
  if (needs.editor) {
    for (const RowParams& row : std::span(args.host_params, args.rows)) {
      launch.masks.Include(args.masks, row.first_mask_word, (args.vocabulary + 31) / 32);
      launch.edits.Include(args.edits, row.first_edit, row.edit_count);
    }
    launch.masks.ShareAmong(args.rows * plan.blocks_per_row);
    launch.edits.ShareAmong(args.rows * plan.blocks_per_row);
  }
  WARPLINE_RETURN_IF_ERROR(Queue(KernelFor(args.dtype, needs, plan), args, plan, launch, stream));
  if (!needs.second_launch) return absl::OkStatus();
  const Needs raw = {.editor = args.head.changes_sums(),
                     .reports = true,
                     .more_than_raw = args.kind == InputKind::kProbs};
  return Queue(KernelFor(args.dtype, raw, plan), args, plan,
               {Layout::For(args.vocabulary, plan, /*has_edits=*/false, /*has_spans=*/true), true},
               stream);
}

}  // namespace warpline::kernels::sampling
