// Finds a row's candidates and writes their dense sums. Several blocks share a row. Each works out
// the bar for itself, which is quicker than being told, and then looks after every n-th segment:
// likely tokens tend to be neighbours. No block waits for another.
#include <algorithm>
#include <array>

#include "kernels/screen/bar.h"
#include "kernels/screen/cuda/launch.h"
#include "kernels/screen/cuda/score.cuh"

namespace warpline::kernels::screen {
namespace {

constexpr int kResident = 2;           // Blocks to a multiprocessor.
constexpr int kMostCandidates = 1024;  // Of a block.
constexpr int kFewestBlocks = 4;       // For a row.
constexpr int kMostBlocks = 128;
constexpr int kMostSegments = kMaxVocabulary / kSegmentTokens / kFewestBlocks;  // Of a block.

// The k-th guess is found to three bytes of four, which lowers it by at most 2^-15 of its size.
constexpr int kDigits = 3;
constexpr int kBins = 256;

// What a block needs only until it has its candidates.
struct Search {
  // A spare bin takes the values that an earlier digit has ruled out, which saves a branch.
  alignas(16) uint32_t histograms[kDigits][kBins + 4];
  // The workspace's words for the block's segments.
  float uppers[kMostSegments];
  uint32_t plain[kMostSegments];
  uint16_t live[kMostSegments];  // Indices of those that may hold a candidate.
};

// A block's shared memory. The hidden row follows.
struct alignas(16) Memory {
  union {
    Search search;
    SliceRing rings[kWarps];
  };
  Candidate candidates[kMostCandidates];
  uint32_t best_guess;
  int live_count;
  int candidate_count;
  int witness_count;
};

// What a row's blocks have found. They add it up as one 64-bit integer.
struct Tally {
  uint64_t candidates : 24;
  uint64_t witnesses : 24;
  uint64_t blocks : 8;
  uint64_t gave_up : 8;
};

using FourFloats = std::array<float, 4>;

__device__ FourFloats LoadFour(const float* aligned) {
  const float4 four = *reinterpret_cast<const float4*>(aligned);
  return {four.x, four.y, four.z, four.w};
}

// One block's work on one row.
class RowBlock {
 public:
  __device__ RowBlock(const ScreenArgs& args, const Workspace& workspace, const RowParams& params,
                      Memory& memory)
      : args_(args),
        workspace_(workspace),
        params_(params),
        options_(args, params),
        memory_(memory),
        segments_(args.head.format().segments()),
        own_segments_((segments_ - blockIdx.x + gridDim.x - 1) / gridDim.x) {}

  // Also starts copying what Collect needs to know about the block's segments.
  __device__ Bar FindBar() {
    uint32_t guesses[kGroups / kThreads];
#pragma unroll
    for (int i = 0; i < kGroups / kThreads; ++i) {
      guesses[i] = workspace_.group_guesses[row() * kGroups + i * kThreads + threadIdx.x];
    }
    // Copies need no registers, so any number are under way at once.
#pragma unroll 1
    for (int i = threadIdx.x; i < own_segments_; i += kThreads) {
      const int at = row() * segments_ + Segment(i);
      ptx::CopyWord(ptx::SharedAddress(memory_.search.uppers + i), workspace_.segment_uppers + at);
      if (!HasMaskOrEdits(params_)) continue;
      ptx::CopyWord(ptx::SharedAddress(memory_.search.plain + i), workspace_.plain + at);
    }
    ptx::CommitPieces();
    uint32_t best = 0;
    for (const uint32_t guess : guesses) best = max(best, guess);
    best = __reduce_max_sync(~0U, best);
    if (lane() == 0) atomicMax(&memory_.best_guess, best);
    const int k = ScreenedTopK(params_);
    if (k <= 1) __syncthreads();
    const uint32_t kth = k <= 1 ? memory_.best_guess : KthLargest(guesses, k);
    return options_.ChooseBar(sampling::FromOrdered(memory_.best_guess),
                              sampling::FromOrdered(kth));
  }

  // Lists the block's candidates and returns their count. It may stop once they do not fit.
  __device__ int Collect(const Bar& bar) {
    ptx::WaitForPieces<0>();
#pragma unroll 1
    for (int i = threadIdx.x; i < own_segments_; i += kThreads) {
      if (!bar.Passes(options_.Value(memory_.search.uppers[i], Plain(i) != 0))) continue;
      memory_.search.live[atomicAdd(&memory_.live_count, 1)] = i;
    }
    __syncthreads();
    CollectFromSegments(bar);
#pragma unroll 1
    for (int i = threadIdx.x; i < params_.edit_count; i += kThreads) {
      const TokenEdit edit = options_.edit(i);
      if (edit.token / kSegmentTokens % gridDim.x != blockIdx.x) continue;
      if (bar.Passes(options_.EditedValue(args_.sums(row())[edit.token], edit))) {
        Add({edit.token, i});
      }
    }
    __syncthreads();
    return memory_.candidate_count;
  }

  // Writes the dense sums and counts the witnesses. Returns false if this warp left some undone,
  // because the dense path will run anyway.
  template <DType kOperand>
  __device__ bool Score(const Bar& bar, int count, const uint4* hidden) {
    const int warp = ptx::Uniform(threadIdx.x / kWarpSize);
    for (int first = warp * kScoredAtOnce; first < count; first += kWarps * kScoredAtOnce) {
      const int size = min(kScoredAtOnce, count - first);
      float sum = 0;
      if (!ScoreCandidates<kOperand>(args_.head, hidden, memory_.candidates + first, size,
                                     &workspace_.progress->needs_dense, memory_.rings[warp], sum)) {
        return false;
      }
      if (lane() >= size) continue;
      const Candidate candidate = memory_.candidates[first + lane()];
      args_.sums(row())[candidate.token] = sum;
      if (candidate.IsWitness(args_, options_, bar, sum)) atomicAdd(&memory_.witness_count, 1);
    }
    return true;
  }

  // For one thread. The row's last block to get here gives the verdict.
  __device__ void Report(const Bar& bar, int count, bool gave_up) const {
    const auto own = BitCast<uint64_t>(Tally{static_cast<uint64_t>(count),
                                             static_cast<uint64_t>(memory_.witness_count), 1,
                                             gave_up ? 1U : 0U});
    const auto all = BitCast<Tally>(atomicAdd(workspace_.progress->tallies + row(), own) + own);
    if (all.blocks < gridDim.x) return;
    const bool falls_back = all.gave_up > 0 || static_cast<int>(all.witnesses) < bar.witnesses;
    if (falls_back) workspace_.progress->needs_dense = 1;
    args_.reports[row()] = {static_cast<int32_t>(all.candidates), falls_back ? 1 : 0};
  }

 private:
  __device__ static int row() { return blockIdx.y; }
  __device__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ static int Segment(int index) { return blockIdx.x + index * gridDim.x; }

  __device__ uint32_t Plain(int index) const {
    return HasMaskOrEdits(params_) ? memory_.search.plain[index] : ~0U;
  }

  // Returns whether it fitted.
  __device__ bool Add(const Candidate& candidate) {
    const int slot = atomicAdd(&memory_.candidate_count, 1);
    if (slot < kMostCandidates) memory_.candidates[slot] = candidate;
    return slot < kMostCandidates;
  }

  // A radix selection, of which every warp follows every step.
  template <int kCount>
  __device__ uint32_t KthLargest(const uint32_t (&values)[kCount], uint32_t k) {
    uint32_t prefix = 0;
#pragma unroll 1
    for (int digit = 0; digit < kDigits; ++digit) {
      const int shift = 24 - 8 * digit;
      uint32_t* histogram = memory_.search.histograms[digit];
      for (const uint32_t value : values) {
        atomicAdd(histogram + min((value >> shift) - prefix * kBins, kBins), 1);
      }
      __syncthreads();

      // A lane has eight bins. It counts the values in them and in all higher ones.
      constexpr int kOwn = kBins / kWarpSize;
      uint32_t bins[kOwn];
      uint32_t own = 0;
#pragma unroll
      for (int i = 0; i < kOwn; ++i) own += bins[i] = histogram[lane() * kOwn + i];
      uint32_t reached = own;
#pragma unroll
      for (int distance = 1; distance < kWarpSize; distance *= 2) {
        const uint32_t higher = __shfl_down_sync(~0U, reached, distance);
        if (lane() + distance < kWarpSize) reached += higher;
      }
      const int owner = __popc(__ballot_sync(~0U, reached >= k)) - 1;
      uint32_t above = reached - own;
      int bin = kOwn - 1;
#pragma unroll
      for (int i = kOwn - 1; i > 0; --i) {
        if (bin != i || above + bins[i] >= k) continue;
        above += bins[i];
        --bin;
      }
      prefix = prefix * kBins + owner * kOwn + __shfl_sync(~0U, bin, owner);
      k -= __shfl_sync(~0U, above, owner);
    }
    return prefix << (32 - 8 * kDigits);
  }

  // Eight lanes take a segment, and have two on their way from memory.
  __device__ void CollectFromSegments(const Bar& bar) {
    constexpr int kAtOnce = 2;  // The last loop relies on this.
    constexpr int kAbreast = kThreads / 8;
    const int count = memory_.live_count;
    const int tokens = args_.head.tokens;
    const int offset = threadIdx.x % 8 * 4;
    bool fits = true;
    for (int first = threadIdx.x / 8; first < count && fits; first += kAtOnce * kAbreast) {
      int starts[kAtOnce];
      FourFloats sums[kAtOnce] = {};
      FourFloats biases[kAtOnce] = {};
      uint32_t plain[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int index = memory_.search.live[min(first + i * kAbreast, count - 1)];
        starts[i] =
            first + i * kAbreast < count ? Segment(index) * kSegmentTokens + offset : tokens;
        plain[i] = Plain(index) >> offset;
        if (starts[i] >= tokens) continue;
        sums[i] = LoadFour(args_.sums(row()) + starts[i]);
        const float* bias = args_.sample.head.bias;
        if (bias != nullptr) biases[i] = LoadFour(bias + starts[i]);
      }
      uint32_t passing = 0;
#pragma unroll
      for (int i = 0; i < 4 * kAtOnce; ++i) {
        const float biased_sum = sums[i / 4][i % 4] + biases[i / 4][i % 4];
        const bool passes =
            bar.Passes(options_.Value(biased_sum, (plain[i / 4] >> i % 4 & 1) != 0));
        if (passes && starts[i / 4] + i % 4 < tokens) passing |= 1 << i;
      }
      for (; passing != 0; passing &= passing - 1) {
        const int i = __ffs(passing) - 1;
        const bool is_plain = ((i < 4 ? plain[0] : plain[1]) >> i % 4 & 1) != 0;
        fits = Add({(i < 4 ? starts[0] : starts[1]) + i % 4,
                    is_plain ? Candidate::kPlain : Candidate::kNotPlain});
      }
    }
  }

  const ScreenArgs& args_;
  const Workspace& workspace_;
  const RowParams& params_;
  const RowOptions options_;
  Memory& memory_;
  const int segments_;
  const int own_segments_;
};

template <DType kOperand>
__global__ __launch_bounds__(kThreads,
                             kResident) void Exact(const __grid_constant__ ScreenArgs args,
                                                   const __grid_constant__ Workspace workspace) {
  extern __shared__ __align__(16) char bytes[];
  Memory& memory = *reinterpret_cast<Memory*>(bytes);
  auto* hidden = reinterpret_cast<uint4*>(bytes + sizeof(Memory));
  Progress& progress = *workspace.progress;
  const int row = blockIdx.y;

  // Start, while Rough may still be running. Collect waits for the hidden row's copy.
  cudaTriggerProgrammaticLaunchCompletion();
  const RowParams params = args.sample.params[row];
  const int pieces = args.head.width / kPieceColumns;
  for (int i = threadIdx.x; i < HiddenPieces(args.head.width); i += kThreads) {
    ptx::CopyPiece(ptx::SharedAddress(hidden + i),
                   args.hidden_row(row) + min(i, pieces - 1) * kPieceColumns, i < pieces);
  }
  for (auto& histogram : memory.search.histograms) histogram[threadIdx.x] = 0;
  if (threadIdx.x == 0) {
    memory.best_guess = memory.live_count = memory.candidate_count = memory.witness_count = 0;
  }
  RowBlock block(args, workspace, params, memory);
  __syncthreads();
  cudaGridDependencySynchronize();

  // If Rough did not run, the bar is nonsense, but waiting to learn that would delay every launch.
  const bool usable = threadIdx.x >= args.rows() || progress.factors[threadIdx.x].usable();
  const Bar bar = block.FindBar();
  if (__syncthreads_and(usable) == 0) {
    ptx::WaitForPieces<0>();
    if (threadIdx.x > 0 || blockIdx.x > 0) return;
    progress.needs_dense = 1;
    args.reports[row] = {.candidates = 0, .fell_back = 1};
    return;
  }

  const int count = block.Collect(bar);
  // A block with twice its share of the launch's limit need not wait to hear from the others.
  const bool scores =
      count <= min(kMostCandidates, static_cast<int>(2 * CandidateLimit(args.head) / gridDim.x));
  bool done = scores;
  // The last warp is the likeliest to have nothing to score.
  if (threadIdx.x == kThreads - 1 && count > 0) {
    done &= atomicAdd(&progress.candidates, count) + count <= CandidateLimit(args.head);
    if (!done) progress.needs_dense = 1;
  }
  if (scores) done &= block.Score<kOperand>(bar, count, hidden);
  const bool gave_up = __syncthreads_and(done) == 0;
  if (threadIdx.x == 0) block.Report(bar, count, gave_up);
}

constexpr int SharedBytes(int64_t width) {
  return sizeof(Memory) + HiddenPieces(width) * sizeof(uint4);
}

auto KernelFor(DType dtype) {
  return dtype == DType::kF16 ? Exact<DType::kF16> : Exact<DType::kBF16>;
}

}  // namespace

cudaError_t LoadExact() {
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    const cudaError_t error = LoadKernel(KernelFor(dtype), SharedBytes(kMaxScreenedWidth));
    if (error != cudaSuccess) return error;
  }
  return cudaSuccess;
}

cudaError_t LaunchExact(const ScreenArgs& args, const Workspace& workspace,
                        const DeviceLimits& limits, cudaStream_t stream) {
  const int blocks =
      std::clamp(kResident * limits.multiprocessors / args.rows(), kFewestBlocks, kMostBlocks);
  const EarlyLaunch launch(dim3(blocks, args.rows()), kThreads, SharedBytes(args.head.width),
                           stream);
  return cudaLaunchKernelEx(&launch.config, KernelFor(args.head.dtype), args, workspace);
}

}  // namespace warpline::kernels::screen
