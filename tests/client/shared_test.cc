// Shared matrices, where the scenarios cannot see: their addresses and lifetimes.

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <span>

#include "absl/strings/str_cat.h"
#include "tests/client/fixtures.h"

namespace warpline {
namespace {

constexpr int64_t kRows = 301;
constexpr int64_t kColumns = 250;

class SharedMatrices : public testing::Test {
 protected:
  ~SharedMatrices() override {
    unlink(path_.c_str());
    unlink((path_ + ".regions").c_str());
  }

  // Multiplies into `rows` rows of c_, starting at `first`.
  absl::StatusOr<GemmResult> MultiplyInto(int64_t first, int64_t rows, CallOptions options = {}) {
    return client_.Gemm({.a = {DType::kF16, rows, a_.columns, a_.row(first).data},
                         .weights = weights_,
                         .c = {DType::kF32, rows, kColumns, &values_[first * kColumns]}},
                        options);
  }

  // Another mapping of c_'s pages, or null if they are not shared.
  void* SecondView() const {
    void* view = mremap(c_.data(), 0, values_.size_bytes(), MREMAP_MAYMOVE);
    return view == MAP_FAILED ? nullptr : view;
  }

  const std::string path_ = absl::StrCat(testing::TempDir(), "warpline-", getpid());
  ServerProcess server_{{}, "unix:" + path_};
  const Client client_ = Connect(server_.address());
  const Halves a_ = Halves::Random(kRows, 64, 1);
  const Halves b_ = Halves::Random(kColumns, 64, 2);
  const Weights weights_ = client_.Put(b_.view()).value();
  const std::vector<float> expected_ =
      Multiply(client_, {.a = a_.view(), .weights = weights_}, kColumns).value();
  const SharedMatrix c_ = client_.MakeShared(DType::kF32, kRows, kColumns).value();
  const std::span<float> values_{static_cast<float*>(c_.data()), kRows * kColumns};
};

TEST_F(SharedMatrices, ARunOfRowsIsWrittenAndNoOther) {
  ASSERT_THAT(MultiplyInto(100, 101), Succeeds());
  for (int64_t i = 0; i < kRows * kColumns; ++i) {
    ASSERT_EQ(values_[i], i / kColumns >= 100 && i / kColumns <= 200 ? expected_[i] : 0) << i;
  }
}

TEST_F(SharedMatrices, AServerThatWakesAfterATimeoutCannotWriteToTheResult) {
  // A second view of the region stands in for the server's.
  const std::span region(static_cast<float*>(SecondView()), values_.size());
  ASSERT_NE(region.data(), nullptr);
  // A call that was still opening its stream has told the server nothing, and detaches nothing.
  ASSERT_TRUE(Eventually([&] {
    for (int i = 0; i < 20; ++i) EXPECT_THAT(MultiplyInto(0, kRows), Succeeds());
    std::ranges::fill(values_, -1);
    server_.Freeze();
    EXPECT_THAT(MultiplyInto(100, 101, {.timeout = absl::Milliseconds(100)}),
                Fails(absl::StatusCode::kDeadlineExceeded, ""));
    server_.Thaw();
    return SecondView() == nullptr;
  }));
  std::ranges::fill(region.subspan(100 * kColumns, 101 * kColumns), 7);
  EXPECT_EQ(std::ranges::count(values_, -1), std::ssize(values_));

  // It still serves, as ordinary memory and then as shared memory again.
  ASSERT_THAT(MultiplyInto(0, 100), Succeeds());
  EXPECT_TRUE(std::ranges::equal(values_.first(100 * kColumns),
                                 std::span(expected_).first(100 * kColumns)));
  EXPECT_EQ(values_.back(), -1);
  ASSERT_THAT(MultiplyInto(0, kRows), Succeeds());
  EXPECT_TRUE(std::ranges::equal(values_, expected_));
  EXPECT_NE(SecondView(), nullptr);
}

TEST_F(SharedMatrices, ASuccessorWithNoRoomIsSentOrdinaryPieces) {
  const SharedMatrix probs = client_.MakeShared(DType::kF32, 20, 100'000).value();
  std::ranges::fill(std::span(static_cast<float*>(probs.data()), 2'000'000), 1);
  ASSERT_THAT(client_.Sample({.probs = probs.view()}), Succeeds());
  server_.Stop(SIGKILL);
  const ServerProcess successor({"--max-shared-bytes=1MiB", "--max-message-bytes=4MiB"},
                                server_.address());
  EXPECT_THAT(client_.Sample({.probs = probs.view()}), Succeeds());
}

TEST_F(SharedMatrices, OneOutlivesItsClientAndServesAnother) {
  const SharedMatrix probs = Connect(server_.address()).MakeShared(DType::kF32, 1, 50'000).value();
  static_cast<float*>(probs.data())[777] = 1;
  EXPECT_THAT(client_.Sample({.probs = probs.view()}).value().tokens, testing::ElementsAre(777));
}

TEST_F(SharedMatrices, AnImpossibleShapeIsRefused) {
  EXPECT_THAT(client_.MakeShared(DType::kF32, -1, 4),
              Fails(absl::StatusCode::kInvalidArgument, ""));
  EXPECT_THAT(client_.MakeShared(DType::kF32, 0, 4), Succeeds());
}

}  // namespace
}  // namespace warpline
