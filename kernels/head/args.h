#ifndef WARPLINE_KERNELS_HEAD_ARGS_H_
#define WARPLINE_KERNELS_HEAD_ARGS_H_

#include <cstdint>

#include "kernels/head/transform.h"
#include "warpline/dtype.h"

namespace warpline::kernels {

// Writes out the logits that a head makes of a GEMM's f32 sums, with the same bits on every back
// end. Sampling does not need this launch: it applies the head as it reads the sums. Pointers are
// to the memory of the device that runs the launch.
struct LogitsArgs {
  HeadTransform head;
  const float* sums = nullptr;  // [rows, columns], rows `sums_stride` elements apart.
  int64_t sums_stride = 0;
  DType result = DType::kF32;  // kF32; or kF16 or kBF16, to which each logit is rounded once.
  // [rows, columns], rows `logits_stride` elements apart. It may be `sums` itself if the type and
  // the stride are the same.
  void* logits = nullptr;
  int64_t logits_stride = 0;
  int64_t rows = 0;
  int64_t columns = 0;
};

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_HEAD_ARGS_H_
