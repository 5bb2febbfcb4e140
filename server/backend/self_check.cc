#include "server/backend/self_check.h"

#include <algorithm>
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
using kernels::LogprobsMode;
using kernels::RowParams;
using kernels::RowResult;
using kernels::RowTask;
using kernels::TokenEdit;
using kernels::TokenLogprob;

constexpr int32_t kTopLogprobs = 3;
constexpr float kScale = 1.7F;
constexpr float kCap = 30;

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
  FillForCheck(input.host, input_bytes / 2, args.operand, -0.25F, 0.5F);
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

absl::Status CheckProduct(Stream& stream, Stream& reference, const kernels::GemmArgs& args) {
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

// The bytes of the logits that a head with every step makes of some sums.
absl::StatusOr<std::vector<std::byte>> WriteLogits(Stream& stream, DType result) {
  constexpr int64_t kRows = 3;
  constexpr int64_t kColumns = 5001;
  const auto& [input, output, scratch] = stream.buffers();
  FillForCheck(input.host, kRows * kColumns, DType::kF32, -50, 100);
  const auto* sums = reinterpret_cast<const float*>(input.device);
  const kernels::LogitsArgs args{.head = {.bias = sums, .scale = kScale, .cap = kCap},
                                 .sums = sums,
                                 .sums_stride = kColumns,
                                 .result = result,
                                 .logits = output.device,
                                 .logits_stride = kColumns,
                                 .rows = kRows,
                                 .columns = kColumns};
  const int64_t bytes = kRows * kColumns * ElementBytes(result);
  WARPLINE_RETURN_IF_ERROR(Launch(stream, kRows * kColumns * sizeof(float), args, bytes));
  return std::vector(output.host, output.host + bytes);
}

// One sampling launch to check.
struct RowsCase {
  InputKind kind;
  DType dtype;
  int32_t vocabulary;
  bool has_head;
  std::vector<RowParams> params;
};

// For each row, the words of its result, starting with the token, and then those of its lists.
absl::StatusOr<std::vector<std::vector<int32_t>>> ServeRows(Stream& stream, const RowsCase& rows) {
  const auto& [input, output, scratch] = stream.buffers();
  const int64_t count = std::ssize(rows.params);
  const int64_t stride = rows.has_head ? AlignUp(rows.vocabulary, 4) : rows.vocabulary;
  const int64_t params_at = AlignUp(count * stride * ElementBytes(rows.dtype));
  const int64_t edit_at = AlignUp(params_at + count * sizeof(RowParams));
  const int64_t top_at = AlignUp(count * sizeof(RowResult));
  const int64_t lists_at = AlignUp(top_at + count * kTopLogprobs * sizeof(TokenLogprob));
  FillForCheck(input.host, count * stride, rows.dtype, 0, 8);
  auto* params = reinterpret_cast<RowParams*>(input.host + params_at);
  int32_t listed = 0;
  for (int64_t row = 0; row < count; ++row) {
    params[row] = rows.params[row];
    params[row].first_listed = listed;
    listed += std::max(params[row].list_size, 0);
  }
  *reinterpret_cast<TokenEdit*>(input.host + edit_at) = {.token = 3, .bias = 9};
  // Any random bits will do for a mask, and any random values for a bias.
  kernels::SampleArgs args{.kind = rows.kind,
                           .dtype = rows.dtype,
                           .input = input.device,
                           .rows = count,
                           .vocabulary = rows.vocabulary,
                           .row_stride = stride,
                           .params = reinterpret_cast<const RowParams*>(input.device + params_at),
                           .host_params = params,
                           .edits = reinterpret_cast<const TokenEdit*>(input.device + edit_at),
                           .masks = reinterpret_cast<const uint32_t*>(input.device),
                           .results = reinterpret_cast<RowResult*>(output.device),
                           .top = reinterpret_cast<TokenLogprob*>(output.device + top_at),
                           .top_stride = kTopLogprobs,
                           .lists = reinterpret_cast<TokenLogprob*>(output.device + lists_at)};
  if (rows.has_head) args.head = {reinterpret_cast<const float*>(input.device), kScale, kCap};
  WARPLINE_RETURN_IF_ERROR(
      Launch(stream, edit_at + sizeof(TokenEdit), args, lists_at + listed * sizeof(TokenLogprob)));

  const auto* results = reinterpret_cast<const RowResult*>(output.host);
  const auto* top = reinterpret_cast<const TokenLogprob*>(output.host + top_at);
  const auto* lists = reinterpret_cast<const TokenLogprob*>(output.host + lists_at);
  std::vector<std::vector<int32_t>> answers(count);
  for (int64_t row = 0; row < count; ++row) {
    const auto append = [&words = answers[row]](const auto* first, int64_t size) {
      words.insert(words.end(), reinterpret_cast<const int32_t*>(first),
                   reinterpret_cast<const int32_t*>(first + size));
    };
    append(results + row, 1);
    append(top + row * kTopLogprobs, kTopLogprobs);
    append(lists + params[row].first_listed, std::max(params[row].list_size, 0));
  }
  return answers;
}

absl::Status CheckRowsCase(Stream& stream, Stream& reference, const char* operation,
                           const RowsCase& rows) {
  WARPLINE_ASSIGN_OR_RETURN(const auto got, ServeRows(stream, rows));
  WARPLINE_ASSIGN_OR_RETURN(const auto want, ServeRows(reference, rows));
  for (size_t row = 0; row < got.size(); ++row) {
    const auto [ours, theirs] = std::ranges::mismatch(got[row], want[row]);
    if (ours == got[row].end()) continue;
    const auto word = ours - got[row].begin();
    return absl::InternalError(
        absl::StrFormat("%s %s [%d, %d] gives %s %d for row %d, but the CPU gives %d", operation,
                        DTypeName(rows.dtype), got.size(), rows.vocabulary,
                        word == 0 ? "token" : absl::StrFormat("in word %d of its results", word),
                        *ours, row, *theirs));
  }
  return absl::OkStatus();
}

// Checks batches of several shapes and every type, whose rows take each of `options` in turn. Each
// runs without masks, edits and a head; logits then run with them, which takes other kernels.
absl::Status CheckRows(Stream& stream, Stream& reference, const char* operation,
                       std::initializer_list<RowParams> options) {
  constexpr int32_t kBatches[][2] = {{1, 128256}, {6, 50257}, {300, 2000}};
  constexpr std::pair<InputKind, bool> kInputs[] = {
      {InputKind::kProbs, false}, {InputKind::kLogits, false}, {InputKind::kLogits, true}};
  for (const auto& [count, vocabulary] : kBatches) {
    for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
      for (const auto& [kind, edited] : kInputs) {
        if (kind == InputKind::kProbs && options.begin()->task == RowTask::kTop) continue;
        RowsCase rows = {kind, dtype, vocabulary, edited && dtype == DType::kF32};
        for (int32_t row = 0; row < count; ++row) {
          RowParams& params = rows.params.emplace_back(options.begin()[row % options.size()]);
          params.seed = params.token = row;
          if (kind == InputKind::kLogits) params.temperature = 0.7F;
          if (edited && row % 4 == 0) params.first_mask_word = 0;
          if (edited && row % 5 == 0) params.edit_count = 1;
        }
        WARPLINE_RETURN_IF_ERROR(CheckRowsCase(stream, reference, operation, rows));
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace

void FillForCheck(std::byte* out, int64_t count, DType dtype, float low, float width) {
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

absl::Status CheckGemm(Stream& stream, Stream& reference) {
  // The wide shapes reach the warp tiles that only a full GPU selects. The last two have the two
  // kinds of long sum.
  constexpr int64_t kShapes[][3] = {
      {1, 1024, 2048},  {30, 256, 512},   {300, 384, 256},  {7, 131, 77},   {1, 16384, 512},
      {32, 16384, 512}, {65, 16384, 512}, {65, 32000, 128}, {9, 40, 28672}, {9, 40, 40000}};
  for (const auto& [m, n, k] : kShapes) {
    for (const DType operand : {DType::kF16, DType::kBF16}) {
      const DType result = (m + static_cast<int>(operand)) % 2 == 0 ? operand : DType::kF32;
      WARPLINE_RETURN_IF_ERROR(CheckProduct(
          stream, reference, {.operand = operand, .result = result, .m = m, .n = n, .k = k}));
    }
  }
  for (const DType result : {DType::kF32, DType::kF16, DType::kBF16}) {
    WARPLINE_ASSIGN_OR_RETURN(const auto got, WriteLogits(stream, result));
    WARPLINE_ASSIGN_OR_RETURN(const auto want, WriteLogits(reference, result));
    if (got == want) continue;
    return absl::InternalError(absl::StrFormat(
        "a head's bias, scale and cap give other %s logits than on the CPU", DTypeName(result)));
  }
  return absl::OkStatus();
}

absl::Status CheckSample(Stream& stream, Stream& reference) {
  WARPLINE_RETURN_IF_ERROR(CheckRows(stream, reference, "sampling",
                                     {{.top_k = 50},
                                      {.top_k = 1},
                                      {.top_k = 1000, .top_p = 0.9F},
                                      {.top_p = 0.5F},
                                      {.min_p = 0.7F}}));
  WARPLINE_RETURN_IF_ERROR(
      CheckRows(stream, reference, "sampling",
                {{.top_k = 50, .top_logprobs = kTopLogprobs},
                 {.top_logprobs = kTopLogprobs},
                 {.top_k = 1000, .top_p = 0.9F, .top_logprobs = 0, .list_size = 10},
                 {.top_p = 0.5F, .top_logprobs = kTopLogprobs, .mode = LogprobsMode::kProcessed}}));
  return CheckScreen(stream);
}

absl::Status CheckScore(Stream& stream, Stream& reference) {
  constexpr RowTask kScore = RowTask::kScore;
  constexpr LogprobsMode kProcessed = LogprobsMode::kProcessed;
  return CheckRows(
      stream, reference, "scoring",
      {{.task = kScore},
       {.task = kScore, .mode = kProcessed},
       {.top_k = 50, .top_p = 0.9F, .task = kScore, .mode = kProcessed, .list_size = 50}});
}

absl::Status CheckTop(Stream& stream, Stream& reference) {
  return CheckRows(stream, reference, "top-n",
                   {{.task = RowTask::kTop, .list_size = 1000},
                    {.task = RowTask::kTop, .list_size = 10},
                    {.task = RowTask::kTop, .list_size = 1}});
}

}  // namespace warpline::server
