// Seeded heads and hidden rows, most of them made to break a bound.
#ifndef WARPLINE_TESTS_KERNELS_SCREEN_HEADS_H_
#define WARPLINE_TESTS_KERNELS_SCREEN_HEADS_H_

#include <initializer_list>
#include <random>
#include <vector>

#include "tests/kernels/screen/rig.h"

namespace warpline::kernels::screen {

class Random {
 public:
  explicit Random(uint32_t seed) : engine_(seed) {}

  int Below(int limit) { return static_cast<int>(engine_() % limit); }
  bool OneIn(int chances) { return Below(chances) == 0; }
  float Normal() { return normal_(engine_); }
  float Sign() { return OneIn(2) ? 1 : -1; }

  template <typename T>
  T Pick(std::initializer_list<T> choices) {
    return choices.begin()[Below(choices.size())];
  }

  Matrix Gaussian(int rows, int width, float deviation = 1);

  // Up to `count` distinct tokens, rising.
  std::vector<int> Tokens(int count, int vocabulary);

 private:
  std::mt19937 engine_;
  std::normal_distribution<float> normal_;
};

struct Scene {
  Matrix weights;
  Matrix hidden;
};

struct Shape {
  DType dtype;
  int tokens;
  int width;
  int rows;
  int bits = kCodeBits;  // That launches will read.
};

// The last token of each is its best for every hidden row, but one part of the bound is all that
// keeps it a candidate: the errors of that kind all lean the same way.
Scene LeaningWeightErrors(const Shape& shape, Random& random);
Scene LeaningHiddenErrors(const Shape& shape, Random& random);

// Half the weights are zero, and no hidden value is negative. With bits left out, a zero is read as
// more than it is, so the errors do not cancel.
Scene Sparse(const Shape& shape, Random& random);

struct Family {
  const char* name;
  Scene (*make)(const Shape& shape, Random& random);
};

std::span<const Family> Families();

}  // namespace warpline::kernels::screen

#endif  // WARPLINE_TESTS_KERNELS_SCREEN_HEADS_H_
