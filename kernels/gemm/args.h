#ifndef WARPLINE_KERNELS_GEMM_ARGS_H_
#define WARPLINE_KERNELS_GEMM_ARGS_H_

#include <cstdint>

#include "warpline/dtype.h"

namespace warpline::kernels {

// Sums of up to this many terms are in f32. Longer ones would drift too far where their terms
// cancel, so they are kept more precisely, and are rounded to f32 at the end.
inline constexpr int64_t kMaxF32SumK = 16384;

// C = A·Bᵀ. An element's bits depend on its row of A and its row of B alone.
// Pointers are 256-byte aligned, in the memory of the device that runs the launch.
struct GemmArgs {
  DType operand = DType::kF16;  // kF16 or kBF16.
  DType result = DType::kF16;   // `operand` or kF32.
  const void* a = nullptr;      // [m, k], dense.
  const void* b = nullptr;      // [n, k], dense.
  void* c = nullptr;            // [m, n], rows `c_stride` elements apart.
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;  // 0 gives zeros.
  int64_t c_stride = 0;
  // Rows that `a` and `c` have room for. The launch may read any bits from the rows after `m`, and
  // write anything to them.
  int64_t row_capacity = 0;
  // B will not be seen again, so the launch uses a plan if its shape has one, but asks for none.
  bool one_off = false;
};

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_GEMM_ARGS_H_
