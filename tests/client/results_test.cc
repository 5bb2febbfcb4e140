// What calls return, however they are cut.

#include <cmath>
#include <limits>
#include <random>
#include <thread>

#include "tests/client/fixtures.h"

namespace warpline {
namespace {

using absl::StatusCode;
using testing::ElementsAre;
using testing::FloatNear;

class ResultsTest : public testing::Test {
 protected:
  ServerProcess server_;
  Client whole_ = Connect(server_.address(), {.connections = 1, .piece_bytes = 64 << 20});
  Client by_row_ = Connect(server_.address(), {.connections = 3, .piece_bytes = 1});
};

TEST_F(ResultsTest, EveryOptionReachesItsOwnRow) {
  constexpr int kRows = 10;
  Floats logits(kRows, 4);
  for (int i = 0; i < kRows * 4; ++i) logits.values[i] = static_cast<float>(4 - i % 4);
  std::vector<int32_t> mask(kRows, 0b1111);
  SampleArgs args{.logits = logits.view(),
                  .top_k = std::vector<int64_t>(kRows, 0),
                  .top_p = std::vector<float>(kRows, 1),
                  .min_p = std::vector<float>(kRows, 0),
                  .temperature = std::vector<float>(kRows, 0),
                  .allowed_bitmask = {{DType::kI32, kRows, 1, mask.data()}},
                  .logit_bias = std::vector<LogitBias>(kRows),
                  .prompt_tokens = std::vector<std::vector<int32_t>>(kRows),
                  .output_tokens = std::vector<std::vector<int32_t>>(kRows),
                  .repetition_penalty = std::vector<float>(kRows, 1),
                  .frequency_penalty = std::vector<float>(kRows, 0),
                  .presence_penalty = std::vector<float>(kRows, 0)};
  args.temperature[1] = args.temperature[2] = args.temperature[3] = 100;
  args.top_k[1] = 1;
  args.top_p[2] = 0;
  args.min_p[3] = 1;
  mask[4] = 0b1100;
  args.logit_bias[5] = {{3}, {10}};
  args.prompt_tokens[6] = {0, 1};
  args.repetition_penalty[6] = 10;
  args.output_tokens[7] = args.output_tokens[8] = args.output_tokens[9] = {0, 0};
  args.frequency_penalty[7] = args.presence_penalty[8] = 0.75F;
  args.presence_penalty[9] = 1.5F;

  for (int repeat = 0; repeat < 10; ++repeat) {
    for (const Client* client : {&whole_, &by_row_}) {
      EXPECT_THAT(client->Sample(args).value().tokens, ElementsAre(0, 0, 0, 0, 2, 3, 2, 1, 0, 1));
    }
  }
}

TEST_F(ResultsTest, EveryFormOfTheAllowedSetGivesTheBestAllowedToken) {
  constexpr int kRows = 5;
  for (const int vocabulary : {1, 32, 33, 64, 65, 96, 1001}) {
    const Floats logits = Floats::Random(kRows, vocabulary, vocabulary);
    const Floats chance = Floats::Random(kRows, vocabulary, 7);
    const int narrow = (vocabulary + 31) / 32, wide = (vocabulary + 63) / 64;
    std::vector<uint8_t> bools(logits.values.size());
    std::vector<uint32_t> words32(kRows * narrow);
    std::vector<uint64_t> words64(kRows * wide);
    std::vector<AllowedIds> ids(kRows, {.tokens = {-1}});
    std::vector<int64_t> best(kRows, vocabulary - 1);
    for (int row = 0; row < kRows; ++row) {
      const float* values = &logits.values[row * vocabulary];
      for (int t = 0; t < vocabulary; ++t) {
        if (t < vocabulary - 1 && chance.values[row * vocabulary + t] > 0.1F) continue;
        bools[row * vocabulary + t] = 1;
        words32[row * narrow + t / 32] |= 1U << (t % 32);
        words64[row * wide + t / 64] |= uint64_t{1} << (t % 64);
        ids[row].tokens.push_back(t);
        if (values[t] > values[best[row]]) best[row] = t;
      }
    }
    std::vector<SampleArgs> forms(4, {.logits = logits.view(), .temperature = {0}});
    forms[0].allowed_tokens = {DType::kBool, kRows, vocabulary, bools.data()};
    forms[1].allowed_ids = ids;
    forms[2].allowed_bitmask = {DType::kI32, kRows, narrow, words32.data()};
    forms[3].allowed_bitmask = {DType::kI64, kRows, wide, words64.data()};
    for (const SampleArgs& args : forms) {
      EXPECT_EQ(whole_.Sample(args).value().tokens, best) << vocabulary;
      EXPECT_EQ(by_row_.Sample(args).value().tokens, best) << vocabulary;
    }
  }
}

TEST_F(ResultsTest, AnAllowedSetInTheWrongFormIsRefused) {
  const auto invalid = [](const char* text) { return Fails(StatusCode::kInvalidArgument, text); };
  const Floats x = Floats::Random(1, 100, 1);
  const std::vector<int32_t> zeros(100);
  const MatrixView words{DType::kI32, 1, 4, zeros.data()};
  EXPECT_THAT(whole_.Sample({.logits = x.view(), .allowed_tokens = words}),
              invalid("allowed_ids, and packed bits as allowed_bitmask"));
  EXPECT_THAT(whole_.Sample({.logits = x.view(), .allowed_ids = {{}}, .allowed_bitmask = words}),
              invalid("at most one"));
  EXPECT_THAT(
      whole_.Sample({.logits = x.view(), .allowed_tokens = {{DType::kBool, 1, 99, zeros.data()}}}),
      invalid("padded"));
}

TEST_F(ResultsTest, EverySkippedRowHasItsReason) {
  const Floats no_mass(12'000, 1);
  const auto bad_rows = whole_.Sample({.probs = no_mass.view(), .skip_bad_rows = true})->bad_rows;
  ASSERT_EQ(bad_rows.size(), 12'000);
  EXPECT_NE(bad_rows.front().reason, "");
  EXPECT_EQ(bad_rows.back().reason, bad_rows.front().reason);
}

TEST_F(ResultsTest, BadRowsAndLogprobsKeepTheirPlaces) {
  Floats probs(3, 2);
  probs.values = {0.25, 0.75, std::numeric_limits<float>::quiet_NaN(), 1, 1, 0};
  const SampleResult result = by_row_
                                  .Sample({.probs = probs.view(),
                                           .top_k = {1},
                                           .first_row = 100,
                                           .skip_bad_rows = true,
                                           .logprobs = 2})
                                  .value();
  EXPECT_THAT(result.tokens, ElementsAre(1, -1, 0));
  ASSERT_EQ(result.bad_rows.size(), 1);
  EXPECT_EQ(result.bad_rows[0].row, 101);
  EXPECT_THAT(result.logprobs,
              ElementsAre(FloatNear(std::log(0.75F), 1e-5), testing::IsNan(), FloatNear(0, 1e-5)));
  ASSERT_EQ(result.top_logprobs.size(), 3);
  EXPECT_THAT(result.top_logprobs[0].tokens, ElementsAre(1, 0));
  EXPECT_THAT(result.top_logprobs[2].tokens, ElementsAre(0));
  EXPECT_EQ(result.timing.pieces, 3);
  EXPECT_GT(result.timing.total_us, 0);
  EXPECT_GT(result.timing.wire_us, 0);
}

TEST_F(ResultsTest, TheFirstBadRowIsTheOneReported) {
  Floats probs = Floats::Random(40, 8, 1);
  for (int row = 17; row < 40; ++row) probs.values[row * 8] = -1;
  for (int repeat = 0; repeat < 20; ++repeat) {
    EXPECT_THAT(by_row_.Sample({.probs = probs.view()}),
                Fails(StatusCode::kInvalidArgument, "row 17"));
  }
}

TEST_F(ResultsTest, AFreshSeedIsOneSeedForAllPiecesAndReplaysTheCall) {
  const Floats probs = Floats::Random(32, 1000, 2);
  const SampleResult first = by_row_.Sample({.probs = probs.view()}).value();
  EXPECT_NE(by_row_.Sample({.probs = probs.view()}).value().tokens, first.tokens);
  EXPECT_EQ(whole_.Sample({.probs = probs.view(), .seed = first.seed, .step = {0}}).value().tokens,
            first.tokens);
  EXPECT_THAT(whole_.Sample({.probs = probs.view(), .seed = 1}),
              Fails(StatusCode::kInvalidArgument, "step"));
}

TEST_F(ResultsTest, RowSeedsGiveEachRowTheTokenOfItsOwnCall) {
  const Floats probs = Floats::Random(3, 1000, 3);
  const SampleResult all =
      by_row_.Sample({.probs = probs.view(), .row_seeds = {7, 8, 9}, .step = {0, 1, 2}}).value();
  EXPECT_FALSE(all.seed.has_value());
  for (uint64_t i = 0; i < 3; ++i) {
    EXPECT_THAT(
        whole_.Sample({.probs = probs.row(i), .row_seeds = {7 + i}, .step = {i}}).value().tokens,
        ElementsAre(all.tokens[i]));
  }
}

TEST_F(ResultsTest, GemmMatchesADoubleProductForEveryWayToGiveB) {
  const auto a = Matrix<uint16_t, DType::kBF16>::Random(9, 37, 4);
  const Floats b = Floats::Random(21, 37, 5);
  std::vector<double> expected(9 * 21);
  for (size_t i = 0; i < expected.size(); ++i) {
    for (int k = 0; k < 37; ++k) {
      expected[i] += double{BF16ToFloat(a.values[i / 21 * 37 + k])} *
                     BF16ToFloat(FloatToBF16(b.values[i % 21 * 37 + k]));
    }
  }
  for (const Client* client : {&whole_, &by_row_}) {
    const Weights put = client->Put(b.view(), DType::kBF16).value();
    for (const GemmArgs& args :
         {GemmArgs{.a = a.view(), .b = b.view(), .first_row = 5},
          GemmArgs{.a = a.view(), .weights = put},
          GemmArgs{.a = a.view(), .weights = Weights(put.id())},
          GemmArgs{.a = a.view(), .weights = client->Temporary(b.view(), DType::kBF16).value()}}) {
      EXPECT_THAT(Multiply(*client, args, 21).value(),
                  testing::Pointwise(FloatNear(1e-4), expected));
    }
  }
}

TEST_F(ResultsTest, APieceMayComeBackInSeveralReplies) {
  const Halves a = Halves::Random(700, 8, 6);
  const Halves b = Halves::Random(4096, 8, 7);
  const GemmArgs args{.a = a.view(), .b = b.view()};
  EXPECT_TRUE(Multiply(whole_, args, 4096).value() ==
              Multiply(Connect(server_.address()), args, 4096).value());
}

TEST_F(ResultsTest, ZeroRowsGiveAnEmptyResult) {
  EXPECT_THAT(by_row_.Sample({.probs = {{DType::kF32, 0, 8}}, .top_k = {5}}).value().tokens,
              ElementsAre());
  const Halves b = Halves::Random(3, 8, 8);
  EXPECT_THAT(Multiply(by_row_, {.a = {DType::kF16, 0, 8}, .b = b.view()}, 3), Succeeds());
}

TEST_F(ResultsTest, BMayBeEmpty) {
  const Halves a = Halves::Random(3, 8, 8);
  EXPECT_THAT(Multiply(by_row_, {.a = a.view(), .b = {{DType::kF16, 0, 8}}}, 0), Succeeds());
  EXPECT_THAT(Multiply(by_row_, {.a = {DType::kF16, 2, 0}, .b = {{DType::kF16, 1, 0}}}, 1).value(),
              ElementsAre(0, 0));
}

TEST_F(ResultsTest, BitsAreTheSameHoweverCutAndMerged) {
  const Halves hidden = Halves::Random(61, 96, 9);
  const Halves head = Halves::Random(503, 96, 10);
  const Weights weights = whole_.Put(head.view()).value();
  const SampleArgs sample{
      .hidden = hidden.view(), .weights = weights, .top_k = {40}, .seed = 11, .step = {3}};
  const std::vector<int64_t> tokens = whole_.Sample(sample).value().tokens;
  const auto product = Multiply(whole_, {.a = hidden.view(), .weights = weights}, 503).value();

  std::mt19937 random(12);
  for (int round = 0; round < 6; ++round) {
    const Client client = Connect(
        server_.address(), {.connections = 1 + round,
                            .piece_bytes = std::uniform_int_distribution(2000, 30000)(random),
                            .max_stream_age = absl::Milliseconds(20)});
    std::vector<std::jthread> callers(4);
    for (std::jthread& caller : callers) {
      caller = std::jthread([&] {
        EXPECT_EQ(client.Sample(sample).value().tokens, tokens);
        EXPECT_TRUE(Multiply(client, {.a = hidden.view(), .weights = weights}, 503).value() ==
                    product);
        EXPECT_TRUE(Multiply(client, {.a = hidden.view(), .b = head.view()}, 503).value() ==
                    product);
      });
    }
  }
}

TEST(CuttingTest, TokenListsAndRepliesCountTowardsAPiece) {
  const ServerProcess server({"--max-message-bytes", "1MiB", "--max-admitted-bytes", "8MiB"});
  const Client client = Connect(server.address(), {.connections = 1, .piece_bytes = 1 << 19});
  const Floats logits(8000, 2);
  EXPECT_THAT(client.Sample({.logits = logits.view(), .logprobs = 32}), Succeeds());

  SampleArgs args{.logits = logits.view(), .top_k = {1}, .presence_penalty = {1}};
  args.output_tokens.assign(20, std::vector<int32_t>(70'000, 0));
  args.output_tokens.resize(logits.rows);
  std::vector<int64_t> expected(20, 1);
  expected.resize(logits.rows);
  const auto result = client.Sample(args);
  ASSERT_THAT(result, Succeeds());
  EXPECT_TRUE(result->tokens == expected);
}

// Create does not connect, and no call is made here.
TEST(TargetTest, APortThatGrpcWouldWrapIsRefused) {
  for (const char* target :
       {"127.0.0.1:65536", "127.0.0.1:-1", "127.0.0.1:99999x", "127.0.0.1:1e3", "127.0.0.1:0x50",
        "[::1]:99999999999999999999", "ipv4:127.0.0.1:99999,127.0.0.1:1", "dns:///localhost:99999/",
        "dns://127.0.0.1:99999/localhost:1"}) {
    EXPECT_THAT(Client::Create({.target = target}),
                Fails(StatusCode::kInvalidArgument, "expected 1 to 65535"))
        << target;
  }
  for (const char* target :
       {"127.0.0.1:65535", "[::1]:1", "[::1]", "unix:a:99999", "unix-abstract:99999"}) {
    EXPECT_THAT(Client::Create({.target = target}), Succeeds()) << target;
  }
}

TEST_F(ResultsTest, BadArgumentsAreNamedInTermsOfTheWholeCall) {
  const auto invalid = [](const char* text) { return Fails(StatusCode::kInvalidArgument, text); };
  const Floats x = Floats::Random(4, 8, 13);
  const Floats b = Floats::Random(5, 8, 14);
  EXPECT_THAT(by_row_.Sample({}), invalid("exactly one of probs"));
  EXPECT_THAT(by_row_.Sample({.probs = x.view(), .logits = x.view()}), invalid("exactly one"));
  EXPECT_THAT(by_row_.Sample({.probs = x.view(), .top_k = {1, 2, 3, 4, 5}}),
              invalid("top_k: got 5 values for 4 rows"));
  EXPECT_THAT(by_row_.Sample({.probs = x.view(), .row_seeds = {1}, .step = {0}}),
              invalid("row_seeds: got 1 values for 4 rows"));
  EXPECT_THAT(by_row_.Sample({.probs = {{DType::kF32, 1, 8}}}), invalid("data is null"));
  EXPECT_THAT(by_row_.Sample({.probs = {{DType::kF32, -1, 8, &x}}}), invalid("probs: "));
  EXPECT_THAT(by_row_.Sample({.probs = {{DType::kF64, 1, 8, &x}}}), invalid("f64 cannot be sent"));
  EXPECT_THAT(Multiply(by_row_, {.a = x.view()}, 5), invalid("exactly one of b and weights"));
  EXPECT_THAT(Multiply(by_row_, {.a = x.view(), .b = {{DType::kF32, 8, 5, b.values.data()}}}, 5),
              invalid("a is [4, 8] but b is [8, 5]"));
  const Weights named(whole_.Put(b.view()).value().id());
  EXPECT_THAT(Multiply(by_row_, {.a = x.view(), .weights = named}, 3),
              invalid("c is [4, 3] but the result is [4, 5]"));
  EXPECT_THAT(Multiply(by_row_, {.a = x.view(), .weights = whole_.Temporary(b.view()).value()}, 5),
              invalid("only the client that made it"));
  EXPECT_THAT(Client::Create({.connections = -1}), invalid("connections: got -1"));
  EXPECT_THAT(Client::Create({.metadata = {{"x-request-id", "a\nb"}}}), invalid("x-request-id"));
  EXPECT_THAT(by_row_.Sample(OneHot()).value().tokens, ElementsAre(2));
}

}  // namespace
}  // namespace warpline
