// How a row's blocks share its first pass on a GPU without clusters. In one launch, *scouts* each
// read some of its tiles, and leave what they found in the workspace. In the next, one block for
// each row takes that over and does the rest. No block waits for another, so none can deadlock.
#ifndef WARPLINE_KERNELS_SAMPLING_CUDA_RELAY_CUH_
#define WARPLINE_KERNELS_SAMPLING_CUDA_RELAY_CUH_

#include "kernels/sampling/cuda_cluster.cuh"
#include "kernels/sampling/cuda_layout.h"
#include "kernels/sampling/cuda_row.cuh"

namespace warpline::kernels::sampling {

__device__ inline Leg LegOf(const Relay& relay) { return kHasClusters ? Leg::kWhole : relay.leg; }

__device__ inline char* ShareOfWorkspace(const Relay& relay) {
  return relay.workspace + Deal::row() * relay.row_bytes;
}

// What the offsets of a layout's arrays count from, for those from `spans` on.
__device__ inline char* BaseOfArrays(const Layout& layout, const Relay& relay, char* shared) {
  // Where a cluster can make room instead, the compiler should know that they are in shared memory.
  if (kHasClusters || !layout.in_workspace) return shared;
  return ShareOfWorkspace(relay) + relay.arrays - layout.spans;
}

// For a scout, a barrier after its pass. `range` is the whole block's, and `spans` may be null.
template <typename RowType>
__device__ void HandOver(const Relay& relay, const Layout& layout, const RowType& row, Range range,
                         const SpanMessage* spans) {
  char* const share = ShareOfWorkspace(relay);
  if (Thread() == 0) reinterpret_cast<uint64_t*>(share)[Deal::rank()] = BitCast<uint64_t>(range);
  auto* all_spans = reinterpret_cast<SpanMessage*>(share + kHandoverStart);
  auto* maxima = reinterpret_cast<float*>(share + kHandoverStart + layout.maxima - layout.spans);
#pragma unroll 1
  for (int segment = Thread(); segment < row.own_segments(); segment += kThreads) {
    const uint32_t start = row.SegmentStart(segment);
    maxima[start / kSegment] = row.maximum(segment);
    if (spans != nullptr && Lane() == 0) all_spans[start / kTile] = spans[start / kTile];
  }
}

// Copies the scouts' spans and maxima to `spans` and on, and returns the row's range.
__device__ inline Range TakeOver(const Relay& relay, const Layout& layout, SpanMessage* spans) {
  const char* const share = ShareOfWorkspace(relay);
  const uint2 range = __ldcg(reinterpret_cast<const uint2*>(share) + (Lane() & (relay.scouts - 1)));
  const auto* from = reinterpret_cast<const uint4*>(share + kHandoverStart);
  const int count = layout.handover_bytes() / sizeof(uint4);
  constexpr int kAtOnce = 6;
#pragma unroll 1
  for (int first = Thread(); first < count; first += kAtOnce * kThreads) {
    uint4 pieces[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      pieces[i] = __ldcg(from + min(first + i * kThreads, count - 1));
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * kThreads < count)
        reinterpret_cast<uint4*>(spans)[first + i * kThreads] = pieces[i];
    }
  }
  return BitCast<Range>(range).OverWarp();
}

}  // namespace warpline::kernels::sampling

#endif  // WARPLINE_KERNELS_SAMPLING_CUDA_RELAY_CUH_
