// Times the planned GEMM against cublasGemmEx, against the fastest plan that cuBLASLt offers, and
// against reading B once. Then times our own kernel alone; `gemm_bench own` does only that. Prints
// Markdown. What fails is left out, and the exit code is 1.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "kernels/cuda/owners.h"
#include "kernels/cuda/status.h"
#include "kernels/gemm/cuda.h"
#include "kernels/timing/timer.h"
#include "tests/bench/gemm/cublas_baselines.h"

namespace warpline::bench {
namespace {

using kernels::Contender;
using kernels::GemmArgs;
using kernels::Method;
using kernels::Timer;

struct Workload {
  int64_t n;
  int64_t k;
  DType result;
  std::vector<int64_t> rows;
};

// FlashInfer-Bench's values of M.
std::vector<Workload> CoreJobs() {
  std::vector<int64_t> square = {1, 2, 4, 7, 8, 15, 16, 24, 32, 35, 40, 48, 56, 64, 70, 72};
  for (int64_t m = 80; m <= 256; m += 8) square.push_back(m);
  square.insert(square.end(), {972, 2053, 2379, 8192});
  return {{4096, 4096, DType::kF16, square},
          {5120, 2048, DType::kF16, {1,   2,    4,     5,     6,     8,     16,   17,  25,
                                     32,  34,   63,    64,    93,    128,   172,  289, 492,
                                     952, 8828, 11006, 12251, 12853, 14915, 16294}}};
}

// Tuning times every plan in a short heat, and the quickest few in a final. The winner is then
// measured afresh beside the others, so that its luck in the tuning does not count.
struct Schedule {
  const char* name;
  Method method;
  int heat_rounds;
  int final_rounds;
  int measured_rounds;
};

constexpr std::array<Schedule, 2> kSchedules = {
    {{"Replayed", Method::kReplayed, 4, 12, 20}, {"Alone", Method::kAlone, 12, 48, 100}}};
constexpr size_t kFinalists = 5;
// Before that, a plan is dropped if a few single launches take this many times the quickest plan's.
constexpr double kHopeless = 1.5;

// Our speed-ups over one baseline, each with its shape.
class SpeedUps {
 public:
  double Add(double ratio, const GemmArgs& shape) {
    ratios_.emplace_back(ratio, absl::StrFormat("%d x %d, M = %d", shape.n, shape.k, shape.m));
    return ratio;
  }

  void Print(const char* method, const char* baseline) const {
    if (ratios_.empty()) return;
    double logs = 0;
    for (const auto& [ratio, shape] : ratios_) logs += std::log(ratio);
    const auto& [least, least_shape] = *std::ranges::min_element(ratios_);
    absl::PrintF("| %s | %s | %d | %.3f | %.3f (%s) |\n", method, baseline, ratios_.size(),
                 std::exp(logs / ratios_.size()), least, least_shape);
  }

 private:
  std::vector<std::pair<double, std::string>> ratios_;
};

struct Summary {
  SpeedUps over_default;
  SpeedUps over_tuned;
};

// Borrows what it is given.
class Bench {
 public:
  Bench(Timer& timer, const CublasBaselines& cublas, kernels::CudaGemm& gemm, void* workspace)
      : timer_(timer), cublas_(cublas), gemm_(gemm), workspace_(workspace) {}

  bool failed() const { return failed_; }

  // Prints a table for each workload, and one that sums them up.
  void Report(const char* title, const std::vector<Workload>& workloads) {
    summaries_ = {};
    for (const Workload& work : workloads) {
      absl::PrintF("\nN = %d, K = %d, %s result; µs\n\n", work.n, work.k, DTypeName(work.result));
      std::puts(
          "| M | Runs on | Plans tried | Method | Warpline | cublasGemmEx | Speed-up | Tuned "
          "cuBLASLt "
          "| Speed-up | Read B | Over that |\n|---|---|---|---|---|---|---|---|---|---|---|");
      for (const int64_t m : work.rows) {
        const GemmArgs shape = kernels::TimedShape(m, work.n, work.k, work.result);
        Note(ReportShape(shape), shape);
        std::fflush(stdout);
      }
    }
    absl::PrintF("\n| Summary: %s | Speed-up over | Shapes | Geometric mean | Least |\n", title);
    std::puts("|---|---|---|---|---|");
    for (size_t i = 0; i < kSchedules.size(); ++i) {
      summaries_[i].over_default.Print(kSchedules[i].name, "cublasGemmEx");
      summaries_[i].over_tuned.Print(kSchedules[i].name, "tuned cuBLASLt");
    }
    std::fflush(stdout);
  }

 private:
  enum Side { kOurs, kDefault, kRead, kTuned };

  void Note(const absl::Status& status, const GemmArgs& shape) {
    if (status.ok()) return;
    failed_ = true;
    absl::FPrintF(stderr, "%d x %d, M = %d: %s\n", shape.n, shape.k, shape.m, status.ToString());
  }

  // The heuristic may offer a plan that then refuses to run. Those are passed over.
  std::vector<Contender> WorkingPlans(const GemmArgs& shape) {
    const absl::StatusOr<std::vector<kernels::CublasPlan>> plans = cublas_.Plans(shape);
    Note(plans.status(), shape);
    std::vector<Contender> working;
    for (const kernels::CublasPlan& plan : plans.value_or(std::vector<kernels::CublasPlan>())) {
      Contender run = [this, plan](const GemmArgs& args) { return cublas_.RunPlan(args, plan); };
      if (const absl::Status status = timer_.Try(run, shape); status.ok()) {
        working.push_back(std::move(run));
      } else {
        absl::FPrintF(stderr, "M = %d: passed over a plan: %s\n", shape.m, status.message());
      }
    }
    return working;
  }

  absl::StatusOr<std::vector<Contender>> WithoutHopeless(const std::vector<Contender>& plans,
                                                         const GemmArgs& shape) {
    if (plans.empty()) return absl::NotFoundError("cuBLASLt has no plan that runs");
    WARPLINE_ASSIGN_OR_RETURN(const std::vector<double> times,
                              timer_.Time(plans, shape, Method::kAlone, /*rounds=*/4));
    const double limit = kHopeless * std::ranges::min(times);
    std::vector<Contender> kept;
    for (size_t i = 0; i < plans.size(); ++i) {
      if (times[i] <= limit) kept.push_back(plans[i]);
    }
    return kept;
  }

  // `plans` is not empty.
  absl::StatusOr<Contender> Tune(std::vector<Contender> plans, const GemmArgs& shape,
                                 const Schedule& schedule) {
    for (const int rounds : {schedule.heat_rounds, schedule.final_rounds}) {
      WARPLINE_ASSIGN_OR_RETURN(const std::vector<double> times,
                                timer_.Time(plans, shape, schedule.method, rounds));
      std::vector<size_t> order(plans.size());
      std::iota(order.begin(), order.end(), 0);
      std::ranges::sort(order, {}, [&](size_t i) { return times[i]; });
      std::vector<Contender> quickest(std::min(kFinalists, plans.size()));
      for (size_t i = 0; i < quickest.size(); ++i) quickest[i] = plans[order[i]];
      plans = std::move(quickest);
    }
    return plans.front();
  }

  // In the order of Side.
  std::vector<Contender> UntunedSides() {
    cudaStream_t stream = timer_.stream();
    return {[this, stream](const GemmArgs& args) { return gemm_.Run(args, workspace_, stream); },
            [this](const GemmArgs& args) { return cublas_.RunDefault(args); },
            kernels::ReadingB(stream)};
  }

  absl::Status ReportShape(const GemmArgs& shape) {
    WARPLINE_ASSIGN_OR_RETURN(const kernels::GemmEngine engine, gemm_.Plan(shape));
    for (const Contender& side : UntunedSides()) WARPLINE_RETURN_IF_ERROR(timer_.Try(side, shape));
    const std::vector<Contender> plans = WorkingPlans(shape);
    const absl::StatusOr<std::vector<Contender>> hopeful = WithoutHopeless(plans, shape);
    for (size_t i = 0; i < kSchedules.size(); ++i) {
      const Schedule& schedule = kSchedules[i];
      std::vector<Contender> sides = UntunedSides();
      const absl::StatusOr<Contender> tuned =
          hopeful.ok() ? Tune(*hopeful, shape, schedule) : hopeful.status();
      Note(tuned.status(), shape);
      if (tuned.ok()) sides.push_back(*tuned);
      WARPLINE_ASSIGN_OR_RETURN(
          const std::vector<double> times,
          timer_.Time(sides, shape, schedule.method, schedule.measured_rounds));

      const auto cells = [&](Side side, SpeedUps& all) {
        const double speed_up = all.Add(times[side] / times[kOurs], shape);
        return absl::StrFormat("%.2f | %.3f", times[side], speed_up);
      };
      absl::PrintF("| %d | %s | %d | %s | %.2f | %s | %s | %.2f | %.2f |\n", shape.m,
                   engine == kernels::GemmEngine::kOwnKernel ? "ours" : "cuBLASLt", plans.size(),
                   schedule.name, times[kOurs], cells(kDefault, summaries_[i].over_default),
                   tuned.ok() ? cells(kTuned, summaries_[i].over_tuned) : "failed | ", times[kRead],
                   times[kOurs] / times[kRead]);
    }
    return absl::OkStatus();
  }

  Timer& timer_;
  const CublasBaselines& cublas_;
  kernels::CudaGemm& gemm_;
  void* workspace_;
  std::array<Summary, kSchedules.size()> summaries_;
  bool failed_ = false;
};

absl::Status ReportOwnKernel(Timer& timer, const CublasBaselines& cublas, void* workspace) {
  WARPLINE_ASSIGN_OR_RETURN(const auto gemm, kernels::CudaGemm::Create({.use_cublas = false}));
  const std::vector<Contender> sides = {
      [&](const GemmArgs& args) { return gemm->Run(args, workspace, timer.stream()); },
      [&](const GemmArgs& args) { return cublas.RunDefault(args); }};
  std::puts("\n| N x K | M | Own kernel, µs | cublasGemmEx | Speed-up |\n|---|---|---|---|---|");
  for (const Workload& work :
       {Workload{4096, 4096, DType::kF16, {1, 16, 64, 256, 1024, 1025, 2053, 8192}},
        {5120, 2048, DType::kF16, {1, 16, 64, 256, 1024, 1025, 2053, 8192}},
        {8192, 28672, DType::kF16, {1, 16, 64, 256, 1024, 1025, 2053, 8192}},
        {128256, 4096, DType::kF32, {1, 16, 64, 256}},
        {4096, 53248, DType::kF16, {1, 16, 64, 256, 1024, 1025, 2053}},
        {4096, 131072, DType::kF16, {1, 256}}}) {
    for (const int64_t m : work.rows) {
      const GemmArgs shape = kernels::TimedShape(m, work.n, work.k, work.result);
      for (const Contender& side : sides) WARPLINE_RETURN_IF_ERROR(timer.Try(side, shape));
      WARPLINE_ASSIGN_OR_RETURN(const std::vector<double> times,
                                timer.Time(sides, shape, Method::kReplayed, /*rounds=*/8));
      absl::PrintF("| %d x %d | %d | %.1f | %.1f | %.3f |\n", work.n, work.k, m, times[0], times[1],
                   times[1] / times[0]);
    }
  }
  return absl::OkStatus();
}

absl::Status Run(bool own_kernel_only) {
  cudaDeviceProp device{};
  WARPLINE_RETURN_IF_CUDA_ERROR(cudaGetDeviceProperties(&device, 0));
  absl::PrintF("%s, cuBLASLt %d\n", device.name, cublasLtGetVersion());
  WARPLINE_ASSIGN_OR_RETURN(Timer timer, Timer::Create());
  WARPLINE_ASSIGN_OR_RETURN(const CublasBaselines cublas, CublasBaselines::Create(timer.stream()));
  WARPLINE_ASSIGN_OR_RETURN(const kernels::DeviceMemory workspace,
                            kernels::AllocateDevice(kernels::CudaGemm::kWorkspaceBytes));
  if (own_kernel_only) return ReportOwnKernel(timer, cublas, workspace.get());
  WARPLINE_ASSIGN_OR_RETURN(const std::unique_ptr<kernels::CudaGemm> gemm,
                            kernels::CudaGemm::Create({}));
  Bench bench(timer, cublas, *gemm, workspace.get());
  bench.Report("FlashInfer-Bench's shapes", CoreJobs());
  bench.Report("language-model heads", {{128256, 4096, DType::kF32, {1, 8, 16, 32, 64, 128, 256}},
                                        {50257, 768, DType::kF32, {1, 16, 64, 256}}});
  WARPLINE_RETURN_IF_ERROR(ReportOwnKernel(timer, cublas, workspace.get()));
  return bench.failed() ? absl::InternalError("some measurements are missing") : absl::OkStatus();
}

}  // namespace
}  // namespace warpline::bench

int main(int argc, char** argv) {
  const absl::Status status = warpline::bench::Run(argc > 1 && std::string_view(argv[1]) == "own");
  if (!status.ok()) absl::FPrintF(stderr, "%s\n", status.ToString());
  return status.ok() ? 0 : 1;
}
