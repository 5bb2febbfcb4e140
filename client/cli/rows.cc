// The commands that print a line for each row of a file: sample, score and top.
#include <cerrno>
#include <cstdio>
#include <random>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "client/cli/commands.h"
#include "client/cli/console.h"
#include "client/cli/given_tokens.h"
#include "client/cli/lines.h"
#include "client/cli/matrix.h"
#include "client/cli/matrix_file.h"
#include "client/cli/row_options.h"
#include "client/cli/slabs.h"
#include "tensor/status_macros.h"

namespace warpline::cli {
namespace {

// Lines are held back, up to this much, so that a failure leaves nothing in `> tokens.txt`.
constexpr size_t kHeldBytes = size_t{64} << 20;

struct RowCommand {
  const char* name;
  const RowFlags& flags;
  std::shared_ptr<const TensorFile> file;
  int64_t entries;  // How many tokens a line may list.
  // Makes the call for a slab. The flags have been read into `args`, which it may take apart.
  absl::FunctionRef<absl::StatusOr<Lines>(const Remote&, Slab, SampleArgs& args)> call;
};

struct Input {
  MatrixReader reader;
  std::optional<MatrixView> SampleArgs::* field;
  Weights weights;
  int64_t vocabulary;
};

absl::StatusOr<std::shared_ptr<const TensorFile>> OpenInput(const RowFlags& flags, Rank rank) {
  return OpenFloats(flags.probs + flags.logits + flags.hidden,
                    rank);  // Exactly one of them is set.
}

int64_t ListedTokens(const RowFlags& flags) {
  return flags.logprobs.value_or(0) + flags.kept.value_or(0);
}

// Sets `exposed` once some lines are printed.
absl::Status PrintLines(const Remote& remote, const RowCommand& command, const Input& input,
                        bool& exposed) {
  const RowFlags& flags = command.flags;
  WARPLINE_ASSIGN_OR_RETURN(const RowOptions row_options,
                            RowOptions::Parse(flags, input.reader.rows, input.vocabulary));
  const auto compute = [&](Slab slab) -> absl::StatusOr<Lines> {
    WARPLINE_ASSIGN_OR_RETURN(const Matrix rows, Matrix::Read(input.reader, slab.first, slab.rows));
    SlabArgs call = {{.weights = input.weights,
                      .first_row = flags.first_row + slab.first,
                      .skip_bad_rows = flags.skip_bad_rows,
                      .logprobs = flags.logprobs,
                      .logprobs_mode = flags.logprobs_mode,
                      .kept = flags.kept}};
    call.args.*input.field = rows.view();
    WARPLINE_RETURN_IF_ERROR(row_options.Fill(slab, call));
    return command.call(remote, slab, call.args);
  };
  std::vector<std::string> held;
  size_t total_bytes = 0;
  const auto flush = [&] {
    for (const std::string& text : std::exchange(held, {})) {
      if (std::fwrite(text.data(), 1, text.size(), stdout) == text.size()) continue;
      return absl::ErrnoToStatus(errno, "cannot write to standard output");
    }
    return absl::OkStatus();
  };
  const auto print = [&](Lines lines) {
    for (const BadRow& bad : lines.bad_rows) {
      Note(absl::StrCat("skipped row ", bad.row, ": ", bad.reason));
    }
    total_bytes += lines.text.size();
    held.push_back(std::move(lines.text));
    exposed = total_bytes > kHeldBytes;
    return exposed ? flush() : absl::OkStatus();
  };
  const int64_t row_bytes = input.reader.columns * ElementBytes(input.reader.dtype) +
                            row_options.row_bytes() + command.entries * kBytesPerEntry;
  WARPLINE_RETURN_IF_ERROR(ForEachSlab(command.name, input.reader.rows, row_bytes, compute, print));
  return flush();
}

absl::Status RunRowCommand(const RemoteOptions& options, const RowCommand& command) {
  const RowFlags& flags = command.flags;
  const std::shared_ptr<const TensorFile>& file = command.file;
  WARPLINE_ASSIGN_OR_RETURN(const Remote remote, Remote::Connect(options));
  if (!flags.hidden.empty()) {
    return remote.WithWeights(flags.weights, [&](const Weights& head, bool& exposed) {
      WARPLINE_ASSIGN_OR_RETURN(const DType dtype,
                                CheckProduct({"hidden", Describe(*file), "weights", head.info()}));
      WARPLINE_ASSIGN_OR_RETURN(const MatrixReader reader,
                                ReadAs(remote, file, dtype, MustSurvive::kEachRow));
      return PrintLines(remote, command, {reader, &SampleArgs::hidden, head, head.info().rows},
                        exposed);
    });
  }
  const DType dtype = IsHalf(file->dtype()) ? file->dtype() : DType::kF32;
  WARPLINE_ASSIGN_OR_RETURN(const MatrixReader reader,
                            ReadAs(remote, file, dtype, MustSurvive::kNothing));
  const auto field = flags.probs.empty() ? &SampleArgs::logits : &SampleArgs::probs;
  bool exposed = false;
  return PrintLines(remote, command, {reader, field, Weights(), reader.columns}, exposed);
}

// Adds what Score and Top both take from the flags.
template <typename Args>
Args WithAllowedSet(SampleArgs& from, Args args) {
  args.weights = from.weights;
  args.first_row = from.first_row;
  args.skip_bad_rows = from.skip_bad_rows;
  args.allowed_tokens = from.allowed_tokens;
  args.allowed_ids = std::move(from.allowed_ids);
  args.allowed_bitmask = from.allowed_bitmask;
  return args;
}

ScoreArgs ForScoring(SampleArgs& from, std::vector<int64_t> tokens) {
  return WithAllowedSet(from, ScoreArgs{.probs = from.probs,
                                        .logits = from.logits,
                                        .hidden = from.hidden,
                                        .tokens = std::move(tokens),
                                        .top_k = std::move(from.top_k),
                                        .top_p = std::move(from.top_p),
                                        .min_p = std::move(from.min_p),
                                        .temperature = std::move(from.temperature),
                                        .logit_bias = std::move(from.logit_bias),
                                        .prompt_tokens = std::move(from.prompt_tokens),
                                        .output_tokens = std::move(from.output_tokens),
                                        .repetition_penalty = std::move(from.repetition_penalty),
                                        .frequency_penalty = std::move(from.frequency_penalty),
                                        .presence_penalty = std::move(from.presence_penalty),
                                        .logprobs = from.logprobs,
                                        .logprobs_mode = from.logprobs_mode,
                                        .kept = from.kept});
}

// Someone who passes --temperature to `score` expects it to count, and by default it does not.
void NoteIfOptionsAreIdle(const RowFlags& flags) {
  const bool shaped = flags.top_k || flags.top_p || flags.min_p || flags.temperature ||
                      flags.allowed_tokens || flags.allowed_ids || flags.allowed_bitmask ||
                      flags.logit_bias || flags.repetition_penalty || flags.frequency_penalty ||
                      flags.presence_penalty;
  if (shaped && !flags.logprobs_mode) {
    Note(
        "these are raw log-probabilities, which sampling options do not change; for those of the "
        "distribution that is drawn from, add --logprobs-mode processed");
  }
}

}  // namespace

absl::Status Sample(const RemoteOptions& options, const RowFlags& flags) {
  // [batch, seq, V] given to `sample` is nearly always a forgotten [:, -1].
  WARPLINE_ASSIGN_OR_RETURN(const auto file, OpenInput(flags, Rank::kUpToTwo));
  // Every slab must draw with the same seed, so the library cannot be left to pick it.
  std::optional<uint64_t> picked;
  if (!flags.seed) {
    std::random_device entropy;
    picked = std::uniform_int_distribution<uint64_t>()(entropy);
  }
  const auto draw = [&](const Remote& remote, Slab, SampleArgs& args) -> absl::StatusOr<Lines> {
    if (picked) args.seed = picked;
    if (args.step.empty()) args.step = {0};
    WARPLINE_ASSIGN_OR_RETURN(const SampleResult result, remote.client.Sample(args, remote.call));
    return LinesOf(result);
  };
  WARPLINE_RETURN_IF_ERROR(
      RunRowCommand(options, {"sample", flags, file, ListedTokens(flags), draw}));
  if (picked) {
    Note(absl::StrCat("picked seed ", *picked, "; pass it as --seed to draw these again"));
  }
  return absl::OkStatus();
}

absl::Status Score(const RemoteOptions& options, const RowFlags& flags) {
  WARPLINE_ASSIGN_OR_RETURN(const auto file, OpenInput(flags, Rank::kAny));
  WARPLINE_ASSIGN_OR_RETURN(const GivenTokens given, GivenTokens::Open(flags.tokens, *file));
  NoteIfOptionsAreIdle(flags);
  const auto score = [&](const Remote& remote, Slab slab,
                         SampleArgs& args) -> absl::StatusOr<Lines> {
    WARPLINE_ASSIGN_OR_RETURN(std::vector<int64_t> tokens, given.Read(slab));
    WARPLINE_ASSIGN_OR_RETURN(
        const ScoreResult result,
        remote.client.Score(ForScoring(args, std::move(tokens)), remote.call));
    return LinesOf(result);
  };
  return RunRowCommand(options, {"score", flags, file, ListedTokens(flags), score});
}

absl::Status Top(const RemoteOptions& options, const RowFlags& flags) {
  WARPLINE_ASSIGN_OR_RETURN(const auto file, OpenInput(flags, Rank::kAny));
  const auto list = [&](const Remote& remote, Slab, SampleArgs& args) -> absl::StatusOr<Lines> {
    const TopArgs top =
        WithAllowedSet(args, TopArgs{.hidden = args.hidden.value_or(MatrixView()), .n = flags.n});
    WARPLINE_ASSIGN_OR_RETURN(const TopResult result, remote.client.Top(top, remote.call));
    return LinesOf(result, flags.n);
  };
  return RunRowCommand(options, {"top", flags, file, flags.n, list});
}

}  // namespace warpline::cli
