// How the screen reaches a block of Rough. The block works in rounds, each of which takes a tile or
// two. One warp keeps a ring of their chunks in shared memory full, and runs on from one
// round into the next.
#ifndef WARPLINE_KERNELS_SCREEN_CUDA_RING_CUH_
#define WARPLINE_KERNELS_SCREEN_CUDA_RING_CUH_

#include <algorithm>

#include "kernels/screen/cuda/launch.h"
#include "kernels/screen/cuda/loader.cuh"
#include "kernels/screen/cuda/ptx.cuh"

namespace warpline::kernels::screen {

inline constexpr int kRoundTiles = kWarps / kTileSegments;
inline constexpr int kMostStages = 8;

// Neighbouring tiles, up to kRoundTiles. None means that no work is left.
struct Round {
  int first;
  int tiles;
};

// Deals the tiles out to the blocks, in one of two ways.
//
// With up to 32 rows, memory sets the pace, and it serves some multiprocessors a third faster than
// others. So a block draws the number of its next round when it needs one. A block's last two
// rounds or so have a single tile, so that the blocks end together.
//
// With more, a single tile takes nearly as long as a whole round. So each block has an even
// share, and starts with its odd tile if it has one, so that not all write their bounds at once.
class Schedule {
 public:
  Schedule(int tiles, int multiprocessors, bool even_shares)
      : tiles_(tiles), blocks_(std::min(tiles, multiprocessors)), even_shares_(even_shares) {
    const int after_first = tiles - blocks_;
    whole_rounds_ = std::max(std::min(after_first, blocks_), tiles / kRoundTiles - blocks_);
  }

  int blocks() const { return blocks_; }

  __device__ Round First() const {
    return even_shares_ ? OfShare(blockIdx.x * tiles_ / blocks_) : Numbered(blockIdx.x);
  }

  // For the lanes that load.
  __device__ Round After(const Round& round, uint32_t* tickets) const {
    if (even_shares_) return OfShare(round.first + round.tiles);
    return Numbered(blocks_ + loader::FromLeader(loader::Leads() ? atomicAdd(tickets, 1) : 0));
  }

 private:
  static_assert(kRoundTiles == 2);

  __device__ Round OfShare(int first) const {
    const int left = (blockIdx.x + 1) * tiles_ / blocks_ - first;
    return {first, left % 2 != 0 ? 1 : min(left, kRoundTiles)};
  }

  __device__ Round Numbered(int number) const {
    const int first = number + min(number, whole_rounds_);
    return {first, max(0, min(number < whole_rounds_ ? kRoundTiles : 1, tiles_ - first))};
  }

  int tiles_;
  int blocks_;
  bool even_shares_;
  int whole_rounds_;  // If they are numbered.
};

// The start of a block's shared memory. The stages follow.
struct alignas(128) Header {
  // Barriers: a stage's copies have arrived, and every multiplying thread has read them.
  uint64_t full[kMostStages];
  uint64_t free[kMostStages];
  Round rounds[kMostStages];  // For a stage that holds a round's first chunk.
  RowFactors factors[kMaxScreenedRows];
  bool has_edits[kMaxScreenedRows];
};

// A stage holds one chunk of each tile's codes, and then of the hidden rows'.
struct Stages {
  constexpr int bytes() const { return kRoundTiles * tile_bytes + hidden_bytes; }

  int tile_bytes;
  int hidden_bytes;
  int count;
};

// A position in the ring of stages.
class Ring {
 public:
  __device__ Ring(Header& header, const Stages& stages) : header_(header), stages_(stages) {}

  __device__ uint32_t full() const { return ptx::SharedAddress(header_.full + stage_); }
  __device__ uint32_t free() const { return ptx::SharedAddress(header_.free + stage_); }
  __device__ Round& round() const { return header_.rounds[stage_]; }
  __device__ uint32_t parity() const { return parity_; }
  __device__ const uint4* codes(int tile) const {
    return reinterpret_cast<const uint4*>(reinterpret_cast<const char*>(&header_ + 1) +
                                          stage_ * stages_.bytes() + tile * stages_.tile_bytes);
  }
  __device__ uint32_t hidden_codes() const { return ptx::SharedAddress(codes(kRoundTiles)); }

  __device__ void Advance() {
    if (++stage_ < stages_.count) return;
    stage_ = 0;
    parity_ ^= 1;
  }

 private:
  Header& header_;
  const Stages& stages_;
  int stage_ = 0;
  uint32_t parity_ = 0;
};

// Fills the ring. For the lanes that load.
class Copier {
 public:
  __device__ Copier(const ScreenArgs& args, const Workspace& workspace, const Stages& stages)
      : codes_(args.head.format().codes(args.head.screen)),
        chunks_(args.head.format().chunks()),
        workspace_(workspace),
        stages_(stages) {}

  __device__ void CopyCodes(const Ring& ring, const Round& round, int chunk) const {
#pragma unroll 1
    for (int tile = 0; tile < round.tiles; ++tile) {
      const int64_t index = (round.first + tile) * chunks_ + chunk;
      loader::Copy(ptx::SharedAddress(ring.codes(tile)), codes_ + index * kTileChunkBytes,
                   stages_.tile_bytes, ring.full(), ptx::ReadOncePolicy());
    }
  }

  // Comes after CopyCodes, and completes the stage.
  __device__ void CopyHiddenCodes(const Ring& ring, const Round& round, int chunk) const {
    if (chunk == 0 && loader::Leads()) ring.round() = round;
    loader::Copy(ring.hidden_codes(), workspace_.hidden_codes + chunk * stages_.hidden_bytes,
                 stages_.hidden_bytes, ring.full());
    loader::EndPhase(ring.full(), round.tiles * stages_.tile_bytes + stages_.hidden_bytes);
  }

  // Copies `round` from `chunk` on, and then every round that the block draws.
  __device__ void CopyTheRest(Ring ring, Round round, int chunk, const Schedule& schedule) const {
    for (; round.tiles > 0; chunk = 0) {
      for (; chunk < chunks_; ++chunk, ring.Advance()) {
        ptx::Wait(ring.free(), ring.parity() ^ 1);
        CopyCodes(ring, round, chunk);
        CopyHiddenCodes(ring, round, chunk);
      }
      round = schedule.After(round, &workspace_.progress->tickets);
    }
    ptx::Wait(ring.free(), ring.parity() ^ 1);
    if (loader::Leads()) ring.round() = round;
    loader::EndPhase(ring.full(), 0);
    loader::Finish();
  }

 private:
  const int8_t* codes_;
  int chunks_;
  const Workspace& workspace_;
  const Stages& stages_;
};

}  // namespace warpline::kernels::screen

#endif  // WARPLINE_KERNELS_SCREEN_CUDA_RING_CUH_
