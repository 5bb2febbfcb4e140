#include "tests/kernels/screen/heads.h"

#include <algorithm>
#include <cmath>
#include <set>

namespace warpline::kernels::screen {
namespace {

void Scale(std::span<float> values, float factor) {
  for (float& value : values) value *= factor;
}

void ScaleColumn(Matrix& matrix, int column, float factor) {
  for (int row = 0; row < matrix.rows; ++row) matrix[row][column] *= factor;
}

// Logits have a standard deviation of about 3.
Scene Ordinary(const Shape& shape, Random& random) {
  return {random.Gaussian(shape.tokens, shape.width, 3 / std::sqrt(shape.width)),
          random.Gaussian(shape.rows, shape.width)};
}

Scene OutlierTokens(const Shape& shape, Random& random) {
  Scene scene = Ordinary(shape, random);
  for (const int token : random.Tokens(20, shape.tokens)) {
    Scale(scene.weights[token], random.Pick({0.0F, 1e-4F, 30.0F, 1e4F}));
    scene.weights[random.Below(shape.tokens)][random.Below(shape.width)] = 500 * random.Sign();
  }
  return scene;
}

Scene OutlierColumns(const Shape& shape, Random& random) {
  Scene scene = Ordinary(shape, random);
  for (int i = 0; i < 3; ++i) {
    ScaleColumn(scene.hidden, random.Below(shape.width), random.Pick({30.0F, 1000.0F}));
    ScaleColumn(scene.weights, random.Below(shape.width), random.Pick({0.0F, 1e-3F, 300.0F}));
  }
  return scene;
}

// Thousands of tokens are copies of a few, or differ from one in a single weight's last bits.
Scene Ties(const Shape& shape, Random& random) {
  Scene scene = Ordinary(shape, random);
  Matrix originals =
      random.Gaussian(random.Pick({1, 3, 40}), shape.width, 6 / std::sqrt(shape.width));
  for (const int token : random.Tokens(random.Pick({100, 3000}), shape.tokens)) {
    std::ranges::copy(originals[random.Below(originals.rows)], scene.weights[token].begin());
    if (random.OneIn(2)) scene.weights[token][random.Below(shape.width)] *= 1.01F;
  }
  return scene;
}

// Every token has the same large weights, whose products cancel or pile up. The dense sum's own
// rounding is then as large as the differences between tokens.
Scene SharedGiants(const Shape& shape, Random& random) {
  Scene scene = Ordinary(shape, random);
  Scale(scene.weights.values, random.Pick({1e-2F, 1e-3F}));
  const float size = random.Pick({16.0F, 1024.0F});
  const float last_sign = random.Sign();
  for (Matrix* matrix : {&scene.weights, &scene.hidden}) {
    for (int row = 0; row < matrix->rows; ++row) {
      (*matrix)[row].front() = matrix == &scene.hidden ? -size : size;
      (*matrix)[row].back() = matrix == &scene.hidden ? size * last_sign : size;
    }
  }
  return scene;
}

// Weights and hidden rows anywhere in their type's range: subnormal, or with sums that overflow.
Scene ExtremeSizes(const Shape& shape, Random& random) {
  Scene scene = Ordinary(shape, random);
  for (Matrix* matrix : {&scene.weights, &scene.hidden}) {
    const int exponent = shape.dtype == DType::kF16
                             ? random.Pick({-22, -17, -12, 0, 13})
                             : random.Pick({-128, -70, -46, -20, 0, 20, 44, 64, 125});
    Scale(matrix->values, std::ldexp(1.0F, exponent));
  }
  return scene;
}

// Each weight has its own exponent.
Scene MixedSizes(const Shape& shape, Random& random) {
  Scene scene = Ordinary(shape, random);
  for (Matrix* matrix : {&scene.weights, &scene.hidden}) {
    for (float& value : matrix->values) value = std::ldexp(value, random.Below(30) - 24);
  }
  return scene;
}

Scene NotFinite(const Shape& shape, Random& random) {
  Scene scene = Ordinary(shape, random);
  Matrix& matrix = random.OneIn(4) ? scene.hidden : scene.weights;
  for (const int row : random.Tokens(random.Pick({1, 2}), matrix.rows)) {
    matrix[row][random.Below(shape.width)] = random.Pick({INFINITY, -INFINITY, NAN, 3e38F, -1e20F});
  }
  return scene;
}

// Whole numbers from -1 to 1, so that every column has centre 0 and spread 2.
Matrix SmallIntegers(const Shape& shape, Random& random) {
  Matrix weights(shape.tokens, shape.width);
  for (float& value : weights.values) value = random.Below(3) - 1;
  return weights;
}

}  // namespace

Matrix Random::Gaussian(int rows, int width, float deviation) {
  Matrix matrix(rows, width);
  for (float& value : matrix.values) value = Normal() * deviation;
  return matrix;
}

std::vector<int> Random::Tokens(int count, int vocabulary) {
  std::set<int> tokens;
  for (int i = 0; i < count; ++i) tokens.insert(Below(vocabulary));
  return {tokens.begin(), tokens.end()};
}

// The last token's weight of 127 makes its step about 1. Its other weights are all read as code 0
// is, and are as far from that as they can be. The token before it has a small step, and a sum that
// is a little lower.
Scene LeaningWeightErrors(const Shape& shape, Random& random) {
  Scene scene = {SmallIntegers(shape, random), Matrix(shape.rows, shape.width)};
  const int last = shape.tokens - 1;
  const auto lean = [&](float by) { return CodeOffset(shape.bits) + by * CodesAlike(shape.bits); };
  for (int k = 1; k < shape.width; ++k) {
    const float sign = random.Sign();
    for (int row = 0; row < shape.rows; ++row) scene.hidden[row][k] = sign * (row + 1) / 64;
    scene.weights[std::max(last - 1, 0)][k] = lean((0.45F + random.Normal() / 16) * sign);
    scene.weights[last][k] = lean(0.49F * sign);
  }
  scene.weights[last][0] = 127;
  return scene;
}

// A hidden value of 32512 makes the row's step about 1, so its other values, all 0.49, have code 0.
// The last token gets its whole sum from those. The one before it gets a little less from the huge
// value, which the other tokens have no weight for.
Scene LeaningHiddenErrors(const Shape& shape, Random& random) {
  Scene scene = {SmallIntegers(shape, random), Matrix(shape.rows, shape.width)};
  const int last = shape.tokens - 1;
  for (int token = 0; token < last; ++token) scene.weights[token][0] = token % 3 == 0 ? -2 : 0;
  std::ranges::fill(scene.weights[std::max(last - 1, 0)], 0);
  scene.weights[std::max(last - 1, 0)][0] = 0.46F * 8 * shape.width / 32512;
  scene.weights[last][0] = 0;
  for (int row = 0; row < shape.rows; ++row) scene.hidden[row][0] = 32512;
  for (int k = 1; k < shape.width; ++k) {
    const float sign = random.Sign();
    for (int row = 0; row < shape.rows; ++row) scene.hidden[row][k] = 0.49F * sign;
    scene.weights[last][k] = 8 * sign;
  }
  return scene;
}

Scene Sparse(const Shape& shape, Random& random) {
  Scene scene = Ordinary(shape, random);
  for (float& value : scene.weights.values) value = random.OneIn(2) ? value : 0;
  for (float& value : scene.hidden.values) value = std::abs(value);
  return scene;
}

std::span<const Family> Families() {
  static constexpr Family kFamilies[] = {{"ordinary", Ordinary},
                                         {"leaning weight errors", LeaningWeightErrors},
                                         {"leaning hidden errors", LeaningHiddenErrors},
                                         {"outlier tokens", OutlierTokens},
                                         {"outlier columns", OutlierColumns},
                                         {"ties", Ties},
                                         {"sparse", Sparse},
                                         {"shared giants", SharedGiants},
                                         {"extreme sizes", ExtremeSizes},
                                         {"mixed sizes", MixedSizes},
                                         {"not finite", NotFinite}};
  return kFamilies;
}

}  // namespace warpline::kernels::screen
