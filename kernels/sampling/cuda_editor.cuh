// Applies the head, the mask and the edits to a row's values as they are loaded, so that no edited
// copy of the row is ever written.
//
// The first pass needs only each segment's maximum. Scale and cap keep order, so it applies them to
// that maximum alone, and it works out the few edited tokens apart from the others.
#ifndef WARPLINE_KERNELS_SAMPLING_CUDA_EDITOR_CUH_
#define WARPLINE_KERNELS_SAMPLING_CUDA_EDITOR_CUH_

#include <type_traits>

#include "kernels/head/transform.h"
#include "kernels/sampling/cuda_launch.h"
#include "kernels/sampling/cuda_team.cuh"
#include "kernels/sampling/draw.h"

namespace warpline::kernels::sampling {

inline constexpr int kSegment = 32;

// In shared memory. The arrays are needed only if the row has edits.
struct EditorMemory {
  const RowParams* params;
  uint32_t* marks;  // For each of this block's segments, a bit for each token that has an edit.
  int* tile_edits;  // For each tile of the row, and one more, how many edits come before it.
};

// These two are long and have many callers, so they are real calls.

inline __device__ __noinline__ float4 CapQuad(float4 quad, ScaleAndCap finish) {
  return {finish(quad.x), finish(quad.y), finish(quad.z), finish(quad.w)};
}

// Applies those of `count` edits that are for the four tokens from `token` on.
inline __device__ __noinline__ float4 EditQuad(float4 quad, int token, const TokenEdit* edits,
                                               int count, const RowParams* params) {
  int first = 0;
  for (int end = count; first < end;) {
    const int middle = (first + end) / 2;
    if (edits[middle].token < token) {
      first = middle + 1;
    } else {
      end = middle;
    }
  }
  float values[] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll 1
  for (; first < count && edits[first].token < token + 4; ++first) {
    const int place = edits[first].token - token;
    const float edited =
        EditLogit(Choose<4>(place, [&](int i) { return values[i]; }), edits[first], *params);
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = i == place ? edited : values[i];
  }
  return {values[0], values[1], values[2], values[3]};
}

// Positions are as in Row. Quads start at multiples of 4, and may lie outside the row.
template <typename Element>
class Editor {
 public:
  __device__ Editor(const SampleArgs& args, const EditorMemory& memory)
      : args_(args), memory_(memory), scale_and_cap_(args.head) {}

  // For the whole block, once the parameters are in shared memory. Without `use_edits`, only the
  // head is applied.
  __device__ void Prepare(bool use_edits, int lead, int tiles) {
    lead_ = lead;
    first_mask_word_ = use_edits ? memory_.params->first_mask_word : -1;
    const int count = use_edits ? memory_.params->edit_count : 0;
    has_edits_ = count > 0;
    if (!has_edits_) return;
    const auto tile_of = [&](int edit) { return (__ldg(&edits()[edit].token) + lead_) / kTile; };
    constexpr int kAtOnce = 4;
#pragma unroll 1
    for (int first = Thread(); first <= count; first += kAtOnce * kThreads) {
      int previous[kAtOnce];
      int own[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int edit = first + i * kThreads;
        previous[i] = edit == 0 ? -1 : edit <= count ? tile_of(edit - 1) : tiles;
        own[i] = edit < count ? tile_of(edit) : tiles;
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
#pragma unroll 1
        for (int tile = previous[i] + 1; tile <= own[i]; ++tile) {
          memory_.tile_edits[tile] = first + i * kThreads;
        }
      }
    }
    __syncthreads();
  }

  // A set bit for each of `count` tokens from `position` on that the mask bans; `count` is at most
  // 32, and the higher bits mean nothing.
  __device__ uint32_t Banned(int position, int count) const {
    if (first_mask_word_ < 0) return 0;
    const int token = position - lead_;
    const auto word = [&](int index) {
      const bool exists = static_cast<uint32_t>(index) <= (args_.vocabulary - 1U) / 32;
      return exists ? __ldg(args_.masks + first_mask_word_ + index) : 0;
    };
    return ~__funnelshift_r(word(token >> 5), word((token + count - 1) >> 5), token);
  }

  template <int kCount>
  __device__ void AddBias(const int (&starts)[kCount], float (&values)[kCount][4]) const {
    if (bias() == nullptr) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      // With a head, rows start on a quad. One outside the row is -inf whatever is added to it.
      const uint32_t token = starts[i] - lead_;
      const auto* quad = reinterpret_cast<const float4*>(bias() + token);
      const float4 add = token < args_.vocabulary ? __ldg(quad) : float4{};
      Set(values[i], {values[i][0] + add.x, values[i][1] + add.y, values[i][2] + add.z,
                      values[i][3] + add.w});
    }
  }

  // The steps after AddBias. The first pass must be over.
  template <int kCount>
  __device__ void Finish(const int (&starts)[kCount], float (&values)[kCount][4]) const {
    if (kHasHead && args_.head.cap != 0) {
#pragma unroll
      for (auto& quad : values) Set(quad, CapQuad(Get(quad), scale_and_cap_));
    } else if (kHasHead && args_.head.scale != 1) {
#pragma unroll
      for (int i = 0; i < 4 * kCount; ++i) values[i / 4][i % 4] *= args_.head.scale;
    }
    if (first_mask_word_ >= 0) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const uint32_t banned = Banned(starts[i], 4);
#pragma unroll
        for (int j = 0; j < 4; ++j)
          values[i][j] = (banned >> j & 1) != 0 ? -INFINITY : values[i][j];
      }
    }
    if (!has_edits_) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (!MayHaveEdits(starts[i])) continue;
      const int* range = memory_.tile_edits + starts[i] / kTile;
      Set(values[i], EditQuad(Get(values[i]), starts[i] - lead_, edits() + range[0],
                              range[1] - range[0], memory_.params));
    }
  }

  __device__ float ScaleAndCapOne(float biased) const {
    return kHasHead ? scale_and_cap_(biased) : biased;
  }

  // For a warp in the first pass, at this block's tile number `tile`, which is at position `start`
  // of `row`. Marks the edited tokens, and returns the marks of the tile's segment number Lane().
  // Leaves in `maxima` what FinishMaximum needs of each segment.
  __device__ uint32_t ScanEdits(int tile, int start, const Element* row, float* maxima) const {
    if (!has_edits_) return 0;
    uint32_t* marks = memory_.marks + tile * 32;
    auto* ordered = reinterpret_cast<uint32_t*>(maxima);
    marks[Lane()] = 0;
    ordered[Lane()] = Ordered(-INFINITY);
    __syncwarp();
    const int* range = memory_.tile_edits + start / kTile;
#pragma unroll 1
    for (int i = range[0] + Lane(); i < range[1]; i += 32) {
      const TokenEdit edit = edits()[i];
      const uint32_t position = edit.token + lead_;
      auto logit = static_cast<float>(__ldg(row + position));
      if (bias() != nullptr) logit += __ldg(bias() + edit.token);
      logit = (Banned(position, 1) & 1) != 0 ? -INFINITY : ScaleAndCapOne(logit);
      const uint32_t segment = position / kSegment % 32;
      atomicOr(marks + segment, 1U << position % kSegment);
      atomicMax(ordered + segment, Ordered(EditLogit(logit, edit, *memory_.params)));
    }
    __syncwarp();
    return marks[Lane()];
  }

  // A segment's maximum, from that of its biased tokens which are neither banned nor marked, and
  // from what ScanEdits left for it.
  __device__ float FinishMaximum(float biased, const float& left) const {
    const float logit = ScaleAndCapOne(biased);
    return has_edits_ ? fmaxf(logit, FromOrdered(BitCast<uint32_t>(left))) : logit;
  }

 private:
  static constexpr bool kHasHead = std::is_same_v<Element, float>;

  __device__ static float4 Get(const float (&quad)[4]) {
    return {quad[0], quad[1], quad[2], quad[3]};
  }

  __device__ static void Set(float (&quad)[4], float4 to) {
    quad[0] = to.x;
    quad[1] = to.y;
    quad[2] = to.z;
    quad[3] = to.w;
  }

  __device__ const float* bias() const { return kHasHead ? args_.head.bias : nullptr; }
  __device__ const TokenEdit* edits() const { return args_.edits + memory_.params->first_edit; }

  // A block has marks only for its own tiles.
  __device__ bool MayHaveEdits(uint32_t start) const {
    if (start >= lead_ + args_.vocabulary) return false;
    const int tile = start / kTile;
    if ((tile & (Team::size() - 1)) != Team::rank()) return true;
    return (memory_.marks[Team::Share(tile) * 32 + start / kSegment % 32] >> start % 32 & 15) != 0;
  }

  const SampleArgs& args_;
  const EditorMemory memory_;
  const ScaleAndCap scale_and_cap_;
  int lead_;
  int first_mask_word_;
  bool has_edits_;
};

}  // namespace warpline::kernels::sampling

#endif  // WARPLINE_KERNELS_SAMPLING_CUDA_EDITOR_CUH_
