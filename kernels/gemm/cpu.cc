// Every element is summed in one order, whatever the shape, the threads and the vector width: K is
// cut into chunks, a chunk is dealt round kStrands running sums, those are added as a tree, and the
// chunks are added in order. All of that is in the type Sum: float, or double for a long K.
#include "kernels/gemm/cpu.h"

#include <hwy/cache_control.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "tensor/half.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/gemm/cpu.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace warpline::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr int kStrands = 16;
constexpr int kChunk = 1024;
// A tile's sums stay in registers. A block is one thread's task; its chunk of B stays in L2.
constexpr int kTileRows = HWY_MAX_BYTES >= 64 || HWY_ARCH_ARM_A64 ? 6 : 3;
constexpr int kTileColumns = 4;
constexpr int kBlockRows = 96;
constexpr int kBlockColumns = 64;

template <typename Sum>
using SumTag = hn::CappedTag<Sum, kStrands>;

template <typename Half, typename Floats>
HWY_INLINE hn::Vec<Floats> LoadFloats(Floats d, const uint16_t* from) {
  const auto wide =
      hn::PromoteTo(d, hn::LoadU(hn::Rebind<Half, Floats>(), reinterpret_cast<const Half*>(from)));
  if (HWY_NATIVE_FMA || std::is_same_v<Half, hwy::bfloat16_t>) return wide;
  // Highway's emulation for old processors reads f16's infinities and NaNs as large numbers.
  return hn::IfThenElse(hn::Lt(hn::Abs(wide), hn::Set(d, 65536.0F)), wide,
                        hn::Or(wide, hn::Inf(d)));
}

template <typename Half, typename Sum>
HWY_INLINE hn::Vec<SumTag<Sum>> LoadWidened(const uint16_t* from) {
  const auto floats = LoadFloats<Half>(hn::Rebind<float, SumTag<Sum>>(), from);
  if constexpr (std::is_same_v<Sum, float>) {
    return floats;
  } else {
    return hn::PromoteTo(SumTag<Sum>(), floats);
  }
}

// Fills up with zeros to a whole number of strands.
template <typename Half, typename Sum>
void Widen(const uint16_t* from, int count, Sum* to) {
  const SumTag<Sum> d;
  const int lanes = hn::Lanes(d);
  const int whole = count / kStrands * kStrands;
  for (int i = 0; i < whole; i += lanes) hn::Store(LoadWidened<Half, Sum>(from + i), d, to + i);
  if (whole == count) return;
  uint16_t tail[kStrands] = {};
  std::copy(from + whole, from + count, tail);
  for (int i = 0; i < kStrands; i += lanes) {
    hn::Store(LoadWidened<Half, Sum>(tail + i), d, to + whole + i);
  }
}

template <typename Sum>
HWY_INLINE Sum AddStrands(const Sum* strands) {
  Sum quarter[4];
  for (int i = 0; i < 4; ++i) {
    quarter[i] = (strands[i] + strands[i + 8]) + (strands[i + 4] + strands[i + 12]);
  }
  return (quarter[0] + quarter[2]) + (quarter[1] + quarter[3]);
}

// One chunk of a few rows of A, against the same chunk of a block's rows of B.
template <typename Sum>
struct Strip {
  const Sum (*a)[kChunk];
  const uint16_t* b;
  int64_t b_stride;
  int columns;
  int depth;
  Sum (*sums)[kBlockColumns];
};

template <typename Half, int kRows, typename Sum>
HWY_INLINE void MultiplyTile(const Strip<Sum>& strip, int column) {
  using Vector = hn::Vec<SumTag<Sum>>;
  const SumTag<Sum> d;
  const int whole = strip.depth / kStrands * kStrands;
  const uint16_t* b[kTileColumns];
  uint16_t tails[kTileColumns][kStrands] = {};
  for (int j = 0; j < kTileColumns; ++j) {
    b[j] = strip.b + std::min(column + j, strip.columns - 1) * strip.b_stride;
    std::copy(b[j] + whole, b[j] + strip.depth, tails[j]);
  }

  const int64_t next_tile =
      column + 2 * kTileColumns <= strip.columns ? kTileColumns * strip.b_stride : 0;

  HWY_ALIGN Sum strands[kRows][kTileColumns][kStrands];
  for (int strand = 0; strand < kStrands; strand += hn::Lanes(d)) {
    Vector sums[kRows * kTileColumns];
#pragma GCC unroll 32
    for (Vector& sum : sums) sum = hn::Zero(d);
    const auto step = [&](int k, auto row_of_b) HWY_ATTR {
#pragma GCC unroll 8
      for (int j = 0; j < kTileColumns; ++j) {
        const Vector right = LoadWidened<Half, Sum>(row_of_b(j) + strand);
#pragma GCC unroll 8
        for (int i = 0; i < kRows; ++i) {
          Vector& sum = sums[i * kTileColumns + j];
          sum = hn::MulAdd(hn::Load(d, strip.a[i] + k + strand), right, sum);
        }
      }
    };
    for (int k = 0; k < whole; k += kStrands) {
      step(k, [&](int j) {
        // A chunk of a row is too short for the processor to learn to fetch ahead.
        hwy::Prefetch(b[j] + k + next_tile);
        return b[j] + k;
      });
    }
    if (whole < strip.depth) step(whole, [&](int j) { return tails[j]; });
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kTileColumns; ++i) {
      hn::Store(sums[i], d, strands[i / kTileColumns][i % kTileColumns] + strand);
    }
  }

  for (int i = 0; i < kRows; ++i) {
    for (int j = 0; j < kTileColumns; ++j) strip.sums[i][column + j] += AddStrands(strands[i][j]);
  }
}

template <typename Half, int kRows = kTileRows, typename Sum>
void MultiplyStrip(const Strip<Sum>& strip, int rows) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return MultiplyStrip<Half, kRows - 1>(strip, rows);
  }
  for (int j = 0; j < strip.columns; j += kTileColumns) MultiplyTile<Half, kRows>(strip, j);
}

template <typename Half, typename Sum>
void MultiplyBlock(const GemmArgs& args, int64_t row, int64_t column) {
  const int rows = std::min<int64_t>(kBlockRows, args.m - row);
  const int columns = std::min<int64_t>(kBlockColumns, args.n - column);
  const uint16_t* a = static_cast<const uint16_t*>(args.a) + row * args.k;
  const uint16_t* b = static_cast<const uint16_t*>(args.b) + column * args.k;

  HWY_ALIGN Sum wide[kTileRows][kChunk];
  Sum sums[kBlockRows][kBlockColumns];
  std::memset(sums, 0, rows * sizeof(sums[0]));
  for (int64_t k = 0; k < args.k; k += kChunk) {
    const int depth = std::min<int64_t>(kChunk, args.k - k);
    for (int first = 0; first < rows; first += kTileRows) {
      const int count = std::min(kTileRows, rows - first);
      for (int i = 0; i < count; ++i) Widen<Half>(a + (first + i) * args.k + k, depth, wide[i]);
      MultiplyStrip<Half>(Strip<Sum>{wide, b + k, args.k, columns, depth, sums + first}, count);
    }
  }

  for (int i = 0; i < rows; ++i) {
    const int64_t at = (row + i) * args.c_stride + column;
    if (args.result == DType::kF32) {
      std::copy_n(sums[i], columns, static_cast<float*>(args.c) + at);
    } else {
      std::transform(sums[i], sums[i] + columns, static_cast<uint16_t*>(args.c) + at,
                     [&](float sum) { return FloatToHalf(args.result, sum); });
    }
  }
}

template <typename Sum>
auto BlockFunction(DType operand) {
  return operand == DType::kF16 ? MultiplyBlock<hwy::float16_t, Sum>
                                : MultiplyBlock<hwy::bfloat16_t, Sum>;
}

void Multiply(const GemmArgs& args, ThreadPool& pool) {
  const int64_t down = hwy::DivCeil(args.m, kBlockRows);
  const int64_t across = hwy::DivCeil(args.n, kBlockColumns);
  const auto multiply_block = args.k <= kMaxF32SumK ? BlockFunction<float>(args.operand)
                                                    : BlockFunction<double>(args.operand);
  pool.ParallelFor(down * across, [&](int64_t block) {
    multiply_block(args, block / across * kBlockRows, block % across * kBlockColumns);
  });
}

}  // namespace
}  // namespace warpline::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace warpline::kernels {

HWY_EXPORT(Multiply);

void GemmOnCpu(const GemmArgs& args, ThreadPool& pool) {
  HWY_DYNAMIC_DISPATCH(Multiply)(args, pool);
}

}  // namespace warpline::kernels
#endif
