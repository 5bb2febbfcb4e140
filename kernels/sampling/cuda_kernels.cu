// A row is the work of one cluster. Clusters never wait for one another, so any number of launches
// can share the GPU.
#include <span>

#include "kernels/cuda/status.h"
#include "kernels/sampling/cuda_draw.cuh"
#include "kernels/sampling/cuda_launch.h"
#include "kernels/sampling/cuda_report.cuh"

namespace warpline::kernels::sampling {
namespace {

// Blocks to a multiprocessor. With four, the kernels spill registers and are slower.
constexpr int kResident = 3;

// Shared memory cannot be initialised, and RowParams has defaults.
__device__ Scratch& BlockScratch() {
  __shared__ alignas(Scratch) char bytes[sizeof(Scratch)];
  return *reinterpret_cast<Scratch*>(bytes);
}

// For launches whose rows all want a token and nothing else.
template <typename RowType>
__global__ __launch_bounds__(kThreads, kResident) void DrawKernel(const SampleArgs args,
                                                                  const Layout layout, bool) {
  extern __shared__ __align__(16) char memory[];
  Selector<RowType> selector(args, layout, BlockScratch(), memory);
  const RowParams& params = selector.scratch.params;
  selector.StartSurvey(args, EffectiveTopK, [](const RowParams&) { return true; });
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

  Shortlist list = MakeShortlist(selector, floor.Under(selector.max_value()), k, groups);
  if (list.candidates > 0 && !selector.Concentrate(list.candidates)) return;
  const Weigher weigher(args.kind, selector.max_value(), params.temperature, params.min_p);
  CutAtTopK(selector, list, k, /*always=*/false);
  finish(selector.row.TokenOf(DrawFrom(selector, list, k, weigher)));
}

// For any rows.
template <typename RowType>
__global__ __launch_bounds__(kThreads, kResident) void ReportKernel(const SampleArgs args,
                                                                    const Layout layout,
                                                                    bool second_launch) {
  extern __shared__ __align__(16) char memory[];
  const int64_t index = Selector<RowType>::RowIndex();
  if (second_launch &&
      (!NeedsSecondLaunch(args.params[index]) || args.results[index].status != RowStatus::kOk)) {
    return;
  }
  Selector<RowType> selector(args, layout, BlockScratch(), memory);
  Report(args, selector, second_launch);
}

using RowKernel = void (*)(SampleArgs, Layout, bool second_launch);

template <typename Element>
RowKernel KernelFor(bool edited, bool reports) {
  if (reports) return edited ? ReportKernel<Row<Element, true>> : ReportKernel<Row<Element, false>>;
  return edited ? DrawKernel<Row<Element, true>> : DrawKernel<Row<Element, false>>;
}

RowKernel KernelFor(DType dtype, bool edited, bool reports) {
  if (dtype == DType::kF32) return KernelFor<float>(edited, reports);
  return dtype == DType::kF16 ? KernelFor<__half>(edited, reports)
                              : KernelFor<__nv_bfloat16>(edited, reports);
}

absl::Status Launch(RowKernel kernel, const SampleArgs& args, const Plan& plan,
                    const Layout& layout, bool second_launch, cudaStream_t stream) {
  cudaLaunchAttribute cluster[] = {{.id = cudaLaunchAttributeClusterDimension},
                                   {.id = cudaLaunchAttributeClusterSchedulingPolicyPreference}};
  cluster[0].val.clusterDim = {static_cast<unsigned>(plan.blocks_per_row), 1, 1};
  cluster[1].val.clusterSchedulingPolicyPreference = cudaClusterSchedulingPolicyLoadBalancing;
  const cudaLaunchConfig_t config = {.gridDim = dim3(args.rows * plan.blocks_per_row),
                                     .blockDim = dim3(kThreads),
                                     .dynamicSmemBytes = static_cast<size_t>(layout.end),
                                     .stream = stream,
                                     .attrs = cluster,
                                     .numAttrs = plan.blocks_per_row > 1 ? 2U : 0U};
  WARPLINE_RETURN_IF_CUDA_ERROR(cudaLaunchKernelEx(&config, kernel, args, layout, second_launch));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<int> PrepareKernels() {
  // No plan needs more than the largest inboxes beside the largest share of a row.
  const int most_bytes = Layout::For(kMaxTilesPerBlock * kTile, {}, /*has_edits=*/true).end +
                         MaxTiles(kMaxVocabulary) * (2 * sizeof(uint64_t) + sizeof(int));
  const cudaLaunchConfig_t largest = {.gridDim = dim3(kMaxBlocksPerRow),
                                      .blockDim = dim3(kThreads),
                                      .dynamicSmemBytes = static_cast<size_t>(most_bytes)};
  int most_blocks = kMaxBlocksPerRow;
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
    for (int variant = 0; variant < 4; ++variant) {
      const RowKernel kernel = KernelFor(dtype, (variant & 1) != 0, (variant & 2) != 0);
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

absl::Status LaunchRows(const SampleArgs& args, const Plan& plan, cudaStream_t stream) {
  const bool has_head = args.head.changes_sums();
  bool edited = has_head;
  bool has_edits = false;
  bool reports = false;
  bool second_launch = false;
  for (const RowParams& row : std::span(args.host_params, args.rows)) {
    edited |= UsesEdits(row);
    has_edits |= row.edit_count > 0;
    reports |= row.task != RowTask::kDraw || NeedsKeptSet(row) ||
               (row.top_logprobs >= 0 && !NeedsSecondLaunch(row));
    second_launch |= NeedsSecondLaunch(row);
  }
  WARPLINE_RETURN_IF_ERROR(Launch(KernelFor(args.dtype, edited, reports), args, plan,
                                  Layout::For(args.vocabulary, plan, has_edits), false, stream));
  if (!second_launch) return absl::OkStatus();
  return Launch(KernelFor(args.dtype, has_head, /*reports=*/true), args, plan,
                Layout::For(args.vocabulary, plan, /*has_edits=*/false), true, stream);
}

}  // namespace warpline::kernels::sampling
