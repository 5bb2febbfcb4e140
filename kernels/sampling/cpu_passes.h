// The CPU sampler's passes over a row, in the widest vectors that the processor has.
#ifndef WARPLINE_KERNELS_SAMPLING_CPU_PASSES_H_
#define WARPLINE_KERNELS_SAMPLING_CPU_PASSES_H_

#include <cstdint>
#include <span>

#include "kernels/sampling/report.h"
#include "warpline/dtype.h"

namespace warpline::kernels::sampling {

inline constexpr int32_t kCpuBlock = 256;

struct Extremes {
  float min;
  float max;  // NaN if any value is.
};

// `dtype` is kF16 or kBF16.
void Widen(DType dtype, const uint16_t* halves, std::span<float> out);

Extremes FindExtremes(std::span<const float> values);

// Deals the values to the groups in turn, for as many whole turns as there are, and keeps each
// group's maximum. The groups are a multiple of kCpuBlock, and no more than the values.
void FindGroupMaxima(std::span<const float> values, std::span<float> groups);

// Writes the keys of the values from `position` on that exceed `bar`, in order, until `keys` is
// nearly full. Returns their number and advances `position`. `keys` holds at least kCpuBlock.
int32_t CollectAbove(std::span<const float> values, float bar, int32_t& position,
                     std::span<Key> keys);

// For each block of kCpuBlock values, writes the mass of those at or above `cut`.
void WeighBlocks(std::span<const float> values, const Weigher& weigher, Key cut, uint64_t* masses);

// The totals of the tokens at or above `cut`.
Totals SumTokens(std::span<const float> values, const Weigher& weigher, Key cut);

// The raw totals of a row of logits, by spans. They have no count.
Totals SumSpans(std::span<const float> logits, const Weigher& weigher);

}  // namespace warpline::kernels::sampling

#endif  // WARPLINE_KERNELS_SAMPLING_CPU_PASSES_H_
