// Deadlines, cancellation, asynchronous calls and retries, against one server.

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "tests/client/fixtures.h"

namespace warpline {
namespace {

using absl::StatusCode;
using testing::ElementsAre;

class LifetimeTest : public testing::Test {
 protected:
  void SetUp() override { ASSERT_THAT(client_.Sample(OneHot()), Succeeds()); }

  ServerProcess server_;
  Client client_ = Connect(server_.address(), {.max_async_calls = 2});
};

TEST_F(LifetimeTest, AServerThatNeverAnsweredIsNotRetried) {
  server_.Stop(SIGKILL);
  const Client client = Connect(server_.address(), {.retry_for = absl::InfiniteDuration()});
  const std::string text = "cannot reach a Warpline server at " + server_.address();
  EXPECT_THAT(client.Sample(OneHot()), Fails(StatusCode::kUnavailable, text));
  EXPECT_THAT(client.List(), Fails(StatusCode::kUnavailable, text));
  server_.Start();
  EXPECT_THAT(client.Sample(OneHot()), Succeeds());
}

TEST_F(LifetimeTest, ACallOutlastsARestart) {
  server_.Stop(SIGKILL);
  Pending<SampleResult> pending = client_.SampleAsync(OneHot());
  server_.Start();
  EXPECT_THAT(pending.Wait().value().tokens, ElementsAre(2));
}

TEST_F(LifetimeTest, RetriesEndAtTheDeadlineOrTheirOwnLimit) {
  const Client impatient = Connect(server_.address(), {.retry_for = absl::Milliseconds(50)});
  ASSERT_THAT(impatient.Info(), Succeeds());
  server_.Stop(SIGKILL);
  EXPECT_THAT(impatient.Sample(OneHot()), Fails(StatusCode::kUnavailable, "gave up"));
  EXPECT_THAT(client_.Sample(OneHot(), {.timeout = absl::Milliseconds(100)}),
              Fails(StatusCode::kDeadlineExceeded, "deadline"));
}

TEST_F(LifetimeTest, ASilentServerCostsOnlyTheDeadline) {
  server_.Freeze();
  const CallOptions brief{.timeout = absl::Milliseconds(50)};
  EXPECT_THAT(client_.Sample(OneHot(), brief), Fails(StatusCode::kDeadlineExceeded, ""));
  EXPECT_THAT(client_.Info(brief), Fails(StatusCode::kDeadlineExceeded, ""));
  EXPECT_THAT(client_.Sample(OneHot(), {.deadline = absl::InfinitePast()}),
              Fails(StatusCode::kDeadlineExceeded, ""));
  server_.Thaw();
  EXPECT_THAT(client_.Sample(OneHot()), Succeeds());
}

TEST_F(LifetimeTest, RunningAndWaitingCallsCanBeCancelledOrExpire) {
  server_.Freeze();
  Pending<SampleResult> running = client_.SampleAsync(OneHot());
  Pending<SampleResult> survivor = client_.SampleAsync(OneHot());
  Pending<SampleResult> waiting = client_.SampleAsync(OneHot());
  EXPECT_THAT(client_.SampleAsync(OneHot(), {.timeout = absl::Milliseconds(20)}).Wait(),
              Fails(StatusCode::kDeadlineExceeded, ""));
  waiting.Cancel();
  EXPECT_THAT(waiting.Wait(), Fails(StatusCode::kCancelled, ""));
  running.Cancel();
  EXPECT_THAT(running.Wait(), Fails(StatusCode::kCancelled, ""));
  EXPECT_FALSE(survivor.ready());
  server_.Thaw();
  EXPECT_THAT(survivor.Wait().value().tokens, ElementsAre(2));
}

TEST_F(LifetimeTest, ManyAsynchronousCallsEachGetTheirOwnAnswer) {
  constexpr int kCalls = 200;
  Floats identity(kCalls, kCalls);
  std::vector<Pending<SampleResult>> calls;
  std::atomic<int> callbacks = 0;
  for (int i = 0; i < kCalls; ++i) {
    identity.values[i * kCalls + i] = 1;
    calls.push_back(client_.SampleAsync({.probs = identity.row(i)}, {},
                                        [&](const auto& result) { callbacks += result.ok(); }));
  }
  for (int i = 0; i < kCalls; ++i) EXPECT_THAT(calls[i].Wait().value().tokens, ElementsAre(i));
  EXPECT_EQ(callbacks, kCalls);
}

TEST_F(LifetimeTest, DestroyingTheClientCancelsItsCalls) {
  server_.Freeze();
  std::atomic<int> cancelled = 0;
  const auto count = [&](const auto& result) { cancelled += absl::IsCancelled(result.status()); };
  for (int i = 0; i < 5; ++i) client_.SampleAsync(OneHot(), {}, count).Detach();
  Pending<SampleResult> kept = client_.SampleAsync(OneHot());
  client_ = Connect(server_.address());
  EXPECT_EQ(cancelled, 5);
  kept.Cancel();
  EXPECT_THAT(kept.Wait(), Fails(StatusCode::kCancelled, ""));
}

// A late access in this process would crash it, and one by the kernel would break a connection and
// so fail the next call, which has no retries.
TEST_F(LifetimeTest, BuffersAreNotTouchedOnceACallIsOver) {
  constexpr int64_t kRows = 2048, kColumns = 1024, kN = 4, kBytes = kRows * (kColumns + kN) * 2;
  const Client client = Connect(server_.address(), {.retry_for = absl::ZeroDuration()});
  const Halves b = Halves::Random(kN, kColumns, 1);
  std::vector<void*> mappings;
  int interrupted = 0;
  for (int i = 0; i < 60; ++i) {
    auto* memory = static_cast<uint16_t*>(
        mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    mappings.push_back(memory);
    const GemmArgs args{.a = {DType::kF16, kRows, kColumns, memory},
                        .b = b.view(),
                        .c = {DType::kF16, kRows, kN, memory + kRows * kColumns}};
    const absl::Duration wait = absl::Microseconds(200) * i;
    absl::Status status;
    if (i % 2 == 0) {
      status = client.Gemm(args, {.timeout = wait}).status();
    } else {
      Pending<GemmResult> pending = client.GemmAsync(args);
      absl::SleepFor(wait);
      pending.Cancel();
      status = pending.Wait().status();
    }
    mprotect(memory, kBytes, PROT_NONE);
    interrupted += !status.ok();
    EXPECT_TRUE(status.ok() || absl::IsCancelled(status) || absl::IsDeadlineExceeded(status))
        << status;
  }
  EXPECT_GT(interrupted, 0);
  EXPECT_TRUE(Eventually([&] { return client.Info().value().weights_bytes == 0; }));
  for (void* memory : mappings) munmap(memory, kBytes);
}

TEST_F(LifetimeTest, AForkedChildFailsAtOnceAndLeavesTheParentAlone) {
  const Halves x = Halves::Random(4, 8, 1);
  Weights temporary = client_.Temporary(x.view()).value();
  ASSERT_THAT(Multiply(client_, {.a = x.view(), .weights = temporary}, 4), Succeeds());
  Pending<SampleResult> inherited = client_.SampleAsync(OneHot());
  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    const auto names_fork = testing::Matches(Fails(StatusCode::kFailedPrecondition, "fork"));
    const bool refused = names_fork(client_.Sample(OneHot()).status()) &&
                         names_fork(client_.SampleAsync(OneHot()).Wait().status()) &&
                         names_fork(inherited.Wait().status()) &&
                         names_fork(client_.Info().status()) &&
                         names_fork(Client::Create({}).status());
    temporary = {};
    {
      const Client destroyed = std::move(client_);
    }
    _exit(refused ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_THAT(inherited.Wait(), Succeeds());
  EXPECT_THAT(Multiply(client_, {.a = x.view(), .weights = temporary}, 4), Succeeds());
}

TEST(OverloadTest, ABusyServerIsRetriedUntilItHasRoom) {
  const ServerProcess server({"--max-admitted-bytes", "8388608"});
  const Floats probs = Floats::Random(64, 128256, 1);
  const SampleArgs args{.probs = probs.view(), .top_k = {50}, .seed = 1, .step = {0}};
  const Client one_by_one = Connect(server.address(), {.connections = 1, .piece_bytes = 1});
  const Client flood = Connect(server.address(), {.retry_for = absl::Minutes(1)});
  EXPECT_EQ(flood.Sample(args).value().tokens, one_by_one.Sample(args).value().tokens);
}

TEST(ConnectionAgeTest, CallsGoOnWhileTheServerRetiresConnections) {
  const ServerProcess server({"--max-connection-age", "1"});
  const Client client = Connect(server.address(), {.piece_bytes = 1024});
  const Halves x = Halves::Random(32, 64, 1);
  const GemmArgs args{.a = x.view(), .weights = client.Temporary(x.view()).value()};
  const std::vector<float> expected = Multiply(client, args, 32).value();
  for (int i = 0; i < 50; ++i) {
    ASSERT_EQ(Multiply(client, args, 32).value(), expected);
    absl::SleepFor(absl::Milliseconds(30));
  }
}

}  // namespace
}  // namespace warpline
