// The library's calls, with views in place of tensors. The Python package has checked types and
// shapes, and has made the outputs; the values of options are checked here.
#ifndef WARPLINE_KERNELS_PYTHON_NATIVE_CALL_H_
#define WARPLINE_KERNELS_PYTHON_NATIVE_CALL_H_

#include <cstdint>
#include <iterator>
#include <optional>

#include "kernels/sampling/args.h"
#include "kernels/sampling/option_rules.h"
#include "kernels/screen/args.h"
#include "kernels/shared.h"
#include "warpline/dtype.h"

namespace warpline::library {

// A matrix in the caller's memory. As an option, it has one row for all rows of the input or one
// for each, and no rows when it is not given.
struct Array {
  WARPLINE_SHARED bool given() const { return rows > 0; }

  template <typename T>
  WARPLINE_SHARED T At(int64_t row, int64_t column = 0) const {
    return static_cast<const T*>(data)[(rows == 1 ? 0 : row * row_stride) + column * column_stride];
  }
  WARPLINE_SHARED int64_t Integer(int64_t row, int64_t column = 0) const {
    return dtype == DType::kI64 ? At<int64_t>(row, column) : At<int32_t>(row, column);
  }

  const void* data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride = 0;  // Both strides are in elements.
  int64_t column_stride = 0;
  DType dtype = DType::kF32;
  bool on_host = true;
};

inline constexpr int kFloatOptionCount = std::size(kernels::kFloatOptions);

// The options with a number for each row. Floats are f32, and the others i32 or i64.
struct NumberOptions {
  template <typename Visit>
  void ForEach(Visit visit) {
    visit(top_k);
    for (Array& option : floats) visit(option);
    for (Array* option : {&seed, &row_seeds, &step, &tokens}) visit(*option);
  }

  Array top_k;
  Array floats[kFloatOptionCount];  // In the order of kFloatOptions.
  Array seed;
  Array row_seeds;
  Array step;
  Array tokens;  // Those to score.
};

// The options with a list for each row. Negative ids are padding, except in `bias_ids`.
struct ListOptions {
  template <typename Visit>
  void ForEach(Visit visit) {
    for (Array* option : {&mask, &allowed_ids, &allows_all, &bias_ids, &bias_values, &prompt_tokens,
                          &output_tokens}) {
      visit(*option);
    }
  }

  bool edits() const {
    return bias_values.given() || prompt_tokens.given() || output_tokens.given();
  }
  bool restricts() const { return mask.given() || allowed_ids.given(); }

  Array mask;  // A bool for each token, or words of 32 or 64 tokens.
  Array allowed_ids;
  Array allows_all;   // Bools: the rows that `allowed_ids` leaves alone.
  Array bias_ids;     // Without these, `bias_values` has a column for each token.
  Array bias_values;  // Only zeros may repeat an id.
  Array prompt_tokens;
  Array output_tokens;
};

// Lists of `places` entries for each row.
struct ListOutputs {
  int64_t* ids = nullptr;
  float* values = nullptr;
  int32_t places = 0;
};

// Dense, with an entry for each row. Those not asked for are null.
struct RowOutputs {
  int32_t* status = nullptr;  // A RowStatus, or kBadOption.
  int64_t* tokens = nullptr;
  float* logprobs = nullptr;
  float* entropy = nullptr;
  int64_t* kept_counts = nullptr;
  ListOutputs top;
  ListOutputs list;
};

// The status of a row with an option that was on a GPU and out of range.
inline constexpr int32_t kBadOption = static_cast<int32_t>(kernels::RowStatus::kNoMass) + 1;

struct Head {
  kernels::ScreenedHead weights;  // `screen` may be null, and then any shape is allowed.
  kernels::HeadTransform transform;
  bool always_screen = false;  // Even where the GEMM should be quicker.
};

// Sample, Score or Top.
struct RowsCall {
  kernels::RowsShape shape() const {
    return {kind, input.rows, head ? head->weights.tokens : input.columns};
  }

  kernels::RowTask task = kernels::RowTask::kDraw;
  kernels::InputKind kind = kernels::InputKind::kLogits;
  Array input;  // Each row is dense. Hidden states are as `a` in GemmCall.
  std::optional<Head> head;
  uint64_t first_row = 0;
  kernels::LogprobsMode mode = kernels::LogprobsMode::kRaw;
  std::optional<int32_t> logprobs;
  std::optional<int32_t> list_size;  // `kept`, or Top's `n`.
  NumberOptions numbers;
  ListOptions lists;
  RowOutputs outputs;
};

// `c` gets the logits of `a`. Both are dense, and on a GPU 16-byte aligned.
struct GemmCall {
  Array a;
  Head b;
  DType result = DType::kF32;
  void* c = nullptr;
};

}  // namespace warpline::library

#endif  // WARPLINE_KERNELS_PYTHON_NATIVE_CALL_H_
