// A row is the work of one cluster. Clusters never wait for one another, so any number of launches
// can share the GPU.
#include "kernels/cuda/status.h"
#include "kernels/sampling/cuda_draw.cuh"
#include "kernels/sampling/cuda_launch.h"

namespace warpline::kernels::sampling {
namespace {

// Blocks to a multiprocessor. With four, the kernels spill registers and are slower.
constexpr int kResident = 3;

constexpr int kEditsSpan = 4 * kTile;

// Shared memory cannot be initialised, and RowParams has defaults.
__device__ Scratch& BlockScratch() {
  __shared__ alignas(Scratch) char bytes[sizeof(Scratch)];
  return *reinterpret_cast<Scratch*>(bytes);
}

template <typename Element>
__global__ __launch_bounds__(kThreads, kResident) void DrawKernel(const SampleArgs args,
                                                                  const Layout layout) {
  extern __shared__ __align__(16) char memory[];
  Selector<Element> selector(args, layout, BlockScratch(), memory);
  const RowParams& params = selector.scratch.params;
  selector.StartSurvey(args, EffectiveTopK);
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

  Key cut = floor.Under(selector.max_value());
  int candidates = 0;  // Stays 0 if the draw is from the whole row.
  if (groups > 0) {
    const Key estimate = selector.Estimate(cut, groups);
    const int count = selector.Gather(estimate);
    // Fewer than k will do only if they are all the tokens that have weight.
    if (count >= k || estimate == cut) {
      cut = estimate;
      if (count <= selector.capacity()) candidates = count;
    }
  }

  if (candidates > 0 && !selector.Concentrate(candidates)) return;

  const Weigher weigher(args.kind, selector.max_value(), params.temperature, params.min_p);
  const auto draw = [&](auto& tokens) {
    finish(selector.row.TokenOf(Draw(tokens, cut, params, selector.scratch.first_word)));
  };
  if (candidates == 0) {
    if (k > 0) cut = selector.CutRow(cut, k);
    __syncthreads();
    TiledTokens<Element, true> tokens(selector, weigher);
    draw(tokens);
  } else if (candidates > kFew) {
    cut = selector.CutCandidates(candidates, cut, k);
    TiledTokens<Element, false> tokens(selector, weigher, candidates);
    draw(tokens);
  } else {
    FewTokens tokens(selector.candidates, candidates, k, weigher, selector.candidates + 2 * kFew);
    if (Warp() == 0) draw(tokens);
  }
}

template <typename Element>
__global__ __launch_bounds__(kThreads, kResident) void LogprobsKernel(const SampleArgs args,
                                                                      const Layout layout) {
  extern __shared__ __align__(16) char memory[];
  const int64_t index = Selector<Element>::RowIndex();
  const int wanted = args.params[index].top_logprobs;
  const int token = args.results[index].token;
  if (wanted < 0 || token < 0) return;
  Selector<Element> selector(args, layout, BlockScratch(), memory);
  selector.StartSurvey(args, [&](const RowParams&) { return wanted; });
  selector.FinishSurvey(args.kind);
  __syncthreads();

  const Weigher weigher(args.kind, selector.max_value());
  const uint64_t mass =
      TiledTokens<Element, true>(selector, weigher).Weigh(Floor(args.kind).Under(weigher.max));
  if (Thread() == 0 && Team::rank() == 0) {
    args.results[index].logprob = weigher.Logprob(selector.row.ValueOfToken(token), mass);
  }
  if (wanted == 0) return;

  const Key estimate = selector.Estimate(CutAtMass(args.kind), wanted);
  int count = selector.Gather(estimate);
  if (count > kThreads) count = selector.Gather(selector.CutRow(estimate, wanted));
  if (!selector.Concentrate(count)) return;
  TokenLogprob* top = args.top + index * args.top_stride;
  if (Thread() >= count) {
    if (Thread() < wanted) top[Thread()] = {-1, -INFINITY};
    return;
  }
  const Key key = selector.candidates[Thread()];
  int rank = 0;
  for (int i = 0; i < count; ++i) rank += selector.candidates[i] > key ? 1 : 0;
  if (rank < wanted) top[rank] = {selector.row.TokenOf(key), weigher.Logprob(ValueOf(key), mass)};
}

// A block takes kEditsSpan tokens of one row.
template <typename Element>
__global__ __launch_bounds__(kThreads) void EditKernel(const SampleArgs args, float* edited,
                                                       int spans) {
  const int64_t index = blockIdx.x / spans;
  const int begin = blockIdx.x % spans * kEditsSpan;
  const RowParams params = args.params[index];
  const Element* input = static_cast<const Element*>(args.input) + index * args.row_stride;
  edited += index * args.vocabulary;
#pragma unroll
  for (int i = 0; i < kEditsSpan; i += kThreads) {
    const int token = min(begin + i + Thread(), args.vocabulary - 1);
    const auto logit = static_cast<float>(__ldg(input + token));
    const uint32_t word =
        params.first_mask_word < 0 ? ~0U : __ldg(args.masks + params.first_mask_word + token / 32);
    if (token == begin + i + Thread())
      edited[token] = (word >> token % 32 & 1) != 0 ? logit : Ban(logit);
  }
  __syncthreads();
  for (int i = Thread(); i < params.edit_count; i += kThreads) {
    const TokenEdit edit = args.edits[params.first_edit + i];
    if (edit.token >= begin && edit.token < begin + kEditsSpan) {
      edited[edit.token] = EditLogit(edited[edit.token], edit, params);
    }
  }
}

using RowKernel = void (*)(SampleArgs, Layout);

struct Kernels {
  RowKernel draw;
  RowKernel logprobs;
  void (*edit)(SampleArgs, float*, int);
};

template <typename Element>
constexpr Kernels kKernels = {DrawKernel<Element>, LogprobsKernel<Element>, EditKernel<Element>};

Kernels KernelsFor(DType dtype) {
  if (dtype == DType::kF32) return kKernels<float>;
  return dtype == DType::kF16 ? kKernels<__half> : kKernels<__nv_bfloat16>;
}

absl::Status LaunchRows(RowKernel kernel, const SampleArgs& args, const Plan& plan,
                        cudaStream_t stream) {
  const Layout layout = Layout::For(args.vocabulary, plan);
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
  WARPLINE_RETURN_IF_CUDA_ERROR(cudaLaunchKernelEx(&config, kernel, args, layout));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<int> PrepareKernels() {
  // No plan needs more than the largest inboxes beside the largest share of a row.
  const int most_bytes = Layout::For(kMaxTilesPerBlock * kTile, {}).end +
                         2 * MaxTiles(kMaxVocabulary) * sizeof(uint64_t);
  const cudaLaunchConfig_t largest = {.gridDim = dim3(kMaxBlocksPerRow),
                                      .blockDim = dim3(kThreads),
                                      .dynamicSmemBytes = static_cast<size_t>(most_bytes)};
  int most_blocks = kMaxBlocksPerRow;
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
    const Kernels kernels = KernelsFor(dtype);
    for (const RowKernel kernel : {kernels.draw, kernels.logprobs}) {
      WARPLINE_RETURN_IF_CUDA_ERROR(
          cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most_bytes));
      WARPLINE_RETURN_IF_CUDA_ERROR(
          cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
      int blocks = 0;
      WARPLINE_RETURN_IF_CUDA_ERROR(
          cudaOccupancyMaxPotentialClusterSize(&blocks, kernel, &largest));
      if (blocks < most_blocks) most_blocks = blocks;
    }
    // Loading it at its first launch would allocate, and wait for other streams.
    cudaFuncAttributes attributes;
    WARPLINE_RETURN_IF_CUDA_ERROR(cudaFuncGetAttributes(&attributes, kernels.edit));
  }
  return most_blocks;
}

absl::Status LaunchDraw(const SampleArgs& args, const Plan& plan, cudaStream_t stream) {
  return LaunchRows(KernelsFor(args.dtype).draw, args, plan, stream);
}

absl::Status LaunchLogprobs(const SampleArgs& args, const Plan& plan, cudaStream_t stream) {
  return LaunchRows(KernelsFor(args.dtype).logprobs, args, plan, stream);
}

absl::Status LaunchEdit(const SampleArgs& args, float* edited, cudaStream_t stream) {
  const int spans = (args.vocabulary + kEditsSpan - 1) / kEditsSpan;
  const cudaLaunchConfig_t config = {
      .gridDim = dim3(args.rows * spans), .blockDim = dim3(kThreads), .stream = stream};
  WARPLINE_RETURN_IF_CUDA_ERROR(
      cudaLaunchKernelEx(&config, KernelsFor(args.dtype).edit, args, edited, spans));
  return absl::OkStatus();
}

}  // namespace warpline::kernels::sampling
