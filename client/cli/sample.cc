#include <cstdio>
#include <random>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/cli/commands.h"
#include "client/cli/console.h"
#include "client/cli/matrix.h"
#include "client/cli/matrix_file.h"
#include "client/cli/row_options.h"
#include "client/cli/slabs.h"
#include "tensor/status_macros.h"

namespace warpline::cli {
namespace {

// Lines are held back, up to this much, so that a failure leaves nothing in `> tokens.txt`.
constexpr size_t kHeldBytes = size_t{64} << 20;

struct Input {
  MatrixReader reader;
  std::optional<MatrixView> SampleArgs::* field;
  Weights weights;
  int64_t vocabulary;
};

void AppendLines(const SampleResult& result, std::string& text) {
  for (size_t row = 0; row < result.tokens.size(); ++row) {
    absl::StrAppend(&text, result.tokens[row]);
    if (!result.logprobs.empty()) absl::StrAppendFormat(&text, "\t%.9g", result.logprobs[row]);
    if (!result.top_logprobs.empty()) {
      const TopLogprobs& top = result.top_logprobs[row];
      for (size_t i = 0; i < top.tokens.size(); ++i) {
        absl::StrAppendFormat(&text, "\t%d=%.9g", top.tokens[i], top.logprobs[i]);
      }
    }
    text += '\n';
  }
}

// Sets `exposed` once some tokens are printed.
absl::Status PrintTokens(const Remote& remote, const SampleFlags& flags, const Input& input,
                         bool& exposed) {
  WARPLINE_ASSIGN_OR_RETURN(const RowOptions row_options,
                            RowOptions::Parse(flags, input.reader.rows, input.vocabulary));
  // Every slab must draw with the same seed, so the library cannot be left to pick it.
  std::optional<uint64_t> picked;
  if (!flags.seed) {
    std::random_device entropy;
    picked = std::uniform_int_distribution<uint64_t>()(entropy);
  }

  const auto draw = [&](Slab slab) -> absl::StatusOr<SampleResult> {
    WARPLINE_ASSIGN_OR_RETURN(const Matrix rows, Matrix::Read(input.reader, slab.first, slab.rows));
    SlabArgs call = {{.weights = input.weights,
                      .seed = picked,
                      .step = {0},
                      .first_row = flags.first_row + slab.first,
                      .skip_bad_rows = flags.skip_bad_rows,
                      .logprobs = flags.logprobs}};
    call.args.*input.field = rows.view();
    WARPLINE_RETURN_IF_ERROR(row_options.Fill(slab, call));
    return remote.client.Sample(call.args, remote.call);
  };
  std::string lines;
  const auto print = [&](const SampleResult& result) {
    for (const BadRow& bad : result.bad_rows) {
      Note(absl::StrCat("skipped row ", bad.row, ": ", bad.reason));
    }
    AppendLines(result, lines);
    if (lines.size() > kHeldBytes) {
      exposed = true;
      std::fputs(std::exchange(lines, {}).c_str(), stdout);
    }
    return absl::OkStatus();
  };
  const int64_t row_bytes =
      input.reader.columns * ElementBytes(input.reader.dtype) + row_options.row_bytes();
  WARPLINE_RETURN_IF_ERROR(ForEachSlab("sample", input.reader.rows, row_bytes, draw, print));
  if (picked) {
    Note(absl::StrCat("picked seed ", *picked, "; pass it as --seed to draw these again"));
  }
  std::fputs(lines.c_str(), stdout);
  return absl::OkStatus();
}

}  // namespace

absl::Status Sample(const RemoteOptions& options, const SampleFlags& flags) {
  // Exactly one of the three is set.
  WARPLINE_ASSIGN_OR_RETURN(const auto file, OpenFloats(flags.probs + flags.logits + flags.hidden));
  WARPLINE_ASSIGN_OR_RETURN(const Remote remote, Remote::Connect(options));
  if (!flags.hidden.empty()) {
    return remote.WithWeights(flags.weights, [&](const Weights& head, bool& exposed) {
      WARPLINE_ASSIGN_OR_RETURN(const DType dtype,
                                CheckProduct({"hidden", Describe(*file), "weights", head.info()}));
      WARPLINE_ASSIGN_OR_RETURN(const MatrixReader reader,
                                ReadAs(remote, file, dtype, MustSurvive::kEachRow));
      return PrintTokens(remote, flags, {reader, &SampleArgs::hidden, head, head.info().rows},
                         exposed);
    });
  }
  const DType dtype = IsHalf(file->dtype()) ? file->dtype() : DType::kF32;
  WARPLINE_ASSIGN_OR_RETURN(const MatrixReader reader,
                            ReadAs(remote, file, dtype, MustSurvive::kNothing));
  const auto field = flags.probs.empty() ? &SampleArgs::logits : &SampleArgs::probs;
  bool exposed = false;
  return PrintTokens(remote, flags, {reader, field, Weights(), reader.columns}, exposed);
}

}  // namespace warpline::cli
