#include <chrono>
#include <cstdio>
#include <cstring>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/cli/commands.h"
#include "client/cli/console.h"
#include "client/cli/matrix.h"
#include "client/cli/reference.h"
#include "client/cli/synthetic.h"
#include "tensor/status_macros.h"

namespace warpline::cli {
namespace {

constexpr char kColumns[] = "%-27s %10s %6s %10s %10s %10s %10s  %s\n";

constexpr char kLegend[] = R"(
Time is for a call with the weights already on the server. Large calls travel as pieces that overlap;
wire, queue, copy and kernel are sums over the pieces.
Sampling: each token is in its row's top k by a local sort, the draws follow the probabilities,
and the seed repeats them, for a row alone too.
Score: each drawn token's log-probability and its row's entropy are within 0.001 of float64, and have
the bits that sampling gave. Top: the ids are the best by float64, with scores within 0.001.
GEMM: the first and last rows, and 16 elements of each row between, are within 0.01 of float64.
A signed sum over each whole row is within rounding, and row 0 has the same bits at each M.
)";

class Verifier {
 public:
  explicit Verifier(const Remote& remote) : remote_(remote) {}

  int failures() const { return failures_; }

  absl::Status Sampling() {
    constexpr int64_t kRows = 64;
    constexpr int64_t kVocabulary = 128256;
    constexpr int64_t kTopK[] = {50, 1, 10, 50, 100, 50, 20, 1000};
    constexpr uint64_t kSteps = 4;
    const Matrix probs = RandomProbabilities(kRows, kVocabulary);
    SampleArgs args = {.probs = probs.view(), .seed = 1};
    for (int64_t r = 0; r < kRows; ++r) args.top_k.push_back(kTopK[r % std::size(kTopK)]);
    const auto sample = [&](const SampleArgs& call) {
      return remote_.client.Sample(call, remote_.call);
    };

    std::vector<std::vector<int64_t>> draws;
    for (uint64_t step = 0; step < kSteps; ++step) {
      args.step = {step};
      WARPLINE_ASSIGN_OR_RETURN(const SampleResult result, sample(args));
      draws.push_back(result.tokens);
    }
    WARPLINE_ASSIGN_OR_RETURN(const SampleResult again, Timed([&] { return sample(args); }));
    SampleArgs first_row = args;
    first_row.probs->rows = 1;
    first_row.top_k.resize(1);
    WARPLINE_ASSIGN_OR_RETURN(const SampleResult alone, sample(first_row));

    absl::StatusOr<std::string> found = CheckDraws(probs.view(), args.top_k, draws);
    if (found.ok() && (again.tokens != draws.back() || alone.tokens[0] != again.tokens[0])) {
      found = absl::DataLossError("the same seed gave other tokens");
    }
    Report(absl::StrFormat("top-k sample B=%d V=%d", kRows, kVocabulary), again.timing, found);
    return absl::OkStatus();
  }

  absl::Status ScoreAndTop() {
    constexpr int64_t kRows = 16;
    constexpr int64_t kVocabulary = 32000;
    constexpr int64_t kWidth = 256;
    constexpr int32_t kListed = 100;
    const Client& client = remote_.client;
    const Matrix hidden = RandomActivations(DType::kF16, kRows, kWidth);
    WARPLINE_ASSIGN_OR_RETURN(const Matrix head,
                              Matrix::Read(RandomWeights(kVocabulary, kWidth), 0, kVocabulary));
    WARPLINE_ASSIGN_OR_RETURN(const Weights weights, client.Temporary(head.view()));
    const Logits logits = ComputeLogits(hidden.view(), head.view());

    const SampleArgs sample = {
        .hidden = hidden.view(), .weights = weights, .seed = 1, .step = {0}, .logprobs = 0};
    WARPLINE_ASSIGN_OR_RETURN(const SampleResult drawn, client.Sample(sample, remote_.call));
    const ScoreArgs score = {.hidden = hidden.view(), .weights = weights, .tokens = drawn.tokens};
    WARPLINE_ASSIGN_OR_RETURN(const ScoreResult scored,
                              Timed([&] { return client.Score(score, remote_.call); }));
    absl::StatusOr<std::string> found = CheckScores(logits, drawn.tokens, scored);
    if (found.ok() && (scored.logprobs != drawn.logprobs || scored.entropy != drawn.entropy)) {
      found = absl::DataLossError("scoring and sampling gave different bits");
    }
    Report(absl::StrFormat("score B=%d V=%d", kRows, kVocabulary), scored.timing, found);

    const TopArgs top = {hidden.view(), weights, kListed};
    WARPLINE_ASSIGN_OR_RETURN(const TopResult best,
                              Timed([&] { return client.Top(top, remote_.call); }));
    Report(absl::StrFormat("top n=%d B=%d V=%d", kListed, kRows, kVocabulary), best.timing,
           CheckTop(logits, kListed, best));
    return absl::OkStatus();
  }

  absl::Status Gemm(int64_t n, int64_t k) {
    std::vector<int64_t> sizes = {1, 972};
    if (remote_.server.backend == "cuda") sizes.push_back(8192);
    const Matrix activations = RandomActivations(DType::kF16, sizes.back(), k);
    WARPLINE_ASSIGN_OR_RETURN(const Matrix b, Matrix::Read(RandomWeights(n, k), 0, n));
    WARPLINE_ASSIGN_OR_RETURN(const Weights weights, remote_.client.Temporary(b.view()));
    std::string first_row;
    for (const int64_t m : sizes) {
      Matrix c(DType::kF16, m, n);
      GemmArgs args = {.a = activations.view(), .weights = weights, .c = c.mutable_view()};
      args.a.rows = m;
      const auto multiply = [&] { return remote_.client.Gemm(args, remote_.call); };
      WARPLINE_RETURN_IF_ERROR(multiply().status());
      std::memset(args.c.data, 0xff, c.bytes());  // NaN, so that a row left unwritten shows.
      WARPLINE_ASSIGN_OR_RETURN(const GemmResult result, Timed(multiply));

      absl::StatusOr<std::string> found = CheckGemm(args.a, b.view(), c.view());
      const std::string bits(static_cast<const char*>(args.c.data), c.bytes() / m);
      if (first_row.empty()) first_row = bits;
      if (found.ok() && bits != first_row) found = absl::DataLossError("row 0 changed with M");
      Report(absl::StrFormat("gemm M=%d N=%d K=%d", m, n, k), result.timing, found);
    }
    return absl::OkStatus();
  }

 private:
  template <typename Call>
  std::invoke_result_t<Call> Timed(const Call& call) {
    const auto start = std::chrono::steady_clock::now();
    auto result = call();
    timed_ = std::chrono::steady_clock::now() - start;
    return result;
  }

  void Report(const std::string& job, const Timing& timing,
              const absl::StatusOr<std::string>& found) {
    if (!found.ok()) ++failures_;
    absl::PrintF(kColumns, job, MicrosText(timed_.count()), absl::StrCat(timing.pieces),
                 MicrosText(timing.wire_us), MicrosText(timing.queue_us),
                 MicrosText(timing.copy_us), MicrosText(timing.kernel_us),
                 found.ok() ? "ok: " + *found : absl::StrCat("WRONG: ", found.status().message()));
    std::fflush(stdout);
  }

  const Remote& remote_;
  std::chrono::duration<double, std::micro> timed_{};
  int failures_ = 0;
};

}  // namespace

absl::Status Verify(const RemoteOptions& options) {
  WARPLINE_ASSIGN_OR_RETURN(const Remote remote, Remote::Connect(options));
  absl::PrintF("Warpline %s at %s on %s\n\n", remote.server.version, options.client.target,
               remote.BackendText());
  absl::PrintF(kColumns, "job", "time", "pieces", "wire", "queue", "copy", "kernel", "result");
  Verifier verifier(remote);
  WARPLINE_RETURN_IF_ERROR(verifier.Sampling());
  WARPLINE_RETURN_IF_ERROR(verifier.ScoreAndTop());
  WARPLINE_RETURN_IF_ERROR(verifier.Gemm(4096, 4096));
  WARPLINE_RETURN_IF_ERROR(verifier.Gemm(5120, 2048));
  std::fputs(kLegend, stdout);
  if (verifier.failures() > 0) {
    return absl::DataLossError(
        absl::StrCat("wrong results in ", verifier.failures(), " of the jobs"));
  }
  std::puts("\nAll results are right.");
  return absl::OkStatus();
}

}  // namespace warpline::cli
