// The screen is an 8-bit copy of a head. It shows which few tokens can matter to a row, so that
// only their weights have to be read. docs/screen.md says why no answer changes.
#ifndef WARPLINE_KERNELS_SCREEN_ARGS_H_
#define WARPLINE_KERNELS_SCREEN_ARGS_H_

#include <cstdint>

#include "kernels/gemm/args.h"
#include "kernels/sampling/args.h"
#include "kernels/screen/format.h"
#include "warpline/dtype.h"

namespace warpline::kernels {

inline constexpr int kMaxScreenedRows = 64;  // In a launch.
inline constexpr int kMaxScreenedTopK = 1024;
inline constexpr int kMaxScreenedWidth = 16384;

// Whether a head of this shape can have a screen.
constexpr bool CanScreen(int64_t tokens, int64_t width) {
  return tokens > 0 && tokens <= kMaxVocabulary && width > 0 && width <= kMaxScreenedWidth &&
         width % 8 == 0;
}

// A little over half the size of the weights.
constexpr int64_t ScreenBytes(int64_t tokens, int64_t width) {
  return screen::Format(tokens, width).bytes();
}

// Whether a row's answer depends only on its largest logits. Any other row takes the dense path.
constexpr bool ScreenServes(const RowParams& row) {
  if (row.task == RowTask::kTop) return true;
  const bool has_logprobs = row.top_logprobs >= 0 || row.task == RowTask::kScore;
  if (has_logprobs && row.mode == LogprobsMode::kRaw) return false;
  return row.temperature == 0 || row.top_p == 0 || row.min_p > 0 ||
         (row.top_k > 0 && row.top_k <= kMaxScreenedTopK);
}

// A head's weights and their screen, which the caller owns. Pointers are 256-byte aligned, in the
// memory of the device that runs the launch. A screen is good only for the back end that built it.
struct ScreenedHead {
  DType dtype = DType::kBF16;     // kF16 or kBF16.
  const void* weights = nullptr;  // [tokens, width], dense.
  int64_t tokens = 0;             // CanScreen(tokens, width) holds.
  int64_t width = 0;
  void* screen = nullptr;  // ScreenBytes(tokens, width).

  constexpr screen::Format format() const { return {tokens, width}; }
  constexpr const uint16_t* row(int64_t token) const {
    return static_cast<const uint16_t*>(weights) + token * width;
  }
};

// Builds the part of a screen for the tokens from `first` to below `end`. The part that starts at 0
// comes first, and the others in any order. The screen is ready once every token has been in one.
struct BuildScreenArgs {
  ScreenedHead head;
  int64_t first = 0;
  int64_t end = 0;  // Above `first`, and at most the head's tokens.

  // The last part also fills up the last segment.
  constexpr int64_t padded_end() const {
    return end == head.tokens ? head.format().padded_tokens() : end;
  }
};

struct ScreenReport {
  // The tokens that the screen could not rule out. A row that fell back may have stopped counting.
  int32_t candidates;
  // 1 if the row took the dense path. That path costs the same for one row as for all, so when one
  // row needs it, others of the launch may give up too.
  int32_t fell_back;
};

// Takes the place of the GEMM from `hidden` to f32 sums and of the sampler after it, and gives the
// bits of their results. It works out the sums only of the tokens that can matter, and what it
// leaves in the room for the sums is of no use to the caller.
struct ScreenArgs {
  ScreenedHead head;
  const void* hidden =
      nullptr;  // [sample.rows, head.width], dense, of head.dtype, 16-byte aligned.
  // The sampler's launch. It has up to kMaxScreenedRows rows of f32 logits, the head's vocabulary,
  // and a `row_stride` that is a multiple of 4. Its `input` is the room for the sums, and is
  // 256-byte aligned. Each row of that may be written up to the next multiple of 4. Its
  // `host_params` also serve to choose `bits`.
  SampleArgs sample;
  ScreenReport* reports = nullptr;  // One a row. Only written, so it may be pinned host memory.
  // How many bits of each code to read, from 6 to 8. Fewer are quicker to read, but leave more
  // candidates. With 0 the back end chooses. No answer depends on it.
  int bits = 0;

  constexpr int rows() const { return static_cast<int>(sample.rows); }
  constexpr const uint16_t* hidden_row(int row) const {
    return static_cast<const uint16_t*>(hidden) + row * head.width;
  }
  constexpr float* sums(int row) const {
    return static_cast<float*>(const_cast<void*>(sample.input)) + row * sample.row_stride;
  }

  // The GEMM that this stands for.
  constexpr GemmArgs dense() const {
    return {.operand = head.dtype,
            .result = DType::kF32,
            .a = hidden,
            .b = head.weights,
            .c = sums(0),
            .m = sample.rows,
            .n = head.tokens,
            .k = head.width,
            .c_stride = sample.row_stride,
            .row_capacity = sample.rows};
  }
};

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_SCREEN_ARGS_H_
