// What a screen holds. A weight is stored as
//
//   centre[column] + spread[column] * (step[token] * code + error)
//
// where the code is an 8-bit integer, and only the size of the errors is kept. A launch may read
// just the first 6 or 7 bits of each code. The errors are then larger, so each has its own sizes.
#ifndef WARPLINE_KERNELS_SCREEN_FORMAT_H_
#define WARPLINE_KERNELS_SCREEN_FORMAT_H_

#include <cstddef>
#include <cstdint>

#include "kernels/gemm/arithmetic.h"
#include "kernels/shared.h"

namespace warpline::kernels::screen {

// A segment is as many neighbouring tokens as share a word of a mask. The last one is filled up
// with copies of the last token.
inline constexpr int kSegmentTokens = 32;

// The codes have room for whole tiles, each of so many segments.
inline constexpr int kTileSegments = 4;

// A token's codes are filled up with zeros to a whole number of chunks.
inline constexpr int kChunkColumns = 128;

inline constexpr int kCodeBits = 8;
inline constexpr int kFewestBits = 6;
inline constexpr int kBitChoices = kCodeBits - kFewestBits + 1;

// How many neighbouring codes have the same first `bits`. They are read as their mean, which is the
// lowest of them plus CodeOffset.
constexpr int CodesAlike(int bits) { return 1 << (kCodeBits - bits); }
constexpr double CodeOffset(int bits) { return (CodesAlike(bits) - 1) / 2.0; }

struct Column {
  float centre;
  float spread;
};

// Each is a bf16 that was rounded up. Norms are Euclidean.
struct TokenNorms {
  uint16_t step;     // No error is more than half of this, times CodesAlike.
  uint16_t errors;   // The norm of the errors.
  uint16_t codes;    // The norm of step * code.
  uint16_t weights;  // The norm of (|weight| + |centre|) / spread. Infinite if too large.
};

// Where the parts lie in a screen's memory. Each back end has its own order for the codes.
class Format {
 public:
  constexpr Format(int64_t tokens, int64_t width)
      : segments_(DivideUp(tokens, kSegmentTokens)), chunks_(DivideUp(width, kChunkColumns)) {}

  constexpr int segments() const { return segments_; }
  constexpr int tiles() const { return DivideUp(segments_, kTileSegments); }
  constexpr int chunks() const { return chunks_; }
  constexpr int padded_tokens() const { return segments_ * kSegmentTokens; }
  constexpr int padded_width() const { return chunks_ * kChunkColumns; }
  constexpr int64_t bytes() const {
    return codes_at() + int64_t{tiles()} * kTileSegments * kSegmentTokens * padded_width();
  }

  WARPLINE_SHARED Column* columns(void* screen) const { return static_cast<Column*>(screen); }
  WARPLINE_SHARED TokenNorms* norms(void* screen, int bits) const {
    return At<TokenNorms>(screen, norms_at()) + (bits - kFewestBits) * padded_tokens();
  }
  WARPLINE_SHARED int8_t* codes(void* screen) const { return At<int8_t>(screen, codes_at()); }

 private:
  template <typename T>
  WARPLINE_SHARED static T* At(void* screen, int64_t offset) {
    return reinterpret_cast<T*>(static_cast<std::byte*>(screen) + offset);
  }

  constexpr int64_t norms_at() const { return padded_width() * sizeof(Column); }
  constexpr int64_t codes_at() const {
    return norms_at() + kBitChoices * padded_tokens() * sizeof(TokenNorms);
  }

  int segments_;
  int chunks_;
};

}  // namespace warpline::kernels::screen

#endif  // WARPLINE_KERNELS_SCREEN_FORMAT_H_
