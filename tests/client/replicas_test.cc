// Several servers behind one target.

#include <algorithm>
#include <csignal>
#include <deque>

#include "absl/strings/str_join.h"
#include "tests/client/fixtures.h"

namespace warpline {
namespace {

class ReplicasTest : public testing::TestWithParam<int> {
 protected:
  ReplicasTest() : servers_(GetParam()) {}

  Client ConnectToAll(ClientOptions options = {}) const {
    std::vector<std::string> addresses;
    addresses.reserve(servers_.size());
    for (const ServerProcess& server : servers_) addresses.push_back(server.address());
    return Connect("ipv4:" + absl::StrJoin(addresses, ","), std::move(options));
  }

  // A replica gets a handle's weights only along with work.
  int ReplicasWithWeights() const {
    return std::ranges::count_if(servers_, [](const ServerProcess& server) {
      return Connect(server.address()).Info().value().weights_bytes > 0;
    });
  }

  // The first job may be over before a slow replica has accepted its connections.
  void RunUntilSpread(const Client& client, const Weights& weights) const {
    EXPECT_TRUE(Eventually([&] {
      EXPECT_TRUE(Multiply(client, {.a = a_.view(), .weights = weights}, b_.rows).value() ==
                  product_);
      return ReplicasWithWeights() == GetParam();
    }));
  }

  std::deque<ServerProcess> servers_;
  const Halves a_ = Halves::Random(1200, 64, 1);
  const Halves b_ = Halves::Random(200, 64, 2);
  const std::vector<float> product_ =
      Multiply(Connect(servers_[0].address()), {.a = a_.view(), .b = b_.view()}, b_.rows).value();
  std::atomic<int64_t> rows_read_ = 0;
};

TEST_P(ReplicasTest, WorkSpreadsAndEachReplicaGetsTheWeightsOnce) {
  const Client client = ConnectToAll({.piece_bytes = 4096});
  const Weights weights = client.Put(b_.reader(rows_read_)).value();
  RunUntilSpread(client, weights);
  EXPECT_EQ(rows_read_, GetParam() * b_.rows);

  EXPECT_EQ(client.List().value().size(), 1);
  EXPECT_THAT(client.Delete(weights.id()), Succeeds());
  EXPECT_EQ(ReplicasWithWeights(), 0);
}

TEST_P(ReplicasTest, AOneOffOperandGoesToEachReplicaOnceAndStaysOnNone) {
  const Client client = ConnectToAll({.piece_bytes = 4096});
  EXPECT_TRUE(Multiply(client, {.a = a_.view(), .b = b_.view()}, b_.rows).value() == product_);
  EXPECT_TRUE(Eventually([&] { return ReplicasWithWeights() == 0; }));

  RunUntilSpread(client, client.Temporary(b_.reader(rows_read_)).value());
  EXPECT_EQ(rows_read_, GetParam() * b_.rows);
  EXPECT_TRUE(Eventually([&] { return ReplicasWithWeights() == 0; }));
}

TEST_P(ReplicasTest, OneIsKilledAndAnotherRestartedEmptyInTheMiddleOfAJob) {
  const Client client = ConnectToAll({.piece_bytes = 1, .retry_for = absl::Minutes(1)});
  const Weights weights = client.Put(b_.view()).value();
  const SampleArgs sample{.hidden = a_.view(), .weights = weights, .seed = 3, .step = {0}};
  const auto tokens = Connect(servers_[0].address()).Sample(sample).value().tokens;
  Floats resident(a_.rows, b_.rows);
  Floats one_off(a_.rows, b_.rows);

  // The pieces that go to a frozen replica hold each job open until it is killed.
  ASSERT_THAT(Multiply(client, {.a = a_.view(), .weights = weights}, b_.rows), Succeeds());
  servers_[0].Freeze();
  auto first = client.GemmAsync({.a = a_.view(), .weights = weights, .c = resident.out()});
  auto second = client.GemmAsync({.a = a_.view(), .b = b_.view(), .c = one_off.out()});
  auto third = client.SampleAsync(sample);
  absl::SleepFor(absl::Milliseconds(30));
  servers_[1].Stop(SIGKILL);
  EXPECT_FALSE(first.ready() && second.ready() && third.ready());
  servers_[0].Stop(SIGKILL);
  servers_[1].Start();

  EXPECT_THAT(first.Wait(), Succeeds());
  EXPECT_THAT(second.Wait(), Succeeds());
  EXPECT_EQ(third.Wait().value().tokens, tokens);
  EXPECT_TRUE(resident.values == product_);
  EXPECT_TRUE(one_off.values == product_);
}

TEST_P(ReplicasTest, ADrainingReplicaCostsNoCall) {
  const Client client = ConnectToAll({.piece_bytes = 1});
  ASSERT_THAT(client.Sample(OneHot()), Succeeds());
  Floats c(a_.rows, b_.rows);
  auto job = client.GemmAsync({.a = a_.view(), .b = b_.view(), .c = c.out()});
  absl::SleepFor(absl::Milliseconds(20));
  servers_[0].Stop(SIGTERM);
  EXPECT_THAT(job.Wait(), Succeeds());
  EXPECT_TRUE(c.values == product_);
}

TEST_P(ReplicasTest, ALoneCallerReachesEveryReplicaIncludingANewOne) {
  servers_.back().Stop(SIGKILL);
  const Client client = ConnectToAll({.max_stream_age = absl::Milliseconds(100)});
  const SampleArgs args{.hidden = a_.row(0), .weights = client.Put(b_.reader(rows_read_)).value()};
  const auto reaches = [&](int replicas) {
    return Eventually([&] {
      EXPECT_THAT(client.Sample(args), Succeeds());
      return rows_read_ == replicas * b_.rows;
    });
  };
  EXPECT_TRUE(reaches(GetParam() - 1));
  servers_.back().Start();
  EXPECT_TRUE(reaches(GetParam()));
}

TEST_P(ReplicasTest, CallsFindTheOneReplicaThatHasTheWeights) {
  const Weights by_id(Connect(servers_.back().address()).Put(b_.view()).value().id());
  for (const int64_t piece_bytes : {4096, 64 << 20}) {
    const Client client = ConnectToAll({.connections = 1, .piece_bytes = piece_bytes});
    for (int i = 0; i < 2 * GetParam(); ++i) {
      EXPECT_TRUE(Multiply(client, {.a = a_.view(), .weights = by_id}, b_.rows).value() ==
                  product_);
    }
    EXPECT_THAT(client.Hold("absent"), Fails(absl::StatusCode::kNotFound, "absent"));
  }
}

INSTANTIATE_TEST_SUITE_P(Of, ReplicasTest, testing::Values(2, 3, 4));

}  // namespace
}  // namespace warpline
