// A launch's inputs and outputs as plain vectors, and the back ends that turn one into the other.
#ifndef WARPLINE_TESTS_KERNELS_SAMPLING_BATCH_H_
#define WARPLINE_TESTS_KERNELS_SAMPLING_BATCH_H_

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "kernels/sampling/args.h"

#ifdef WARPLINE_CUDA
#include "kernels/cuda/owners.h"
#endif

namespace warpline::kernels {

struct Batch {
  // Adds a row, rounded to `dtype`. The first row sets the vocabulary.
  void Add(std::span<const float> row, const RowParams& row_params);

  // Give the last row edits or a mask.
  void Edit(const std::vector<TokenEdit>& row_edits);
  void Allow(const std::vector<int32_t>& tokens);

  // Where there are more parameters than rows, the batch has one row and they all share it.
  bool shares_row() const { return params.size() * vocabulary > values.size(); }
  std::span<const float> row(size_t index) const;
  // The row after the head.
  std::vector<float> Input(size_t index) const;

  // Needs logits in f32. Pads the rows as a head needs, so it comes after the first Add.
  void SetHead(std::vector<float> head_bias, float head_scale, float head_cap);

  InputKind kind = InputKind::kProbs;
  DType dtype = DType::kF32;
  int32_t padding = 0;  // NaNs after each row.
  int32_t vocabulary = 0;
  std::vector<float> values;
  std::vector<RowParams> params;
  std::vector<TokenEdit> edits;
  std::vector<uint32_t> masks;
  std::vector<float> bias;
  float scale = 1;
  float cap = 0;
};

// For the message of a failure.
std::string Describe(const Batch& batch, size_t row);

struct Outputs {
  std::vector<int32_t> tokens() const;
  // Everything written for a row, for comparing to the bit.
  std::vector<int32_t> bits_of(size_t row) const;
  std::span<const TokenLogprob> top_of(size_t row) const {
    return std::span(top).subspan(row * kMaxTopLogprobs, kMaxTopLogprobs);
  }
  // The row's list, and one place after it that must stay unwritten.
  std::span<const TokenLogprob> list_of(size_t row) const {
    return std::span(lists).subspan(list_starts[row], list_starts[row + 1] - list_starts[row]);
  }

  std::vector<RowResult> results;
  std::vector<TokenLogprob> top;
  std::vector<TokenLogprob> lists;
  std::vector<int32_t> list_starts;
};

// What outputs hold until a launch writes them.
inline constexpr int32_t kUnwritten = -77;

enum class Backend { kCpu, kCuda };

Outputs Sample(Backend backend, const Batch& batch);

#ifdef WARPLINE_CUDA
using GpuLaunch = std::function<absl::Status(const SampleArgs&, void* workspace, cudaStream_t)>;

// Runs `launch` on a copy of the batch in device memory, and waits for it. The workspace holds
// junk.
Outputs SampleOnGpu(const Batch& batch, const GpuLaunch& launch);

// Exactly as large as the bytes, rounded up to 16, so that a memory checker sees any overrun.
DeviceMemory CopyToDevice(std::span<const std::byte> bytes);
#endif

}  // namespace warpline::kernels

#endif  // WARPLINE_TESTS_KERNELS_SAMPLING_BATCH_H_
