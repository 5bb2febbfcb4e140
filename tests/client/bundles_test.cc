// So many asynchronous calls at once that they share streams, and most have no thread.

#include <optional>

#include "tests/client/fixtures.h"

namespace warpline {
namespace {

using absl::StatusCode;
using testing::ElementsAre;

constexpr int kCalls = 96;

class Bundles : public testing::Test {
 protected:
  // The first half are there to start carriers, which the second half then board.
  std::vector<Pending<SampleResult>> StartBeforeAFrozenServer(const CallOptions& options) {
    for (int i = 0; i < 20; ++i) EXPECT_THAT(client_->Sample(OneHot()), Succeeds());
    std::vector<Pending<SampleResult>> calls;
    calls.reserve(2 * size_t{kCalls});
    for (int i = 0; i < 2 * kCalls; ++i) {
      if (i == kCalls) server_.Freeze();
      calls.push_back(client_->SampleAsync(OneHot(), options));
    }
    return calls;
  }

  ServerProcess server_;
  std::optional<Client> client_ = Connect(server_.address(), {.connections = 1});
};

TEST_F(Bundles, EachCallGetsItsOwnAnswerOrError) {
  const Halves hidden = Halves::Random(kCalls, 64, 1);
  const Halves head = Halves::Random(500, 64, 2);
  const Weights weights = client_->Put(head.view()).value();
  SampleArgs args = {.hidden = hidden.view(), .weights = weights, .seed = 3, .step = {0}};
  args.logprobs = 0;
  const SampleResult whole = client_->Sample(args).value();
  const TopResult best = client_->Top({hidden.view(), weights, 1}).value();
  for (int round = 0; round < 10; ++round) {
    std::vector<Pending<SampleResult>> samples;
    std::vector<Pending<ScoreResult>> scores;
    std::vector<Pending<TopResult>> tops;
    for (int row = 0; row < kCalls; ++row) {
      args.hidden = hidden.row(row);
      args.first_row = row;
      args.top_p = {row % 7 == 0 ? -1.0F : 1.0F};
      samples.push_back(client_->SampleAsync(args));
      scores.push_back(client_->ScoreAsync(
          {.hidden = hidden.row(row), .weights = weights, .tokens = {whole.tokens[row]}}));
      tops.push_back(client_->TopAsync({hidden.row(row), weights, 1}));
    }
    for (int row = 0; row < kCalls; ++row) {
      EXPECT_THAT(scores[row].Wait().value().logprobs, ElementsAre(whole.logprobs[row]));
      EXPECT_THAT(tops[row].Wait().value().ids, ElementsAre(best.ids[row]));
      const absl::StatusOr<SampleResult> drawn = samples[row].Wait();
      if (row % 7 == 0) {
        EXPECT_THAT(drawn, Fails(StatusCode::kInvalidArgument, "top_p"));
      } else {
        EXPECT_THAT(drawn.value().tokens, ElementsAre(whole.tokens[row]));
        EXPECT_EQ(drawn->weights, weights.id());
      }
    }
    // The next round's calls must put them again.
    if (round % 3 == 0) {
      ASSERT_THAT(client_->Delete(weights.id()), Succeeds());
    }
  }
}

TEST_F(Bundles, CancellingSomeCallsLeavesTheOthers) {
  for (int round = 0; round < 30; ++round) {
    std::vector<Pending<SampleResult>> calls;
    calls.reserve(kCalls);
    for (int i = 0; i < kCalls; ++i) calls.push_back(client_->SampleAsync(OneHot()));
    for (int i = 0; i < kCalls; i += 3) calls[i].Cancel();
    for (int i = 0; i < kCalls; ++i) {
      const absl::StatusOr<SampleResult> result = calls[i].Wait();
      if (i % 3 == 0 && absl::IsCancelled(result.status())) continue;
      ASSERT_THAT(result, Succeeds());
      EXPECT_THAT(result->tokens, ElementsAre(2));
    }
  }
}

TEST_F(Bundles, DeadlinesHoldAgainstAFrozenServer) {
  std::vector calls = StartBeforeAFrozenServer({.timeout = absl::Milliseconds(500)});
  for (int i = kCalls; i < 2 * kCalls; ++i) {
    EXPECT_THAT(calls[i].Wait(), Fails(StatusCode::kDeadlineExceeded, ""));
  }
  server_.Thaw();
  EXPECT_THAT(client_->Sample(OneHot()), Succeeds());
}

TEST_F(Bundles, DestroyingTheClientCancelsThem) {
  std::vector calls = StartBeforeAFrozenServer({});
  client_.reset();
  for (int i = kCalls; i < 2 * kCalls; ++i) {
    EXPECT_THAT(calls[i].Wait(), Fails(StatusCode::kCancelled, ""));
  }
  server_.Thaw();
}

}  // namespace
}  // namespace warpline
