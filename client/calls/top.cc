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

// The server checks it too, but the result's memory is set aside before that.
absl::Status CheckN(int32_t n) {
  constexpr int32_t kMaxN = 1024;
  if (n >= 1 && n <= kMaxN) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("n: ", n, " is out of range; expected 1 to ", kMaxN));
}

}  // namespace

absl::StatusOr<TopResult> Top(const std::shared_ptr<ClientCore>& core, CallContext& call,
                              const TopArgs& args) {
  WARPLINE_RETURN_IF_ERROR(CheckN(args.n));
  return RowCall<TopOperation>::Run(core, call, {args});
}

std::shared_ptr<Shortcut> FindShortcut(ClientCore& core, CallContext& call, const TopArgs& args,
                                       std::function<void(TopResult)> done) {
  if (!CheckN(args.n).ok()) return nullptr;
  return RowCall<TopOperation>::FindShortcut(core, call, {args}, std::move(done));
}

}  // namespace warpline::client
