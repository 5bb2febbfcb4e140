#include <functional>
#include <optional>

#include "client/calls/operations.h"
#include "client/calls/row_call.h"

namespace warpline::client {
namespace {

struct SampleOperation {
  using Args = SampleArgs;
  using Message = v1::SampleRequest;
  using Result = SampleResult;

  static constexpr char kName[] = "sample";
  static Message& MessageIn(v1::RunRequest& run) { return *run.mutable_sample(); }
  static const v1::SampleResponse& ResponseIn(const v1::RunResponse& run) { return run.sample(); }

  Result MakeResult(int64_t rows) const {
    Result result = {.tokens = std::vector<int64_t>(rows), .seed = seed};
    MakeRoomForDistribution(args, rows, args.logprobs || args.logprobs_mode, result);
    return result;
  }

  void Write(RowRange rows, Message& message) const {
    WriteDistribution(args, rows, message);
    Append(Cut(args.row_seeds, rows), message.mutable_row_seeds());
    Append(Cut(args.step, rows), message.mutable_step());
    if (seed) message.set_seed(*seed);
    // The server wants a step with every seed, but a caller who gave no seed need not give one.
    if (seed && !args.seed && args.step.empty()) message.add_step(0);
  }

  bool Read(const v1::SampleResponse& response, RowRange rows, Result& result) const {
    return ReadEach(response.tokens(), rows, result.tokens, std::identity()) &&
           ReadDistribution(response, rows, result);
  }

  const Args& args;
  // The caller's, or one that is picked for all the pieces.
  std::optional<uint64_t> seed = args.seed || !args.row_seeds.empty() ? args.seed : RandomBits();
};

}  // namespace

absl::StatusOr<SampleResult> Sample(const std::shared_ptr<ClientCore>& core, CallContext& call,
                                    const SampleArgs& args) {
  return RowCall<SampleOperation>::Run(core, call, {args});
}

std::shared_ptr<Shortcut> FindShortcut(ClientCore& core, CallContext& call, const SampleArgs& args,
                                       std::function<void(SampleResult)> done) {
  return RowCall<SampleOperation>::FindShortcut(core, call, {args}, std::move(done));
}

}  // namespace warpline::client
