// Conversions of arrays of elements. No pointer needs to be aligned.
#ifndef WARPLINE_TENSOR_FILE_CONVERT_H_
#define WARPLINE_TENSOR_FILE_CONVERT_H_

#include <cstdint>
#include <optional>

#include "warpline/dtype.h"

namespace warpline {

struct Misfit {
  int64_t index;
  double value;
};

// Converts between any two float types, rounding once, to nearest. Stops at the first finite value
// that `to` cannot hold, and returns it.
std::optional<Misfit> ConvertFloats(DType from, const void* in, int64_t count, DType to, void* out);

// Whether every float in the array is 0 or -0.
bool AllZero(DType dtype, const void* data, int64_t count);

// From 32 bits to 64.
void WidenIntegers(bool is_unsigned, const void* in, int64_t count, void* out);

void SwapBytes(DType dtype, void* data, int64_t count);

}  // namespace warpline

#endif  // WARPLINE_TENSOR_FILE_CONVERT_H_
