// Sample: one token for each row.

#include <cmath>
#include <optional>

#include "server/base/random.h"
#include "server/ops/row_fields.h"

namespace warpline::server {
namespace {

Reply BuildReply(const RowJob& job, std::optional<uint64_t> seed, std::optional<int32_t> logprobs,
                 const v1::Timing& timing) {
  Reply reply;
  v1::SampleResponse& response = *reply.message.mutable_sample();
  job.Describe(timing, response);
  if (seed) response.set_seed(*seed);
  for (int64_t row = 0; row < job.rows(); ++row) {
    const kernels::RowResult& result = job.result(row);
    response.add_tokens(result.token);
    if (!logprobs) continue;
    response.add_logprobs(result.status == kernels::RowStatus::kOk ? result.logprob : NAN);
    if (*logprobs == 0) continue;
    v1::TopLogprobs& list = *response.add_top_logprobs();
    for (const kernels::TokenLogprob& entry : job.top(row)) {
      list.add_tokens(entry.token);
      list.add_logprobs(entry.logprob);
    }
  }
  return reply;
}

absl::StatusOr<Work> PlanSample(const v1::RunRequest& run, const OpContext& context) {
  static constexpr uint64_t kFirstStep[] = {0};
  const v1::SampleRequest& message = run.sample();
  WARPLINE_ASSIGN_OR_RETURN(RowRequest request, ReadRows(message, context));
  kernels::SamplingOptions& options = request.options;
  ReadDistribution(message, options);
  options.row_seeds = message.row_seeds();
  options.step = message.step();
  if (message.has_seed()) {
    options.seed = message.seed();
  } else if (options.row_seeds.empty()) {
    options.seed = RandomWord();
    if (options.step.empty()) options.step = kFirstStep;
  }
  WARPLINE_ASSIGN_OR_RETURN(const auto job, RowJob::Create(request, context));
  return Work{{job},
              [job, seed = options.seed, logprobs = options.logprobs](const v1::Timing& timing) {
                return BuildReply(*job, seed, logprobs, timing);
              }};
}

}  // namespace

Operation SampleOperation() {
  return {.name = "sample",
          .kind = v1::RunRequest::kSample,
          .plan = PlanSample,
          .rpc = "Sample",
          .models = {{"sample_probs", {"probs"}},
                     {"sample_logits", {"logits"}},
                     {"sample", {"hidden"}, /*takes_weights=*/true}},
          .outputs = {{"samples", "tokens"},
                      {"seed", "seed"},
                      {"logprobs", "logprobs", "logprobs"},
                      {"top_tokens", "top_logprobs.tokens", "logprobs"},
                      {"top_logprobs", "top_logprobs.logprobs", "logprobs"}}};
}

}  // namespace warpline::server
