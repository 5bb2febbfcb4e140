// The kernels that round to integers: a head once, and the hidden rows of every run.
#include <algorithm>

#include "kernels/screen/bar.h"
#include "kernels/screen/cuda/launch.h"
#include "kernels/screen/cuda/ptx.cuh"

namespace warpline::kernels::screen {
namespace {

// Prepare is all latency, so a row gets many threads.
constexpr int kPrepareThreads = 512;
constexpr int kRoundedAtOnce = 4;  // Tokens, by a block.

// A team, as bound.h wants it: a warp, or a whole block of `kSize` threads.
template <int kSize>
class Team {
 public:
  template <typename Body>
  __device__ void ForEach(int count, Body body) const {
#pragma unroll 2
    for (int i = threadIdx.x % kSize; i < count; i += kSize) body(i);
  }

  template <typename... Sums>
  __device__ void Add(Sums&... sums) const {
    double values[] = {sums...};
    Combine(values, [](double a, double b) { return a + b; });
    const double* total = values;
    ((sums = *total++), ...);
  }

  __device__ void Max(double& size) const {
    double values[] = {size};
    Combine(values, [](double a, double b) { return a > b ? a : b; });
    size = values[0];
  }

 private:
  // For a whole block, each instance has its own shared memory, so a kernel may call each one once.
  template <int kCount, typename Function>
  __device__ static void Combine(double (&values)[kCount], Function function) {
    const auto over_lanes = [&](int lanes) {
#pragma unroll
      for (int distance = 1; distance < lanes; distance *= 2) {
        for (double& value : values) value = function(value, __shfl_xor_sync(~0U, value, distance));
      }
    };
    over_lanes(kWarpSize);
    if constexpr (kSize > kWarpSize) {
      constexpr int kTeamWarps = kSize / kWarpSize;
      __shared__ double of_warps[kCount][kTeamWarps];
      if (threadIdx.x % kWarpSize == 0) {
        for (int i = 0; i < kCount; ++i) of_warps[i][threadIdx.x / kWarpSize] = values[i];
      }
      __syncthreads();
      for (int i = 0; i < kCount; ++i) values[i] = of_warps[i][threadIdx.x % kTeamWarps];
      over_lanes(kTeamWarps);
    }
  }
};

// Each thread ranks one sample.
__device__ Quantiles FindQuantiles(const ScreenedHead& head, int column) {
  __shared__ float samples[kSamples];
  __shared__ float sorted[kSamples];
  const float own = SampleOfColumn(head, column, threadIdx.x);
  samples[threadIdx.x] = own;
  __syncthreads();
  int rank = 0;
  for (int i = 0; i < kSamples; ++i) {
    rank += samples[i] < own || (samples[i] == own && i < threadIdx.x) ? 1 : 0;
  }
  sorted[rank] = own;
  __syncthreads();
  return QuantilesOf(sorted);
}

// A block takes a column.
__global__ __launch_bounds__(kSamples) void ChooseColumns(const ScreenedHead head) {
  const Quantiles own = FindQuantiles(head, blockIdx.x);
  const Quantiles whole_head = FindQuantiles(head, head.width);
  if (threadIdx.x == 0) {
    head.format().columns(head.screen)[blockIdx.x] = ChooseColumn(own, whole_head);
  }
}

// A warp takes a token. Its codes wait in shared memory to be packed.
__global__ __launch_bounds__(kRoundedAtOnce* kWarpSize) void RoundTokens(
    const BuildScreenArgs args) {
  extern __shared__ uint32_t all_words[];
  const ScreenedHead& head = args.head;
  const int warp = threadIdx.x / kWarpSize;
  const int64_t token = args.first + blockIdx.x * kRoundedAtOnce + warp;
  if (token >= args.padded_end()) return;
  const Format format = head.format();
  Team<kWarpSize> team;
  uint32_t* words = all_words + warp * format.padded_width() / 4;
  RoundToken(head, token, team, reinterpret_cast<int8_t*>(words));
  __syncwarp();
  team.ForEach(format.chunks() * kLanesPerToken, [&](int index) {
    const int chunk = index / kLanesPerToken;
    const int place = index % kLanesPerToken;
    Words codes;
    for (int i = 0; i < kCodeBits; ++i) {
      codes[i] = words[chunk * kChunkColumns / 4 + i * kLanesPerToken + place];
    }
    const Words planes = Pack(codes);
    int8_t* to = format.codes(head.screen) + FirstPlaneOffset(token, chunk, place, format.chunks());
    for (int i = 0; i < kCodeBits; ++i) {
      *reinterpret_cast<uint32_t*>(to + i * kPlaneBytes) = planes[i];
    }
  });
}

// Prepare copies the hidden row to shared memory, and the columns too if every GPU has room.
constexpr int kMostCopiedColumns = 8192;
constexpr int CopiedColumns(int64_t width) { return width <= kMostCopiedColumns ? width : 0; }
constexpr int SharedBytes(int64_t width) {
  return CopiedColumns(width) * sizeof(Column) + width * sizeof(uint16_t);
}

// A row has two blocks. One rounds it, and the other sets up the rest of its workspace.
__global__ __launch_bounds__(kPrepareThreads) void Prepare(const __grid_constant__ ScreenArgs args,
                                                           const Workspace workspace) {
  ptx::LetNextKernelStart();
  const int row = blockIdx.x;
  const RowParams params = args.sample.params[row];
  Progress& progress = *workspace.progress;
  Team<kPrepareThreads> team;

  if (blockIdx.y == 0) {
    // Everything is fetched at once, since a later load would queue behind Rough's.
    extern __shared__ __align__(16) Column copied_columns[];
    const int copied = CopiedColumns(args.head.width);
    auto* hidden = reinterpret_cast<uint16_t*>(copied_columns + copied);
    const auto fetch = [&]<typename T>(T* to, const T* from, int count) {
      constexpr int kInPiece = 16 / sizeof(T);
      team.ForEach(count / kInPiece, [&](int i) {
        ptx::CopyPiece(ptx::SharedAddress(to + i * kInPiece), from + i * kInPiece, true);
      });
    };
    const Column* columns = args.head.format().columns(args.head.screen);
    fetch(copied_columns, columns, copied);
    fetch(hidden, args.hidden_row(row), args.head.width);
    if (copied > 0) columns = copied_columns;
    ptx::CommitPieces();
    ptx::WaitForPieces<0>();
    __syncthreads();

    RowFactors factors =
        RoundHiddenRow(args.head, columns, hidden, workspace.bits, team, [&](int k, int code) {
          int8_t* to = workspace.hidden_codes + HiddenCodeOffset(row, k, workspace.quads);
          to[0] = static_cast<int8_t>((code + 128) >> 8);
          to[kLowByteOffset] = static_cast<int8_t>(code);
        });
    if (!ScreenServes(params)) factors = {};
    if (threadIdx.x == 0) progress.factors[row] = factors;
    return;
  }

  if (threadIdx.x == 0) {
    progress.urgent_tallies[row] = progress.tallies[row] = progress.survivor_counts[row] = 0;
    if (row == 0) {
      progress.needs_dense = progress.needs_sampler = progress.candidates = progress.tickets = 0;
    }
  }
  team.ForEach(kGroups, [&](int group) {
    workspace.group_guesses[row * kGroups + group] = sampling::Ordered(-INFINITY);
  });
  if (!HasMaskOrEdits(params)) return;
  const int segments = args.head.format().segments();
  uint32_t* plain = workspace.plain + row * segments;
  const RowOptions options(args, params);
  team.ForEach(segments, [&](int segment) { plain[segment] = options.Allowed(segment); });
  __syncthreads();
  team.ForEach(params.edit_count, [&](int i) {
    const int token = options.edit(i).token;
    atomicAnd(plain + token / kSegmentTokens, ~(1U << token % kSegmentTokens));
  });
}

}  // namespace

cudaError_t LoadRounding() {
  if (const cudaError_t error = LoadKernel(ChooseColumns, 0)) return error;
  if (const cudaError_t error = LoadKernel(RoundTokens, kRoundedAtOnce * kMaxScreenedWidth)) {
    return error;
  }
  return LoadKernel(Prepare,
                    std::max(SharedBytes(kMostCopiedColumns), SharedBytes(kMaxScreenedWidth)));
}

cudaError_t LaunchChooseColumns(const ScreenedHead& head, cudaStream_t stream) {
  const cudaLaunchConfig_t config = {
      .gridDim = dim3(head.width), .blockDim = dim3(kSamples), .stream = stream};
  return cudaLaunchKernelEx(&config, ChooseColumns, head);
}

cudaError_t LaunchRoundTokens(const BuildScreenArgs& args, cudaStream_t stream) {
  const cudaLaunchConfig_t config = {
      .gridDim = dim3(DivideUp(args.padded_end() - args.first, kRoundedAtOnce)),
      .blockDim = dim3(kRoundedAtOnce * kWarpSize),
      .dynamicSmemBytes = static_cast<size_t>(kRoundedAtOnce * args.head.format().padded_width()),
      .stream = stream};
  return cudaLaunchKernelEx(&config, RoundTokens, args);
}

cudaError_t LaunchPrepare(const ScreenArgs& args, const Workspace& workspace, cudaStream_t stream) {
  const cudaLaunchConfig_t config = {
      .gridDim = dim3(args.rows(), 2),
      .blockDim = dim3(kPrepareThreads),
      .dynamicSmemBytes = static_cast<size_t>(SharedBytes(args.head.width)),
      .stream = stream};
  return cudaLaunchKernelEx(&config, Prepare, args, workspace);
}

}  // namespace warpline::kernels::screen
