// How a block of Exact finds its candidates. Several blocks share a row. Each works out the bar for
// itself, which is quicker than being told, and then looks after every n-th segment: likely tokens
// tend to be neighbours.
#ifndef WARPLINE_KERNELS_SCREEN_CUDA_SEARCH_CUH_
#define WARPLINE_KERNELS_SCREEN_CUDA_SEARCH_CUH_

#include "kernels/screen/bar.h"
#include "kernels/screen/cuda/bounds.cuh"
#include "kernels/screen/cuda/kth_largest.cuh"
#include "kernels/screen/cuda/launch.h"
#include "kernels/screen/cuda/ptx.cuh"

namespace warpline::kernels::screen {

inline constexpr int kMostSegments = 4096;  // Of a block.

// A block's candidates, in shared memory. Those from segments whose guesses may have set the bar
// are *urgent*, and come first: they grow backwards from the start of a circle, the rest forwards.
struct Candidates {
  // Returns whether it fitted. Once Overflowed(), the contents mean nothing.
  __device__ bool Add(const Candidate& candidate, bool is_urgent, int most_urgent) {
    const int slot = atomicAdd(is_urgent ? &urgent : &others, 1);
    if (slot >= (is_urgent ? most_urgent : kMostCandidates)) return false;
    // The two ends can meet, and then two threads write one place.
    atomicExch(circle + (is_urgent ? kMostCandidates - 1 - slot : slot),
               BitCast<unsigned long long>(candidate));
    return true;
  }

  __device__ int size() const { return urgent + others; }
  __device__ bool Overflowed(int most_urgent) const {
    return size() > kMostCandidates || urgent > most_urgent;
  }
  __device__ Candidate operator[](int index) const {
    return BitCast<Candidate>(circle[static_cast<uint32_t>(index - urgent) % kMostCandidates]);
  }

  unsigned long long circle[kMostCandidates];
  int urgent;
  int others;
};

// Shared memory that a block needs only until it has its candidates.
struct SearchRoom {
  // By every thread, with a barrier to follow.
  __device__ void Clear() {
    histograms.Clear();
    if (threadIdx.x == 0) best_guess = live_count = 0;
  }

  Histograms histograms;
  uint32_t best_guess;
  int live_count;
  // The workspace's words for the block's segments.
  float uppers[kMostSegments];
  uint32_t plain[kMostSegments];
  uint16_t live[kMostSegments];  // Indices of those that may hold a candidate.
};

// blockIdx.y is the row. Every thread of the block makes each call.
class Search {
 public:
  __device__ Search(const ScreenArgs& args, const Workspace& workspace, const RowParams& params,
                    SearchRoom& room)
      : args_(args),
        workspace_(workspace),
        params_(params),
        options_(args, params),
        room_(room),
        segments_(args.head.format().segments()),
        own_segments_((segments_ - blockIdx.x + gridDim.x - 1) / gridDim.x) {}

  // Also starts copying what Collect needs to know about the block's segments.
  __device__ Bar FindBar() {
    uint32_t guesses[kGroups / kThreads];
#pragma unroll
    for (int i = 0; i < kGroups / kThreads; ++i)
      guesses[i] = GroupGuess(i * kThreads + threadIdx.x);
    // Copies need no registers, so any number are under way at once.
#pragma unroll 1
    for (int i = threadIdx.x; i < own_segments_; i += kThreads) {
      const int at = row() * segments_ + Segment(i);
      ptx::CopyWord(ptx::SharedAddress(room_.uppers + i), workspace_.segment_uppers + at);
      if (!HasMaskOrEdits(params_)) continue;
      ptx::CopyWord(ptx::SharedAddress(room_.plain + i), workspace_.plain + at);
    }
    ptx::CommitPieces();
    RaiseToLargest(room_.best_guess, guesses);
    const int k = ScreenedTopK(params_);
    if (k <= 1) __syncthreads();
    const uint32_t kth = k <= 1 ? room_.best_guess : KthLargest(guesses, k, room_.histograms);
    return options_.ChooseBar(sampling::FromOrdered(room_.best_guess), sampling::FromOrdered(kth));
  }

  // Adds to `found`, and may stop once that overflows. It ends with a barrier.
  __device__ void Collect(const Bar& bar, const RowBounds& bounds, int most_urgent,
                          Candidates& found) {
    ptx::WaitForPieces<0>();
#pragma unroll 1
    for (int i = threadIdx.x; i < own_segments_; i += kThreads) {
      if (!bar.Passes(options_.Value(room_.uppers[i], Plain(i) != 0))) continue;
      room_.live[atomicAdd(&room_.live_count, 1)] = i;
    }
    __syncthreads();
    CollectFromSegments(bar, bounds, most_urgent, found);
#pragma unroll 1
    for (int i = threadIdx.x; i < params_.edit_count; i += kThreads) {
      const TokenEdit edit = options_.edit(i);
      if (edit.token / kSegmentTokens % gridDim.x != blockIdx.x) continue;
      if (bar.Passes(options_.EditedValue(bounds.Of(edit.token), edit))) {
        found.Add({edit.token, i}, /*is_urgent=*/false, most_urgent);
      }
    }
    __syncthreads();
  }

 private:
  __device__ static int row() { return blockIdx.y; }
  __device__ static int Segment(int index) { return blockIdx.x + index * gridDim.x; }

  __device__ uint32_t GroupGuess(int group) const {
    return workspace_.group_guesses[row() * kGroups + group];
  }

  __device__ uint32_t Plain(int index) const {
    return HasMaskOrEdits(params_) ? room_.plain[index] : ~0U;
  }

  // Eight lanes take a segment, and have two on their way from memory.
  __device__ void CollectFromSegments(const Bar& bar, const RowBounds& bounds, int most_urgent,
                                      Candidates& found) {
    constexpr int kAtOnce = 2;  // What follows the loads relies on this.
    constexpr int kAbreast = kThreads / 8;
    const int count = room_.live_count;
    const int tokens = args_.head.tokens;
    const int offset = threadIdx.x % 8 * 4;
    bool fits = true;
    for (int first = threadIdx.x / 8; first < count && fits; first += kAtOnce * kAbreast) {
      int starts[kAtOnce];
      uint4 stored[kAtOnce] = {};
      FourFloats biases[kAtOnce] = {};
      uint32_t plain[kAtOnce];
      uint32_t guesses[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int index = room_.live[min(first + i * kAbreast, count - 1)];
        starts[i] =
            first + i * kAbreast < count ? Segment(index) * kSegmentTokens + offset : tokens;
        plain[i] = Plain(index) >> offset;
        guesses[i] = GroupGuess(Segment(index) % kGroups);
        if (starts[i] >= tokens) continue;
        stored[i] = bounds.Fetch(starts[i]);
        const float* bias = args_.sample.head.bias;
        if (bias != nullptr) biases[i] = LoadFour(bias + starts[i]);
      }
      const FourFloats sums[] = {bounds.Widen(stored[0]), bounds.Widen(stored[1])};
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
        const float guess = sampling::FromOrdered(i < 4 ? guesses[0] : guesses[1]);
        fits = found.Add({(i < 4 ? starts[0] : starts[1]) + i % 4,
                          is_plain ? Candidate::kPlain : Candidate::kNotPlain},
                         /*is_urgent=*/options_.Value(guess, /*plain=*/true) >= bar.witnessed,
                         most_urgent);
      }
    }
  }

  const ScreenArgs& args_;
  const Workspace& workspace_;
  const RowParams& params_;
  const RowOptions options_;
  SearchRoom& room_;
  const int segments_;
  const int own_segments_;
};

}  // namespace warpline::kernels::screen

#endif  // WARPLINE_KERNELS_SCREEN_CUDA_SEARCH_CUH_
