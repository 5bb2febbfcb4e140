#include <algorithm>
#include <map>
#include <mutex>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "client/calls/allowed_mask.h"
#include "client/calls/operations.h"
#include "client/calls/run_pieces.h"
#include "client/weights/weights_source.h"
#include "tensor/status_macros.h"

namespace warpline::client {
namespace {

struct Input {
  const char* field;
  const std::optional<MatrixView>& matrix;
  v1::Tensor* (v1::SampleRequest::*tensor)();
};

absl::StatusOr<Input> FindInput(const SampleArgs& args) {
  const Input inputs[] = {{"probs", args.probs, &v1::SampleRequest::mutable_probs},
                          {"logits", args.logits, &v1::SampleRequest::mutable_logits},
                          {"hidden", args.hidden, &v1::SampleRequest::mutable_hidden}};
  const auto is_set = [](const Input& input) { return input.matrix.has_value(); };
  if (std::ranges::count_if(inputs, is_set) != 1) {
    return absl::InvalidArgumentError("sample: set exactly one of probs, logits and hidden");
  }
  const Input& input = *std::ranges::find_if(inputs, is_set);
  WARPLINE_RETURN_IF_ERROR(CheckMatrix(input.field, *input.matrix));
  return input;
}

// The server sees only pieces, in which a wrong length could look right.
absl::Status CheckLengths(const SampleArgs& args, int64_t rows) {
  const std::pair<const char*, int64_t> lengths[] = {
      {"top_k", args.top_k.size()},
      {"top_p", args.top_p.size()},
      {"min_p", args.min_p.size()},
      {"temperature", args.temperature.size()},
      {"step", args.step.size()},
      {"allowed_tokens", args.allowed_tokens ? args.allowed_tokens->rows : 0},
      {"allowed_bitmask", args.allowed_bitmask ? args.allowed_bitmask->rows : 0},
      {"allowed_ids", args.allowed_ids.size()},
      {"logit_bias", args.logit_bias.size()},
      {"prompt_tokens", args.prompt_tokens.size()},
      {"output_tokens", args.output_tokens.size()},
      {"repetition_penalty", args.repetition_penalty.size()},
      {"frequency_penalty", args.frequency_penalty.size()},
      {"presence_penalty", args.presence_penalty.size()}};
  for (const auto& [field, length] : lengths) {
    if (length > 1 && length != rows) {
      return absl::InvalidArgumentError(absl::StrCat(field, ": got ", length, " values for ", rows,
                                                     " rows; give one, or one for each row"));
    }
  }
  if (!args.row_seeds.empty() && std::ssize(args.row_seeds) != rows) {
    return absl::InvalidArgumentError(absl::StrCat("row_seeds: got ", args.row_seeds.size(),
                                                   " values for ", rows,
                                                   " rows; give one for each row"));
  }
  return absl::OkStatus();
}

// What each row's own token lists add to it. Empty if no row has its own.
std::vector<int64_t> ListBytes(const SampleArgs& args) {
  std::vector<int64_t> bytes;
  const auto add = [&](const auto& lists, const auto& words) {
    if (lists.size() <= 1) return;
    bytes.resize(lists.size());
    for (size_t row = 0; row < lists.size(); ++row) bytes[row] += 4 * words(lists[row]);
  };
  add(args.logit_bias, [](const LogitBias& bias) { return 2 * std::ssize(bias.tokens); });
  add(args.allowed_ids, [](const AllowedIds& ids) { return std::ssize(ids.tokens); });
  add(args.prompt_tokens, std::ranges::ssize);
  add(args.output_tokens, std::ranges::ssize);
  return bytes;
}

// The part of an option of `length` values that goes with `rows`.
RowRange PartOf(int64_t length, RowRange rows) { return length <= 1 ? RowRange{0, length} : rows; }

template <typename T>
absl::Span<const T> Cut(const std::vector<T>& values, RowRange rows) {
  const RowRange part = PartOf(std::ssize(values), rows);
  return absl::MakeConstSpan(values).subspan(part.first, part.count);
}

void Append(const auto& values, auto* field) { field->Add(values.begin(), values.end()); }

// Negative ids are padding. The server would skip them, but each takes ten bytes on the wire.
void AppendIds(const std::vector<int32_t>& ids, google::protobuf::RepeatedField<int32_t>* field) {
  for (const int32_t id : ids) {
    if (id >= 0) field->Add(id);
  }
}

void SetOptions(const SampleArgs& args, RowRange rows, v1::SampleRequest& sample) {
  Append(Cut(args.top_k, rows), sample.mutable_top_k());
  Append(Cut(args.top_p, rows), sample.mutable_top_p());
  Append(Cut(args.min_p, rows), sample.mutable_min_p());
  Append(Cut(args.temperature, rows), sample.mutable_temperature());
  Append(Cut(args.row_seeds, rows), sample.mutable_row_seeds());
  Append(Cut(args.step, rows), sample.mutable_step());
  Append(Cut(args.repetition_penalty, rows), sample.mutable_repetition_penalty());
  Append(Cut(args.frequency_penalty, rows), sample.mutable_frequency_penalty());
  Append(Cut(args.presence_penalty, rows), sample.mutable_presence_penalty());
  for (const AllowedIds& ids : Cut(args.allowed_ids, rows)) {
    v1::AllowedIds& added = *sample.add_allowed_ids();
    AppendIds(ids.tokens, added.mutable_tokens());
    added.set_all(ids.all);
  }
  for (const LogitBias& bias : Cut(args.logit_bias, rows)) {
    v1::LogitBias& added = *sample.add_logit_bias();
    Append(bias.tokens, added.mutable_tokens());
    Append(bias.values, added.mutable_values());
  }
  for (const auto& tokens : Cut(args.prompt_tokens, rows)) {
    AppendIds(tokens, sample.add_prompt_tokens()->mutable_tokens());
  }
  for (const auto& tokens : Cut(args.output_tokens, rows)) {
    AppendIds(tokens, sample.add_output_tokens()->mutable_tokens());
  }
  sample.set_first_row(args.first_row + rows.first);
  sample.set_skip_bad_rows(args.skip_bad_rows);
  if (args.logprobs) sample.set_logprobs(*args.logprobs);
}

void Collect(const v1::SampleResponse& piece, SampleResult& result) {
  result.tokens.insert(result.tokens.end(), piece.tokens().begin(), piece.tokens().end());
  result.logprobs.insert(result.logprobs.end(), piece.logprobs().begin(), piece.logprobs().end());
  for (const v1::BadRow& bad : piece.bad_rows()) {
    const bool repeats = bad.reason().empty() && !result.bad_rows.empty();
    result.bad_rows.push_back({bad.row(), repeats ? result.bad_rows.back().reason : bad.reason()});
  }
  for (const v1::TopLogprobs& top : piece.top_logprobs()) {
    result.top_logprobs.push_back({{top.tokens().begin(), top.tokens().end()},
                                   {top.logprobs().begin(), top.logprobs().end()}});
  }
}

Pieces CutRows(const ClientCore& core, const SampleArgs& args, const MatrixView& matrix,
               const AllowedMask& mask) {
  constexpr int64_t kLogprobBytes = 32;  // As the server counts them against its memory.
  const int64_t logprob_bytes = kLogprobBytes * std::max(args.logprobs.value_or(0), 0);
  return {core.options, matrix.rows, RowBytes(matrix) + mask.row_bytes() + logprob_bytes,
          ListBytes(args)};
}

// `weights` take the place of those in `args`.
absl::StatusOr<SampleResult> Draw(ClientCore& core, CallContext& call, const SampleArgs& args,
                                  const Input& input, const Weights& weights) {
  const MatrixView& matrix = *input.matrix;
  AllowedMask mask(args);
  if (!args.hidden || WeightsSource::Of(weights) != nullptr) {
    WARPLINE_RETURN_IF_ERROR(
        mask.SetVocabulary(args.hidden ? weights.info().rows : matrix.columns));
  }
  SampleResult result{.seed = args.seed};
  const bool fresh_seed = !args.seed && args.row_seeds.empty();
  if (fresh_seed) result.seed = RandomBits();

  std::mutex mutex;
  std::map<int64_t, v1::SampleResponse> responses;
  const auto run = [&](StreamPool::Lease& lease, RowRange rows,
                       const std::string& weights_id) -> absl::StatusOr<PieceReply> {
    Request request;
    v1::SampleRequest& sample = *request.message.mutable_sample();
    request.Attach(call, matrix, rows, *(sample.*input.tensor)());
    WARPLINE_RETURN_IF_ERROR(mask.Attach(call, rows, request));
    sample.set_weights(weights_id);
    SetOptions(args, rows, sample);
    if (result.seed) sample.set_seed(*result.seed);
    if (fresh_seed && args.step.empty()) sample.add_step(0);

    WARPLINE_ASSIGN_OR_RETURN(Reply reply, Exchange(call, lease, std::move(request)));
    if (reply.message.sample().tokens_size() != rows.count) {
      return absl::InternalError("the server's reply does not have a token for each row");
    }
    const std::lock_guard lock(mutex);
    const auto& kept = responses[rows.first] = std::move(*reply.message.mutable_sample());
    return PieceReply{kept.timing(), kept.weights()};
  };
  Pieces pieces = CutRows(core, args, matrix, mask);
  WARPLINE_ASSIGN_OR_RETURN(PiecesResult done, RunPieces(core, call, pieces, weights, run));
  result.timing = done.timing;
  result.weights = std::move(done.weights);
  for (const auto& [first_row, response] : responses) Collect(response, result);
  return result;
}

}  // namespace

absl::StatusOr<SampleResult> Sample(const std::shared_ptr<ClientCore>& core, CallContext& call,
                                    const SampleArgs& args) {
  WARPLINE_ASSIGN_OR_RETURN(const Input input, FindInput(args));
  WARPLINE_RETURN_IF_ERROR(CheckLengths(args, input.matrix->rows));
  const AllowedMask mask(args);
  WARPLINE_RETURN_IF_ERROR(mask.CheckForm());
  const bool hold = args.hidden &&
                    (mask.needs_vocabulary() || CutRows(*core, args, *args.hidden, mask).several());
  absl::StatusOr<SampleResult> result;
  WARPLINE_RETURN_IF_ERROR(
      WithOneVersion(core, call, args.weights, hold, [&](const Weights& weights) {
        result = Draw(*core, call, args, input, weights);
        return result.status();
      }));
  return result;
}

}  // namespace warpline::client
