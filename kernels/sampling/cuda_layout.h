// What the host and the sampler's kernels agree on: sizes, and where a launch keeps its arrays.
#ifndef WARPLINE_KERNELS_SAMPLING_CUDA_LAYOUT_H_
#define WARPLINE_KERNELS_SAMPLING_CUDA_LAYOUT_H_

#include <algorithm>
#include <cstdint>

#include "kernels/shared.h"

namespace warpline::kernels::sampling {

inline constexpr int kThreads = 256;

// A row is dealt to its blocks in tiles. The first pass keeps the maximum of each segment.
inline constexpr int32_t kTile = 1024;
inline constexpr int kSegment = 32;

inline constexpr int32_t kMaxClusterBlocks = 16;
inline constexpr int32_t kMaxScouts = 32;
inline constexpr int32_t kMaxTilesPerBlock = 160;  // Where there are clusters.
inline constexpr int32_t kMaxCandidates = 8192;

// The most tiles that a row spans: its start is moved back to a segment's boundary.
WARPLINE_SHARED constexpr int MaxTiles(int vocabulary) {
  return (vocabulary + kSegment - 2) / kTile + 1;
}

// The first k tokens are estimated from the maxima of this many groups of tokens.
inline constexpr int kGroups = 512;

// Above this k nearly every group would hold one of them, so a group shrinks to a segment.
inline constexpr int32_t kLargestKForWholeGroups = 1024;

// Whether nearly every segment would hold one too, so that a group should be four tokens.
WARPLINE_SHARED bool WantsQuadGroups(int32_t k, int32_t vocabulary) {
  return k > kLargestKForWholeGroups && 14 * k > vocabulary;
}

// A Spread pools up to so many keys, and may read 7 words past them.
inline constexpr int kMostPooled = kThreads;

// A block remembers the results of a row's first so many edits. It works the others out again.
inline constexpr int kRememberedEdits = 2048;

struct alignas(8) SegmentEdits {
  uint32_t marks;  // A bit for each token that has an edit.
  uint32_t first;  // The first of those edits, among the row's.
};

// What block 0 is sent about a span.
struct alignas(16) SpanMessage {
  static constexpr int kWords = 2;

  uint64_t max;   // Ordered.
  uint64_t sums;  // SpanSums.
};

// Where the arrays of a block's dynamic shared memory start, in bytes. The candidates are first.
struct Layout {
  int shared_bytes() const { return in_workspace ? spans : end; }

  // What a relay's scouts hand over: the spans and the maxima.
  WARPLINE_SHARED int handover_bytes() const { return edits - spans; }

  int candidates;
  int inbox_words;
  bool in_workspace;  // Whether the arrays from `spans` on are there instead.
  int inboxes;
  int remembered;
  int spans;
  int maxima;
  int edits;
  int live;
  int end;
};

// A kernel does all of a row's work, or one of the two legs of a relay.
enum class Leg : int32_t { kWhole, kScout, kFinish };

// A row's share of the workspace starts with a word from each scout. The handover follows.
inline constexpr int kHandoverStart = kMaxScouts * sizeof(uint64_t);

struct Relay {
  Leg leg = Leg::kWhole;
  int scouts = 0;
  char* workspace = nullptr;
  int row_bytes = 0;  // Of each row's share.
  int arrays = 0;     // Where in that share the arrays of Layout::in_workspace start.
};

// The bytes in which a launch's rows have their masks, or their edits. See cuda_hints.cuh.
struct Hint {
  // Nothing if `first` is negative.
  template <typename T>
  void Include(const T* array, int64_t first, int64_t count) {
    if (first < 0 || count == 0) return;
    begin = std::min(begin, reinterpret_cast<uintptr_t>(array + first));
    end = std::max(end, reinterpret_cast<uintptr_t>(array + first + count));
  }

  void ShareAmong(int64_t blocks) { share = begin < end ? (end - begin - 1) / blocks + 1 : 0; }

  uintptr_t begin = UINTPTR_MAX;
  uintptr_t end = 0;
  uint64_t share = 0;
};

}  // namespace warpline::kernels::sampling

#endif  // WARPLINE_KERNELS_SAMPLING_CUDA_LAYOUT_H_
