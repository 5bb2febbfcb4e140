#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>
#include <vector>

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

// The first `drawing_rows` ask only for a token, which a GPU's screen draws without the sampler.
void FillInputs(DType dtype, int drawing_rows, Inputs& inputs) {
  constexpr RowParams kOptions[] = {
      {.top_k = kListed},
      {.min_p = 0.5F, .temperature = 0.1F},
      {.temperature = 0},
      {.top_k = kListed, .top_p = 0.9F},
      {.top_k = kListed, .top_logprobs = 0, .mode = kernels::LogprobsMode::kProcessed},
      {.task = kernels::RowTask::kTop}};
  FillForCheck(reinterpret_cast<std::byte*>(inputs.weights), std::ssize(inputs.weights), dtype, -1,
               2);
  FillForCheck(reinterpret_cast<std::byte*>(inputs.hidden), std::ssize(inputs.hidden), dtype, -1,
               2);
  for (int32_t row = 0; row < kMostRows; ++row) {
    RowParams& params = inputs.params[row] =
        kOptions[row % (row < drawing_rows ? 4 : std::size(kOptions))];
    params.seed = row;
    if (row < drawing_rows) continue;
    params.list_size = kListed;
    params.first_listed = row * kListed;
  }
}

kernels::ScreenArgs ArgsFor(const Stream& stream, const kernels::ScreenedHead& head, int rows) {
  const auto& [input, output, scratch] = stream.buffers();
  const auto* inputs = reinterpret_cast<const Inputs*>(input.device);
  auto* outputs = reinterpret_cast<Outputs*>(output.device);
  return {.head = head,
          .hidden = inputs->hidden,
          .sample = {.kind = kernels::InputKind::kLogits,
                     .input = scratch,
                     .rows = rows,
                     .vocabulary = static_cast<int32_t>(head.tokens),
                     .row_stride = head.tokens,
                     .params = inputs->params,
                     .host_params = reinterpret_cast<const Inputs*>(input.host)->params,
                     .results = outputs->results,
                     .lists = outputs->lists},
          .reports = outputs->reports};
}

absl::StatusOr<Outputs> Serve(Stream& stream, std::vector<Command> commands) {
  const auto& [input, output, scratch] = stream.buffers();
  std::memset(output.host, 0, sizeof(Outputs));
  // The sums are spoilt, so that no launch can pass by leaving an earlier one's in place.
  commands.insert(commands.begin(), {Copy{output.host, output.device, sizeof(Outputs)},
                                     Copy{input.device, scratch, sizeof(Inputs)}});
  commands.emplace_back(Copy{output.device, output.host, sizeof(Outputs)});
  WARPLINE_RETURN_IF_ERROR(stream.Run(commands).status());
  return *reinterpret_cast<const Outputs*>(output.host);
}

absl::StatusOr<Outputs> ServeDensely(Stream& stream, const kernels::ScreenArgs& args) {
  return Serve(stream, {args.dense(), args.sample});
}

// `want` may have more rows: no row's answer depends on the others.
absl::Status CheckLaunch(Stream& stream, const kernels::ScreenArgs& args, const Outputs& want) {
  WARPLINE_ASSIGN_OR_RETURN(const Outputs got, Serve(stream, {args}));
  const auto same_start = [](const auto* a, const auto* b, int count) {
    return std::ranges::equal(std::as_bytes(std::span(a, count)),
                              std::as_bytes(std::span(b, count)));
  };
  const bool same = same_start(got.results, want.results, args.rows()) &&
                    same_start(got.lists, want.lists, args.rows() * kListed);
  // If the screen always fell back, the answers would be right, but nothing would be checked.
  if (same && (args.rows() > 1 || got.reports[0].fell_back == 0)) return absl::OkStatus();
  return absl::InternalError(
      absl::StrFormat("the screen of a %s head, with %d bits for %d rows, %s",
                      DTypeName(args.head.dtype), args.bits, args.rows(),
                      same ? "rules too few tokens out" : "gives other answers than the GEMM"));
}

// Uploads new inputs, and builds the screen of their weights as a head of so many tokens.
absl::StatusOr<kernels::ScreenedHead> MakeHead(Stream& stream, DType dtype, int64_t tokens,
                                               int drawing_rows) {
  const auto& [input, output, scratch] = stream.buffers();
  const kernels::ScreenedHead head{.dtype = dtype,
                                   .weights = input.device,
                                   .tokens = tokens,
                                   .width = kTokens * kWidth / tokens,
                                   .screen = scratch + Buffers::kScratchBytes / 2};
  FillInputs(dtype, drawing_rows, *reinterpret_cast<Inputs*>(input.host));
  WARPLINE_RETURN_IF_ERROR(stream
                               .Run({Copy{input.host, input.device, sizeof(Inputs)},
                                     kernels::BuildScreenArgs{head, 0, tokens}})
                               .status());
  return head;
}

absl::Status CheckAlone(Stream& stream, const kernels::ScreenedHead& head, int rows) {
  kernels::ScreenArgs args = ArgsFor(stream, head, rows);
  args.bits = kernels::screen::kCodeBits;
  WARPLINE_ASSIGN_OR_RETURN(const Outputs want, ServeDensely(stream, args));
  return CheckLaunch(stream, args, want);
}

}  // namespace

absl::Status CheckScreen(Stream& stream) {
  const auto& [input, output, scratch] = stream.buffers();
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    WARPLINE_ASSIGN_OR_RETURN(const auto head,
                              MakeHead(stream, dtype, kTokens, /*drawing_rows=*/16));
    WARPLINE_ASSIGN_OR_RETURN(const Outputs want,
                              ServeDensely(stream, ArgsFor(stream, head, kMostRows)));
    for (int rows = 1; rows <= kMostRows; rows *= 2) {
      kernels::ScreenArgs args = ArgsFor(stream, head, rows);
      for (args.bits = kernels::screen::kFewestBits; args.bits <= kernels::screen::kCodeBits;
           ++args.bits) {
        WARPLINE_RETURN_IF_ERROR(CheckLaunch(stream, args, want));
      }
    }
    // This makes the launch fall back.
    reinterpret_cast<Inputs*>(input.host)->hidden[kWidth] = kNan;
    WARPLINE_RETURN_IF_ERROR(stream.Run({Copy{input.host, input.device, sizeof(Inputs)}}).status());
    WARPLINE_RETURN_IF_ERROR(CheckAlone(stream, head, 3));
  }
  // For so many rows and tokens, a GPU writes its bounds in 16 bits.
  WARPLINE_ASSIGN_OR_RETURN(const auto head,
                            MakeHead(stream, DType::kBF16, 4 * kTokens, kMostRows));
  return CheckAlone(stream, head, kMostRows);
}

}  // namespace warpline::server
