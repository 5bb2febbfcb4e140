#include "tests/kernels/sampling/batch.h"

#include <bit>
#include <cstring>
#include <stdexcept>

#include "kernels/sampling/cpu.h"
#include "tensor/half.h"

#ifdef WARPLINE_CUDA
#include "kernels/cuda/status.h"
#include "kernels/sampling/cuda.h"
#endif

namespace warpline::kernels {
namespace {

std::vector<std::byte> Encode(const Batch& batch) {
  const size_t size = ElementBytes(batch.dtype);
  const size_t rows = batch.values.size() / batch.vocabulary;
  std::vector<std::byte> bytes(rows * (batch.vocabulary + batch.padding) * size, std::byte{0xff});
  for (size_t row = 0; row < rows; ++row) {
    std::byte* out = &bytes[row * (batch.vocabulary + batch.padding) * size];
    for (const float value : batch.row(row)) {
      const uint16_t half = size == 2 ? FloatToHalf(batch.dtype, value) : 0;
      size == 2 ? std::memcpy(out, &half, 2) : std::memcpy(out, &value, 4);
      out += size;
    }
  }
  return bytes;
}

Outputs Unwritten(const Batch& batch) {
  const size_t rows = batch.params.size();
  return {std::vector(rows, RowResult{kUnwritten, RowStatus{kUnwritten}, kUnwritten}),
          std::vector(rows * kMaxTopLogprobs, TokenLogprob{kUnwritten, kUnwritten})};
}

SampleArgs HostArgs(const Batch& batch, const std::vector<std::byte>& input, Outputs& outputs) {
  return {.kind = batch.kind,
          .dtype = batch.dtype,
          .input = input.data(),
          .rows = std::ssize(batch.params),
          .vocabulary = batch.vocabulary,
          .row_stride = batch.shares_row() ? 0 : batch.vocabulary + batch.padding,
          .params = batch.params.data(),
          .host_params = batch.params.data(),
          .edits = batch.edits.data(),
          .masks = batch.masks.data(),
          .results = outputs.results.data(),
          .top = outputs.top.data(),
          .top_stride = kMaxTopLogprobs};
}

}  // namespace

void Batch::Add(std::span<const float> row, const RowParams& row_params) {
  vocabulary = row.size();
  for (const float value : row) {
    values.push_back(dtype == DType::kF32 ? value : HalfToFloat(dtype, FloatToHalf(dtype, value)));
  }
  params.push_back(row_params);
}

void Batch::Edit(const std::vector<TokenEdit>& row_edits) {
  params.back().first_edit = edits.size();
  params.back().edit_count = row_edits.size();
  edits.insert(edits.end(), row_edits.begin(), row_edits.end());
}

void Batch::Allow(const std::vector<int32_t>& tokens) {
  const size_t first = params.back().first_mask_word = masks.size();
  masks.resize(first + (vocabulary + 31) / 32);
  for (const int32_t token : tokens) masks[first + token / 32] |= 1U << token % 32;
}

std::span<const float> Batch::row(size_t index) const {
  return std::span(values).subspan(shares_row() ? 0 : index * vocabulary, vocabulary);
}

std::vector<int32_t> Outputs::tokens() const {
  std::vector<int32_t> tokens;
  tokens.reserve(results.size());
  for (const RowResult& result : results) tokens.push_back(result.token);
  return tokens;
}

std::vector<int32_t> Outputs::bits_of(size_t row) const {
  const auto [token, status, logprob] = results[row];
  std::vector<int32_t> bits = {token, static_cast<int32_t>(status),
                               std::bit_cast<int32_t>(logprob)};
  for (const TokenLogprob& entry : top_of(row)) {
    bits.insert(bits.end(), {entry.token, std::bit_cast<int32_t>(entry.logprob)});
  }
  return bits;
}

#ifdef WARPLINE_CUDA
namespace {

// GoogleTest reports the exception as the test's failure.
void Check(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

template <typename T>
void CopyBack(const T* from, std::vector<T>& to) {
  Check(CudaStatus(cudaMemcpy(to.data(), from, to.size() * sizeof(T), cudaMemcpyDefault), "copy"));
}

}  // namespace

DeviceMemory CopyToDevice(std::span<const std::byte> bytes) {
  absl::StatusOr<DeviceMemory> memory = AllocateDevice((bytes.size() + 15) / 16 * 16);
  Check(memory.status());
  cudaMemcpy(memory->get(), bytes.data(), bytes.size(), cudaMemcpyHostToDevice);
  Check(CudaStatus(cudaDeviceSynchronize(), "upload"));
  return *std::move(memory);
}

Outputs SampleOnGpu(const Batch& batch,
                    const std::function<absl::Status(const SampleArgs&, cudaStream_t)>& launch) {
  const std::vector<std::byte> input = Encode(batch);
  Outputs outputs = Unwritten(batch);
  std::vector<DeviceMemory> owned;
  const auto copy = [&]<typename T>(const std::vector<T>& from) {
    return reinterpret_cast<T*>(
        owned.emplace_back(CopyToDevice(std::as_bytes(std::span(from)))).get());
  };
  SampleArgs args = HostArgs(batch, input, outputs);
  args.input = copy(input);
  args.params = copy(batch.params);
  args.edits = copy(batch.edits);
  args.masks = copy(batch.masks);
  args.results = copy(outputs.results);
  args.top = copy(outputs.top);
  const absl::StatusOr<CudaStream> stream = CreateStream();
  Check(stream.status());
  Check(launch(args, stream->get()));
  Check(CudaStatus(cudaStreamSynchronize(stream->get()), "sample"));
  CopyBack(args.results, outputs.results);
  CopyBack(args.top, outputs.top);
  return outputs;
}
#endif

Outputs Sample([[maybe_unused]] Backend backend, const Batch& batch) {
#ifdef WARPLINE_CUDA
  if (backend == Backend::kCuda) {
    // One for all tests, so that each launch meets the scratch that the others left.
    static CudaSampler* const sampler = CudaSampler::Create().value().release();
    return SampleOnGpu(batch, std::bind_front(&CudaSampler::Run, sampler));
  }
#endif
  const std::vector<std::byte> input = Encode(batch);
  Outputs outputs = Unwritten(batch);
  ThreadPool pool(2);
  SampleOnCpu(HostArgs(batch, input, outputs), pool);
  return outputs;
}

}  // namespace warpline::kernels
