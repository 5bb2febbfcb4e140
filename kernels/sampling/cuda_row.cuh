// One block's share of a row, and the passes over it.
//
// The first pass reads every token and keeps only the maximum of each segment of 32. Later passes
// use those maxima to skip what lies below a cut, so top-k reads little more than k segments again.
#ifndef WARPLINE_KERNELS_SAMPLING_CUDA_ROW_CUH_
#define WARPLINE_KERNELS_SAMPLING_CUDA_ROW_CUH_

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "kernels/sampling/cuda_launch.h"
#include "kernels/sampling/cuda_team.cuh"
#include "kernels/sampling/draw.h"

namespace warpline::kernels::sampling {

inline constexpr int kSegment = 32;
inline constexpr int kQuadsPerLane = kTile / 32 / 4;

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

// Tokens are addressed by position: the token's id plus the few places that align segments with
// cache lines. Positions outside the row read as massless.
template <typename Element>
class Row {
 public:
  // `maxima` and `live` have room for this block's segments, in shared memory.
  __device__ Row(const SampleArgs& args, int64_t index, float* maxima, uint16_t* live)
      : maxima_(maxima), live_(live), vocabulary_(args.vocabulary), massless_(Massless(args.kind)) {
    const Element* first = static_cast<const Element*>(args.input) + index * args.row_stride;
    lead_ = reinterpret_cast<uintptr_t>(first) / sizeof(Element) % kSegment;
    base_ = first - lead_;
    ragged_ = (lead_ | vocabulary_) % 4 != 0;
  }

  __device__ int vocabulary() const { return vocabulary_; }
  __device__ int tiles() const { return (lead_ + vocabulary_ + kTile - 1) / kTile; }
  __device__ int own_segments() const { return own_tiles() * 32; }
  __device__ int TokenOf(Key key) const { return PositionOf(key) - lead_; }
  __device__ float ValueOfToken(int token) const { return At(token + lead_); }
  __device__ float maximum(int segment) const { return maxima_[segment]; }

  __device__ float At(int position) const {
    return Holds(position) ? static_cast<float>(__ldg(base_ + position)) : massless_;
  }

  // Tiles are dealt in turn, because a language model's likely tokens crowd the low ids.
  __device__ int SegmentStart(int segment) const {
    return (segment / 32 * Team::size() + Team::rank()) * kTile + segment % 32 * kSegment;
  }

  // The first pass. Returns what this warp found; the maxima are ready after a barrier.
  __device__ Range Scan() const {
    Range range = {0, ~0U};
    float min = INFINITY;
    for (int tile = Warp(); tile < own_tiles(); tile += kWarps) {
      float values[kQuadsPerLane][4];
      LoadTile(SegmentStart(tile * 32), values);
      float max[kQuadsPerLane];
#pragma unroll
      for (int i = 0; i < kQuadsPerLane; ++i) {
        const float* quad = values[i];
        max[i] = MaxOrNan(MaxOrNan(quad[0], quad[1]), MaxOrNan(quad[2], quad[3]));
        min = fminf(min, fminf(fminf(quad[0], quad[1]), fminf(quad[2], quad[3])));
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
      maxima_[tile * 32 + Lane() % 8 * 4 + Lane() / 8] = max[0];
      range.top = ::max(range.top, Ordered(max[0]));
      if (max[0] > massless_) range.bottom = ::min(range.bottom, Ordered(max[0]));
    }
    if (min < massless_) range.bottom = Range::kNegative;
    return range.OverWarp();
  }

  // Lists the segments that may hold a key at or above `cut`, and returns how many. `counter` is
  // in shared memory and starts at zero.
  __device__ int ListSegments(Key cut, int& counter) const {
    for (int segment = Thread(); segment < own_segments(); segment += kThreads) {
      if (MayReach(segment, cut)) live_[atomicAdd(&counter, 1)] = segment;
    }
    __syncthreads();
    return counter;
  }

  // Calls `visit` with each key from `low` to `high` in the listed segments, in no order.
  template <typename Visit>
  __device__ void ForEachListed(int listed, Key low, Key high, Visit visit) const {
    constexpr int kAtOnce = kThreads / 8;
    constexpr int kInFlight = 4;
    const float low_value = ValueOf(low);
    const float high_value = ValueOf(high);
    for (int first = Thread() / 8; first < listed; first += kInFlight * kAtOnce) {
      int starts[kInFlight];
      Quad quads[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * kAtOnce >= listed) break;
        starts[i] = SegmentStart(live_[first + i * kAtOnce]) + Thread() % 8 * 4;
        quads[i] = Fetch(base_ + starts[i], starts[i]);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * kAtOnce >= listed) break;
        float values[4];
        Unpack(quads[i], values);
        uint32_t hits = 0;
#pragma unroll
        for (int j = 0; j < 4; ++j)
          hits |= (values[j] >= low_value && values[j] <= high_value) << j;
        for (; hits != 0; hits &= hits - 1) {
          const int j = __ffs(hits) - 1;
          const float value = j < 2 ? values[0] : values[2];
          const float next = j < 2 ? values[1] : values[3];
          const Key key = MakeKey(j % 2 == 0 ? value : next, starts[i] + j);
          if (key >= low && key <= high && Holds(starts[i] + j)) visit(key);
        }
      }
    }
  }

  // Sends every block the mass at or above `cut` of each of this block's tiles.
  __device__ void SendTileMasses(const Team& team, const Weigher& weigher, Key cut) const {
    for (int tile = Warp(); tile < own_tiles(); tile += kWarps) {
      const int start = SegmentStart(tile * 32);
      uint64_t mass = 0;
      if (__any_sync(kAllLanes, MayReach(tile * 32 + Lane(), cut))) {
        float values[kQuadsPerLane][4];
        LoadTile(start, values);
        mass = WarpSum(weigher.logits ? LaneMass<true>(values, start, weigher, cut)
                                      : LaneMass<false>(values, start, weigher, cut));
      }
      if (Lane() < Team::size()) team.Send(Lane(), team.inbox() + start / kTile, mass);
    }
  }

 private:
  using Quad = std::conditional_t<sizeof(Element) == 4, uint4, uint2>;

  __device__ int own_tiles() const {
    return Team::Share(tiles() + Team::size() - 1 - Team::rank());
  }

  __device__ bool Holds(int position) const {
    return static_cast<uint32_t>(position - lead_) < static_cast<uint32_t>(vocabulary_);
  }

  __device__ bool MayReach(int segment, Key cut) const {
    return MakeKey(maxima_[segment], SegmentStart(segment)) >= cut;
  }

  // The four elements at `position`, which may include a neighbouring row's.
  __device__ Quad Fetch(const Element* address, int position) const {
    const Element padding[4] = {massless_, massless_, massless_, massless_};
    Quad quad;
    memcpy(&quad, padding, sizeof(quad));
    if (static_cast<uint32_t>(position + 3 - lead_) < static_cast<uint32_t>(vocabulary_ + 3)) {
      quad = __ldg(reinterpret_cast<const Quad*>(address));
    }
    return quad;
  }

  __device__ static void Unpack(Quad quad, float (&values)[4]) {
    Element elements[4];
    memcpy(elements, &quad, sizeof(quad));
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = static_cast<float>(elements[i]);
  }

  // A lane's quad i is at start + 128 i + 4 lane.
  __device__ void LoadTile(int start, float (&values)[kQuadsPerLane][4]) const {
    const int mine = start + 4 * Lane();
    const Element* address = base_ + mine;
    if (Holds(start) && Holds(start + kTile - 1)) {
#pragma unroll
      for (int i = 0; i < kQuadsPerLane; ++i) {
        Unpack(__ldg(reinterpret_cast<const Quad*>(address + 128 * i)), values[i]);
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kQuadsPerLane; ++i)
      Unpack(Fetch(address + 128 * i, mine + 128 * i), values[i]);
    if (!ragged_) return;
#pragma unroll
    for (int i = 0; i < kQuadsPerLane; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (!Holds(mine + 128 * i + j)) values[i][j] = massless_;
      }
    }
  }

  template <bool kLogits>
  __device__ static uint64_t LaneMass(const float (&values)[kQuadsPerLane][4], int start,
                                      const Weigher& weigher, Key cut) {
    const float if_before = ValueOf(cut);
    const float if_after = ValueOf(cut + kLastPosition + 1);
    const int last_before = PositionOf(cut) - start - 4 * Lane();
    uint64_t mass = 0;
#pragma unroll
    for (int i = 0; i < kQuadsPerLane; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float scaled = weigher.Scaled<kLogits>(values[i][j]);
        const float needed = 128 * i + j <= last_before ? if_before : if_after;
        mass +=
            static_cast<uint64_t>(values[i][j] >= needed && scaled >= weigher.least ? scaled : 0);
      }
    }
    return mass;
  }

  const Element* base_;
  float* maxima_;
  uint16_t* live_;
  int lead_;
  int vocabulary_;
  float massless_;
  bool ragged_;  // Whether an end of the row is inside a quad.
};

}  // namespace warpline::kernels::sampling

#endif  // WARPLINE_KERNELS_SAMPLING_CUDA_ROW_CUH_
