#include "kernels/head/cpu.h"

#include <algorithm>

#include "tensor/half.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/head/cpu.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace warpline::kernels::HWY_NAMESPACE {

// Compiled for each instruction set, so that a fused multiply-add is one instruction where the
// processor has it, and not a call.
HWY_FLATTEN void ApplyHead(const HeadTransform& head, int64_t first_token,
                           std::span<const float> sums, float* logits) {
  const ScaleAndCap finish(head);
  const float* bias = head.bias == nullptr ? nullptr : head.bias + first_token;
  for (size_t i = 0; i < sums.size(); ++i) {
    logits[i] = finish(bias == nullptr ? sums[i] : sums[i] + bias[i]);
  }
}

}  // namespace warpline::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace warpline::kernels {

HWY_EXPORT(ApplyHead);

void ApplyHead(const HeadTransform& head, int64_t first_token, std::span<const float> sums,
               float* logits) {
  HWY_DYNAMIC_DISPATCH(ApplyHead)(head, first_token, sums, logits);
}

void LogitsOnCpu(const LogitsArgs& args, ThreadPool& pool) {
  // A task is up to kSpan columns of as many rows as make that many elements.
  constexpr int64_t kSpan = 8192;
  if (args.columns == 0) return;
  const int64_t across = hwy::DivCeil(args.columns, kSpan);
  const int64_t rows_each = std::max<int64_t>(1, kSpan / args.columns);
  pool.ParallelFor(hwy::DivCeil(args.rows, rows_each) * across, [&](int64_t task) {
    const int64_t first_row = task / across * rows_each;
    const int64_t column = task % across * kSpan;
    const int64_t count = std::min(kSpan, args.columns - column);
    for (int64_t row = first_row; row < std::min(first_row + rows_each, args.rows); ++row) {
      const std::span sums(args.sums + row * args.sums_stride + column, count);
      const int64_t at = row * args.logits_stride + column;
      if (args.result == DType::kF32) {
        ApplyHead(args.head, column, sums, static_cast<float*>(args.logits) + at);
        continue;
      }
      float logits[kSpan];
      ApplyHead(args.head, column, sums, logits);
      std::transform(logits, logits + count, static_cast<uint16_t*>(args.logits) + at,
                     [&](float logit) { return FloatToHalf(args.result, logit); });
    }
  });
}

}  // namespace warpline::kernels
#endif
