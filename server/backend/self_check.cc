#include "server/backend/self_check.h"

#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "absl/strings/str_format.h"
#include "tensor/half.h"
#include "tensor/status_macros.h"

namespace warpline::server {
namespace {

using kernels::InputKind;
using kernels::RowParams;
using kernels::RowResult;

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

// With `mixed`, successive rows take each kind of filter in turn.
RowParams ParamsFor(int64_t row, InputKind kind, bool mixed) {
  const RowParams kinds[] = {{.top_k = 50},   {.top_k = 1},    {.top_k = 1000, .top_p = 0.9F},
                             {.top_p = 0.5F}, {.min_p = 0.7F}, {}};
  RowParams params = kinds[mixed ? row % std::size(kinds) : 0];
  params.seed = row;
  if (kind == InputKind::kLogits) params.temperature = 0.7F;
  return params;
}

absl::StatusOr<const RowResult*> Sample(Stream& stream, kernels::SampleArgs args, bool mixed) {
  const auto& [input, output, scratch] = stream.buffers();
  const int64_t elements = args.rows * args.vocabulary;
  const int64_t params_offset = AlignUp(elements * ElementBytes(args.dtype));
  Fill(input.host, elements, args.dtype, 0, 8);
  auto* params = reinterpret_cast<RowParams*>(input.host + params_offset);
  for (int64_t row = 0; row < args.rows; ++row) params[row] = ParamsFor(row, args.kind, mixed);
  args.input = input.device;
  args.row_stride = args.vocabulary;
  args.params = reinterpret_cast<const RowParams*>(input.device + params_offset);
  args.host_params = params;
  args.results = reinterpret_cast<RowResult*>(output.device);
  WARPLINE_RETURN_IF_ERROR(Launch(stream, params_offset + args.rows * sizeof(RowParams), args,
                                  args.rows * sizeof(RowResult)));
  return reinterpret_cast<const RowResult*>(output.host);
}

absl::Status CheckSampler(Stream& stream, Stream& reference, const kernels::SampleArgs& args,
                          bool mixed) {
  WARPLINE_ASSIGN_OR_RETURN(const RowResult* got, Sample(stream, args, mixed));
  WARPLINE_ASSIGN_OR_RETURN(const RowResult* want, Sample(reference, args, mixed));
  for (int64_t row = 0; row < args.rows; ++row) {
    if (got[row].token != want[row].token) {
      return absl::InternalError(absl::StrFormat(
          "sampling %s [%d, %d] gives token %d for row %d, but the CPU gives %d",
          DTypeName(args.dtype), args.rows, args.vocabulary, got[row].token, row, want[row].token));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckKernels(Stream& stream, Stream& reference) {
  constexpr int64_t kShapes[][3] = {{1, 1024, 1024}, {16, 512, 2048}, {30, 256, 512},
                                    {64, 512, 512},  {300, 384, 256}, {7, 131, 77}};
  for (const auto& [m, n, k] : kShapes) {
    for (const DType operand : {DType::kF16, DType::kBF16}) {
      for (const DType result : {operand, DType::kF32}) {
        WARPLINE_RETURN_IF_ERROR(CheckGemm(
            stream, reference, {.operand = operand, .result = result, .m = m, .n = n, .k = k}));
      }
    }
  }
  constexpr int32_t kBatches[][2] = {{6, 128256}, {12, 50257}, {300, 2000}};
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
