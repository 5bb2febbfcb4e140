// Reads the fields that several request messages share. They have the same names in each.
#ifndef WARPLINE_SERVER_OPS_ROW_FIELDS_H_
#define WARPLINE_SERVER_OPS_ROW_FIELDS_H_

#include "server/ops/row_job.h"
#include "tensor/status_macros.h"

namespace warpline::server {

// The rows, the allowed set and what to do with bad rows.
template <typename Message>
absl::StatusOr<RowRequest> ReadRows(const Message& message, const OpContext& context) {
  RowFields fields{.weights = message.weights(), .first_row = message.first_row()};
  if (message.has_hidden()) fields.hidden = &message.hidden();
  if (message.has_logits()) fields.logits = &message.logits();
  if (message.has_probs()) fields.probs = &message.probs();
  RowRequest request{.skip_bad_rows = message.skip_bad_rows()};
  WARPLINE_ASSIGN_OR_RETURN(request.source, CheckRows(fields, context));
  request.options.first_row = message.first_row();
  for (const v1::AllowedIds& list : message.allowed_ids()) {
    request.options.allowed_ids.push_back({list.tokens(), list.all()});
  }
  if (message.has_allowed_tokens()) {
    WARPLINE_ASSIGN_OR_RETURN(request.bitmask,
                              CheckOperand("allowed_tokens", message.allowed_tokens(),
                                           context.attachments, {DType::kI32}));
    request.options.allowed_bitmask = {request.bitmask.rows, request.bitmask.columns};
  }
  return request;
}

// The options that shape the distribution, and which log-probabilities are wanted.
template <typename Message>
void ReadDistribution(const Message& message, kernels::SamplingOptions& options) {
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
}

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_OPS_ROW_FIELDS_H_
