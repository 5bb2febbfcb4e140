#include "tests/kernels/sampling/batch.h"

#include <bit>
#include <cstring>
#include <stdexcept>

#include "absl/strings/str_cat.h"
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
  const TokenLogprob place = {kUnwritten, kUnwritten};
  Outputs outputs = {.results = std::vector(rows, RowResult{kUnwritten, RowStatus{kUnwritten},
                                                            kUnwritten, kUnwritten, kUnwritten}),
                     .top = std::vector(rows * kMaxTopLogprobs, place),
                     .list_starts = {0}};
  for (const RowParams& params : batch.params) {
    outputs.list_starts.push_back(outputs.list_starts.back() + params.list_size + 1);
  }
  outputs.lists.resize(outputs.list_starts.back(), place);
  return outputs;
}

std::vector<RowParams> WithListPlaces(std::vector<RowParams> params, const Outputs& outputs) {
  for (size_t row = 0; row < params.size(); ++row)
    params[row].first_listed = outputs.list_starts[row];
  return params;
}

SampleArgs HostArgs(const Batch& batch, const std::vector<std::byte>& input,
                    const std::vector<RowParams>& params, Outputs& outputs) {
  return {.kind = batch.kind,
          .dtype = batch.dtype,
          .input = input.data(),
          .rows = std::ssize(batch.params),
          .vocabulary = batch.vocabulary,
          .row_stride = batch.shares_row() ? 0 : batch.vocabulary + batch.padding,
          .params = params.data(),
          .host_params = params.data(),
          .edits = batch.edits.data(),
          .masks = batch.masks.data(),
          .results = outputs.results.data(),
          .top = outputs.top.data(),
          .top_stride = kMaxTopLogprobs,
          .lists = outputs.lists.data(),
          .head = {batch.bias.empty() ? nullptr : batch.bias.data(), batch.scale, batch.cap}};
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

std::vector<float> Batch::Input(size_t index) const {
  std::vector<float> input(row(index).begin(), row(index).end());
  const HeadTransform head = {bias.empty() ? nullptr : bias.data(), scale, cap};
  for (int32_t token = 0; token < vocabulary; ++token) {
    input[token] = HeadLogit(head, input[token], token);
  }
  return input;
}

void Batch::SetHead(std::vector<float> head_bias, float head_scale, float head_cap) {
  bias = std::move(head_bias);
  scale = head_scale;
  cap = head_cap;
  padding += -(vocabulary + padding) & 3;
}

std::string Describe(const Batch& batch, size_t row) {
  const RowParams& p = batch.params[row];
  return absl::StrCat("vocabulary ", batch.vocabulary, ", task ", static_cast<int>(p.task),
                      ", mode ", static_cast<int>(p.mode), ", k ", p.top_k, ", p ", p.top_p,
                      ", min-p ", p.min_p, ", temperature ", p.temperature, ", top ",
                      p.top_logprobs, ", list ", p.list_size, ", edits ", p.edit_count,
                      ", mask at ", p.first_mask_word);
}

std::vector<int32_t> Outputs::tokens() const {
  std::vector<int32_t> tokens;
  tokens.reserve(results.size());
  for (const RowResult& result : results) tokens.push_back(result.token);
  return tokens;
}

std::vector<int32_t> Outputs::bits_of(size_t row) const {
  const auto [token, status, logprob, entropy, kept_count] = results[row];
  std::vector<int32_t> bits = {token, static_cast<int32_t>(status), std::bit_cast<int32_t>(logprob),
                               std::bit_cast<int32_t>(entropy), kept_count};
  for (const std::span<const TokenLogprob> list : {top_of(row), list_of(row)}) {
    for (const TokenLogprob& entry : list) {
      bits.insert(bits.end(), {entry.token, std::bit_cast<int32_t>(entry.logprob)});
    }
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
  // NaNs, in case a kernel uses what it reads past the end.
  cudaMemset(memory->get(), 0xff, (bytes.size() + 15) / 16 * 16);
  cudaMemcpy(memory->get(), bytes.data(), bytes.size(), cudaMemcpyHostToDevice);
  Check(CudaStatus(cudaDeviceSynchronize(), "upload"));
  return *std::move(memory);
}

Outputs SampleOnGpu(const Batch& batch, const GpuLaunch& launch) {
  const std::vector<std::byte> input = Encode(batch);
  Outputs outputs = Unwritten(batch);
  std::vector<DeviceMemory> owned;
  const auto copy = [&]<typename T>(const std::vector<T>& from) {
    return reinterpret_cast<T*>(
        owned.emplace_back(CopyToDevice(std::as_bytes(std::span(from)))).get());
  };
  const std::vector<RowParams> params = WithListPlaces(batch.params, outputs);
  SampleArgs args = HostArgs(batch, input, params, outputs);
  args.input = copy(input);
  args.params = copy(params);
  args.edits = copy(batch.edits);
  args.masks = copy(batch.masks);
  args.results = copy(outputs.results);
  args.top = copy(outputs.top);
  args.lists = copy(outputs.lists);
  if (!batch.bias.empty()) args.head.bias = copy(batch.bias);
  const absl::StatusOr<CudaStream> stream = CreateStream();
  Check(stream.status());
  const DeviceMemory workspace = AllocateDevice(CudaSampler::kWorkspaceBytes).value();
  cudaMemsetAsync(workspace.get(), 0xff, CudaSampler::kWorkspaceBytes, stream->get());
  Check(launch(args, workspace.get(), stream->get()));
  Check(CudaStatus(cudaStreamSynchronize(stream->get()), "sample"));
  CopyBack(args.results, outputs.results);
  CopyBack(args.top, outputs.top);
  CopyBack(args.lists, outputs.lists);
  return outputs;
}
#endif

Outputs Sample([[maybe_unused]] Backend backend, const Batch& batch) {
#ifdef WARPLINE_CUDA
  if (backend == Backend::kCuda) {
    static CudaSampler* const sampler = CudaSampler::Create().value().release();
    return SampleOnGpu(batch, std::bind_front(&CudaSampler::Run, sampler));
  }
#endif
  const std::vector<std::byte> input = Encode(batch);
  Outputs outputs = Unwritten(batch);
  ThreadPool pool(2);
  SampleOnCpu(HostArgs(batch, input, WithListPlaces(batch.params, outputs), outputs), pool);
  return outputs;
}

}  // namespace warpline::kernels
