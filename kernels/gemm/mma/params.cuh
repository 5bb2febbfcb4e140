#ifndef WARPLINE_KERNELS_GEMM_MMA_PARAMS_CUH_
#define WARPLINE_KERNELS_GEMM_MMA_PARAMS_CUH_

#include <cuda.h>

#include <cstdint>

namespace warpline::kernels::mma {

// What the kernel is told.
struct Params {
  CUtensorMap a_map;  // These two are for the copy engine.
  CUtensorMap b_map;
  const uint16_t* a;
  const uint16_t* b;
  void* c;
  int64_t c_stride;
  int m;
  int n;
  int k;
  int tile_rows;
  int tile_columns;
  int b_offset;  // A slab has the tile's rows of A, and then those of B.
  int slab_bytes;
  int multiplying_warps;
  int stages;
  int steps;         // Stages' worth of K.
  int copied_bytes;  // By the copy engine, for each stage.
  bool f32_result;
  bool aligned_pairs;  // Whether two neighbours in C can be one store.
  // For a conditional kernel.
  int sweep_columns;  // From one of a block's tiles to its next.
  const uint32_t* only_if;
};

}  // namespace warpline::kernels::mma

#endif  // WARPLINE_KERNELS_GEMM_MMA_PARAMS_CUH_
