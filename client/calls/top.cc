#include <algorithm>
#include <cmath>

#include "client/calls/operations.h"
#include "client/calls/row_call.h"

namespace warpline::client {
namespace {

struct TopOperation {
  using Args = TopArgs;
  using Message = v1::TopRequest;
  using Result = TopResult;

  static constexpr char kName[] = "top";
  static Message& MessageIn(v1::RunRequest& run) { return *run.mutable_top(); }
  static const v1::TopResponse& ResponseIn(const v1::RunResponse& run) { return run.top(); }

  Result MakeResult(int64_t rows) const {
    return {.ids = std::vector<int32_t>(rows * args.n, -1),
            .scores = std::vector<float>(rows * args.n, -INFINITY)};
  }

  void Write(RowRange /*rows*/, Message& message) const { message.set_n(args.n); }

  bool Read(const v1::TopResponse& response, RowRange rows, Result& result) const {
    if (response.rows_size() != rows.count) return false;
    int64_t start = rows.first * args.n;
    for (const v1::TopList& list : response.rows()) {
      if (list.ids_size() > args.n || list.scores_size() != list.ids_size()) return false;
      std::ranges::copy(list.ids(), result.ids.begin() + start);
      std::ranges::copy(list.scores(), result.scores.begin() + start);
      start += args.n;
    }
    return true;
  }

  const Args& args;
};

}  // namespace

absl::StatusOr<TopResult> Top(const std::shared_ptr<ClientCore>& core, CallContext& call,
                              const TopArgs& args) {
  // The server checks it too, but the result's memory is set aside before that.
  constexpr int32_t kMaxN = 1024;
  if (args.n < 1 || args.n > kMaxN) {
    return absl::InvalidArgumentError(
        absl::StrCat("n: ", args.n, " is out of range; expected 1 to ", kMaxN));
  }
  return RowCall<TopOperation>::Run(core, call, {args});
}

}  // namespace warpline::client
