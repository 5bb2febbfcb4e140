// Random inputs for `verify` and `bench`, the same on every run.
#ifndef WARPLINE_CLIENT_CLI_SYNTHETIC_H_
#define WARPLINE_CLIENT_CLI_SYNTHETIC_H_

#include <cstdint>

#include "client/cli/matrix.h"
#include "warpline/types.h"

namespace warpline::cli {

// f32 rows of softmax(3 * normal): a few likely tokens and a long tail.
Matrix RandomProbabilities(int64_t rows, int64_t vocabulary);

// Values of variance 1. A row does not depend on `rows`.
Matrix RandomActivations(DType dtype, int64_t rows, int64_t k);

// f16 values of variance 1 / k, so that products with activations have variance 1.
MatrixReader RandomWeights(int64_t n, int64_t k);

}  // namespace warpline::cli

#endif  // WARPLINE_CLIENT_CLI_SYNTHETIC_H_
