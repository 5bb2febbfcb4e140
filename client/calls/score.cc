#include "client/calls/operations.h"
#include "client/calls/row_call.h"

namespace warpline::client {
namespace {

struct ScoreOperation {
  using Args = ScoreArgs;
  using Message = v1::ScoreRequest;
  using Result = ScoreResult;

  static constexpr char kName[] = "score";
  static Message& MessageIn(v1::RunRequest& run) { return *run.mutable_score(); }
  static const v1::ScoreResponse& ResponseIn(const v1::RunResponse& run) { return run.score(); }

  Result MakeResult(int64_t rows) const {
    Result result;
    MakeRoomForDistribution(args, rows, /*logprobs=*/true, result);
    return result;
  }

  void Write(RowRange rows, Message& message) const {
    WriteDistribution(args, rows, message);
    Append(Cut(args.tokens, rows), message.mutable_tokens());
  }

  bool Read(const v1::ScoreResponse& response, RowRange rows, Result& result) const {
    return ReadDistribution(response, rows, result);
  }

  const Args& args;
};

}  // namespace

absl::StatusOr<ScoreResult> Score(const std::shared_ptr<ClientCore>& core, CallContext& call,
                                  const ScoreArgs& args) {
  return RowCall<ScoreOperation>::Run(core, call, {args});
}

std::shared_ptr<Shortcut> FindShortcut(ClientCore& core, CallContext& call, const ScoreArgs& args,
                                       std::function<void(ScoreResult)> done) {
  return RowCall<ScoreOperation>::FindShortcut(core, call, {args}, std::move(done));
}

}  // namespace warpline::client
