// Reads and writes the fields that several messages share. They have the same names in each.
#ifndef WARPLINE_SERVER_OPS_ROW_FIELDS_H_
#define WARPLINE_SERVER_OPS_ROW_FIELDS_H_

#include <cmath>
#include <optional>
#include <vector>

#include "server/ops/row_job.h"
#include "tensor/status_macros.h"

namespace warpline::server {

// The rows, the allowed set and what to do with bad rows.
template <typename Message>
absl::StatusOr<RowRequest> ReadRows(const Message& message, const OpContext& context) {
  RowFields fields{.weights = message.weights(), .first_row = message.first_row()};
  if (message.has_hidden()) fields.hidden = &message.hidden();
  if constexpr (requires { message.logits(); }) {
    if (message.has_logits()) fields.logits = &message.logits();
    if (message.has_probs()) fields.probs = &message.probs();
  }
  RowRequest request{.skip_bad_rows = message.skip_bad_rows()};
  WARPLINE_ASSIGN_OR_RETURN(request.source, CheckRows(fields, context));
  request.options.first_row = message.first_row();
  for (const v1::AllowedIds& list : message.allowed_ids()) {
    request.options.allowed_ids.push_back({list.tokens(), list.all()});
  }
  if (message.has_allowed_tokens()) {
    WARPLINE_ASSIGN_OR_RETURN(
        request.bitmask,
        CheckOperand("allowed_tokens", message.allowed_tokens(), context.payloads, {DType::kI32}));
    request.options.allowed_bitmask = {request.bitmask.rows, request.bitmask.columns};
  }
  return request;
}

// The options that shape the distribution, and which log-probabilities are wanted.
template <typename Message>
absl::Status ReadDistribution(const Message& message, kernels::SamplingOptions& options) {
  options.top_k = message.top_k();
  options.top_p = message.top_p();
  options.min_p = message.min_p();
  options.temperature = message.temperature();
  options.repetition_penalty = message.repetition_penalty();
  options.frequency_penalty = message.frequency_penalty();
  options.presence_penalty = message.presence_penalty();
  for (const v1::LogitBias& list : message.logit_bias()) {
    options.logit_bias.push_back({list.tokens(), list.values()});
  }
  for (const v1::TokenList& list : message.prompt_tokens()) {
    options.prompt_tokens.emplace_back(list.tokens());
  }
  for (const v1::TokenList& list : message.output_tokens()) {
    options.output_tokens.emplace_back(list.tokens());
  }
  if (message.has_logprobs()) options.logprobs = message.logprobs();
  if (message.has_kept()) options.kept = message.kept();
  switch (message.logprobs_mode()) {
    case v1::LOGPROBS_MODE_UNSPECIFIED:
      return absl::OkStatus();
    case v1::LOGPROBS_MODE_PROCESSED:
      options.logprobs_mode = kernels::LogprobsMode::kProcessed;
      [[fallthrough]];
    case v1::LOGPROBS_MODE_RAW:
      options.logprobs = message.logprobs();
      return absl::OkStatus();
    default:
      return Invalid("logprobs_mode: ", static_cast<int>(message.logprobs_mode()),
                     " is not a mode; expected raw or processed");
  }
}

// Which of the fields below a reply has.
struct Reported {
  std::optional<int32_t> logprobs;
  std::optional<int32_t> kept;
};

template <typename Response>
void WriteDistribution(const RowJob& job, const Reported& reported, Response& response) {
  const auto write = [](absl::Span<const kernels::TokenLogprob> entries, auto& list) {
    for (const kernels::TokenLogprob& entry : entries) {
      list.add_tokens(entry.token);
      list.add_logprobs(entry.logprob);
    }
  };
  for (int64_t row = 0; row < job.rows(); ++row) {
    const kernels::RowResult& result = job.result(row);
    if (reported.logprobs) {
      response.add_logprobs(job.good(row) ? result.logprob : NAN);
      response.add_entropy(job.good(row) ? result.entropy : NAN);
      if (*reported.logprobs > 0) write(job.top(row), *response.add_top_logprobs());
    }
    if (reported.kept) {
      v1::KeptSet& kept = *response.add_kept();
      kept.set_count(job.good(row) ? result.kept_count : 0);
      write(job.list(row), kept);
    }
  }
}

// The outputs of a Triton model for those fields, after the model's own `first` ones.
inline std::vector<OutputView> WithDistributionOutputs(std::vector<OutputView> first) {
  first.insert(first.end(), {{"logprobs", "logprobs", "logprobs"},
                             {"top_tokens", "top_logprobs.tokens", "logprobs"},
                             {"top_logprobs", "top_logprobs.logprobs", "logprobs"},
                             {"entropy", "entropy", "logprobs"},
                             {"kept_count", "kept.count", "kept"},
                             {"kept_tokens", "kept.tokens", "kept"},
                             {"kept_logprobs", "kept.logprobs", "kept"}});
  return first;
}

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_OPS_ROW_FIELDS_H_
