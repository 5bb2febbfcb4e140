// The screen's kernels, and the memory through which they talk. A run is three of them:
//
//   Prepare  rounds each hidden row to integers.
//   Rough    reads the screen, and writes an upper bound of every sum.
//   Exact    finds the candidates, replaces their bounds with their dense sums, and draws.
//
// Fill (after short bounds), the GEMM and the sampler follow, and each does nothing unless Exact
// has asked for it. From compute capability 9.0 on, a kernel may start while the one before it
// runs, and waits for it before reading what it wrote.
#ifndef WARPLINE_KERNELS_SCREEN_CUDA_LAUNCH_H_
#define WARPLINE_KERNELS_SCREEN_CUDA_LAUNCH_H_

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "kernels/gemm/mma/tiling.h"
#include "kernels/screen/args.h"
#include "kernels/screen/bound.h"
#include "kernels/screen/cuda/layout.h"

namespace warpline::kernels::screen {

inline constexpr int kThreads = 256;
inline constexpr int kWarps = kThreads / kWarpSize;

// Rough is compiled for each of these numbers of quads.
inline constexpr int kQuadCounts[] = {1, 2, 4, 8, 16};

// ---- The workspace ----

// A row's segments are dealt round so many groups. The k-th best of the groups' best guesses is a
// value that k tokens very likely reach.
inline constexpr int kGroups = 2 * kMaxScreenedTopK;

// A row with more survivors (see draw.cuh) is left to the sampler.
inline constexpr int kMostSurvivors = 4 * kThreads;

struct Progress {
  WARPLINE_SHARED void FallBack() { needs_dense = needs_sampler = 1; }

  alignas(16) uint32_t needs_dense;  // Not 0 once some row has fallen back.
  uint32_t needs_sampler;            // Not 0 once Exact has left some row without its results.
  uint32_t candidates;               // Of all rows.
  uint32_t tickets;                  // How many of Rough's later rounds have been handed out.
  // What Exact's blocks have found: after their urgent candidates, and in the end.
  unsigned long long urgent_tallies[kMaxScreenedRows];
  unsigned long long tallies[kMaxScreenedRows];
  int32_t survivor_counts[kMaxScreenedRows];
  RowFactors factors[kMaxScreenedRows];
};

// With short bounds (see bounds.cuh), Exact has at most so many blocks, and each lists its sums.
inline constexpr int kMostListingBlocks = 512;
inline constexpr int kMostCandidates = 1024;  // Of a block.

struct TokenSum {
  int32_t token;
  float sum;
};

struct Workspace {
  // With null for `memory`, this only works out `bytes`.
  Workspace(const ScreenArgs& args, void* memory);

  int quads;
  int bits;  // Of each code, that the launch reads.
  bool short_bounds;
  Progress* progress = nullptr;
  int8_t* hidden_codes = nullptr;
  uint32_t* group_guesses = nullptr;  // [rows, kGroups] Ordered biased sums of plain tokens.
  float* segment_uppers = nullptr;    // [rows, segments] The largest biased upper bound.
  uint32_t* plain = nullptr;  // [rows, segments] A bit for each plain token, if the row has others.
  unsigned long long* survivors =
      nullptr;                      // [rows, kMostSurvivors] Keys, as the sampler makes them.
  TokenSum* listed_sums = nullptr;  // [kMostListingBlocks, kMostCandidates]
  int32_t* listed_counts = nullptr;
  // The sampler's workspace lies over all the arrays above but `progress`.
  std::byte* for_sampler = nullptr;
  int64_t bytes = 0;
};

// ---- Launches ----

struct Gpu : DeviceLimits {
  int major;  // Of its compute capability.
};

// These load their file's kernels on the current device, so that no launch has to.
cudaError_t LoadRounding();
cudaError_t LoadRough(const Gpu& gpu);
cudaError_t LoadExact(const Gpu& gpu);

cudaError_t LaunchChooseColumns(const ScreenedHead& head, cudaStream_t stream);
cudaError_t LaunchRoundTokens(const BuildScreenArgs& args, cudaStream_t stream);

cudaError_t LaunchPrepare(const ScreenArgs& args, const Workspace& workspace, cudaStream_t stream);
cudaError_t LaunchRough(const ScreenArgs& args, const Workspace& workspace, const Gpu& gpu,
                        cudaStream_t stream);
cudaError_t LaunchExact(const ScreenArgs& args, const Workspace& workspace, const Gpu& gpu,
                        cudaStream_t stream);

// Loads a kernel and allows it so much dynamic shared memory. Two kernels can share a
// multiprocessor only if they divide its memory in the same way, so all ask for the most.
template <typename Kernel>
cudaError_t LoadKernel(Kernel* kernel, int shared_bytes) {
  const auto* function = reinterpret_cast<const void*>(kernel);
  const cudaError_t error =
      cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
  if (error != cudaSuccess) return error;
  return cudaFuncSetAttribute(function, cudaFuncAttributePreferredSharedMemoryCarveout,
                              cudaSharedmemCarveoutMaxShared);
}

// For a kernel that may start before the one ahead of it in `stream` has ended. GPUs with a copy
// engine can do that. Not copyable, since `config` points into it.
struct EarlyLaunch {
  EarlyLaunch(const Gpu& gpu, dim3 grid, int threads, size_t shared_bytes, cudaStream_t stream)
      : config{grid,   dim3(threads), shared_bytes,
               stream, &attribute,    gpu.has_copy_engine ? 1U : 0U} {
    attribute.val.programmaticStreamSerializationAllowed = 1;
  }
  EarlyLaunch(const EarlyLaunch&) = delete;

  cudaLaunchAttribute attribute = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  cudaLaunchConfig_t config;
};

}  // namespace warpline::kernels::screen

#endif  // WARPLINE_KERNELS_SCREEN_CUDA_LAUNCH_H_
