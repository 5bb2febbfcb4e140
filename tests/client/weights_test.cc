#include <cmath>
#include <thread>
#include <tuple>

#include "tests/client/fixtures.h"

namespace warpline {
namespace {

using absl::StatusCode;

auto MainFields(const TensorInfo& info) {
  return std::tuple(info.id, info.names, info.dtype, info.rows, info.columns);
}

class WeightsTest : public testing::Test {
 protected:
  int64_t StoredBytes() const { return client_.Info().value().weights_bytes; }
  auto Use(const Weights& weights) const {
    return Multiply(client_, {.a = a_.view(), .weights = weights}, b_.rows);
  }

  ServerProcess server_{{"--max-weights-bytes", "16777216"}};
  Client client_ = Connect(server_.address(), {.piece_bytes = 16384});
  Halves a_ = Halves::Random(64, 128, 1);
  Halves b_ = Halves::Random(600, 128, 2);
  std::atomic<int64_t> rows_read_ = 0;
};

TEST_F(WeightsTest, ATemporaryMayBeAHeadButHasNoName) {
  const float matrix[] = {1, 2, 3};
  const float one = 1;
  const MatrixView view = {DType::kF32, 3, 1, matrix};
  const MatrixView hidden = {DType::kF32, 1, 1, &one};
  const Weights head = client_.Temporary(view, {.bias = {4, 0, 2}, .scale = 2}).value();
  auto top = client_.TopAsync({.hidden = hidden, .weights = head, .n = 4});
  auto score = client_.ScoreAsync({.hidden = hidden, .weights = head, .tokens = {1}});
  EXPECT_THAT(top.Wait().value().scores, testing::ElementsAre(10, 10, 4, -INFINITY));
  EXPECT_NEAR(score.Wait().value().logprobs[0], -std::log(2 * std::exp(6) + 1), 1e-5);
  EXPECT_THAT(client_.Temporary(view, {.name = "a"}), Fails(StatusCode::kInvalidArgument, "name"));
}

TEST_F(WeightsTest, RoundsToTheTypeThatIsAskedFor) {
  const Floats matrix = Floats::Random(4, 4, 1);
  const Weights weights = client_.Put(matrix.view(), DType::kBF16).value();
  EXPECT_EQ(weights.info().dtype, DType::kBF16);
  EXPECT_EQ(client_.Put(matrix.view(), {.f32_as = DType::kBF16}).value().id(), weights.id());
}

TEST_F(WeightsTest, PutListDelete) {
  const Weights weights = client_.Put(b_.view()).value();
  EXPECT_EQ(client_.Put(b_.reader(rows_read_)).value().id(), weights.id());
  const std::vector<TensorInfo> listed = client_.List().value();
  ASSERT_EQ(listed.size(), 1);
  EXPECT_THAT(MainFields(listed[0]),
              testing::FieldsAre(weights.id(), testing::IsEmpty(), DType::kF16, 600, 128));

  EXPECT_THAT(client_.Delete(weights.id()), Succeeds());
  EXPECT_THAT(client_.Delete(weights.id()), Fails(StatusCode::kNotFound, weights.id()));
  EXPECT_THAT(Use(Weights(weights.id())), Fails(StatusCode::kNotFound, weights.id()));
  const ServerInfo info = client_.Info().value();
  EXPECT_EQ(info.backend, "cpu");
  EXPECT_EQ(info.weights_bytes, 0);
  EXPECT_EQ(info.limits.max_weights_bytes, 16777216);
}

TEST_F(WeightsTest, AHandleUploadsAgainOnceForAllItsCallers) {
  const Weights weights = client_.Put(b_.reader(rows_read_)).value();
  const std::vector<float> expected = Use(weights).value();
  for (int uploads = 2; uploads <= 4; ++uploads) {
    ASSERT_THAT(client_.Delete(weights.id()), Succeeds());
    std::vector<std::jthread> callers(4);
    for (std::jthread& caller : callers) {
      caller = std::jthread([&] { EXPECT_TRUE(Use(weights).value() == expected); });
    }
    callers.clear();
    EXPECT_EQ(rows_read_, uploads * b_.rows);
  }
}

TEST_F(WeightsTest, AHandleWhoseMatrixChangedFailsRatherThanAnswerWrongly) {
  const Weights weights = client_.Put(b_.view()).value();
  ASSERT_THAT(client_.Delete(weights.id()), Succeeds());
  b_.values[0] ^= 1;
  EXPECT_THAT(Use(weights), Fails(StatusCode::kFailedPrecondition, "has changed"));
  EXPECT_TRUE(Eventually([&] { return StoredBytes() == 0; }));
}

TEST_F(WeightsTest, AHoldOutlastsADeleteAndResultsNameTheWeights) {
  const std::string id = client_.Put(b_.view()).value().id();
  Weights held = client_.Hold(id).value();
  EXPECT_THAT(MainFields(held.info()),
              testing::FieldsAre(id, testing::IsEmpty(), DType::kF16, 600, 128));
  ASSERT_THAT(client_.Delete(id), Succeeds());
  Floats c(a_.rows, b_.rows);
  EXPECT_EQ(client_.Gemm({.a = a_.view(), .weights = held, .c = c.out()}).value().weights, id);
  EXPECT_EQ(client_.Sample({.hidden = a_.row(0), .weights = held}).value().weights, id);
  EXPECT_EQ(client_.Gemm({.a = a_.view(), .b = b_.view(), .c = c.out()}).value().weights, "");
  held = {};
  EXPECT_TRUE(Eventually([&] { return StoredBytes() == 0; }));
  EXPECT_THAT(client_.Hold(id), Fails(StatusCode::kNotFound, id));
}

TEST_F(WeightsTest, AOneOffOperandIsGoneWhenItsCallReturns) {
  EXPECT_THAT(Multiply(client_, {.a = a_.view(), .b = b_.view()}, b_.rows), Succeeds());
  EXPECT_EQ(StoredBytes(), 0);

  Floats unfit = Floats::Random(600, 128, 3);
  unfit.values.back() = 1e30F;
  EXPECT_THAT(Multiply(client_, {.a = a_.view(), .b = unfit.view()}, b_.rows),
              Fails(StatusCode::kInvalidArgument, "f16"));
  EXPECT_TRUE(Eventually([&] { return StoredBytes() == 0; }));
}

TEST_F(WeightsTest, ATemporaryIsSentOnceAndGoesWithItsHandle) {
  Weights temporary = client_.Temporary(b_.reader(rows_read_)).value();
  EXPECT_TRUE(Use(temporary).value() == Use(temporary).value());
  EXPECT_EQ(rows_read_, b_.rows);
  EXPECT_GT(StoredBytes(), 0);
  EXPECT_THAT(client_.List().value(), testing::IsEmpty());
  temporary = {};
  EXPECT_TRUE(Eventually([&] { return StoredBytes() == 0; }));
}

TEST_F(WeightsTest, AFailedReadFailsTheUploadAndLeavesNothing) {
  const MatrixReader broken{DType::kF16, 600, 128, [](int64_t first, int64_t rows, void* out) {
                              std::memset(out, 0, rows * 256);
                              return first < 300 ? absl::OkStatus() : absl::DataLossError("torn");
                            }};
  EXPECT_THAT(client_.Put(broken), Fails(StatusCode::kDataLoss, "torn"));
  EXPECT_THAT(Use(client_.Temporary(broken).value()), Fails(StatusCode::kDataLoss, "torn"));
  EXPECT_TRUE(Eventually([&] { return StoredBytes() == 0; }));
  EXPECT_THAT(client_.Put(b_.view()), Succeeds());
}

TEST_F(WeightsTest, ARefusedUploadStopsEarly) {
  const MatrixReader huge{DType::kF16, 500'000, 4096, [&](int64_t, int64_t rows, void* out) {
                            std::memset(out, 0, rows * 8192);
                            rows_read_ += rows;
                            return absl::OkStatus();
                          }};
  EXPECT_THAT(client_.Put(huge), Fails(StatusCode::kResourceExhausted, "max-weights-bytes"));
  EXPECT_LT(rows_read_, 50'000);
  EXPECT_THAT(client_.Put(b_.view()), Succeeds());
}

}  // namespace
}  // namespace warpline
