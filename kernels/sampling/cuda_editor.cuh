// Applies the head, the mask and the edits to a row's values as they are loaded, so that no edited
// copy of the row is ever written.
//
// The first pass needs only each segment's maximum. Scale and cap keep order, so it applies them to
// that maximum alone. The few edited tokens are worked out before it, and it skips them.
#ifndef WARPLINE_KERNELS_SAMPLING_CUDA_EDITOR_CUH_
#define WARPLINE_KERNELS_SAMPLING_CUDA_EDITOR_CUH_

#include <type_traits>

#include "kernels/head/transform.h"
#include "kernels/sampling/cuda_cluster.cuh"
#include "kernels/sampling/cuda_layout.h"
#include "kernels/sampling/draw.h"

namespace warpline::kernels::sampling {

// The arrays exist only if some row of the launch has edits.
struct EditorMemory {
  const RowParams* params;
  bool has_arrays;
  SegmentEdits* segments;  // This block's.
  float* remembered;       // By edit, for the tokens of this block.
};

// These two are long and have many callers, so they are real calls.

inline __device__ __noinline__ float4 CapQuad(float4 quad, ScaleAndCap finish) {
  float values[] = {quad.x, quad.y, quad.z, quad.w};
  finish.Apply(values);
  return {values[0], values[1], values[2], values[3]};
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

// Positions are as in RowReader. Quads start at multiples of 4, and may lie outside the row.
template <typename Element>
class Editor {
 public:
  __device__ Editor(const SampleArgs& args, const EditorMemory& memory, int lead)
      : args_(args), memory_(memory), scale_and_cap_(args.head), lead_(lead) {}

  // For the whole block, a barrier before Prepare. The block has `segments` maxima.
  __device__ void Clear(float* maxima, int segments) const {
    if (!memory_.has_arrays) return;
#pragma unroll 1
    for (int i = Thread(); i < segments; i += kThreads) {
      memory_.segments[i] = {0, ~0U};
      reinterpret_cast<uint32_t*>(maxima)[i] = Ordered(-INFINITY);
    }
  }

  // Once the parameters are in shared memory. Without `use_edits`, only the head is applied.
  __device__ void Configure(bool use_edits) {
    has_mask_ = use_edits & (memory_.params->first_mask_word >= 0);
    mask_ = args_.masks + memory_.params->first_mask_word;
    has_edits_ = use_edits & (memory_.params->edit_count > 0);
  }

  // For the whole block, after that. Works out the block's edited tokens, and leaves the largest of
  // each segment in `maxima`, for FinishMaximum.
  __device__ void Prepare(const Element* row, float* maxima) const {
    if (!has_edits_) return;
    const RowParams params = *memory_.params;
    const TokenEdit* edits = args_.edits + params.first_edit;
    constexpr int kAtOnce = 2;
#pragma unroll 1
    for (int first = Thread(); first < params.edit_count; first += kAtOnce * kThreads) {
      // Every load of a stage is started before any is needed.
      TokenEdit edit[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        edit[i] = edits[min(first + i * kThreads, params.edit_count - 1)];
      }
      bool own[kAtOnce];
      float logit[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const uint32_t position = edit[i].token + lead_;
        own[i] = (position / kTile & (Deal::size() - 1)) == Deal::rank() &&
                 first + i * kThreads < params.edit_count;
        logit[i] = own[i] ? BiasedAt(row, position) : 1;
      }
      if (has_mask_ || args_.head.changes_sums()) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const int position = edit[i].token + lead_;
          const bool banned = (Banned(position, LoadMask(position, 1)) & 1) != 0;
          logit[i] = banned ? -INFINITY : ScaleAndCapOne(logit[i]);
        }
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) logit[i] = EditLogit(logit[i], edit[i], params);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (!own[i]) continue;
        const uint32_t position = edit[i].token + lead_;
        const uint32_t index = first + i * kThreads;
        const int segment = OwnSegment(position);
        atomicOr(&memory_.segments[segment].marks, 1U << position % kSegment);
        atomicMin(&memory_.segments[segment].first, index);
        atomicMax(reinterpret_cast<uint32_t*>(maxima) + segment, Ordered(logit[i]));
        if (index < kRememberedEdits) memory_.remembered[index] = logit[i];
      }
    }
    __syncthreads();
  }

  // Starts loading the mask of `count` tokens from `position` on, which are at most 32.
  __device__ uint2 LoadMask(int position, int count) const {
    if (!has_mask_) return {~0U, ~0U};
    const auto word = [&](int at) {
      return __ldg(mask_ + min(static_cast<uint32_t>(at - lead_), args_.vocabulary - 1U) / 32);
    };
    return {word(position), word(position + count - 1)};
  }

  // A set bit for each of those tokens that it bans. The higher bits mean nothing, nor do those of
  // positions outside the row.
  __device__ uint32_t Banned(int position, uint2 mask) const {
    return ~__funnelshift_r(mask.x, mask.y, position - lead_);
  }

  // The edited tokens of one of this block's segments.
  __device__ uint32_t Marks(int segment) const {
    return has_edits_ ? memory_.segments[segment].marks : 0;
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
      Set(values[i],
          {values[i][0] + add.x, values[i][1] + add.y, values[i][2] + add.z, values[i][3] + add.w});
    }
  }

  // The value at a position in `row`, after AddBias.
  __device__ float BiasedAt(const Element* row, int position) const {
    const auto sum = static_cast<float>(__ldg(row + position));
    return bias() == nullptr ? sum : sum + __ldg(bias() + position - lead_);
  }

  // The head's steps after AddBias.
  __device__ float ScaleAndCapOne(float biased) const {
    return kHasHead ? scale_and_cap_(biased) : biased;
  }

  template <int kCount>
  __device__ void ScaleAndCapAll(float (&values)[kCount][4]) const {
    if (kHasHead && args_.head.cap != 0) {
#pragma unroll
      for (auto& quad : values) Set(quad, CapQuad(Get(quad), scale_and_cap_));
    } else if (kHasHead && args_.head.scale != 1) {
#pragma unroll
      for (int i = 0; i < 4 * kCount; ++i) values[i / 4][i % 4] *= args_.head.scale;
    }
  }

  // Every step after AddBias. With kOwn, the quads that are in the row are this block's.
  template <bool kOwn, int kCount>
  __device__ void Finish(const int (&starts)[kCount], float (&values)[kCount][4]) const {
    ScaleAndCapAll(values);
    if (has_mask_) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const uint32_t banned = Banned(starts[i], LoadMask(starts[i], 4));
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          values[i][j] = (banned >> j & 1) != 0 ? -INFINITY : values[i][j];
        }
      }
    }
    if (!has_edits_) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (kOwn) {
        EditOwn(starts[i], values[i]);
      } else {
        Edit(starts[i], values[i], 0, memory_.params->edit_count);
      }
    }
  }

  // A segment's maximum, from that of its biased tokens which are neither banned nor marked, and
  // from what Prepare left for it.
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

  __device__ static int OwnSegment(uint32_t position) {
    return Deal::Share(position / kTile) * 32 + position / kSegment % 32;
  }

  __device__ const float* bias() const { return kHasHead ? args_.head.bias : nullptr; }

  // The quad's edits are among `count` from the row's number `first` on.
  __device__ void Edit(int start, float (&quad)[4], int first, int count) const {
    const TokenEdit* edits = args_.edits + memory_.params->first_edit + first;
    Set(quad, EditQuad(Get(quad), start - lead_, edits, count, memory_.params));
  }

  __device__ void EditOwn(uint32_t start, float (&quad)[4]) const {
    if (start >= lead_ + args_.vocabulary) return;
    const SegmentEdits segment = memory_.segments[OwnSegment(start)];
    const uint32_t marks = segment.marks >> start % kSegment & 15;
    if (marks == 0) return;
    const int first = segment.first + __popc(segment.marks & ((1U << start % kSegment) - 1));
    if (first + 4 > kRememberedEdits) return Edit(start, quad, first, __popc(marks));
    const float* next = memory_.remembered + first;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if ((marks >> j & 1) != 0) quad[j] = *next++;
    }
  }

  const SampleArgs& args_;
  const EditorMemory memory_;
  const ScaleAndCap scale_and_cap_;
  const int lead_;
  const uint32_t* mask_;
  bool has_mask_;
  bool has_edits_;
};

}  // namespace warpline::kernels::sampling

#endif  // WARPLINE_KERNELS_SAMPLING_CUDA_EDITOR_CUH_
