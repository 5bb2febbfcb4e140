// Where a GPU keeps codes. They lie in the order in which lanes hand them to tensor cores, and a
// token's are packed so that a launch can leave out the last bit or two of each.
#ifndef WARPLINE_KERNELS_SCREEN_CUDA_LAYOUT_H_
#define WARPLINE_KERNELS_SCREEN_CUDA_LAYOUT_H_

#include <array>
#include <cstdint>

#include "kernels/screen/format.h"
#include "kernels/shared.h"

namespace warpline::kernels::screen {

inline constexpr int kWarpSize = 32;

// ---- Tokens ----
//
// A warp takes a segment, and four of its lanes share four neighbouring tokens. Of a token's chunk,
// the lane at place p has eight words: word i holds the codes of the four columns from 16i + 4p.
// Those are stored as eight planes. The first six planes hold the first six bits of every code, the
// seventh the seventh, and the eighth the last.

inline constexpr int kLanesPerToken = 4;
using Words = std::array<uint32_t, kCodeBits>;

// One chunk of a tile lies in one piece, plane after plane. In a plane, each lane has 16 bytes.
inline constexpr int kPlaneBytes = kTileSegments * kWarpSize * 16;
inline constexpr int kTileChunkBytes = kCodeBits * kPlaneBytes;

constexpr int64_t FirstPlaneOffset(int64_t token, int chunk, int place, int chunks) {
  constexpr int kTileTokens = kTileSegments * kSegmentTokens;
  const int lane = token % kTileTokens / 4 * kLanesPerToken + place;
  return (token / kTileTokens * chunks + chunk) * kTileChunkBytes + lane * 16 + token % 4 * 4;
}

// In each byte, the bits of `a` where `mask` is set, and those of `b` elsewhere.
WARPLINE_SHARED uint32_t Blend(uint32_t mask, uint32_t a, uint32_t b) {
  mask *= 0x01010101;
#ifdef __CUDA_ARCH__
  // The compiler would take two instructions.
  asm("lop3.b32 %0, %0, %1, %2, 0xe4;" : "+r"(a) : "r"(b), "r"(mask));
  return a;
#else
  return (a & mask) | (b & ~mask);
#endif
}

// Planes 0 to 5 have words 0 to 5 in their high six bits, and share out words 6 and 7 among their
// low two. Planes 6 and 7 have words 0 to 3 in their odd bits, and 4 to 7 in their even ones.
WARPLINE_SHARED Words Pack(const Words& words) {
  Words planes = {};
  for (int i = 0; i < kFewestBits; ++i) {
    planes[i] = Blend(0xfc, words[i], words[kFewestBits + i / 3] >> (6 - i % 3 * 2));
  }
  for (int i = 0; i < kCodeBits; ++i) {
    const int bit = i % 4 * 2 + (i < 4 ? 1 : 0);
    planes[6] |= (words[i] >> 1 & 0x01010101) << bit;
    planes[7] |= (words[i] & 0x01010101) << bit;
  }
  return planes;
}

// Where one of the last two planes is zero, so is that bit of every code.
WARPLINE_SHARED Words Unpack(const Words& planes) {
  const uint32_t last_bits[] = {Blend(0xaa, planes[6], planes[7] >> 1),
                                Blend(0xaa, planes[6] << 1, planes[7])};
  const auto gather = [&](int first) {
    return Blend(0xc0, planes[first] << 6,
                 Blend(0x30, planes[first + 1] << 4, planes[first + 2] << 2));
  };
  Words words;
  for (int i = 0; i < kCodeBits; ++i) {
    const uint32_t first_bits = i < kFewestBits ? planes[i] : gather((i - kFewestBits) * 3);
    words[i] = Blend(0xfc, first_bits, last_bits[i / 4] >> i % 4 * 2);
  }
  return words;
}

// ---- Hidden rows ----
//
// A tensor core's operand has room for the high and low bytes of a quad: four hidden rows. A quad's
// chunk is eight matrices, each with 16 columns of those eight rows of bytes.

inline constexpr int kMatrixBytes = 8 * 16;
inline constexpr int kQuadChunkBytes = 8 * kChunkColumns;
inline constexpr int kLowByteOffset = 16;  // From a code's high byte.

constexpr uint32_t HiddenCodeOffset(uint32_t row, uint32_t column, uint32_t quads) {
  return (column / kChunkColumns * quads + row / 4) * kQuadChunkBytes +
         column % kChunkColumns / 16 * kMatrixBytes + row % 4 * 2 * kLowByteOffset + column % 16;
}

}  // namespace warpline::kernels::screen

#endif  // WARPLINE_KERNELS_SCREEN_CUDA_LAYOUT_H_
