#include <cstddef>
#include <cstring>

#include "absl/strings/str_format.h"
#include "server/backend/self_check.h"
#include "tensor/status_macros.h"

namespace warpline::server {
namespace {

using kernels::RowParams;
using kernels::RowResult;
using kernels::ScreenReport;
using kernels::TokenLogprob;

constexpr int32_t kTokens = 16384;
constexpr int64_t kWidth = 256;
constexpr int32_t kListed = 4;
constexpr int kMostRows = kernels::kMaxScreenedRows;
constexpr uint16_t kNan = 0x7fff;  // In both 16-bit types.

// The input buffer.
struct Inputs {
  uint16_t weights[kTokens * kWidth];
  uint16_t hidden[kMostRows * kWidth];
  RowParams params[kMostRows];
};

// The output buffer.
struct Outputs {
  RowResult results[kMostRows];
  TokenLogprob lists[kMostRows * kListed];
  ScreenReport reports[kMostRows];
};

void FillInputs(DType dtype, Inputs& inputs) {
  constexpr RowParams kOptions[] = {
      {.top_k = kListed, .top_logprobs = 0, .mode = kernels::LogprobsMode::kProcessed},
      {.task = kernels::RowTask::kTop},
      {.temperature = 0},
      {.min_p = 0.5F, .temperature = 0.1F}};
  FillForCheck(reinterpret_cast<std::byte*>(inputs.weights), std::ssize(inputs.weights), dtype, -1,
               2);
  FillForCheck(reinterpret_cast<std::byte*>(inputs.hidden), std::ssize(inputs.hidden), dtype, -1,
               2);
  for (int32_t row = 0; row < kMostRows; ++row) {
    RowParams& params = inputs.params[row] = kOptions[row % std::size(kOptions)];
    params.seed = row;
    params.list_size = kListed;
    params.first_listed = row * kListed;
  }
}

// Runs `sums` and then the sampler.
absl::StatusOr<Outputs> Serve(Stream& stream, const Command& sums,
                              const kernels::SampleArgs& sample) {
  const auto& [input, output, scratch] = stream.buffers();
  std::memset(output.host, 0, sizeof(Outputs));
  WARPLINE_RETURN_IF_ERROR(stream
                               .Run({Copy{output.host, output.device, sizeof(Outputs)}, sums,
                                     sample, Copy{output.device, output.host, sizeof(Outputs)}})
                               .status());
  return *reinterpret_cast<const Outputs*>(output.host);
}

struct Launch {
  int rows;
  int bits;
  // If the screen always fell back, the answers would be right, but nothing would be checked.
  bool must_screen = false;
};

absl::Status CheckLaunch(Stream& stream, const kernels::ScreenedHead& head, const Launch& launch) {
  const auto& [input, output, scratch] = stream.buffers();
  const auto* inputs = reinterpret_cast<const Inputs*>(input.device);
  auto* outputs = reinterpret_cast<Outputs*>(output.device);
  const kernels::ScreenArgs args{
      .head = head,
      .hidden = inputs->hidden,
      .sample = {.kind = kernels::InputKind::kLogits,
                 .input = scratch,
                 .rows = launch.rows,
                 .vocabulary = kTokens,
                 .row_stride = kTokens,
                 .params = inputs->params,
                 .host_params = reinterpret_cast<const Inputs*>(input.host)->params,
                 .results = outputs->results,
                 .lists = outputs->lists},
      .reports = outputs->reports,
      .bits = launch.bits};
  // The screen goes first, so that it cannot pass by leaving the GEMM's sums in place.
  WARPLINE_RETURN_IF_ERROR(stream.Run({Copy{input.device, scratch, sizeof(Inputs)}}).status());
  WARPLINE_ASSIGN_OR_RETURN(const Outputs got, Serve(stream, args, args.sample));
  WARPLINE_ASSIGN_OR_RETURN(const Outputs want, Serve(stream, args.dense(), args.sample));
  const bool same = std::memcmp(&got, &want, offsetof(Outputs, reports)) == 0;
  if (same && !(launch.must_screen && got.reports[0].fell_back != 0)) return absl::OkStatus();
  return absl::InternalError(absl::StrFormat(
      "the screen of a %s head, with %d bits for %d rows, %s", DTypeName(head.dtype), launch.bits,
      launch.rows, same ? "rules too few tokens out" : "gives other answers than the GEMM"));
}

}  // namespace

absl::Status CheckScreen(Stream& stream) {
  const auto& [input, output, scratch] = stream.buffers();
  auto& inputs = *reinterpret_cast<Inputs*>(input.host);
  const Copy upload{input.host, input.device, sizeof(Inputs)};
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    const kernels::ScreenedHead head{.dtype = dtype,
                                     .weights = input.device,
                                     .tokens = kTokens,
                                     .width = kWidth,
                                     .screen = scratch + Buffers::kScratchBytes / 2};
    FillInputs(dtype, inputs);
    WARPLINE_RETURN_IF_ERROR(
        stream.Run({upload, kernels::BuildScreenArgs{head, 0, kTokens}}).status());
    for (int bits = kernels::screen::kFewestBits; bits <= kernels::screen::kCodeBits; ++bits) {
      for (int rows = 1; rows <= kMostRows; rows *= 2) {
        WARPLINE_RETURN_IF_ERROR(
            CheckLaunch(stream, head, {rows, bits, /*must_screen=*/rows == 1}));
      }
    }
    // This makes the launch fall back.
    inputs.hidden[kWidth] = kNan;
    WARPLINE_RETURN_IF_ERROR(stream.Run({upload}).status());
    WARPLINE_RETURN_IF_ERROR(
        CheckLaunch(stream, head, {.rows = 3, .bits = kernels::screen::kCodeBits}));
  }
  return absl::OkStatus();
}

}  // namespace warpline::server
