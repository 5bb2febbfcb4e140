// Finds a row's candidates, writes their dense sums, and draws its token. Several blocks share a
// row, and none waits for another: whichever ends last gives the verdict and draws.
#include <algorithm>

#include "kernels/screen/bar.h"
#include "kernels/screen/cuda/budget.h"
#include "kernels/screen/cuda/draw.cuh"
#include "kernels/screen/cuda/launch.h"
#include "kernels/screen/cuda/score.cuh"
#include "kernels/screen/cuda/search.cuh"

namespace warpline::kernels::screen {
namespace {

constexpr int kMostResident = 2;  // Blocks to a multiprocessor.
constexpr int kFewestBlocks = 4;  // For a row.
constexpr int kMostBlocks = 128;

static_assert(kMaxVocabulary / kSegmentTokens / kMostSegments * kMaxScreenedRows <=
              kMostListingBlocks);

// The start of a block's shared memory. The hidden row follows, and then room that serves in turn
// as a SearchRoom, as a SliceRing for each warp that scores, and as a DrawRoom.
struct alignas(16) Header {
  Candidates candidates;
  uint64_t first_word;
  int witnesses;
  bool draws;
};

// How a launch is laid out.
struct Plan {
  int room_at;    // In shared memory.
  int scorers;    // Warps.
  int unhurried;  // With up to so many candidates, a block scores them all at once.
  bool forced;    // Whether the launch has no time to spare, and so was wanted at any price.
};

// What a row's blocks have found. They add it up as one 64-bit integer.
struct Tally {
  uint64_t candidates : 24;
  uint64_t witnesses : 24;
  uint64_t blocks : 8;
  uint64_t gave_up : 8;
};

// Returns the new total.
__device__ Tally AddTo(unsigned long long& total, uint32_t candidates, uint32_t witnesses,
                       bool gave_up) {
  const auto own = BitCast<uint64_t>(Tally{candidates, witnesses, 1, gave_up ? 1U : 0U});
  return BitCast<Tally>(atomicAdd(&total, own) + own);
}

__device__ int BlockNumber() { return blockIdx.y * gridDim.x + blockIdx.x; }

// How many urgent candidates a block has time to check. Thousands that tie would all be urgent. If
// their guesses are right, any few of them will show it.
__device__ int MostChecked(const Plan& plan, const Bar& bar) {
  if (plan.forced || bar.witnesses == 0) return kMostCandidates;
  return max(kChecksForGuess * bar.witnesses / static_cast<int>(gridDim.x), kSegmentTokens);
}

// Scores a block's candidates.
template <DType kOperand>
class Scorer {
 public:
  __device__ Scorer(const ScreenArgs& args, const Workspace& workspace, const RowParams& params,
                    const Plan& plan, const Bar& bar, Header& header, SliceRing* rings)
      : args_(args),
        workspace_(workspace),
        options_(args, params),
        plan_(plan),
        bar_(bar),
        header_(header),
        rings_(rings),
        lists_survivors_(WantsOnlyToken(params)) {}

  // Takes the candidates from `begin` to below `end`. Returns false if this warp left some undone,
  // because the dense path will run anyway.
  __device__ bool Score(int begin, int end) const {
    const int warp = ptx::Uniform(threadIdx.x / kWarpSize);
    const int lane = threadIdx.x % kWarpSize;
    if (warp >= plan_.scorers) return true;
    for (int first = begin + warp * kScoredAtOnce; first < end;
         first += plan_.scorers * kScoredAtOnce) {
      const int size = min(kScoredAtOnce, end - first);
      const Candidate candidate = header_.candidates[first + min(lane, size - 1)];
      float sum = 0;
      if (!ScoreTokens<kOperand>(args_.head, reinterpret_cast<const uint4*>(&header_ + 1),
                                 candidate.token, size, &workspace_.progress->needs_dense,
                                 rings_[warp], sum)) {
        return false;
      }
      if (lane < size) Record(first + lane, candidate, sum);
    }
    return true;
  }

 private:
  __device__ void Record(int index, const Candidate& candidate, float sum) const {
    const int row = blockIdx.y;
    if (workspace_.short_bounds) {
      workspace_.listed_sums[BlockNumber() * kMostCandidates + index] = {candidate.token, sum};
    } else {
      args_.sums(row)[candidate.token] = sum;
    }
    const float value = options_.ValueOf(candidate, sum);
    if (value >= bar_.witnessed) atomicAdd(&header_.witnesses, 1);
    if (!lists_survivors_ || !bar_.Passes(value)) return;
    const int slot = atomicAdd(workspace_.progress->survivor_counts + row, 1);
    if (slot >= kMostSurvivors) return;
    // A NaN may have either sign. As infinity it ranks first, and the row is seen to be bad.
    workspace_.survivors[row * kMostSurvivors + slot] =
        sampling::MakeKey(fminf(value, INFINITY), candidate.token);
  }

  const ScreenArgs& args_;
  const Workspace& workspace_;
  const RowOptions options_;
  const Plan& plan_;
  const Bar& bar_;
  Header& header_;
  SliceRing* rings_;
  const bool lists_survivors_;
};

template <DType kOperand>
__global__ __launch_bounds__(kThreads,
                             kMostResident) void Exact(const __grid_constant__ ScreenArgs args,
                                                       const __grid_constant__ Workspace workspace,
                                                       const __grid_constant__ Plan plan) {
  extern __shared__ __align__(16) char memory[];
  Header& header = *reinterpret_cast<Header*>(memory);
  void* room = memory + plan.room_at;
  Progress& progress = *workspace.progress;
  const int row = blockIdx.y;

  // Start, while Rough may still be running. Collect waits for the hidden row's copy.
  ptx::LetNextKernelStart();
  const RowParams params = args.sample.params[row];
  const int pieces = args.head.width / kPieceColumns;
  for (int i = threadIdx.x; i < HiddenPieces(args.head.width); i += kThreads) {
    ptx::CopyPiece(ptx::SharedAddress(reinterpret_cast<uint4*>(&header + 1) + i),
                   args.hidden_row(row) + min(i, pieces - 1) * kPieceColumns, i < pieces);
  }
  static_cast<SearchRoom*>(room)->Clear();
  if (threadIdx.x == 0) {
    header.candidates.urgent = header.candidates.others = header.witnesses = 0;
    header.first_word = sampling::FirstWord(params);
  }
  Search search(args, workspace, params, *static_cast<SearchRoom*>(room));
  __syncthreads();
  ptx::WaitForLastKernel();

  // Search. If Rough did not run the bar is nonsense, but waiting to learn that would delay every
  // launch.
  const bool usable = threadIdx.x >= args.rows() || progress.factors[threadIdx.x].usable();
  const RowBounds bounds = {args.sums(row), progress.factors[row].base, workspace.short_bounds};
  const Bar bar = search.FindBar();
  if (__syncthreads_and(usable) == 0) {
    ptx::WaitForPieces<0>();
    if (threadIdx.x > 0 || blockIdx.x > 0) return;
    progress.FallBack();
    args.reports[row] = {.candidates = 0, .fell_back = 1};
    return;
  }
  const int most_checked = MostChecked(plan, bar);
  const int most_urgent = min(4 * most_checked, kMostCandidates);  // Finding them takes time too.
  search.Collect(bar, bounds, most_urgent, header.candidates);
  const int count = header.candidates.size();
  // A block with twice its share of the launch's limit need not wait to hear from the others.
  const bool scores = !header.candidates.Overflowed(most_urgent) &&
                      count <= static_cast<int>(2 * CandidateLimit(args.head) / gridDim.x);
  bool done = scores;
  // The last warp is the likeliest to have nothing to score.
  if (threadIdx.x == kThreads - 1 && count > 0) {
    done &= atomicAdd(&progress.candidates, count) + count <= CandidateLimit(args.head);
    if (!done) progress.FallBack();
  }

  // Score. With many candidates the urgent ones have the memory to themselves at first, so that a
  // wrong guess is found before much time is lost.
  const Scorer<kOperand> scorer(args, workspace, params, plan, bar, header,
                                static_cast<SliceRing*>(room));
  // For one thread of each block, after its first few. False if the guesses are not confirmed.
  const auto check_guesses = [&] {
    const Tally all =
        AddTo(progress.urgent_tallies[row], 0, atomicAdd(&header.witnesses, 0), false);
    if (all.blocks < gridDim.x || static_cast<int>(all.witnesses) >= bar.witnesses) return true;
    progress.FallBack();
    return false;
  };
  int begin = 0;
#pragma unroll 1  // So that the long code of Score appears once.
  for (bool urgent = count > plan.unhurried; scores; urgent = false) {
    const int checked = min(header.candidates.urgent, most_checked);
    const int first_few = RoundUp(max(checked, plan.unhurried / 2), kScoredAtOnce);
    const int end = urgent ? min(count, first_few) : count;
    done &= scorer.Score(begin, end);
    if (!urgent) break;
    begin = end;
    __syncthreads();
    // A block that is crowded with urgent ones should hold at least its share of the witnesses.
    if (header.candidates.urgent > end &&
        __syncthreads_or(header.witnesses * static_cast<int>(gridDim.x) < bar.witnesses) != 0) {
      if (threadIdx.x == 0) progress.FallBack();
      done = false;
      break;
    }
    if (threadIdx.x == kThreads - 1) done &= check_guesses();
    __syncwarp();
  }
  const bool gave_up = __syncthreads_and(done) == 0;
  // Other blocks may have many candidates, and need this one's word to stop early.
  if (threadIdx.x == kThreads - 1 && count <= plan.unhurried) check_guesses();

  // Give the verdict.
  DrawRoom& draw_room = *static_cast<DrawRoom*>(room);
  draw_room.Clear();
  if (threadIdx.x == 0) {
    if (workspace.short_bounds) workspace.listed_counts[BlockNumber()] = count;
    __threadfence();  // The row's last block will read this one's survivors.
    const Tally all = AddTo(progress.tallies[row], count, header.witnesses, gave_up);
    header.draws = false;
    if (all.blocks == gridDim.x) {
      __threadfence();
      const bool falls_back = all.gave_up > 0 || static_cast<int>(all.witnesses) < bar.witnesses;
      if (falls_back) progress.FallBack();
      args.reports[row] = {static_cast<int32_t>(all.candidates), falls_back ? 1 : 0};
      header.draws = !falls_back && WantsOnlyToken(params);
      if (!header.draws) progress.needs_sampler = 1;
    }
  }
  __syncthreads();
  if (!header.draws) return;

  // Draw.
  const int token = DrawSurvivor(workspace, row, params, header.first_word, draw_room);
  if (threadIdx.x > 0) return;
  if (token < 0) {
    progress.needs_sampler = 1;
  } else {
    args.sample.results[row].token = token;
    args.sample.results[row].status = RowStatus::kOk;
  }
}

// Follows Exact after short bounds, with the same grid. Should the sampler be needed without the
// GEMM, this gives it rows of f32: the candidates' sums, and -inf for tokens that cannot matter.
__global__ __launch_bounds__(kThreads) void Fill(const __grid_constant__ ScreenArgs args,
                                                 const __grid_constant__ Workspace workspace) {
  ptx::LetNextKernelStart();
  ptx::WaitForLastKernel();
  if (workspace.progress->needs_sampler == 0 || workspace.progress->needs_dense != 0) return;
  constexpr int kLanes = kSegmentTokens / 4;  // For a segment.
  float* sums = args.sums(blockIdx.y);
  for (int token = (threadIdx.x / kLanes * gridDim.x + blockIdx.x) * kSegmentTokens +
                   threadIdx.x % kLanes * 4;
       token < args.head.tokens; token += kThreads / kLanes * gridDim.x * kSegmentTokens) {
    *reinterpret_cast<float4*>(sums + token) = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
  }
  __syncthreads();
  for (int i = threadIdx.x; i < workspace.listed_counts[BlockNumber()]; i += kThreads) {
    const TokenSum listed = workspace.listed_sums[BlockNumber() * kMostCandidates + i];
    sums[listed.token] = listed.sum;
  }
}

auto KernelFor(DType dtype) {
  return dtype == DType::kF16 ? Exact<DType::kF16> : Exact<DType::kBF16>;
}

}  // namespace

cudaError_t LoadExact(const Gpu& gpu) {
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    if (const cudaError_t error = LoadKernel(KernelFor(dtype), gpu.shared_bytes)) return error;
  }
  return LoadKernel(Fill, 0);
}

cudaError_t LaunchExact(const ScreenArgs& args, const Workspace& workspace, const Gpu& gpu,
                        cudaStream_t stream) {
  Plan plan = {};
  plan.room_at = sizeof(Header) + HiddenPieces(args.head.width) * sizeof(uint4);
  plan.scorers = std::min<int>(kWarps, (gpu.shared_bytes - plan.room_at) / sizeof(SliceRing));
  const int bytes = plan.room_at + std::max({sizeof(SearchRoom), sizeof(DrawRoom),
                                             plan.scorers * sizeof(SliceRing)});
  // CUDA keeps 1 KiB of a multiprocessor's shared memory for each block.
  const int resident = std::min(kMostResident, (gpu.shared_bytes + 1024) / (bytes + 1024));
  const int fewest =
      std::max<int>(kFewestBlocks, DivideUp(args.head.format().segments(), kMostSegments));
  const int in_all = std::min(resident * gpu.multiprocessors, kMostListingBlocks);
  const int blocks = std::clamp(in_all / args.rows(), fewest, kMostBlocks);
  const Budget budget(args.head, args.rows(), workspace.bits, gpu.major);
  // By chance, some blocks have a few more than their share.
  plan.unhurried = budget.candidates() / (blocks * args.rows()) + kScoredAtOnce;
  plan.forced = !budget.Covers(args.rows());
  const EarlyLaunch launch(gpu, dim3(blocks, args.rows()), kThreads, bytes, stream);
  const cudaError_t error =
      cudaLaunchKernelEx(&launch.config, KernelFor(args.head.dtype), args, workspace, plan);
  if (error != cudaSuccess || !workspace.short_bounds) return error;
  const EarlyLaunch fill(gpu, dim3(blocks, args.rows()), kThreads, 0, stream);
  return cudaLaunchKernelEx(&fill.config, Fill, args, workspace);
}

}  // namespace warpline::kernels::screen
