#include "client/cli/reference.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <tuple>

#include "absl/strings/str_format.h"
#include "absl/types/span.h"
#include "tensor/half.h"

namespace warpline::cli {
namespace {

// For a logit or a log-probability. The server's f32 sums come far closer.
constexpr double kLogitTolerance = 1e-3;

// The ids of the k largest values, largest first, and equal values by lower id.
std::vector<int64_t> TopTokens(absl::Span<const float> row, int64_t k) {
  std::vector<int64_t> ids(row.size());
  std::iota(ids.begin(), ids.end(), 0);
  std::partial_sort(ids.begin(), ids.begin() + k, ids.end(), [&](int64_t x, int64_t y) {
    return row[x] != row[y] ? row[x] > row[y] : x < y;
  });
  ids.resize(k);
  return ids;
}

std::vector<float> Rows(const MatrixView& matrix, int64_t first, int64_t count) {
  const auto* begin = static_cast<const uint16_t*>(matrix.data) + first * matrix.columns;
  std::vector<float> values(count * matrix.columns);
  std::transform(begin, begin + values.size(), values.begin(), F16ToFloat);
  return values;
}

template <typename T>
double Dot(const std::vector<float>& x, const T* y) {
  return std::transform_reduce(x.begin(), x.end(), y, 0.0, std::plus<>(),
                               std::multiplies<double>());
}

}  // namespace

absl::StatusOr<std::string> CheckDraws(const MatrixView& probs, const std::vector<int64_t>& top_k,
                                       const std::vector<std::vector<int64_t>>& draws) {
  // The mass ranked before a fairly drawn token, plus half its own, has mean 1/2 and a variance of
  // at most 1/12.
  double lean = 0;
  for (int64_t r = 0; r < probs.rows; ++r) {
    const absl::Span<const float> row(static_cast<const float*>(probs.data) + r * probs.columns,
                                      probs.columns);
    const std::vector<int64_t> top = TopTokens(row, top_k[r]);
    const auto add = [&](double mass, int64_t id) { return mass + row[id]; };
    const double kept = std::accumulate(top.begin(), top.end(), 0.0, add);
    for (const std::vector<int64_t>& tokens : draws) {
      const auto drawn = std::ranges::find(top, tokens[r]);
      if (drawn == top.end()) {
        return absl::DataLossError(
            absl::StrFormat("row %d: token %d is not in the top %d", r, tokens[r], top_k[r]));
      }
      lean += (std::accumulate(top.begin(), drawn, 0.0, add) + row[*drawn] / 2) / kept - 0.5;
    }
  }
  const int64_t count = probs.rows * draws.size();
  if (const double z = lean / std::sqrt(count / 12.0); std::abs(z) > 5) {
    return absl::DataLossError(absl::StrFormat("%s tokens are drawn too often (z = %.1f)",
                                               z < 0 ? "likely" : "unlikely", z));
  }
  return absl::StrFormat("%d draws in the top k", count);
}

Logits ComputeLogits(const MatrixView& hidden, const MatrixView& weights) {
  const std::vector<float> head = Rows(weights, 0, weights.rows);
  Logits logits(hidden.rows);
  for (int64_t r = 0; r < hidden.rows; ++r) {
    const std::vector<float> input = Rows(hidden, r, 1);
    for (int64_t id = 0; id < weights.rows; ++id) {
      logits[r].push_back(Dot(input, &head[id * weights.columns]));
    }
  }
  return logits;
}

absl::StatusOr<std::string> CheckScores(const Logits& logits, const std::vector<int64_t>& tokens,
                                        const ScoreResult& result) {
  double worst = 0;
  for (size_t r = 0; r < logits.size(); ++r) {
    const double largest = std::ranges::max(logits[r]);
    double mass = 0;
    for (const double logit : logits[r]) mass += std::exp(logit - largest);
    const double log_sum = largest + std::log(mass);
    double entropy = 0;
    for (const double logit : logits[r]) entropy += std::exp(logit - log_sum) * (log_sum - logit);

    for (const auto& [what, got, expected] :
         {std::tuple("log-probability", result.logprobs[r], logits[r][tokens[r]] - log_sum),
          std::tuple("entropy", result.entropy[r], entropy)}) {
      const double error = std::abs(got - expected);
      if (std::isnan(error) || error > kLogitTolerance) {
        return absl::DataLossError(
            absl::StrFormat("row %d: the %s is %g; expected %g", r, what, got, expected));
      }
      worst = std::max(worst, error);
    }
  }
  return absl::StrFormat("largest error %.1e", worst);
}

absl::StatusOr<std::string> CheckTop(const Logits& logits, int32_t n, const TopResult& result) {
  for (size_t r = 0; r < logits.size(); ++r) {
    std::vector<double> left = logits[r];
    double previous = INFINITY;
    for (int32_t place = 0; place < n; ++place) {
      const int32_t id = result.ids[r * n + place];
      const double score = result.scores[r * n + place];
      const bool is_right = id >= 0 && id < std::ssize(left) && score <= previous &&
                            std::abs(score - left[id]) <= kLogitTolerance;
      if (!is_right) {
        return absl::DataLossError(absl::StrFormat(
            "row %d: %d=%g is a wrong score, a repeat or out of order", r, id, score));
      }
      left[id] = -INFINITY;
      previous = score;
    }
    if (const auto best = std::ranges::max_element(left); *best > previous + kLogitTolerance) {
      return absl::DataLossError(
          absl::StrFormat("row %d: %d=%g is missing", r, best - left.begin(), *best));
    }
  }
  return absl::StrFormat("the %d best of each row", n);
}

absl::StatusOr<std::string> CheckGemm(const MatrixView& a, const MatrixView& b,
                                      const MatrixView& c) {
  constexpr double kTolerance = 0.01;
  constexpr int64_t kElementsPerRow = 16;
  const int64_t n = b.rows;
  const int64_t k = b.columns;
  const std::vector<float> weights = Rows(b, 0, n);

  // Freivalds' check: C * signs = A * (transpose(B) * signs).
  std::mt19937 random(n);
  std::vector<float> signs(n);
  std::vector<double> folded(k);
  for (int64_t j = 0; j < n; ++j) {
    signs[j] = random() % 2 == 0 ? 1 : -1;
    for (int64_t i = 0; i < k; ++i) folded[i] += signs[j] * weights[j * k + i];
  }

  double worst = 0;
  for (int64_t r = 0; r < a.rows; ++r) {
    const std::vector<float> input = Rows(a, r, 1);
    const std::vector<float> result = Rows(c, r, 1);
    const int64_t stride = r == 0 || r == a.rows - 1 ? 1 : (n - 1) / kElementsPerRow + 1;
    for (int64_t j = r % stride; j < n; j += stride) {
      const double expected = Dot(input, &weights[j * k]);
      const double error = std::abs(result[j] - expected);
      if (!(error <= kTolerance * std::max(1.0, std::abs(expected)))) {
        return absl::DataLossError(
            absl::StrFormat("C[%d, %d] is %g; expected %g", r, j, result[j], expected));
      }
      worst = std::max(worst, error);
    }
    // Rounding moves an element by at most 2^-11 of itself, so this is nine standard deviations.
    const double allowed = 4 * 0x1p-11 * std::sqrt(Dot(result, result.data()));
    const double error = std::abs(Dot(result, signs.data()) - Dot(input, folded.data()));
    if (!std::isfinite(error) || error > allowed) {
      return absl::DataLossError(absl::StrFormat("row %d: its signed sum is off by %g", r, error));
    }
  }
  return absl::StrFormat("largest error %.4f", worst);
}

}  // namespace warpline::cli
