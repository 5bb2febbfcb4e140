#include "server/backend/self_check.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "tensor/half.h"
#include "tensor/status_macros.h"

namespace warpline::server {
namespace {

using kernels::InputKind;
using kernels::RowParams;
using kernels::RowResult;
using kernels::TokenEdit;
using kernels::TokenLogprob;

constexpr int32_t kTopLogprobs = 3;

// Writes the same `count` values, from `low` to `low` + `width`, on every call.
void Fill(std::byte* out, int64_t count, DType dtype, float low, float width) {
  std::minstd_rand random(count);
  for (int64_t i = 0; i < count; ++i) {
    const float value = low + width * static_cast<float>(random()) * 0x1p-31F;
    if (dtype == DType::kF32) {
      reinterpret_cast<float*>(out)[i] = value;
    } else {
      reinterpret_cast<uint16_t*>(out)[i] = FloatToHalf(dtype, value);
    }
  }
}

absl::Status Launch(Stream& stream, int64_t input_bytes, const Command& kernel,
                    int64_t output_bytes) {
  const auto& [input, output, scratch] = stream.buffers();
  // Poisoned, so that an element which the kernel skips cannot pass.
  std::memset(output.host, 0xff, output_bytes);
  return stream
      .Run({Copy{output.host, output.device, output_bytes},
            Copy{input.host, input.device, input_bytes}, kernel,
            Copy{output.device, output.host, output_bytes}})
      .status();
}

absl::StatusOr<std::vector<float>> Multiply(Stream& stream, kernels::GemmArgs args) {
  const auto& [input, output, scratch] = stream.buffers();
  const int64_t b_offset = AlignUp(args.m * args.k * 2);
  const int64_t input_bytes = b_offset + args.n * args.k * 2;
  Fill(input.host, input_bytes / 2, args.operand, -0.25F, 0.5F);
  args.a = input.device;
  args.b = input.device + b_offset;
  args.c = output.device;
  args.c_stride = args.n;
  args.row_capacity = args.m;
  std::vector<float> c(args.m * args.n);
  WARPLINE_RETURN_IF_ERROR(Launch(stream, input_bytes, args, c.size() * ElementBytes(args.result)));
  for (size_t i = 0; i < c.size(); ++i) {
    c[i] = args.result == DType::kF32
               ? reinterpret_cast<const float*>(output.host)[i]
               : HalfToFloat(args.result, reinterpret_cast<const uint16_t*>(output.host)[i]);
  }
  return c;
}

absl::Status CheckGemm(Stream& stream, Stream& reference, const kernels::GemmArgs& args) {
  WARPLINE_ASSIGN_OR_RETURN(const std::vector<float> got, Multiply(stream, args));
  WARPLINE_ASSIGN_OR_RETURN(const std::vector<float> want, Multiply(reference, args));
  for (size_t i = 0; i < got.size(); ++i) {
    if (!(std::abs(got[i] - want[i]) <= 0.01F * std::max(1.0F, std::abs(want[i])))) {
      return absl::InternalError(absl::StrFormat(
          "%s GEMM with M=%d N=%d K=%d gives %g for element %d, but the CPU gives %g",
          DTypeName(args.operand), args.m, args.n, args.k, got[i], i, want[i]));
    }
  }
  return absl::OkStatus();
}

// With `mixed`, successive rows take each kind of option in turn.
RowParams ParamsFor(int64_t row, InputKind kind, bool mixed) {
  const RowParams kinds[] = {{.top_k = 50},   {.top_k = 1},    {.top_k = 1000, .top_p = 0.9F},
                             {.top_p = 0.5F}, {.min_p = 0.7F}, {.top_logprobs = kTopLogprobs}};
  RowParams params = kinds[mixed ? row % std::size(kinds) : 0];
  params.seed = row;
  if (kind == InputKind::kProbs) return params;
  params.temperature = 0.7F;
  if (mixed && row % 4 == 0) params.first_mask_word = 0;
  if (mixed && row % 5 == 0) params.edit_count = 1;
  return params;
}

// Each row's token, and then the bits of what else it asked for.
absl::StatusOr<std::vector<std::vector<int32_t>>> Sample(Stream& stream, kernels::SampleArgs args,
                                                         bool mixed) {
  const auto& [input, output, scratch] = stream.buffers();
  const int64_t elements = args.rows * args.vocabulary;
  const int64_t params_at = AlignUp(elements * ElementBytes(args.dtype));
  const int64_t edit_at = AlignUp(params_at + args.rows * sizeof(RowParams));
  const int64_t top_at = AlignUp(args.rows * sizeof(RowResult));
  Fill(input.host, elements, args.dtype, 0, 8);
  auto* params = reinterpret_cast<RowParams*>(input.host + params_at);
  for (int64_t row = 0; row < args.rows; ++row) params[row] = ParamsFor(row, args.kind, mixed);
  *reinterpret_cast<TokenEdit*>(input.host + edit_at) = {.token = 3, .bias = 9};
  args.input = input.device;
  args.row_stride = args.vocabulary;
  args.params = reinterpret_cast<const RowParams*>(input.device + params_at);
  args.host_params = params;
  args.edits = reinterpret_cast<const TokenEdit*>(input.device + edit_at);
  args.masks = reinterpret_cast<const uint32_t*>(input.device);  // Any random bits will do.
  args.results = reinterpret_cast<RowResult*>(output.device);
  args.top = reinterpret_cast<TokenLogprob*>(output.device + top_at);
  args.top_stride = kTopLogprobs;
  WARPLINE_RETURN_IF_ERROR(Launch(stream, edit_at + sizeof(TokenEdit), args,
                                  top_at + args.rows * kTopLogprobs * sizeof(TokenLogprob)));
  const auto* results = reinterpret_cast<const RowResult*>(output.host);
  const auto* top = reinterpret_cast<const TokenLogprob*>(output.host + top_at);
  std::vector<std::vector<int32_t>> answers(args.rows);
  for (int64_t row = 0; row < args.rows; ++row) {
    answers[row] = {results[row].token};
    for (int i = 0; i < params[row].top_logprobs; ++i) {
      const TokenLogprob& entry = top[row * kTopLogprobs + i];
      answers[row].insert(answers[row].end(), {entry.token, std::bit_cast<int32_t>(entry.logprob)});
    }
  }
  return answers;
}

absl::Status CheckSampler(Stream& stream, Stream& reference, const kernels::SampleArgs& args,
                          bool mixed) {
  WARPLINE_ASSIGN_OR_RETURN(const auto got, Sample(stream, args, mixed));
  WARPLINE_ASSIGN_OR_RETURN(const auto want, Sample(reference, args, mixed));
  for (int64_t row = 0; row < args.rows; ++row) {
    if (got[row] == want[row]) continue;
    return absl::InternalError(
        absl::StrFormat("sampling %s [%d, %d] gives token %s for row %d, but the CPU gives %s",
                        DTypeName(args.dtype), args.rows, args.vocabulary,
                        absl::StrJoin(got[row], " "), row, absl::StrJoin(want[row], " ")));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckKernels(Stream& stream, Stream& reference) {
  // The wide shapes reach the warp tiles that only a full GPU selects.
  constexpr int64_t kShapes[][3] = {{1, 1024, 2048}, {30, 256, 512},  {300, 384, 256},
                                    {7, 131, 77},    {1, 16384, 512}, {32, 16384, 512},
                                    {65, 16384, 512}};
  for (const auto& [m, n, k] : kShapes) {
    for (const DType operand : {DType::kF16, DType::kBF16}) {
      const DType result = (m + static_cast<int>(operand)) % 2 == 0 ? operand : DType::kF32;
      WARPLINE_RETURN_IF_ERROR(CheckGemm(
          stream, reference, {.operand = operand, .result = result, .m = m, .n = n, .k = k}));
    }
  }
  constexpr int32_t kBatches[][2] = {{1, 128256}, {6, 128256}, {12, 50257}, {300, 2000}};
  for (const auto& [rows, vocabulary] : kBatches) {
    for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
      for (const InputKind kind : {InputKind::kProbs, InputKind::kLogits}) {
        const kernels::SampleArgs args{
            .kind = kind, .dtype = dtype, .rows = rows, .vocabulary = vocabulary};
        WARPLINE_RETURN_IF_ERROR(CheckSampler(stream, reference, args, /*mixed=*/false));
        WARPLINE_RETURN_IF_ERROR(CheckSampler(stream, reference, args, /*mixed=*/true));
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace warpline::server
