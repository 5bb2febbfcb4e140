// Sample: one token for each row.

#include "server/backend/self_check.h"
#include "server/base/random.h"
#include "server/ops/row_fields.h"

namespace warpline::server {
namespace {

absl::StatusOr<Work> PlanSample(const v1::RunRequest& run, const OpContext& context) {
  static constexpr uint64_t kFirstStep[] = {0};
  const v1::SampleRequest& message = run.sample();
  WARPLINE_ASSIGN_OR_RETURN(RowRequest request, ReadRows(message, context));
  kernels::SamplingOptions& options = request.options;
  WARPLINE_RETURN_IF_ERROR(ReadDistribution(message, options));
  options.row_seeds = message.row_seeds();
  options.step = message.step();
  if (message.has_seed()) {
    options.seed = message.seed();
  } else if (options.row_seeds.empty()) {
    options.seed = RandomWord();
    if (options.step.empty()) options.step = kFirstStep;
  }
  WARPLINE_ASSIGN_OR_RETURN(const auto job, RowJob::Create(request, context));
  const auto finish = [job, seed = options.seed,
                       reported =
                           Reported{options.logprobs, options.kept}](const v1::Timing& timing) {
    Reply reply;
    v1::SampleResponse& response = *reply.message.mutable_sample();
    job->Describe(timing, response);
    if (seed) response.set_seed(*seed);
    for (int64_t row = 0; row < job->rows(); ++row) response.add_tokens(job->result(row).token);
    WriteDistribution(*job, reported, response);
    return reply;
  };
  return Work{{job}, finish};
}

}  // namespace

Operation SampleOperation() {
  return {.name = "sample",
          .kind = v1::RunRequest::kSample,
          .plan = PlanSample,
          .rpc = "Sample",
          .self_check = CheckSample,
          .models = {{"sample_probs", {"probs"}},
                     {"sample_logits", {"logits"}},
                     {"sample", {"hidden"}, /*takes_weights=*/true}},
          .outputs = WithDistributionOutputs({{"samples", "tokens"}, {"seed", "seed"}})};
}

}  // namespace warpline::server
