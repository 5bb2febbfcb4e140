// The pass that reads the screen. There is one block for each multiprocessor, and it works in
// rounds. In a round each warp takes one segment, and walks its columns in steps. The copy engine
// keeps a ring of steps in shared memory full, and runs on from one round into the next.
#include <algorithm>
#include <array>
#include <utility>

#include "kernels/screen/bar.h"
#include "kernels/screen/cuda/launch.h"
#include "kernels/screen/cuda/ptx.cuh"

namespace warpline::kernels::screen {
namespace {

constexpr int kStepChunks = 2;
constexpr int kWarpStepBytes = kStepChunks * kSegmentChunkBytes;
// More would leave no room for a block of Prepare on the same multiprocessor.
constexpr int kMostStages = 5;

// Neighbouring segments, one for each warp at most. None means that no work is left.
struct Round {
  int first;
  int segments;
};

// Cuts the segments into numbered rounds. Memory serves some multiprocessors a third faster than
// others, so a block draws its next number when it needs one. A block's last two rounds or so are
// half the size, so that the blocks end together.
class Schedule {
 public:
  Schedule(int segments, int multiprocessors)
      : segments_(segments), size_(std::min<int>(kWarps, DivideUp(segments, multiprocessors))) {
    const int one_each = multiprocessors * size_;
    whole_rounds_ = DivideUp(std::max(segments - one_each, std::min(one_each, segments)), size_);
    blocks_ = std::min(multiprocessors, whole_rounds_);
  }

  // Each starts with the round that has its own number.
  int blocks() const { return blocks_; }

  __device__ Round operator[](int number) const {
    const int halves = max(0, number - whole_rounds_);
    const int first = (number - halves) * size_ + halves * (kWarps / 2);
    return {first, max(0, min(number < whole_rounds_ ? size_ : kWarps / 2, segments_ - first))};
  }

 private:
  int segments_;
  int size_;  // Of a whole round.
  int whole_rounds_;
  int blocks_;
};

// The start of a block's shared memory. The stages follow.
struct alignas(128) Header {
  // Barriers: a stage's copies have arrived, and every multiplying thread has read them.
  uint64_t full[kMostStages];
  uint64_t free[kMostStages];
  Round rounds[kMostStages];  // For a stage that holds a round's first step.
  RowFactors factors[kMaxScreenedRows];
  bool has_edits[kMaxScreenedRows];
};

// A stage holds each warp's codes for one step, and then the hidden rows'.
constexpr int StageBytes(int quads) {
  return kWarps * kWarpStepBytes + kStepChunks * quads * kQuadChunkBytes;
}

// A position in the ring of stages.
class Ring {
 public:
  __device__ Ring(Header& header, int stages, int stage_bytes)
      : header_(header), stages_(stages), stage_bytes_(stage_bytes) {}

  __device__ uint32_t full() const { return ptx::SharedAddress(header_.full + stage_); }
  __device__ uint32_t free() const { return ptx::SharedAddress(header_.free + stage_); }
  __device__ Round& round() const { return header_.rounds[stage_]; }
  __device__ uint32_t parity() const { return parity_; }
  __device__ const uint4* codes(int warp) const {
    return reinterpret_cast<const uint4*>(&header_ + 1) +
           (stage_ * stage_bytes_ + warp * kWarpStepBytes) / 16;
  }
  __device__ const uint4* hidden_codes() const { return codes(kWarps); }

  __device__ void Advance() {
    if (++stage_ < stages_) return;
    stage_ = 0;
    parity_ ^= 1;
  }

 private:
  Header& header_;
  int stages_;
  int stage_bytes_;
  int stage_ = 0;
  uint32_t parity_ = 0;
};

// Fills the ring. For one thread.
class Copier {
 public:
  __device__ Copier(const ScreenArgs& args, const Workspace& workspace)
      : codes_(args.head.format().codes(args.head.screen)),
        chunks_(args.head.format().chunks()),
        workspace_(workspace) {}

  // This and the next copy the step that starts at `chunk`.
  __device__ void CopyCodes(const Ring& ring, const Round& round, int chunk) const {
    const int64_t segment_bytes = chunks_ * kSegmentChunkBytes;
    const int8_t* from = codes_ + round.first * segment_bytes + chunk * kSegmentChunkBytes;
#pragma unroll 1
    for (int warp = 0; warp < round.segments; ++warp, from += segment_bytes) {
      ptx::CopyBytesOnce(ptx::SharedAddress(ring.codes(warp)), from,
                         ChunksFrom(chunk) * kSegmentChunkBytes, ring.full());
    }
  }

  // Also tells the barrier how many bytes the whole step has.
  __device__ void CopyHiddenCodes(const Ring& ring, const Round& round, int chunk) const {
    const int chunk_bytes = workspace_.quads * kQuadChunkBytes;
    if (chunk == 0) ring.round() = round;
    ptx::ArriveExpecting(ring.full(),
                         ChunksFrom(chunk) * (round.segments * kSegmentChunkBytes + chunk_bytes));
    ptx::CopyBytes(ptx::SharedAddress(ring.hidden_codes()),
                   workspace_.hidden_codes + chunk * chunk_bytes, ChunksFrom(chunk) * chunk_bytes,
                   ring.full());
  }

  // Copies `round` from `chunk` on, and then every round that the block draws.
  __device__ void CopyTheRest(Ring ring, Round round, int chunk, const Schedule& schedule) const {
    for (; round.segments > 0; chunk = 0) {
      for (; chunk < chunks_; chunk += kStepChunks, ring.Advance()) {
        ptx::Wait(ring.free(), ring.parity() ^ 1);
        CopyHiddenCodes(ring, round, chunk);
        CopyCodes(ring, round, chunk);
      }
      round = schedule[gridDim.x + atomicAdd(&workspace_.progress->tickets, 1)];
    }
    ptx::Wait(ring.free(), ring.parity() ^ 1);
    ring.round() = round;
    ptx::Arrive(ring.full());
  }

 private:
  __device__ int ChunksFrom(int chunk) const { return min(kStepChunks, chunks_ - chunk); }

  const int8_t* codes_;
  int chunks_;
  const Workspace& workspace_;
};

// Adds one chunk's products to a warp's sums. Both pointers are to the lane's first 16 bytes.
template <int kQuads>
__device__ void MultiplyChunk(const uint4* codes, const uint4* hidden, int4 (&sums)[kQuads][2]) {
  uint4 left[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) left[i] = codes[i * kWarpSize];
#pragma unroll
  for (int quad = 0; quad < kQuads; ++quad) {
    const uint4 right = hidden[quad * kWarpSize];
    ptx::MultiplyAddBytes(sums[quad][0], left[0], right.x, right.y);
    ptx::MultiplyAddBytes(sums[quad][1], left[1], right.x, right.y);
    ptx::MultiplyAddBytes(sums[quad][0], left[2], right.z, right.w);
    ptx::MultiplyAddBytes(sums[quad][1], left[3], right.z, right.w);
  }
}

// The largest value among the eight lanes that work on the same hidden row.
__device__ float MaxOverSegment(float value) {
#pragma unroll
  for (int distance = 4; distance < kWarpSize; distance *= 2) {
    value = fmaxf(value, __shfl_xor_sync(~0U, value, distance));
  }
  return value;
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
    const auto* norms = reinterpret_cast<const uint2*>(format.norms(args.head.screen));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      norms_[i] = __ldg(norms + first() + i);
      biases_[i] = BiasOf(args, min(first() + i, static_cast<int>(args.head.tokens) - 1));
    }
    const int row = RowIn(turn());
    plain_ = header.has_edits[row] ? workspace.plain[row * format.segments() + segment] : ~0U;
  }

  // Writes the bounds, and the segment's best ones.
  __device__ void Finish(const int4 (&sums)[kQuads][2]) const {
    const uint32_t present = TokensPresent(args_.head, segment_);
    const int rows = first() < args_.head.tokens ? args_.rows() : 0;
    float* to = args_.sums(RowIn(0)) + first();
    SegmentBest kept;
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad, to += 4 * args_.sample.row_stride) {
      const RowFactors factors = header_.factors[RowIn(quad)];
      const uint32_t plain = __shfl_sync(~0U, plain_ & present, RowIn(quad)) >> 4 * turn();
      float uppers[4];
      SegmentBest best;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int4 sum = sums[quad][i / 2];
        const float product = fmaf(i % 2 == 0 ? sum.x : sum.z, 256.0F, i % 2 == 0 ? sum.y : sum.w);
        const Estimate estimate = EstimateSum(product, BitCast<TokenNorms>(norms_[i]), factors);
        uppers[i] = estimate.upper;
        best.Add(estimate, biases_[i], (plain >> i & 1) != 0);
      }
      if (RowIn(quad) < rows) {
        *reinterpret_cast<float4*>(to) = {uppers[0], uppers[1], uppers[2], uppers[3]};
      }
      best = {MaxOverSegment(best.upper), MaxOverSegment(best.guess)};
      if (quad == turn()) kept = best;
    }
    const int row = RowIn(turn());
    if (row >= args_.rows()) return;
    workspace_.segment_uppers[row * args_.head.format().segments() + segment_] = kept.upper;
    atomicMax(workspace_.group_guesses + row * kGroups + segment_ % kGroups,
              sampling::Ordered(kept.guess));
  }

 private:
  // A row has eight lanes. They take turns, a quad each, to load and store its word for a segment.
  static_assert(kQuads <= 8);
  __device__ static int turn() { return threadIdx.x % kWarpSize / 4; }

  __device__ static int RowIn(int quad) { return 4 * quad + static_cast<int>(threadIdx.x % 4); }
  __device__ int first() const {
    return segment_ * kSegmentTokens + threadIdx.x % kWarpSize / 4 * 4;
  }

  const ScreenArgs& args_;
  const Workspace& workspace_;
  const Header& header_;
  int segment_;
  uint2 norms_[4];
  float biases_[4];
  uint32_t plain_;
};

// The warp after the multiplying ones does the copying.
template <int kQuads>
__global__ __launch_bounds__(kThreads + kWarpSize,
                             1) void Rough(const __grid_constant__ ScreenArgs args,
                                           const __grid_constant__ Workspace workspace,
                                           const __grid_constant__ Schedule schedule,
                                           const int stages) {
  extern __shared__ __align__(128) char memory[];
  Header& header = *reinterpret_cast<Header*>(memory);
  const int lane = threadIdx.x % kWarpSize;
  // A shuffle tells the compiler that a value is uniform.
  const int warp = __shfl_sync(~0U, threadIdx.x / kWarpSize, 0);
  const int chunks = args.head.format().chunks();
  Ring ring(header, stages, StageBytes(kQuads));
  const Copier copier(args, workspace);
  const Round first_round = schedule[blockIdx.x];
  const int early_chunks = min(chunks, stages * kStepChunks);
  const auto for_early_steps = [&](auto visit) {
    Ring at = ring;
#pragma unroll 1
    for (int chunk = 0; chunk < early_chunks; chunk += kStepChunks, at.Advance()) visit(at, chunk);
    return at;
  };

  // Start. The screen does not depend on Prepare, so its first steps load while that runs.
  cudaTriggerProgrammaticLaunchCompletion();
  const bool has_row = threadIdx.x < args.rows();
  if (threadIdx.x < kMaxScreenedRows) {
    header.has_edits[threadIdx.x] = has_row && HasMaskOrEdits(args.sample.params[threadIdx.x]);
  }
  if (warp == kWarps && ptx::Elect()) {
    for (uint64_t& barrier : header.full) ptx::InitBarrier(ptx::SharedAddress(&barrier), 1);
    for (uint64_t& barrier : header.free) ptx::InitBarrier(ptx::SharedAddress(&barrier), kThreads);
    ptx::PublishBarriers();
    for_early_steps([&](const Ring& at, int chunk) { copier.CopyCodes(at, first_round, chunk); });
  }
  cudaGridDependencySynchronize();
  if (warp == kWarps && ptx::Elect()) {
    for_early_steps(
        [&](const Ring& at, int chunk) { copier.CopyHiddenCodes(at, first_round, chunk); });
  }
  RowFactors factors = {.usable = 1};
  if (has_row) factors = workspace.progress->factors[threadIdx.x];
  if (threadIdx.x < kMaxScreenedRows) header.factors[threadIdx.x] = factors;
  if (__syncthreads_and(factors.usable) == 0) {
    // The dense path will run. The block's memory must outlive the copies into it.
    for_early_steps([](const Ring& at, int) { ptx::Wait(at.full(), 0); });
    return;
  }

  // Copy.
  if (warp == kWarps) {
    if (!ptx::Elect()) return;
    copier.CopyTheRest(for_early_steps([](const Ring&, int) {}), first_round, early_chunks,
                       schedule);
    return;
  }

  // Multiply. A warp with no segment in a round still keeps in step.
  while (true) {
    ptx::Wait(ring.full(), ring.parity());
    const Round round = ring.round();
    if (round.segments == 0) break;
    const bool works = warp < round.segments;
    const LaneTokens<kQuads> tokens(args, workspace, header, round.first + (works ? warp : 0));
    int4 sums[kQuads][2] = {};
    for (int chunk = 0; chunk < chunks; chunk += kStepChunks, ring.Advance()) {
      ptx::Wait(ring.full(), ring.parity());
      const uint4* left = ring.codes(warp) + lane;
      const uint4* right = ring.hidden_codes() + lane;
      if (works) MultiplyChunk(left, right, sums);
      if (works && chunk + 1 < chunks) {
        MultiplyChunk(left + kSegmentChunkBytes / 16, right + kQuads * kWarpSize, sums);
      }
      ptx::FenceLoads();
      ptx::Arrive(ring.free());
    }
    if (works) tokens.Finish(sums);
  }
}

template <size_t... kIndex>
constexpr auto Kernels(std::index_sequence<kIndex...>) {
  return std::array{&Rough<kQuadCounts[kIndex]>...};
}

constexpr auto kKernels = Kernels(std::make_index_sequence<std::size(kQuadCounts)>());

}  // namespace

cudaError_t LoadRough(const DeviceLimits& limits) {
  for (const auto kernel : kKernels) {
    if (const cudaError_t error = LoadKernel(kernel, limits.shared_bytes)) return error;
  }
  return cudaSuccess;
}

cudaError_t LaunchRough(const ScreenArgs& args, const Workspace& workspace,
                        const DeviceLimits& limits, cudaStream_t stream) {
  const int stage_bytes = StageBytes(workspace.quads);
  const int stages =
      std::min<int>(kMostStages, (limits.shared_bytes - sizeof(Header)) / stage_bytes);
  const Schedule schedule(args.head.format().segments(), limits.multiprocessors);
  const EarlyLaunch launch(schedule.blocks(), kThreads + kWarpSize,
                           sizeof(Header) + stages * stage_bytes, stream);
  const auto kernel = std::ranges::find(kQuadCounts, workspace.quads) - kQuadCounts;
  return cudaLaunchKernelEx(&launch.config, kKernels[kernel], args, workspace, schedule, stages);
}

}  // namespace warpline::kernels::screen
