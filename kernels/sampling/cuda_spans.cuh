// Sums a row's spans during the first pass, a warp to each, and adds them up in block 0.
#ifndef WARPLINE_KERNELS_SAMPLING_CUDA_SPANS_CUH_
#define WARPLINE_KERNELS_SAMPLING_CUDA_SPANS_CUH_

#include "kernels/sampling/cuda_cluster.cuh"
#include "kernels/sampling/cuda_reader.cuh"
#include "kernels/sampling/spans.h"

namespace warpline::kernels::sampling {

static_assert(kSpan == kTile && kSpanColumns == 32 * 4);

// For a warp. A lane's quad i is the span's tokens from 128 i + 4 lane on, and `lane_max` is the
// largest of the lane's values.
__device__ inline void SendSpan(const Team& team, SpanMessage* place, const TileValues& values,
                                float lane_max) {
  const uint32_t max = __reduce_max_sync(kAllLanes, Ordered(lane_max));
  SpanSums columns[4];
#pragma unroll
  for (const auto& quad : values) {
#pragma unroll
    for (int j = 0; j < 4; ++j) columns[j].Add(quad[j], FromOrdered(max));
  }
  SpanSums sums = (columns[0] + columns[1]) + (columns[2] + columns[3]);
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    sums = sums + SpanSums{__shfl_xor_sync(kAllLanes, sums.mass, distance),
                           __shfl_xor_sync(kAllLanes, sums.depth, distance)};
  }
  if (Lane() < SpanMessage::kWords) {
    team.Send(0, &place->max + Lane(), Lane() == 0 ? max : BitCast<uint64_t>(sums));
  }
}

// For a warp of block 0, once the `count` messages are there.
__device__ inline float MaxOfSpans(const SpanMessage* spans, int count) {
  uint32_t max = 0;
#pragma unroll 4
  for (int i = Lane(); i < count; i += 32) max = ::max(max, static_cast<uint32_t>(spans[i].max));
  return FromOrdered(__reduce_max_sync(kAllLanes, max));
}

// Likewise, but every warp of block 0 takes a share of the spans, and gets the totals of that.
__device__ inline Totals AddUpSpans(const SpanMessage* spans, int count, const Weigher& weigher) {
  Totals own;
#pragma unroll 1
  for (int i = Thread(); i < count; i += kThreads) {
    BitCast<SpanSums>(spans[i].sums).AddTo(own, weigher, FromOrdered(spans[i].max));
  }
  return {WarpSum(own.mass), WarpSum(own.depth)};
}

}  // namespace warpline::kernels::sampling

#endif  // WARPLINE_KERNELS_SAMPLING_CUDA_SPANS_CUH_
