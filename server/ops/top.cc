// Top: the n largest logits of each row of hidden * transpose(weights), with their ids.

#include "server/backend/self_check.h"
#include "server/ops/row_fields.h"

namespace warpline::server {
namespace {

absl::StatusOr<Work> PlanTop(const v1::RunRequest& run, const OpContext& context) {
  if (!run.top().has_hidden()) return Invalid("hidden: missing; expected a [B, K] tensor");
  WARPLINE_ASSIGN_OR_RETURN(RowRequest request, ReadRows(run.top(), context));
  request.options.task = kernels::RowTask::kTop;
  request.options.n = run.top().n();
  WARPLINE_ASSIGN_OR_RETURN(const auto job, RowJob::Create(request, context));
  const auto finish = [job](const v1::Timing& timing) {
    Reply reply;
    v1::TopResponse& response = *reply.message.mutable_top();
    job->Describe(timing, response);
    for (int64_t row = 0; row < job->rows(); ++row) {
      v1::TopList& list = *response.add_rows();
      for (const auto& [id, score] : job->list(row)) {
        list.add_ids(id);
        list.add_scores(score);
      }
    }
    return reply;
  };
  return Work{{job}, finish};
}

}  // namespace

Operation TopOperation() {
  return {.name = "top",
          .kind = v1::RunRequest::kTop,
          .plan = PlanTop,
          .rpc = "Top",
          .self_check = CheckTop,
          .models = {{"top", {"hidden"}, /*takes_weights=*/true}},
          .outputs = {{"ids", "rows.ids", "n"}, {"scores", "rows.scores", "n"}}};
}

}  // namespace warpline::server
