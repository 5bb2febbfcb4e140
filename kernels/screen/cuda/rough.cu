// The pass that reads the screen. There is one block for each multiprocessor. In each of its rounds
// a warp takes one segment, walks its columns a chunk at a time, and then writes its bounds.
#include <algorithm>
#include <array>
#include <climits>
#include <utility>

#include "kernels/screen/bar.h"
#include "kernels/screen/cuda/bounds.cuh"
#include "kernels/screen/cuda/launch.h"
#include "kernels/screen/cuda/products.cuh"
#include "kernels/screen/cuda/ring.cuh"

namespace warpline::kernels::screen {
namespace {

__device__ SegmentBest SwapWithPartner(SegmentBest best, int distance) {
  return {__shfl_xor_sync(~0U, best.upper, distance), __shfl_xor_sync(~0U, best.guess, distance)};
}

// Eight lanes work on the same row of each quad. This joins their bests, for up to eight quads, and
// gives quad i's to the i-th of the eight. At each step a lane hands half its quads to its partner.
template <int kCount>
__device__ SegmentBest JoinLanes(SegmentBest (&bests)[kCount]) {
#pragma unroll
  for (int half = 4; half > 0; half /= 2) {
    const bool upper = (threadIdx.x & 4 * half) != 0;
#pragma unroll
    for (int i = 0; i < min(half, kCount); ++i) {
      const SegmentBest low = bests[i];
      const SegmentBest high = bests[half < kCount ? i + half : i];
      bests[i] = upper ? high : low;
      bests[i].Add(SwapWithPartner(upper ? low : high, 4 * half));
    }
  }
  return bests[0];
}

// A lane's part of a segment: four tokens, for one row of each quad. It is made before the walk, so
// that its loads have arrived by the end.
template <int kQuads>
class LaneTokens {
 public:
  __device__ LaneTokens(const ScreenArgs& args, const Workspace& workspace, const Header& header,
                        int segment)
      : args_(args), workspace_(workspace), header_(header), segment_(segment) {
    const Format format = args.head.format();
    const auto* norms =
        reinterpret_cast<const uint2*>(format.norms(args.head.screen, workspace.bits));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      norms_[i] = __ldg(norms + first() + i);
      biases_[i] = BiasOf(args, min(first() + i, static_cast<int>(args.head.tokens) - 1));
    }
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const int row = OwnRow(i);
      plain_[i] = header.has_edits[row] ? workspace.plain[row * format.segments() + segment] : ~0U;
    }
  }

  // Writes the bounds, and the segment's best ones. kSimple says that there is no bias, mask or
  // edit, which saves a quarter of the work.
  template <bool kSimple, bool kShort>
  __device__ void Finish(const Products<kQuads>& products) const {
    const uint32_t present = TokensPresent(args_.head, segment_);
    const int rows = first() < args_.head.tokens ? args_.rows() : 0;
    float* room = args_.sums(RowIn(0));
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) {
      SegmentBest bests[kQuads / kOwnRows];
#pragma unroll
      for (int i = 0; i < kQuads / kOwnRows; ++i, room += 4 * args_.sample.row_stride) {
        const int quad = 8 * own + i;
        const RowFactors factors = header_.factors[RowIn(quad)];
        // Tokens that fill up a segment copy its last, so only a mask or an edit sets them apart.
        const uint32_t plain =
            kSimple ? ~0U : __shfl_sync(~0U, plain_[own] & present, RowIn(i)) >> 4 * turn();
        FourFloats uppers;
#pragma unroll
        for (int token = 0; token < 4; ++token) {
          const Estimate estimate =
              EstimateSum(products.Of(token, quad), BitCast<TokenNorms>(norms_[token]), factors);
          uppers[token] = estimate.upper;
          if constexpr (kSimple) {
            bests[i].Add(SegmentBest{estimate.upper, estimate.guess});
          } else {
            bests[i].Add(estimate, biases_[token], (plain >> token & 1) != 0);
          }
        }
        if (RowIn(quad) < rows) {
          RowBounds{room, factors.base, kShort}.Store(first(), uppers);
        }
      }
      const SegmentBest best = JoinLanes(bests);
      const int row = OwnRow(own);
      if (row < args_.rows()) {
        workspace_.segment_uppers[row * args_.head.format().segments() + segment_] = best.upper;
        atomicMax(workspace_.group_guesses + row * kGroups + segment_ % kGroups,
                  sampling::Ordered(best.guess));
      }
      __syncwarp();
    }
  }

 private:
  // A row has eight lanes. They take turns, a quad each, to load and store its words for a segment.
  static constexpr int kOwnRows = DivideUp(kQuads, 8);
  __device__ static int turn() { return threadIdx.x % kWarpSize / 4; }
  __device__ static int OwnRow(int index) { return RowIn(8 * index + turn()); }

  __device__ static int RowIn(int quad) { return 4 * quad + static_cast<int>(threadIdx.x % 4); }
  __device__ int first() const { return segment_ * kSegmentTokens + 4 * turn(); }

  const ScreenArgs& args_;
  const Workspace& workspace_;
  const Header& header_;
  int segment_;
  uint2 norms_[4];
  float biases_[4];
  uint32_t plain_[kOwnRows];
};

// The warp after the multiplying ones does the copying. With the most rows, they need nearly all
// the registers. Only a whole warp group can give its own up, so three idle warps come along.
constexpr bool MovesRegisters(int quads) { return quads > 8; }
constexpr int BlockThreads(int quads) {
  return kThreads + (MovesRegisters(quads) ? 4 : 1) * kWarpSize;
}

// WantsShortBounds needs over eight rows.
constexpr int kFewestQuadsIfShort = 4;

template <int kQuads>
__global__ __launch_bounds__(BlockThreads(kQuads),
                             1) void Rough(const __grid_constant__ ScreenArgs args,
                                           const __grid_constant__ Workspace workspace,
                                           const __grid_constant__ Schedule schedule,
                                           const __grid_constant__ Stages stages) {
  extern __shared__ __align__(128) char memory[];
  Header& header = *reinterpret_cast<Header*>(memory);
  const int warp = ptx::Uniform(threadIdx.x / kWarpSize);
  const Format format = args.head.format();
  Ring ring(header, stages);
  const Copier copier(args, workspace, stages);
  const Round first_round = schedule.First();
  const int early_chunks = min(format.chunks(), stages.count);
  const auto for_early_chunks = [&](auto visit) {
    Ring at = ring;
#pragma unroll 1
    for (int chunk = 0; chunk < early_chunks; ++chunk, at.Advance()) visit(at, chunk);
    return at;
  };

  // Start. The screen does not depend on Prepare, so its first chunks load while that runs.
  ptx::LetNextKernelStart();
  if (warp == kWarps) {
    if (ptx::Elect()) {
      for (int i = 0; i < kMostStages; ++i) {
        ptx::InitBarrier(ptx::SharedAddress(header.full + i), loader::kArrivals);
        ptx::InitBarrier(ptx::SharedAddress(header.free + i), kThreads);
      }
      ptx::PublishBarriers();
    }
    __syncwarp();
    if (loader::TakesPart()) {
      for_early_chunks(
          [&](const Ring& at, int chunk) { copier.CopyCodes(at, first_round, chunk); });
    }
  }
  const bool has_row = threadIdx.x < args.rows();
  if (threadIdx.x < kMaxScreenedRows) {
    header.has_edits[threadIdx.x] = has_row && HasMaskOrEdits(args.sample.params[threadIdx.x]);
  }
  ptx::WaitForLastKernel();
  if (warp == kWarps && loader::TakesPart()) {
    for_early_chunks(
        [&](const Ring& at, int chunk) { copier.CopyHiddenCodes(at, first_round, chunk); });
  }
  RowFactors factors = {.step = 1};
  if (has_row) factors = workspace.progress->factors[threadIdx.x];
  if (threadIdx.x < kMaxScreenedRows) header.factors[threadIdx.x] = factors;
  if (__syncthreads_and(factors.usable()) == 0) {
    // The dense path will run. The block's memory must outlive the copies into it.
    for_early_chunks([](const Ring& at, int) { ptx::Wait(at.full(), 0); });
    return;
  }

  // Copy.
  if (warp >= kWarps) {
    if constexpr (MovesRegisters(kQuads)) group::KeepOnlyRegisters<40>();
    if (warp > kWarps || !loader::TakesPart()) return;
    copier.CopyTheRest(for_early_chunks([](const Ring&, int) {}), first_round, early_chunks,
                       schedule);
    return;
  }

  // Multiply. A warp with no segment in a round still keeps in step.
  if constexpr (MovesRegisters(kQuads)) group::TakeRegisters<232>();
  const int tile = warp / kTileSegments;
  const int lane = threadIdx.x % kWarpSize;
  const bool simple =
      args.sample.head.bias == nullptr &&
      !__any_sync(~0U, header.has_edits[lane] || header.has_edits[kWarpSize + lane]);
  while (true) {
    ptx::Wait(ring.full(), ring.parity());
    const Round round = {ptx::Uniform(ring.round().first), ptx::Uniform(ring.round().tiles)};
    if (round.tiles == 0) break;
    const bool has_tile = tile < round.tiles;
    const int segment = round.first * kTileSegments + warp;
    const LaneTokens<kQuads> tokens(args, workspace, header, min(segment, format.segments() - 1));
    Products<kQuads> products;
    for (int chunk = 0; chunk < format.chunks(); ++chunk, ring.Advance()) {
      ptx::Wait(ring.full(), ring.parity());
      if (has_tile) {
        products.AddChunk(ring.codes(tile) + threadIdx.x % (kPlaneBytes / 16), workspace.bits,
                          ring.hidden_codes());
      }
      ptx::Arrive(ring.free());
    }
    if (!has_tile || segment >= format.segments()) continue;
    if (kQuads < kFewestQuadsIfShort || !workspace.short_bounds) {
      tokens.template Finish</*kSimple=*/false, /*kShort=*/false>(products);
    } else if (simple) {
      tokens.template Finish</*kSimple=*/true, /*kShort=*/true>(products);
    } else {
      tokens.template Finish</*kSimple=*/false, /*kShort=*/true>(products);
    }
  }
}

template <size_t... kIndex>
constexpr auto Kernels(std::index_sequence<kIndex...>) {
  return std::array{&Rough<kQuadCounts[kIndex]>...};
}

constexpr auto kKernels = Kernels(std::make_index_sequence<std::size(kQuadCounts)>());

}  // namespace

cudaError_t LoadRough(const Gpu& gpu) {
  for (const auto kernel : kKernels) {
    if (const cudaError_t error = LoadKernel(kernel, gpu.shared_bytes)) return error;
  }
  return cudaSuccess;
}

cudaError_t LaunchRough(const ScreenArgs& args, const Workspace& workspace, const Gpu& gpu,
                        cudaStream_t stream) {
  Stages stages = {.tile_bytes = workspace.bits * kPlaneBytes,
                   .hidden_bytes = workspace.quads * kQuadChunkBytes};
  const bool many_rows = workspace.quads >= 8;
  // With fewer rows a shorter ring will do. That leaves room for a block of Prepare on the same
  // multiprocessor, and with up to four rows for one of Exact.
  const int wanted = many_rows ? INT_MAX : workspace.quads > 1 ? 180 << 10 : 120 << 10;
  const int room = std::min<int>(wanted, gpu.shared_bytes - sizeof(Header));
  stages.count = std::min(kMostStages, room / stages.bytes());
  const Schedule schedule(args.head.format().tiles(), gpu.multiprocessors,
                          /*even_shares=*/workspace.quads > 8);
  const EarlyLaunch launch(gpu, schedule.blocks(), BlockThreads(workspace.quads),
                           sizeof(Header) + stages.count * stages.bytes(), stream);
  const auto kernel = std::ranges::find(kQuadCounts, workspace.quads) - kQuadCounts;
  return cudaLaunchKernelEx(&launch.config, kKernels[kernel], args, workspace, schedule, stages);
}

}  // namespace warpline::kernels::screen
