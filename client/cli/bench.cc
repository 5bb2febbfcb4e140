#include <algorithm>
#include <cstdio>
#include <cstring>
#include <memory>
#include <nlohmann/json.hpp>
#include <numeric>
#include <optional>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/cli/commands.h"
#include "client/cli/console.h"
#include "client/cli/load.h"
#include "client/cli/matrix.h"
#include "client/cli/synthetic.h"
#include "tensor/shape.h"
#include "tensor/status_macros.h"

namespace warpline::cli {
namespace {

using Json = nlohmann::ordered_json;

// What all the callers send.
struct Workload {
  bool by_row;  // It answers for each row, and is no GEMM.
  Matrix input;
  int64_t outputs;  // V or N.
  Weights weights;
  std::optional<Matrix> one_off;
};

absl::StatusOr<Workload> PrepareWorkload(const Remote& remote, const BenchFlags& flags) {
  constexpr int64_t kMaxCallBytes = int64_t{16} << 30;
  const bool by_row = !flags.job.starts_with("gemm");
  if (flags.job == "top" && (flags.top_k < 1 || flags.top_k > 1024)) {
    return absl::InvalidArgumentError("--job top lists --top-k ids, which must be 1 to 1024");
  }
  TensorInfo b = {.rows = by_row ? flags.vocabulary : flags.n, .columns = flags.k};
  Weights held;
  if (!flags.weights.empty()) {
    if (flags.job == "probs" || flags.job == "gemm-inline") {
      return absl::InvalidArgumentError("--weights goes with --job hidden, score, top or gemm");
    }
    WARPLINE_ASSIGN_OR_RETURN(held, remote.Hold(flags.weights));
    b = held.info();
  }
  const int64_t held_rows = flags.rows + (flags.job == "gemm-inline" ? b.rows : 0);
  if (held_rows * (by_row && flags.job != "probs" ? b.columns : b.rows + b.columns) * 2 >
      kMaxCallBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("one call would move more than ", BytesText(kMaxCallBytes), "; lower --rows"));
  }
  if (flags.job == "probs")
    return Workload{by_row, RandomProbabilities(flags.rows, b.rows), b.rows};

  Workload job = {by_row, RandomActivations(b.dtype, flags.rows, b.columns), b.rows, held};
  const MatrixReader random = RandomWeights(b.rows, b.columns);
  if (flags.job == "gemm-inline") {
    WARPLINE_ASSIGN_OR_RETURN(job.one_off, Matrix::Read(random, 0, b.rows));
  } else if (flags.weights.empty()) {
    // A temporary leaves nothing on the server, however the run ends.
    WARPLINE_ASSIGN_OR_RETURN(job.weights, remote.client.Temporary(random));
  }
  return job;
}

absl::StatusOr<Matrix> MakeMatrix(const Client& client, bool shared, DType dtype, int64_t rows,
                                  int64_t columns) {
  if (!shared) return Matrix(dtype, rows, columns);
  WARPLINE_ASSIGN_OR_RETURN(const SharedMatrix memory, client.MakeShared(dtype, rows, columns));
  return Matrix(memory);
}

absl::Status MoveToSharedMemory(const Client& client, Matrix& matrix) {
  const MatrixView from = matrix.view();
  WARPLINE_ASSIGN_OR_RETURN(
      Matrix moved, MakeMatrix(client, /*shared=*/true, from.dtype, from.rows, from.columns));
  std::memcpy(moved.mutable_view().data, from.data, moved.bytes());
  matrix = std::move(moved);
  return absl::OkStatus();
}

template <typename Result>
absl::StatusOr<Timing> TimingOf(const absl::StatusOr<Result>& result) {
  if (!result.ok()) return result.status();
  return result->timing;
}

// The callers of a run, in both styles.
class Callers {
 public:
  Callers(const Client& client, const CallOptions& options) : client_(client), options_(options) {}

  absl::Status Add(const BenchFlags& flags, const Workload& job) {
    const MatrixView input = job.input.view();
    if (flags.job == "score") {
      ScoreArgs args = {.hidden = input, .weights = job.weights};
      for (int64_t row = 0; row < flags.rows; ++row) args.tokens.push_back(row % job.outputs);
      Add(args, &Client::Score, &Client::ScoreAsync);
    } else if (flags.job == "top") {
      Add(TopArgs{input, job.weights, static_cast<int32_t>(flags.top_k)}, &Client::Top,
          &Client::TopAsync);
    } else if (job.by_row) {
      SampleArgs args = {.weights = job.weights, .top_k = {flags.top_k}, .seed = 1, .step = {0}};
      (flags.job == "probs" ? args.probs : args.hidden) = input;
      Add(args, &Client::Sample, &Client::SampleAsync);
    } else {
      WARPLINE_ASSIGN_OR_RETURN(
          Matrix c, MakeMatrix(client_, flags.shared, input.dtype, flags.rows, job.outputs));
      GemmArgs args = {.a = input, .weights = job.weights, .c = c.mutable_view()};
      if (job.one_off) args.b = job.one_off->view();
      results_.push_back(std::move(c));
      Add(args, &Client::Gemm, &Client::GemmAsync);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<LoadResult> Run(const BenchFlags& flags) const {
    return flags.async ? RunLoad(flags, async_) : RunLoad(flags, blocking_);
  }

 private:
  static void SetStep(auto& args, int64_t index) {
    if constexpr (requires { args.step; }) args.step[0] = index;
  }

  void Add(auto args, auto call, auto start) {
    blocking_.push_back([this, args, call](int64_t index) mutable {
      SetStep(args, index);
      return TimingOf((client_.*call)(args, options_));
    });
    async_.push_back([this, args, start](int64_t index, CallDone done) mutable {
      SetStep(args, index);
      const auto told = [done = std::move(done)](const auto& result) { done(TimingOf(result)); };
      (client_.*start)(args, options_, told).Detach();
    });
  }

  const Client& client_;
  const CallOptions options_;
  std::vector<Matrix> results_;
  std::vector<Caller> blocking_;
  std::vector<AsyncCaller> async_;
};

Json Summarize(const BenchFlags& flags, const Workload& job, const LoadResult& load) {
  const double calls = load.latencies_us.size();
  const int64_t entries = flags.job == "top" ? flags.top_k : 1;
  const int64_t call_bytes = job.input.bytes() + (job.one_off ? job.one_off->bytes() : 0) +
                             flags.rows * (job.by_row ? 8 * entries : 2 * job.outputs);
  const double total_us = std::reduce(load.latencies_us.begin(), load.latencies_us.end());
  return {{"job", flags.job},
          {"rows", flags.rows},
          {"callers", flags.callers},
          {"rate", flags.rate},
          {"calls", load.latencies_us.size()},
          {"errors", load.errors},
          {"unsent", load.unsent},
          {"seconds", load.seconds},
          {"calls_per_s", calls / load.seconds},
          {"rows_per_s", calls * flags.rows / load.seconds},
          {"bytes_per_s", calls * call_bytes / load.seconds},
          {"latency_us",
           {{"mean", total_us / calls},
            {"p50", load.Percentile(0.5)},
            {"p99", load.Percentile(0.99)},
            {"p999", load.Percentile(0.999)},
            {"max", load.Percentile(1)}}},
          {"split_us",
           {{"wire", load.sums.wire_us / calls},
            {"queue", load.sums.queue_us / calls},
            {"copy", load.sums.copy_us / calls},
            {"kernel", load.sums.kernel_us / calls}}},
          {"late_us", load.late_us / calls},
          {"pieces", load.sums.pieces / calls},
          {"launch_rows", load.sums.launch_rows / calls}};
}

void PrintTable(const Workload& job, const Json& report) {
  const auto text = [&](const char* key) { return report[key].get<std::string>(); };
  const auto number = [&](const char* key) { return report[key].get<double>(); };
  const auto times = [&](const char* key) {
    std::string line;
    for (const auto& item : report[key].items()) {
      absl::StrAppend(&line, line.empty() ? "" : ", ", item.key() == "p999" ? "p99.9" : item.key(),
                      " ", MicrosText(item.value().get<double>()));
    }
    return line;
  };
  const MatrixView input = job.input.view();
  absl::PrintF("job         %s, %s in, %s = %d, on %s\n", text("job"),
               ShapeText({input.rows, input.columns}), job.by_row ? "V" : "N", job.outputs,
               text("backend"));
  absl::PrintF("load        %s, callers: %.0f\n",
               number("rate") > 0 ? absl::StrFormat("%g calls/s, sent %s late on average",
                                                    number("rate"), MicrosText(number("late_us")))
                                  : "closed loop",
               number("callers"));
  absl::PrintF("calls       %.0f in %.2f s, %.0f failed\n", number("calls"), number("seconds"),
               number("errors"));
  absl::PrintF("throughput  %.1f calls/s, %.1f rows/s, %s/s\n", number("calls_per_s"),
               number("rows_per_s"), BytesText(number("bytes_per_s")));
  absl::PrintF("latency     %s\n", times("latency_us"));
  absl::PrintF("mean split  %s%s\n", times("split_us"),
               number("pieces") > 1
                   ? absl::StrFormat(" (sums over %.0f pieces that overlap)", number("pieces"))
                   : "");
  absl::PrintF("launches    %.1f rows\n", number("launch_rows"));
}

}  // namespace

absl::Status Bench(RemoteOptions options, const BenchFlags& flags) {
  // A call still counts while its callback starts the next.
  options.client.max_async_calls = std::min(2 * flags.callers, 4096);
  if (flags.shared && !options.client.target.starts_with("unix:")) {
    return absl::InvalidArgumentError(
        "--shared needs a server on a Unix socket: --target unix:PATH");
  }
  WARPLINE_ASSIGN_OR_RETURN(const Remote remote, Remote::Connect(options));
  WARPLINE_ASSIGN_OR_RETURN(Workload job, PrepareWorkload(remote, flags));
  if (flags.shared) WARPLINE_RETURN_IF_ERROR(MoveToSharedMemory(remote.client, job.input));
  if (flags.shared && job.one_off)
    WARPLINE_RETURN_IF_ERROR(MoveToSharedMemory(remote.client, *job.one_off));
  Callers callers(remote.client, {options.timeout});
  for (int i = 0; i < flags.callers; ++i) WARPLINE_RETURN_IF_ERROR(callers.Add(flags, job));
  WARPLINE_ASSIGN_OR_RETURN(const LoadResult load, callers.Run(flags));
  if (load.latencies_us.empty()) {
    return load.errors > 0 ? load.first_error
                           : absl::InvalidArgumentError("no call was made; raise --duration");
  }

  Json report = Summarize(flags, job, load);
  report["backend"] = remote.BackendText();
  if (flags.json) {
    std::puts(report.dump().c_str());
  } else {
    PrintTable(job, report);
  }
  if (load.unsent > 0) {
    Note(
        absl::StrCat(load.unsent, " calls were due but never sent; lower --rate or add --callers"));
  }
  if (load.errors == 0) return absl::OkStatus();
  return {load.first_error.code(),
          absl::StrCat(load.errors, " calls failed, the first with: ", load.first_error.message())};
}

}  // namespace warpline::cli
