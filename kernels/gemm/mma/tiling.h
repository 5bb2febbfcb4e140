// How our kernel cuts a product into blocks and warps. No choice here changes a bit of the result.
#ifndef WARPLINE_KERNELS_GEMM_MMA_TILING_H_
#define WARPLINE_KERNELS_GEMM_MMA_TILING_H_

#include <array>
#include <cstdint>

namespace warpline::kernels {

// Operands travel in slabs: 64 elements of K from each row of a block's tile.
inline constexpr int kSlabDepth = 64;
inline constexpr int kSlabRowBytes = 2 * kSlabDepth;
// Slabs start on multiples of this in shared memory, since the copy engine's swizzle needs it.
inline constexpr int kSlabAlignment = 1024;
inline constexpr int kMaxStages = 6;
inline constexpr int kMaxMultiplyingWarps = 8;

// A warp's share of C, and the slabs in a pipeline stage. Each is one compiled kernel.
struct WarpTile {
  int rows;
  int columns;
  int slabs;
};
inline constexpr std::array<WarpTile, 5> kWarpTiles = {
    {{16, 16, 4}, {32, 16, 4}, {16, 32, 2}, {32, 32, 2}, {64, 32, 1}}};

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
};

// A `conditional` launch has one wave of blocks, each of which takes several tiles.
Tiling ChooseTiling(int64_t m, int64_t n, const DeviceLimits& limits, bool conditional = false);

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_GEMM_MMA_TILING_H_
