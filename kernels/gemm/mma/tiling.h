// How our kernel cuts a product into blocks and warps. No choice here changes a bit of the result.
#ifndef WARPLINE_KERNELS_GEMM_MMA_TILING_H_
#define WARPLINE_KERNELS_GEMM_MMA_TILING_H_

#include <array>
#include <cstdint>

#include "kernels/gemm/args.h"

namespace warpline::kernels {

// Operands travel in slabs: 64 elements of K from each row of a block's tile.
inline constexpr int kSlabDepth = 64;
inline constexpr int kSlabRowBytes = 2 * kSlabDepth;
// Slabs start on multiples of this in shared memory, since the copy engine's swizzle needs it.
inline constexpr int kSlabAlignment = 1024;
inline constexpr int kMaxStages = 6;
inline constexpr int kMaxMultiplyingWarps = 8;

// Without a copy engine, it takes this many warps to keep enough loads in flight.
inline constexpr int kCopyingWarps = 4;

// The forms in which the kernel is compiled.
enum class Variant {
  kPlain,         // One chain of f32 additions for each element.
  kConditional,   // The same, in a launch that may turn out not to be needed.
  kCarried,       // Short chains, which are carried into a total that loses next to nothing.
  kCarriedOften,  // The same with chains half as long, which lose half as much on each term.
  kF64,
};

// Up to these K, the roundings of each carried sum add up to less than 0.01 for operands up to 1.
inline constexpr int64_t kMaxCarriedK = 32768;
inline constexpr int64_t kMaxOftenCarriedK = 2 * kMaxCarriedK;

constexpr Variant VariantFor(int64_t k) {
  if (k <= kMaxF32SumK) return Variant::kPlain;
  if (k <= kMaxCarriedK) return Variant::kCarried;
  return k <= kMaxOftenCarriedK ? Variant::kCarriedOften : Variant::kF64;
}

constexpr bool Carries(Variant variant) {
  return variant == Variant::kCarried || variant == Variant::kCarriedOften;
}

// Warps with this many rows always stand kGroupWarps side by side, so that on Hopper they can
// multiply as one group.
inline constexpr int kGroupRows = 64;
inline constexpr int kGroupWarps = 4;

// A warp's share of C, and the slabs in a pipeline stage. Each is one compiled kernel.
struct WarpTile {
  int rows;
  int columns;
  int slabs;

  // A warp on its own is slower with the largest tile than with the next.
  constexpr bool needs_group() const { return columns == 64; }

  // Only plain sums leave registers for the largest, and a conditional launch has few rows.
  constexpr bool ExistsAs(Variant variant) const {
    if (variant == Variant::kConditional) return rows < kGroupRows;
    return variant == Variant::kPlain || !needs_group();
  }
};
inline constexpr std::array<WarpTile, 6> kWarpTiles = {
    {{16, 16, 4}, {32, 16, 4}, {16, 32, 2}, {32, 32, 2}, {64, 32, 1}, {64, 64, 1}}};

// Groups that carry their sums need more registers than a block starts with. They take them from
// the copying warps, of which there must then be a whole group.
constexpr bool MovesRegisters(bool has_groups, Variant variant, int warp_rows) {
  return has_groups && Carries(variant) && warp_rows == kGroupRows;
}

struct Tiling {
  int kernel;  // An index into kWarpTiles.
  int warps_down;
  int warps_across;
  int stages;

  constexpr const WarpTile& warp() const { return kWarpTiles[kernel]; }
  constexpr int rows() const { return warps_down * warp().rows; }
  constexpr int columns() const { return warps_across * warp().columns; }
  constexpr int stage_bytes() const { return warp().slabs * (rows() + columns()) * kSlabRowBytes; }
  // The first kSlabAlignment bytes hold the barriers.
  constexpr int shared_bytes() const { return kSlabAlignment + stages * stage_bytes(); }
};

struct DeviceLimits {
  int multiprocessors;
  int shared_bytes;  // The most that a block can have.
  // What the kernel's code for this device uses. It may have been written for an older one.
  bool has_copy_engine = false;
  bool has_groups = false;
};

// A conditional launch has one wave of blocks, each of which takes several tiles.
Tiling ChooseTiling(int64_t m, int64_t n, const DeviceLimits& limits,
                    Variant variant = Variant::kPlain);

// How many of the last rows should have a launch of their own, or 0. A few rows past a multiple of
// the tile can take a whole wave of blocks, which is slower than reading B once more.
int64_t RowsToLaunchApart(int64_t m, int64_t n, const DeviceLimits& limits, Variant variant);

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_GEMM_MMA_TILING_H_
