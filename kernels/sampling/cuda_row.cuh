// One block's share of a row, and the passes over it.
//
// The first pass reads every token and keeps only the maximum of each segment of 32. Later passes
// use those maxima to skip what lies below a cut, so top-k reads little more than k segments again.
#ifndef WARPLINE_KERNELS_SAMPLING_CUDA_ROW_CUH_
#define WARPLINE_KERNELS_SAMPLING_CUDA_ROW_CUH_

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "kernels/sampling/cuda_editor.cuh"
#include "kernels/sampling/cuda_launch.h"
#include "kernels/sampling/cuda_team.cuh"
#include "kernels/sampling/report.h"

namespace warpline::kernels::sampling {

inline constexpr int kQuadsPerLane = kTile / 32 / 4;
inline constexpr int kSegmentsAbreast = kThreads / 8;

// The most tiles that a row spans: its start is moved back to a segment's boundary.
WARPLINE_SHARED constexpr int MaxTiles(int vocabulary) {
  return (vocabulary + kSegment - 2) / kTile + 1;
}

__device__ inline float MaxOrNan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// What the first pass finds, as Ordered values, which combine by integer maximum and minimum.
struct Range {
  static constexpr uint32_t kNegative = 0;

  __device__ Range OverWarp() const {
    return {__reduce_max_sync(kAllLanes, top), __reduce_min_sync(kAllLanes, bottom)};
  }

  uint32_t top;     // The largest value, or NaN.
  uint32_t bottom;  // The smallest maximum of a segment that has mass, or kNegative.
};

// A cut as the least value that passes it, which is quicker to test than a key.
class Bar {
 public:
  __device__ explicit Bar(Key cut)
      : until_(ValueOf(cut)), after_(ValueOf(cut + (Key{1} << 32))), position_(PositionOf(cut)) {}

  __device__ float At(uint32_t position) const { return position <= position_ ? until_ : after_; }

 private:
  float until_;
  float after_;
  uint32_t position_;
};

// How far a load takes the values of an edited row: to the head's bias, or through every step.
enum class Stage { kBiased, kFinal };

// Tokens are addressed by position: the token's id plus the few places that align segments with
// cache lines. Positions outside the row read as massless.
//
// With kEdited, every value is read through the head, the mask and the edits.
template <typename Element, bool kEdited>
class Row {
 public:
  static constexpr bool kIsEdited = kEdited;

  // `maxima` and `live` have room for this block's segments, in shared memory.
  __device__ Row(const SampleArgs& args, int64_t index, float* maxima, uint16_t* live,
                 const EditorMemory& editor_memory)
      : editor_(args, editor_memory),
        maxima_(maxima),
        live_(live),
        vocabulary_(args.vocabulary),
        massless_(Massless(args.kind)) {
    const Element* first = static_cast<const Element*>(args.input) + index * args.row_stride;
    lead_ = reinterpret_cast<uintptr_t>(first) / sizeof(Element) % kSegment;
    base_ = first - lead_;
    // Otherwise the compiler derives it afresh for each load.
    asm("" : "+l"(base_));
  }

  __device__ int vocabulary() const { return vocabulary_; }
  __device__ int tiles() const { return (lead_ + vocabulary_ + kTile - 1) / kTile; }
  __device__ int own_segments() const { return own_tiles() * 32; }
  __device__ int TokenOf(Key key) const { return PositionOf(key) - lead_; }
  __device__ Key KeyOfToken(int token) const { return MakeKey(At(token + lead_), token + lead_); }
  __device__ float maximum(int segment) const { return maxima_[segment]; }

  __device__ float At(int position) const {
    if constexpr (kEdited) {
      float values[1][4];
      LoadQuads({position & ~3}, values);
      return Choose<4>(position, [&](int i) { return values[0][i]; });
    }
    return Holds(position) ? static_cast<float>(__ldg(base_ + position)) : massless_;
  }

  // Starts fetching what Scan reads first, for use while the row's parameters are awaited.
  __device__ void Prefetch() const {
    const int position = SegmentStart(Thread());
    if (Holds(position)) asm volatile("prefetch.global.L2 [%0];" ::"l"(base_ + position));
  }

  // With kEdited, this comes before Scan. See Editor::Prepare.
  __device__ void PrepareEditor(bool use_edits) { editor_.Prepare(use_edits, lead_, tiles()); }

  // Tiles are dealt in turn, because a language model's likely tokens crowd the low ids.
  __device__ int SegmentStart(uint32_t segment) const {
    return (segment / 32 * Team::size() + Team::rank()) * kTile + segment % 32 * kSegment;
  }

  // Loads four tokens from each of `starts`, which are multiples of 4.
  template <Stage kStage = Stage::kFinal, int kCount>
  __device__ void LoadQuads(const int (&starts)[kCount], float (&values)[kCount][4]) const {
    const Element padding[4] = {massless_, massless_, massless_, massless_};
    const int end = lead_ + vocabulary_;
    const int split_head = lead_ % 4 != 0 ? lead_ & ~3 : -1;
    const int split_tail = end % 4 != 0 ? end & ~3 : -1;
    bool split = false;
    Quad quads[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      memcpy(&quads[i], padding, sizeof(Quad));
      if (Holds(starts[i], 4)) quads[i] = __ldg(reinterpret_cast<const Quad*>(base_ + starts[i]));
      split |= (starts[i] == split_head) | (starts[i] == split_tail);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) Unpack(quads[i], values[i]);
    if constexpr (kEdited) editor_.AddBias(starts, values);
    if (split) DropUnless(values, [&](int i, int j) { return Holds(starts[i] + j); });
    if constexpr (kEdited && kStage == Stage::kFinal) editor_.Finish(starts, values);
  }

  // The first pass. Returns what this warp found; the maxima are ready after a barrier.
  __device__ Range Scan() const {
    Range range = {0, ~0U};
    float min = INFINITY;
    float unedited_max = -INFINITY;
    for (int tile = Warp(); tile < own_tiles(); tile += kWarps) {
      float values[kQuadsPerLane][4];
      const int start = SegmentStart(tile * 32);
      uint32_t skipped = 0;  // A bit for each token of the tile's segment number Lane().
      if constexpr (kEdited) skipped = editor_.Banned(start + Lane() * kSegment, kSegment);
      LoadTile<Stage::kBiased>(start, values);
      if constexpr (kEdited) skipped |= editor_.ScanEdits(tile, start, base_, maxima_ + tile * 32);
      float max[kQuadsPerLane];
#pragma unroll
      for (int i = 0; i < kQuadsPerLane; ++i) {
        float* quad = values[i];
        max[i] = MaxOrNan(MaxOrNan(quad[0], quad[1]), MaxOrNan(quad[2], quad[3]));
        min = fminf(min, fminf(fminf(quad[0], quad[1]), fminf(quad[2], quad[3])));
        if constexpr (kEdited) {
          unedited_max = MaxOrNan(unedited_max, max[i]);
          const uint32_t bits =
              __shfl_sync(kAllLanes, skipped, 4 * i + Lane() / 8) >> Lane() % 8 * 4;
          max[i] = -INFINITY;
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            if ((bits >> j & 1) == 0) max[i] = fmaxf(max[i], quad[j]);
          }
        }
      }
      // Eight lanes share eight segments. At each step a lane gives half of them to its partner.
#pragma unroll
      for (int half = 4; half > 0; half /= 2) {
        const bool upper = (Lane() & half) != 0;
#pragma unroll
        for (int i = 0; i < half; ++i) {
          const float theirs = __shfl_xor_sync(kAllLanes, upper ? max[i] : max[i + half], half);
          max[i] = MaxOrNan(upper ? max[i + half] : max[i], theirs);
        }
      }
      float& maximum = maxima_[tile * 32 + Lane() % 8 * 4 + Lane() / 8];
      if constexpr (kEdited) max[0] = editor_.FinishMaximum(max[0], maximum);
      maximum = max[0];
      range.top = ::max(range.top, Ordered(max[0]));
      if (max[0] > massless_) range.bottom = ::min(range.bottom, Ordered(max[0]));
    }
    if constexpr (kEdited) {
      // NaN and +inf make the row bad even where they are banned.
      const float logit = editor_.ScaleAndCapOne(unedited_max);
      if (!(logit < INFINITY)) range.top = ::max(range.top, Ordered(logit));
    }
    if (min < massless_) range.bottom = Range::kNegative;
    return range.OverWarp();
  }

  // Lists the segments that may hold a key at or above `cut`, and returns how many. `size` is in
  // shared memory and starts at zero.
  __device__ int ListSegments(Key cut, int& size) const {
    const Bar bar(cut);
    const int start = SegmentStart(Thread());
    const int stride = kThreads * kSegment * Team::size();
    uint32_t bits = 0;
#pragma unroll 1
    for (int first = 0; first * kThreads < own_segments(); first += 4) {
#pragma unroll
      for (int i = first; i < first + 4; ++i) {
        const int segment = Thread() + i * kThreads;
        const bool reaches =
            maxima_[min(segment, own_segments() - 1)] >= bar.At(start + i * stride);
        bits |= (reaches & (segment < own_segments())) << i;
      }
    }
    Append(bits, size, [&](int slot, int i) {
      live_[slot] = static_cast<uint32_t>(start + i * stride) / kSegment;
    });
    __syncthreads();
    return size;
  }

  // Calls `visit(starts, values)` for the listed segments, with eight lanes to each and kDepth to a
  // lane at once. Quad i is at position starts[i]. Those past the end of the list are massless.
  template <int kDepth, typename Visit>
  __device__ void ForEachListed(int listed, Visit visit) const {
    for (int first = Thread() / 8; first < listed; first += kDepth * kSegmentsAbreast) {
      int starts[kDepth];
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        const int slot = first + i * kSegmentsAbreast;
        const int segment = slot < listed ? live_[slot] : kMaxVocabulary / kSegment + 1;
        starts[i] = segment * kSegment + Thread() % 8 * 4;
      }
      float values[kDepth][4];
      LoadQuads(starts, values);
      visit(starts, values);
    }
  }

  // Sends every block the mass at or above `cut` of each of this block's tiles.
  __device__ void SendTileMasses(const Team& team, const Weigher& weigher, Key cut) const {
    const Bar bar(cut);
    for (int tile = Warp(); tile < own_tiles(); tile += kWarps) {
      const int start = SegmentStart(tile * 32);
      uint64_t mass = 0;
      if (Reaches(tile, bar)) {
        float values[kQuadsPerLane][4];
        const float least = LoadTileFor(bar, start, values);
        mass = WarpSum(weigher.logits ? LaneMass<true>(values, least, weigher)
                                      : LaneMass<false>(values, least, weigher));
      }
      if (Lane() < Team::size()) team.Send(Lane(), team.inbox() + start / kTile, mass);
    }
  }

  // This thread's part of the totals at or above `cut`. kRaw promises a weigher with no options and
  // a cut that drops no weight, and leaves the count out.
  template <bool kRaw>
  __device__ Totals Sum(const Weigher& weigher, Key cut) const {
    const Bar bar(cut);
    Totals totals;
    // Backwards, since the tiles that were read last are the likeliest to be in a cache.
    for (int tile = own_tiles() - 1 - Warp(); tile >= 0; tile -= kWarps) {
      if (!Reaches(tile, bar)) continue;
      float values[kQuadsPerLane][4];
      float least = 0;
      if constexpr (kRaw) {
        LoadTile(SegmentStart(tile * 32), values);
      } else {
        least = LoadTileFor(bar, SegmentStart(tile * 32), values);
      }
      const auto add_all = [&](const Weigher& known) {
#pragma unroll
        for (const auto& quad : values) {
#pragma unroll
          for (const float value : quad) totals.Add(known, value, kRaw || value >= least);
        }
      };
      // This pass is bound by arithmetic, so each branch tells the compiler what is constant.
      Weigher known = weigher;
      if (kRaw) known.least = 1;
      if (weigher.logits) {
        known.logits = true;
        if (kRaw) known.boost = 1;
        add_all(known);
      } else {
        known.logits = false;
        add_all(known);
      }
    }
    if (kRaw) totals.count = 0;
    return totals;
  }

 private:
  using Quad = std::conditional_t<sizeof(Element) == 4, uint4, uint2>;

  __device__ int own_tiles() const {
    return Team::Share(tiles() + Team::size() - 1 - Team::rank());
  }

  // Whether any of the `count` positions from `position` on is in the row.
  __device__ bool Holds(int position, int count = 1) const {
    return static_cast<uint32_t>(position + count - 1 - lead_) <
           static_cast<uint32_t>(vocabulary_ + count - 1);
  }

  __device__ static void Unpack(Quad quad, float (&values)[4]) {
    Element elements[4];
    memcpy(elements, &quad, sizeof(quad));
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = static_cast<float>(elements[i]);
  }

  template <int kCount, typename Keep>
  __device__ void DropUnless(float (&values)[kCount][4], Keep keep) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) values[i][j] = keep(i, j) ? values[i][j] : massless_;
    }
  }

  // A lane's quad i is at start + 128 i + 4 lane.
  template <Stage kStage = Stage::kFinal>
  __device__ void LoadTile(int start, float (&values)[kQuadsPerLane][4]) const {
    const int mine = start + 4 * Lane();
    int starts[kQuadsPerLane];
#pragma unroll
    for (int i = 0; i < kQuadsPerLane; ++i) starts[i] = mine + 128 * i;
    if (Holds(start) && Holds(start + kTile - 1)) {
      const auto* quads = reinterpret_cast<const Quad*>(base_ + mine);
#pragma unroll
      for (int i = 0; i < kQuadsPerLane; ++i) Unpack(__ldg(quads + 32 * i), values[i]);
      if constexpr (kEdited) editor_.AddBias(starts, values);
    } else {
      LoadQuads<Stage::kBiased>(starts, values);
    }
    if constexpr (kEdited && kStage == Stage::kFinal) editor_.Finish(starts, values);
  }

  // Whether any token of one of this block's tiles may pass the bar. For a warp.
  __device__ bool Reaches(int tile, const Bar& bar) const {
    const int segment = tile * 32 + Lane();
    return __any_sync(kAllLanes,
                      maxima_[segment] >= bar.At(SegmentStart(tile * 32) + Lane() * kSegment));
  }

  // Loads a tile, and returns a value that exactly those of its tokens reach which pass the bar.
  __device__ float LoadTileFor(const Bar& bar, int start, float (&values)[kQuadsPerLane][4]) const {
    LoadTile(start, values);
    const float least = bar.At(start);
    if (least != bar.At(start + kTile - 1)) {
      DropUnless(values, [&](int i, int j) {
        return values[i][j] >= bar.At(start + 4 * Lane() + 128 * i + j);
      });
    }
    return least;
  }

  template <bool kLogits>
  __device__ static uint64_t LaneMass(const float (&values)[kQuadsPerLane][4], float least,
                                      const Weigher& weigher) {
    const auto sum = [&](auto weight_if) {
      uint64_t mass = 0;
#pragma unroll
      for (const auto& quad : values) {
#pragma unroll
        for (const float value : quad) mass += weight_if(value, value >= least);
      }
      return mass;
    };
    if (weigher.boost != 1 || weigher.least != 1) {
      return sum([&](float value, bool kept) {
        return weigher.Truncate(weigher.Scaled<kLogits>(value), kept);
      });
    }
    // This pass is bound by arithmetic, and most rows need neither the boost nor min-p.
    Weigher plain = weigher;
    plain.boost = 1;
    return sum([&](float value, bool kept) {
      const float scaled = plain.Scaled<kLogits>(value);
      return static_cast<uint64_t>(kept ? scaled : 0);
    });
  }

  Editor<Element> editor_;
  const Element* base_;
  float* maxima_;
  uint16_t* live_;  // The listed segments, by their number in the row.
  int lead_;
  int vocabulary_;
  float massless_;
};

}  // namespace warpline::kernels::sampling

#endif  // WARPLINE_KERNELS_SAMPLING_CUDA_ROW_CUH_
