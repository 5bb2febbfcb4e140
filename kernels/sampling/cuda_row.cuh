// One block's share of a row, and the passes over it.
//
// The first pass reads every token and keeps only the maximum of each segment of 32. Later passes
// use those maxima to skip what lies below a cut, so top-k reads little more than k segments again.
#ifndef WARPLINE_KERNELS_SAMPLING_CUDA_ROW_CUH_
#define WARPLINE_KERNELS_SAMPLING_CUDA_ROW_CUH_

#include "kernels/sampling/cuda_cluster.cuh"
#include "kernels/sampling/cuda_hints.cuh"
#include "kernels/sampling/cuda_reader.cuh"
#include "kernels/sampling/cuda_spans.cuh"
#include "kernels/sampling/report.h"

namespace warpline::kernels::sampling {

inline constexpr int kSegmentsAbreast = kThreads / 8;

__device__ inline float MaxOrNan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Whether a kernel's first pass sums a row's spans: never, as the row's Survey says, or always, for
// raw log-probabilities.
enum class Spans { kNever, kIfAsked, kRaw };

// What the first pass finds, as Ordered values, which combine by integer maximum and minimum.
struct Range {
  static constexpr uint32_t kNegative = 0;

  __device__ Range OverWarp() const {
    return {__reduce_max_sync(kAllLanes, top), __reduce_min_sync(kAllLanes, bottom)};
  }

  uint32_t top;     // The largest value, or NaN.
  uint32_t bottom;  // The smallest maximum of a segment that has mass, or kNegative.
};

// A tile's mass leaves the bits of a word from this one up free, for a count of its tokens.
inline constexpr int kCountShift = 52;
static_assert((uint64_t{kTile} << kWeightBits) < uint64_t{1} << kCountShift);

// The weights of some keys, and 0 for those below `cut`.
template <size_t kCount>
__device__ std::array<uint64_t, kCount> WeightsOf(const Key (&keys)[kCount],
                                                  const float (&values)[kCount],
                                                  const Weigher& weigher, Key cut) {
  float scaled[kCount];
  // One branch for all, so that their arithmetic overlaps.
  if (weigher.logits) {
    for (int i = 0; i < kCount; ++i) scaled[i] = weigher.Scaled<true>(values[i]);
  } else {
    for (int i = 0; i < kCount; ++i) scaled[i] = weigher.Scaled<false>(values[i]);
  }
  std::array<uint64_t, kCount> weights;
  for (int i = 0; i < kCount; ++i) weights[i] = weigher.Truncate(scaled[i], keys[i] >= cut);
  return weights;
}

template <size_t kCount>
__device__ auto WeightsOf(const Key (&keys)[kCount], const Weigher& weigher, Key cut) {
  float values[kCount];
  for (int i = 0; i < kCount; ++i) values[i] = ValueOf(keys[i]);
  return WeightsOf(keys, values, weigher, cut);
}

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

template <typename Element, bool kEdited>
class Row : public RowReader<Element, kEdited> {
  using Reader = RowReader<Element, kEdited>;

 public:
  using Reader::own_segments, Reader::own_tiles, Reader::SegmentStart;

  // `maxima` and `live` have room for this block's segments.
  __device__ Row(const SampleArgs& args, int64_t index, float* maxima, uint16_t* live,
                 const EditorMemory& editor_memory)
      : Reader(args, index, editor_memory), maxima_(maxima), live_(live) {}

  __device__ float maximum(int segment) const { return maxima_[segment]; }

  // Starts fetching what Scan reads first, for use while the row's parameters are awaited.
  __device__ void PrefetchStart() const {
    const int position = SegmentStart(Thread());
    if (Reader::Holds(position)) Prefetch(base_ + position);
  }

  // With kEdited, these two come before Scan. See Editor.
  __device__ void ClearEditor() const { editor_.Clear(maxima_, own_segments()); }
  __device__ void ConfigureEditor(bool use_edits) { editor_.Configure(use_edits); }

  // The first pass. Returns what this warp found; the maxima are ready after a barrier. With
  // `sums_spans`, it sends the row's spans to `spans`. Without `reads`, it only works out the
  // edits. With kLoadsAhead, a warp loads its next tile before it looks at one, which takes more
  // registers.
  template <Spans kSpans, bool kLoadsAhead>
  __device__ Range Scan(bool reads, bool sums_spans, const Team& team, SpanMessage* spans) const {
    constexpr bool kMayBeProbs = kSpans != Spans::kRaw && !kEdited;
    Range range = {0, ~0U};
    float min = INFINITY;
    float unedited_max = -INFINITY;
    TileValues ahead;
    uint2 mask_ahead = {};
    const auto load = [&](int tile) {
      const int start = SegmentStart(tile * 32);
      if constexpr (kEdited) mask_ahead = editor_.LoadMask(start + Lane() * kSegment, kSegment);
      Reader::template LoadTile<Stage::kBiased>(start, ahead);
    };
    // A warp's only tile is loaded while the edits are worked out. More would get in their way.
    const bool loads_first = kLoadsAhead || (kEdited && own_tiles() <= kWarps);
    if (loads_first && reads) load(Warp());
    if constexpr (kEdited) editor_.Prepare(base_, maxima_);
    if (!reads) return range;
    for (int tile = Warp(); tile < own_tiles(); tile += kWarps) {
      if (!loads_first) load(tile);
      TileValues values;
      memcpy(values, ahead, sizeof(values));
      const int start = SegmentStart(tile * 32);
      uint32_t skipped = 0;  // A bit for each token of the tile's segment number Lane().
      if constexpr (kEdited) {
        skipped = editor_.Banned(start, mask_ahead) | editor_.Marks(tile * 32 + Lane());
      }
      if (kLoadsAhead && tile + kWarps < own_tiles()) load(tile + kWarps);
      float lane_max = -INFINITY;
      float max[kQuadsPerLane];
#pragma unroll
      for (int i = 0; i < kQuadsPerLane; ++i) {
        float* quad = values[i];
        max[i] = MaxOrNan(MaxOrNan(quad[0], quad[1]), MaxOrNan(quad[2], quad[3]));
        if (kMayBeProbs) min = fminf(min, fminf(fminf(quad[0], quad[1]), fminf(quad[2], quad[3])));
        lane_max = MaxOrNan(lane_max, max[i]);
        if constexpr (kEdited) {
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
      unedited_max = MaxOrNan(unedited_max, lane_max);
      if (sums_spans) SumSpan(team, spans, start, values, lane_max);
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
    const int stride = kThreads * kSegment * Team::size();
    // A round has a bit for each of a thread's segments. Blocks that can form a cluster need one.
    constexpr int kRound = 32 * kThreads;
    static_assert(kMaxTilesPerBlock * 32 <= kRound);
    int done = 0;
    do {
      const int start = SegmentStart(done + Thread());
      const int count = kHasClusters ? own_segments() : min(own_segments() - done, kRound);
      uint32_t bits = 0;
#pragma unroll 1
      for (int first = 0; first * kThreads < count; first += 4) {
#pragma unroll
        for (int i = first; i < first + 4; ++i) {
          const int segment = Thread() + i * kThreads;
          const bool reaches =
              maxima_[done + min(segment, count - 1)] >= bar.At(start + i * stride);
          bits |= (reaches & (segment < count)) << i;
        }
      }
      Append(bits, size, [&](int slot, int i) {
        live_[slot] = static_cast<uint32_t>(start + i * stride) / kSegment;
      });
      done += kRound;
    } while (!kHasClusters && done < own_segments());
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
      Reader::template LoadQuads<Stage::kOwn>(starts, values);
      visit(starts, values);
    }
  }

  // Sends every block the mass at or above `cut` of each of this block's tiles. With kCounts,
  // the word also has how many tokens those are.
  template <bool kCounts = false>
  __device__ void SendTileMasses(const Team& team, const Weigher& weigher, Key cut) const {
    const Bar bar(cut);
    for (int tile = Warp(); tile < own_tiles(); tile += kWarps) {
      const int start = SegmentStart(tile * 32);
      uint64_t mass = 0;
      if (Reaching(tile, bar) != 0) {
        TileValues values;
        const float least = LoadTileFor(bar, start, values);
        mass = weigher.logits ? LaneMass<true>(values, least, weigher)
                              : LaneMass<false>(values, least, weigher);
        if constexpr (kCounts) {
          uint32_t count = 0;
#pragma unroll
          for (int i = 0; i < 4 * kQuadsPerLane; ++i) count += values[i / 4][i % 4] >= least;
          mass += uint64_t{count} << kCountShift;
        }
        mass = WarpSum(mass);
      }
      SendTileMass(team, tile, mass);
    }
  }

  // Puts the positions of the tokens at or above `cut` in `list`, each tile's together. `size` is
  // in shared memory and starts at zero. If it ends above `capacity`, some are missing. This takes
  // the place of a list of segments.
  __device__ void ListByTile(Key cut, uint64_t* list, int capacity, int& size) const {
    const Bar bar(cut);
    // Backwards, since the tiles that were read last are the likeliest to be in a cache.
    for (int tile = own_tiles() - 1 - Warp(); tile >= 0; tile -= kWarps) {
      const int start = SegmentStart(tile * 32);
      TileValues values;
      // Choosing segments takes time, which pays only where the row has left the caches.
      const uint32_t wanted = own_tiles() > 32 ? Reaching(tile, bar) : kAllLanes;
      // Adding this sets the sign only of a value that is too low, even if that is -0.
      const float offset = 0 - LoadTileFor(bar, start, values, wanted);
      uint32_t halves[2] = {};
#pragma unroll
      for (int i = 4 * kQuadsPerLane - 1; i >= 0; --i) {
        const auto sum = BitCast<uint32_t>(values[i / 4][i % 4] + offset);
        halves[i / 16] = __funnelshift_l(sum, halves[i / 16], 1);
      }
      uint32_t bits = ~(halves[1] << 16 | halves[0]);
      const int count = WarpSum(static_cast<uint32_t>(__popc(bits)));
      int first = Lane() == 0 ? atomicAdd(&size + threadIdx.y, count) : 0;
      const int before = WarpPrefix(__popc(bits));
      first = __shfl_sync(kAllLanes, first, 0);
      if (first + count > capacity) continue;
      if (Lane() < 2) live_[2 * tile + Lane()] = first + Lane() * count;
      for (uint64_t* next = list + first + before; bits != 0; bits &= bits - 1) {
        const uint32_t i = __popc(~bits & (bits - 1));
        *reinterpret_cast<uint32_t*>(next++) = start + 4 * Lane() + i / 4 * 128 + i % 4;
      }
    }
  }

  // Where a tile's tokens start and end in that list.
  __device__ ushort2 ListedOf(int tile) const { return reinterpret_cast<ushort2*>(live_)[tile]; }

  // Sends every block the mass of one of this block's tiles. For a warp.
  __device__ static void SendTileMass(const Team& team, int tile, uint64_t mass) {
    uint64_t* place = team.inbox() + SegmentStart(tile * 32) / kTile;
    if (Lane() < Team::size()) team.Send(Lane(), place, mass);
  }

  // This thread's part of the totals at or above `cut`.
  __device__ Totals Sum(const Weigher& weigher, Key cut) const {
    const Bar bar(cut);
    Totals totals;
    // Backwards, since the tiles that were read last are the likeliest to be in a cache.
    for (int tile = own_tiles() - 1 - Warp(); tile >= 0; tile -= kWarps) {
      if (Reaching(tile, bar) == 0) continue;
      TileValues values;
      const float least = LoadTileFor(bar, SegmentStart(tile * 32), values);
      const auto add_all = [&](const Weigher& known) {
#pragma unroll
        for (const auto& quad : values) {
#pragma unroll
          for (const float value : quad) totals.Add(known, value, value >= least);
        }
      };
      // This pass is bound by arithmetic, so each branch tells the compiler what is constant.
      Weigher known = weigher;
      if (kEdited || weigher.logits) {
        known.logits = true;
        add_all(known);
      } else {
        known.logits = false;
        add_all(known);
      }
    }
    return totals;
  }

 private:
  using Reader::base_, Reader::editor_, Reader::lead_, Reader::massless_;

  // Sends the span from token `start` on, given the tile from position `start` on. For a warp.
  __device__ void SumSpan(const Team& team, SpanMessage* spans, int start, TileValues& values,
                          float lane_max) const {
    // Spans do not depend on where the row lies in memory, so they may be shifted against tiles.
    if (lead_ != 0) {
      Reader::LoadTokens(start, values);
      lane_max = -INFINITY;
#pragma unroll
      for (int i = 0; i < 4 * kQuadsPerLane; ++i) lane_max = fmaxf(lane_max, values[i / 4][i % 4]);
    }
    if constexpr (kEdited) {
      editor_.ScaleAndCapAll(values);
      lane_max = editor_.ScaleAndCapOne(lane_max);
    }
    SendSpan(team, spans + start / kTile, values, lane_max);
  }

  // A bit for each segment of one of this block's tiles that may pass the bar. For a warp.
  __device__ uint32_t Reaching(int tile, const Bar& bar) const {
    const int segment = tile * 32 + Lane();
    return __ballot_sync(kAllLanes,
                         maxima_[segment] >= bar.At(SegmentStart(tile * 32) + Lane() * kSegment));
  }

  // Loads a tile, and returns a value that exactly those of its tokens reach which pass the bar.
  __device__ float LoadTileFor(const Bar& bar, int start, TileValues& values,
                               uint32_t wanted = kAllLanes) const {
    Reader::LoadTile(start, values, wanted);
    const float least = bar.At(start);
    if (least != bar.At(start + kTile - 1)) {
      Reader::DropUnless(values, [&](int i, int j) {
        return values[i][j] >= bar.At(start + 4 * Lane() + 128 * i + j);
      });
    }
    return least;
  }

  template <bool kLogits>
  __device__ static uint64_t LaneMass(const TileValues& values, float least,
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

  float* maxima_;
  uint16_t* live_;  // The listed segments, by their number in the row.
};

}  // namespace warpline::kernels::sampling

#endif  // WARPLINE_KERNELS_SAMPLING_CUDA_ROW_CUH_
