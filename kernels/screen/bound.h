// Rounding a head and a hidden row to integers, and bounding the dense sum from their product.
// Both back ends run this code, and docs/screen.md proves it right.
//
// A `team` is the threads that run a function together. It has
//   void ForEach(int count, Body body)  which shares out the indices below `count`,
//   void Add(double&... sums)           which adds each up over the threads, for all to see, and
//   void Max(double& size)              which does the same for a maximum.
#ifndef WARPLINE_KERNELS_SCREEN_BOUND_H_
#define WARPLINE_KERNELS_SCREEN_BOUND_H_

#include <cmath>
#include <cstdint>

#include "kernels/screen/args.h"
#include "kernels/screen/format.h"
#include "kernels/shared.h"
#include "tensor/half.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

namespace warpline::kernels::screen {

inline constexpr int kMaxCode = 127;
// A hidden value's code is two bytes, each of which tensor cores read as signed.
inline constexpr int kMaxHiddenCode = 256 * kMaxCode;

// Norms are kept between these, so that no product leaves f32's normal range.
inline constexpr double kTiny = 0x1p-50;
inline constexpr double kHuge = 0x1p50;

// Raises a factor by more than all later rounding of the bound can lower it.
WARPLINE_SHARED float Raise(double value) {
  return static_cast<float>(value * (1 + 0x1p-10) + kTiny);
}

WARPLINE_SHARED uint16_t RaiseToBF16(double value) {
  return (BitCast<uint32_t>(Raise(value)) + 0xffff) >> 16;
}

// Tensor cores round a sum with a subnormal operand as coarsely as if it were the smallest normal
// one, so every operand counts as that much larger.
WARPLINE_SHARED double OperandSize(double value, DType dtype) {
  return fabs(value) + (dtype == DType::kF16 ? 0x1p-14 : 0x1p-126);
}

WARPLINE_SHARED double Widen(DType dtype, uint16_t bits) {
#ifdef __CUDA_ARCH__
  // The portable conversion has branches, which would keep a loop's loads from overlapping.
  return dtype == DType::kF16 ? __half2float(__ushort_as_half(bits)) : BF16ToFloat(bits);
#else
  return HalfToFloat(dtype, bits);
#endif
}

WARPLINE_SHARED double Square(double value) { return value * value; }

// ---- Columns ----

// A column's centre and spread come from quantiles of this many tokens, so a few wild tokens do not
// move them. Any values would give right answers; good ones give few candidates.
inline constexpr int kSamples = 256;

struct Quantiles {
  float low;
  float median;
  float high;
};

WARPLINE_SHARED Quantiles QuantilesOf(const float (&sorted)[kSamples]) {
  return {sorted[kSamples / 10], sorted[kSamples / 2], sorted[kSamples - 1 - kSamples / 10]};
}

// Column `width` stands for the whole head: each of its samples is from another column.
WARPLINE_SHARED float SampleOfColumn(const ScreenedHead& head, int column, int sample) {
  if (column == head.width) column = sample * head.width / kSamples;
  const int64_t token = sample * head.tokens / kSamples;
  const float value = HalfToFloat(head.dtype, head.row(token)[column]);
  return fabsf(value) < kHuge ? value : 0;
}

WARPLINE_SHARED Column ChooseColumn(const Quantiles& own, const Quantiles& whole_head) {
  // A column that looks constant must not make a token that differs there look enormous.
  const float spread = fmaxf(own.high - own.low, (whole_head.high - whole_head.low) / 64);
  return {own.median, spread > kTiny ? spread : 1};
}

// ---- Tokens ----

// Writes the token's norms, and a code for each of the padded width's columns to `codes`.
template <typename Team>
WARPLINE_SHARED void RoundToken(const ScreenedHead& head, int64_t token, Team& team,
                                int8_t* codes) {
  const Format format = head.format();
  const Column* columns = format.columns(head.screen);
  const uint16_t* row = head.row(token < head.tokens ? token : head.tokens - 1);
  const auto weight = [&](int k) { return Widen(head.dtype, row[k]); };
  const auto centred = [&](int k) { return (weight(k) - columns[k].centre) / columns[k].spread; };

  double largest = 0;
  double weight_squares = 0;
  team.ForEach(head.width, [&](int k) {
    const double size = fabs(centred(k));
    largest = size > largest ? size : largest;
    weight_squares +=
        Square((OperandSize(weight(k), head.dtype) + fabsf(columns[k].centre)) / columns[k].spread);
  });
  team.Max(largest);
  team.Add(weight_squares);
  const double weights = sqrt(weight_squares);
  // A token that is too large, or not finite, gets an infinite bound: it is always a candidate.
  const bool bounded = weights < kHuge;

  const uint16_t step_bits = RaiseToBF16(bounded ? largest / kMaxCode : 0);
  const double step = BF16ToFloat(step_bits);
  const double per_step = 1 / step;
  double error_squares[kBitChoices] = {};
  double code_squares[kBitChoices] = {};
  team.ForEach(format.padded_width() - head.width, [&](int k) { codes[head.width + k] = 0; });
  team.ForEach(head.width, [&](int k) {
    const double value = bounded ? centred(k) : 0;
    const int code = static_cast<int>(rint(value * per_step));
    codes[k] = static_cast<int8_t>(code);
    for (int i = 0; i < kBitChoices; ++i) {
      const double read = (code & -CodesAlike(kFewestBits + i)) + CodeOffset(kFewestBits + i);
      error_squares[i] += Square(value - read * step);
      code_squares[i] += read * read;
    }
  });
  for (int i = 0; i < kBitChoices; ++i) {
    team.Add(error_squares[i], code_squares[i]);
    team.ForEach(1, [&](int) {
      format.norms(head.screen, kFewestBits + i)[token] = {
          .step = step_bits,
          .errors = RaiseToBF16(sqrt(error_squares[i])),
          .codes = RaiseToBF16(sqrt(code_squares[i]) * step),
          .weights = RaiseToBF16(bounded ? weights : INFINITY)};
    });
  }
}

// ---- Hidden rows ----

// A hidden row's side of the bound. Each `per_x` multiplies the token's `x` in TokenNorms.
struct alignas(16) RowFactors {
  // If not, the row must take the dense path.
  WARPLINE_SHARED bool usable() const { return step > 0; }

  float base;    // The row's product with the centres.
  float step;    // What one unit of the row's codes is worth.
  float offset;  // The rounded row's product with CodeOffset in every column.
  float per_step;
  float per_errors;
  float per_codes;
  float per_weights;
  float doubt_per_step;  // Five standard deviations of a rough sum, if errors are random.
};

// For a launch that reads `bits` of each token's codes. Calls `store(column, code)` for each of the
// padded width's columns.
template <typename Team, typename Store>
WARPLINE_SHARED RowFactors RoundHiddenRow(const ScreenedHead& head, const Column* columns,
                                          const uint16_t* row, int bits, Team& team, Store store) {
  const Format format = head.format();
  const auto hidden = [&](int k) { return Widen(head.dtype, row[k]); };
  const auto scaled = [&](int k) { return hidden(k) * columns[k].spread; };

  double base = 0;
  double squares = 0;
  double largest = 0;
  double sizes = 0;
  team.ForEach(head.width, [&](int k) {
    const double size = fabs(scaled(k));
    base += hidden(k) * columns[k].centre;
    squares += Square(OperandSize(hidden(k), head.dtype) * columns[k].spread);
    largest = size > largest ? size : largest;
    sizes += size;
  });
  team.Max(largest);
  team.Add(squares, sizes);
  const double norm = sqrt(squares);
  if (!(norm < kHuge)) return {};

  // A huge value would inflate the row's norm, and with it Cauchy-Schwarz's bound. So what lies
  // beyond `clip` is multiplied by the largest possible error instead.
  const double clip = 2 * sizes / head.width;
  const float step = Raise(largest / kMaxHiddenCode);
  const double per_step = 1.0 / step;
  double clipped_squares = 0;
  double beyond = 0;
  double codes = 0;
  double error_squares = 0;
  team.ForEach(format.padded_width(), [&](int k) {
    const double value = k < head.width ? scaled(k) : 0;
    const double code = rint(value * per_step);
    const double clipped = fabs(value) < clip ? fabs(value) : clip;
    clipped_squares += clipped * clipped;
    beyond += fabs(value) - clipped;
    error_squares += Square(value - code * step);
    codes += code;
    store(k, static_cast<int16_t>(code));
  });
  team.Add(base, beyond, clipped_squares, error_squares, codes);
  const double offset = codes * step * CodeOffset(bits);
  // Weights that equal their centre all err by CodeOffset, which is not random.
  const double doubt = 1.45 * norm * CodesAlike(bits) + (offset > 0 ? offset : 0);
  const double dense_rounding = (head.width + 64) * 1.25 * 0x1p-23;
  return {.base = static_cast<float>(base),
          .step = step,
          .offset = static_cast<float>(offset),
          .per_step = Raise(beyond * CodesAlike(bits) / 2),
          .per_errors = Raise(sqrt(clipped_squares)),
          .per_codes = Raise(sqrt(error_squares) + norm * 0x1p-18),
          .per_weights = Raise(norm * dense_rounding),
          .doubt_per_step = static_cast<float>(doubt)};
}

// ---- Sums ----

struct Estimate {
  float upper;  // The dense sum is certainly at most this.
  float guess;  // It is very likely at least this. No answer depends on that.
};

// `product` is that of the row's codes and the token's, whose unread bits count as zeros.
WARPLINE_SHARED Estimate EstimateSum(float product, TokenNorms token, const RowFactors& row) {
  const float step = BF16ToFloat(token.step);
  const float rough = step * (row.step * product + row.offset) + row.base;
  const float weights = BF16ToFloat(token.weights);
  return {.upper = rough + step * row.per_step + BF16ToFloat(token.errors) * row.per_errors +
                   BF16ToFloat(token.codes) * row.per_codes + weights * row.per_weights,
          .guess = rough - step * row.doubt_per_step - weights / 8 * row.per_weights};
}

}  // namespace warpline::kernels::screen

#endif  // WARPLINE_KERNELS_SCREEN_BOUND_H_
