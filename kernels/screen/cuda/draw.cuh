// Draws a row's token from its *survivors*: the candidates whose dense value reaches the bar. The
// sampler would draw the same one, but would read the whole row to find them.
#ifndef WARPLINE_KERNELS_SCREEN_CUDA_DRAW_CUH_
#define WARPLINE_KERNELS_SCREEN_CUDA_DRAW_CUH_

#include "kernels/sampling/cuda_few.cuh"
#include "kernels/screen/cuda/kth_largest.cuh"
#include "kernels/screen/cuda/launch.h"

namespace warpline::kernels::screen {

static_assert(kThreads == sampling::kThreads);

// Shared memory for DrawSurvivor.
struct DrawRoom {
  // By every thread, with a barrier to follow.
  __device__ void Clear() {
    histograms.Clear();
    if (threadIdx.x == 0) best = kept_count = 0;
  }

  Histograms histograms;
  uint32_t best;
  int kept_count;
  sampling::Key kept[2 * sampling::kFew];  // FewTokens reads past those that count.
  uint64_t few_tokens[2 * sampling::kFew];
};

// By every thread of a block, after all the row's survivors have been written. Thread 0 gets the
// token, or -1 if the row is bad or keeps too many tokens, and so is left to the sampler.
__device__ inline int DrawSurvivor(const Workspace& workspace, int row, const RowParams& params,
                                   uint64_t first_word, DrawRoom& room) {
  constexpr int kEach = kMostSurvivors / kThreads;
  const int count = __ldcg(workspace.progress->survivor_counts + row);
  sampling::Key keys[kEach];
  uint32_t values[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    // Waiting for the count before loading would take another trip to memory.
    const int index = i * kThreads + threadIdx.x;
    keys[i] = __ldcg(workspace.survivors + row * kMostSurvivors + index);
    if (index >= count) keys[i] = 0;
    values[i] = keys[i] >> 32;
  }
  RaiseToLargest(room.best, values);
  __syncthreads();
  const float best = sampling::FromOrdered(room.best);
  if (count == 0 || count > kMostSurvivors || !(best < INFINITY)) return -1;

  const sampling::Key floor =
      sampling::Floor(InputKind::kLogits, params.temperature, params.min_p).Under(best);
  const int top_k = sampling::EffectiveTopK(params);
  const int k = top_k == 0 ? count : min(top_k, count);
  sampling::Key cut = floor;
  if (count > sampling::kFew && k < count) {
    cut = max(cut, sampling::Key{KthLargest(values, k, room.histograms)} << 32);
  }
  for (const sampling::Key key : keys) {
    if (key < cut) continue;
    const int slot = atomicAdd(&room.kept_count, 1);
    if (slot < sampling::kFew) room.kept[slot] = key;
  }
  __syncthreads();
  if (room.kept_count > sampling::kFew) return -1;
  const sampling::Weigher weigher(InputKind::kLogits, best, params.temperature, params.min_p);
  sampling::FewTokens tokens(room.kept, room.kept_count, k, weigher, room.few_tokens);
  if (threadIdx.x >= kWarpSize) return -1;
  return sampling::PositionOf(sampling::Draw(tokens, floor, params, first_word));
}

}  // namespace warpline::kernels::screen

#endif  // WARPLINE_KERNELS_SCREEN_CUDA_DRAW_CUH_
