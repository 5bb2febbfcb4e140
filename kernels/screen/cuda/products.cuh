// The integer products of a segment's codes and the hidden rows', a chunk at a time.
#ifndef WARPLINE_KERNELS_SCREEN_CUDA_PRODUCTS_CUH_
#define WARPLINE_KERNELS_SCREEN_CUDA_PRODUCTS_CUH_

#include "kernels/screen/cuda/layout.h"
#include "kernels/screen/cuda/ptx.cuh"

namespace warpline::kernels::screen {

// A lane's products: those of its four tokens with one row of each quad. Every warp of a tile calls
// AddChunk together.
template <int kQuads>
class Products {
 public:
  // `planes` is the lane's 16 bytes of the first plane. Both operands are in shared memory,
  // which the loader may overwrite once this returns.
  __device__ void AddChunk(const uint4* planes, int bits, uint32_t hidden) {
    Words packed[4];
#pragma unroll
    for (int i = 0; i < kCodeBits; ++i) {
      const uint4 plane = i < kFewestBits || i < bits ? planes[i * kPlaneBytes / 16] : uint4{};
      packed[0][i] = plane.x;
      packed[1][i] = plane.y;
      packed[2][i] = plane.z;
      packed[3][i] = plane.w;
    }
    Words tokens[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) tokens[i] = Unpack(packed[i]);
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    // With so many rows, single warps' products could not keep up with memory.
    if constexpr (kQuads % 8 == 0) return AddAsGroup(tokens, hidden);
#endif
    AddAsWarp(tokens, hidden);
    ptx::FenceLoads();
  }

  // The two parts are from the hidden row's high and low bytes.
  __device__ float Of(int token, int quad) const {
    const int4& sum = sums_[token / 2][quad];
    return token % 2 == 0 ? fmaf(sum.x, 256.0F, sum.y) : fmaf(sum.z, 256.0F, sum.w);
  }

 private:
  // An instruction takes a pair of the lane's tokens, and a step of 32 columns.
  static constexpr int kSteps = kChunkColumns / 32;

  __device__ static uint4 Left(const Words (&tokens)[4], int pair, int step) {
    const Words& upper = tokens[2 * pair];
    const Words& lower = tokens[2 * pair + 1];
    return {upper[2 * step], lower[2 * step], upper[2 * step + 1], lower[2 * step + 1]};
  }

  __device__ void AddAsWarp(const Words (&tokens)[4], uint32_t hidden) {
    hidden += threadIdx.x % kWarpSize * 16;
#pragma unroll
    for (int step = 0; step < kSteps; step += 2) {
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        const uint4 right =
            ptx::LoadMatrices(hidden + quad * kQuadChunkBytes + 2 * step * kMatrixBytes);
#pragma unroll
        for (int pair = 0; pair < 2; ++pair) {
          ptx::MultiplyAddBytes(sums_[pair][quad], Left(tokens, pair, step), right.x, right.y);
          ptx::MultiplyAddBytes(sums_[pair][quad], Left(tokens, pair, step + 1), right.z, right.w);
        }
      }
    }
  }

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  __device__ void AddAsGroup(Words (&tokens)[4], uint32_t hidden) {
#pragma unroll
    for (int i = 0; i < 4 * kCodeBits; ++i) ptx::Pin(tokens[i / kCodeBits][i % kCodeBits]);
    PinSums();
    ptx::FenceRegisters();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int quad = 0; quad < kQuads; quad += 8) {
        const uint32_t right = hidden + quad * kQuadChunkBytes + 2 * step * kMatrixBytes;
#pragma unroll
        for (int pair = 0; pair < 2; ++pair) {
          ptx::StartGroupProduct<kQuadChunkBytes>(&sums_[pair][quad], Left(tokens, pair, step),
                                                  right);
        }
      }
    }
    ptx::WaitForGroupProducts();
    PinSums();
  }

  __device__ void PinSums() {
#pragma unroll
    for (int i = 0; i < 2 * kQuads; ++i) {
      int4& sum = sums_[i / kQuads][i % kQuads];
      ptx::Pin(sum.x);
      ptx::Pin(sum.y);
      ptx::Pin(sum.z);
      ptx::Pin(sum.w);
    }
  }
#endif

  int4 sums_[2][kQuads] = {};
};

}  // namespace warpline::kernels::screen

#endif  // WARPLINE_KERNELS_SCREEN_CUDA_PRODUCTS_CUH_
