// Where a row's tokens are, which of them are this block's, and how their values are loaded.
#ifndef WARPLINE_KERNELS_SAMPLING_CUDA_READER_CUH_
#define WARPLINE_KERNELS_SAMPLING_CUDA_READER_CUH_

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "kernels/sampling/cuda_cluster.cuh"
#include "kernels/sampling/cuda_editor.cuh"
#include "kernels/sampling/cuda_layout.h"

namespace warpline::kernels::sampling {

inline constexpr int kQuadsPerLane = kTile / 32 / 4;

// A lane's share of a tile. Its quad i is 128 i + 4 lane tokens into the tile.
using TileValues = float[kQuadsPerLane][4];

// How far a load takes the values of an edited row: to the head's bias, or through every step.
// kOwn is kFinal for this block's tiles, for which it is quicker.
enum class Stage { kBiased, kOwn, kFinal };

// Tokens are addressed by position: the token's id plus the few places that align segments with
// cache lines. Positions outside the row read as massless.
//
// With kEdited, every value is read through the head, the mask and the edits.
template <typename Element, bool kEdited>
class RowReader {
 public:
  static constexpr bool kIsEdited = kEdited;

  __device__ RowReader(const SampleArgs& args, int64_t index, const EditorMemory& editor_memory)
      : base_(static_cast<const Element*>(args.input) + index * args.row_stride),
        lead_(reinterpret_cast<uintptr_t>(base_) / sizeof(Element) % kSegment),
        editor_(args, editor_memory, lead_),
        vocabulary_(args.vocabulary),
        massless_(kEdited ? -INFINITY : Massless(args.kind)) {
    base_ -= lead_;
    // Otherwise the compiler derives it afresh for each load.
    asm("" : "+l"(base_));
  }

  __device__ int vocabulary() const { return vocabulary_; }
  __device__ int tiles() const { return (lead_ + vocabulary_ + kTile - 1) / kTile; }
  __device__ int own_segments() const { return own_tiles() * 32; }
  __device__ int own_tiles() const {
    return Deal::Share(tiles() + Deal::size() - 1 - Deal::rank());
  }

  __device__ int TokenAt(int position) const { return position - lead_; }
  __device__ int TokenOf(Key key) const { return TokenAt(PositionOf(key)); }
  __device__ int PositionOfToken(int token) const { return token + lead_; }

  // Tiles are dealt in turn, because a language model's likely tokens crowd the low ids.
  __device__ static int SegmentStart(uint32_t segment) {
    return (segment / 32 * Deal::size() + Deal::rank()) * kTile + segment % 32 * kSegment;
  }

  __device__ float At(int position) const {
    if constexpr (kEdited) {
      float values[1][4];
      LoadQuads({position & ~3}, values);
      return Choose<4>(position, [&](int i) { return values[0][i]; });
    }
    return Holds(position) ? BiasedAt(position) : massless_;
  }

  // The value at a position in the row, after the head but before any mask or edit.
  __device__ float RawAt(int position) const {
    return kEdited ? editor_.ScaleAndCapOne(BiasedAt(position)) : BiasedAt(position);
  }

  // Loads four tokens from each of `starts`, which are multiples of 4.
  template <Stage kStage = Stage::kFinal, int kCount>
  __device__ void LoadQuads(const int (&starts)[kCount], float (&values)[kCount][4]) const {
    const int end = lead_ + vocabulary_;
    const int split_head = lead_ % 4 != 0 ? lead_ & ~3 : -1;
    const int split_tail = end % 4 != 0 ? end & ~3 : -1;
    bool split = false;
    Quad quads[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      quads[i] = LoadIf(Holds(starts[i], 4), reinterpret_cast<const Quad*>(base_ + starts[i]));
      split |= (starts[i] == split_head) | (starts[i] == split_tail);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) Unpack(quads[i], values[i]);
    if constexpr (kEdited) editor_.AddBias(starts, values);
    if (split) DropUnless(values, [&](int i, int j) { return Holds(starts[i] + j); });
    if constexpr (kEdited && kStage != Stage::kBiased) {
      editor_.template Finish<kStage == Stage::kOwn>(starts, values);
    }
  }

 protected:
  // Whether any of the `count` positions from `position` on is in the row.
  __device__ bool Holds(int position, int count = 1) const {
    return static_cast<uint32_t>(position + count - 1 - lead_) <
           static_cast<uint32_t>(vocabulary_ + count - 1);
  }

  template <int kCount, typename Keep>
  __device__ void DropUnless(float (&values)[kCount][4], Keep keep) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) values[i][j] = keep(i, j) ? values[i][j] : massless_;
    }
  }

  // Loads one of this block's tiles, for a warp. It may take as massless the unedited tokens of the
  // segments whose bit in `wanted` is clear.
  template <Stage kStage = Stage::kOwn>
  __device__ void LoadTile(int start, TileValues& values, uint32_t wanted = kAllLanes) const {
    const int mine = start + 4 * Lane();
    int starts[kQuadsPerLane];
#pragma unroll
    for (int i = 0; i < kQuadsPerLane; ++i) starts[i] = mine + 128 * i;
    if (Holds(start) && Holds(start + kTile - 1)) {
      const auto* quads = reinterpret_cast<const Quad*>(base_ + mine);
      const uint32_t bits = wanted >> Lane() / 8;
#pragma unroll
      for (int i = 0; i < kQuadsPerLane; ++i) {
        Unpack(LoadIf(wanted == kAllLanes || (bits >> 4 * i & 1) != 0, quads + 32 * i), values[i]);
      }
      if constexpr (kEdited) editor_.AddBias(starts, values);
    } else {
      LoadQuads<Stage::kBiased>(starts, values);
    }
    if constexpr (kEdited && kStage != Stage::kBiased)
      editor_.template Finish<true>(starts, values);
  }

  // As LoadTile<Stage::kBiased> of logits, but from token `first` on, wherever that lies.
  __device__ void LoadTokens(int first, TileValues& values) const {
#pragma unroll
    for (int i = 0; i < 4 * kQuadsPerLane; ++i) {
      const int token = first + 4 * Lane() + i / 4 * 128 + i % 4;
      values[i / 4][i % 4] = token < vocabulary_ ? BiasedAt(token + lead_) : -INFINITY;
    }
  }

  const Element* base_;  // Of position 0.
  int lead_;             // The position of token 0.
  Editor<Element> editor_;
  int vocabulary_;
  float massless_;

 private:
  using Quad = std::conditional_t<sizeof(Element) == 4, uint4, uint2>;

  __device__ float BiasedAt(int position) const {
    return kEdited ? editor_.BiasedAt(base_, position)
                   : static_cast<float>(__ldg(base_ + position));
  }

  __device__ Quad LoadIf(bool wanted, const Quad* place) const {
    const Element padding[4] = {massless_, massless_, massless_, massless_};
    Quad quad;
    memcpy(&quad, padding, sizeof(Quad));
    if (wanted) quad = __ldg(place);
    return quad;
  }

  __device__ static void Unpack(Quad quad, float (&values)[4]) {
    Element elements[4];
    memcpy(elements, &quad, sizeof(quad));
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = static_cast<float>(elements[i]);
  }
};

}  // namespace warpline::kernels::sampling

#endif  // WARPLINE_KERNELS_SAMPLING_CUDA_READER_CUH_
