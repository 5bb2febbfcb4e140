// Score: the log-probability of one given token for each row, and the row's entropy.

#include <vector>

#include "server/backend/self_check.h"
#include "server/ops/row_fields.h"

namespace warpline::server {
namespace {

absl::StatusOr<Work> PlanScore(const v1::RunRequest& run, const OpContext& context) {
  const v1::ScoreRequest& message = run.score();
  WARPLINE_ASSIGN_OR_RETURN(RowRequest request, ReadRows(message, context));
  kernels::SamplingOptions& options = request.options;
  WARPLINE_RETURN_IF_ERROR(ReadDistribution(message, options));
  options.task = kernels::RowTask::kScore;
  options.tokens = message.tokens();
  options.logprobs = message.logprobs();
  WARPLINE_ASSIGN_OR_RETURN(const auto job, RowJob::Create(request, context));

  std::vector<bool> padding;
  for (const int64_t token : message.tokens()) padding.push_back(token < 0);
  const auto finish = [job, padding, reported = Reported{options.logprobs, options.kept}](
                          const v1::Timing& timing) {
    Reply reply;
    v1::ScoreResponse& response = *reply.message.mutable_score();
    job->Describe(timing, response);
    WriteDistribution(*job, reported, response);
    for (int row = 0; row < job->rows(); ++row) {
      if (padding[row] && job->good(row)) response.set_logprobs(row, 0);
    }
    return reply;
  };
  return Work{{job}, finish};
}

}  // namespace

Operation ScoreOperation() {
  return {.name = "score",
          .kind = v1::RunRequest::kScore,
          .plan = PlanScore,
          .rpc = "Score",
          .self_check = CheckScore,
          .models = {{"score_probs", {"probs", "tokens"}},
                     {"score_logits", {"logits", "tokens"}},
                     {"score", {"hidden", "tokens"}, /*takes_weights=*/true}},
          .outputs = WithDistributionOutputs({})};
}

}  // namespace warpline::server
