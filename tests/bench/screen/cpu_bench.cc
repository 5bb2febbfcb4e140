// Times hidden state to token on the CPU back end, with and without the screen, on Gaussian data.
// Usage: screen_cpu_bench TOKENS WIDTH THREADS
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <random>
#include <string>
#include <vector>

#include "kernels/gemm/cpu.h"
#include "kernels/sampling/cpu.h"
#include "kernels/screen/cpu.h"
#include "tensor/half.h"

namespace warpline::kernels {
namespace {

constexpr int kRepeats = 9;

std::vector<uint16_t> Gaussian(int64_t count, float deviation, uint32_t seed) {
  std::mt19937_64 engine(seed);
  std::normal_distribution<float> normal(0, deviation);
  std::vector<uint16_t> values(count);
  for (uint16_t& value : values) value = FloatToBF16(normal(engine));
  return values;
}

template <typename Work>
double Milliseconds(Work work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
      .count();
}

double Median(std::vector<double> times) {
  std::ranges::sort(times);
  return times[times.size() / 2];
}

void Run(int tokens, int width, int threads) {
  ThreadPool pool(threads);
  const std::vector<uint16_t> weights = Gaussian(int64_t{tokens} * width, 0.02F, 1);
  const std::vector<uint16_t> hidden = Gaussian(kMaxScreenedRows * width, 2, 2);
  std::vector<std::byte> screen(ScreenBytes(tokens, width));
  const ScreenedHead head = {DType::kBF16, weights.data(), tokens, width, screen.data()};
  std::printf("%d x %d, %d threads: the screen took %.0f ms to build\n", tokens, width, threads,
              Milliseconds([&] { BuildScreenOnCpu({head, 0, tokens}, pool); }));

  std::printf("rows  dense ms  screened ms  speed-up  candidates of row 0, at k = 50\n");
  for (const int rows : {1, 2, 4, 8, 16, 32}) {
    const std::vector<RowParams> params(rows, {.top_k = 50, .top_p = 0.9F});
    std::vector<float> sums(rows * RoundUp(tokens, 4));
    std::vector<RowResult> results(rows);
    std::vector<ScreenReport> reports(rows);
    const ScreenArgs args = {.head = head,
                             .hidden = hidden.data(),
                             .sample = {.kind = InputKind::kLogits,
                                        .input = sums.data(),
                                        .rows = rows,
                                        .vocabulary = tokens,
                                        .row_stride = RoundUp(tokens, 4),
                                        .params = params.data(),
                                        .results = results.data()},
                             .reports = reports.data()};
    std::vector<double> dense;
    std::vector<double> screened;
    for (int i = 0; i < kRepeats; ++i) {
      dense.push_back(Milliseconds([&] {
        GemmOnCpu(args.dense(), pool);
        SampleOnCpu(args.sample, pool);
      }));
      screened.push_back(Milliseconds([&] {
        ScreenOnCpu(args, pool);
        SampleOnCpu(args.sample, pool);
      }));
    }
    std::printf("%4d  %8.2f  %11.2f  %8.2f  %d%s\n", rows, Median(dense), Median(screened),
                Median(dense) / Median(screened), reports[0].candidates,
                reports[0].fell_back != 0 ? ", fell back" : "");
  }
}

}  // namespace
}  // namespace warpline::kernels

int main(int argc, char** argv) {
  if (argc != 4) {
    std::fprintf(stderr, "usage: screen_cpu_bench TOKENS WIDTH THREADS\n");
    return 2;
  }
  warpline::kernels::Run(std::stoi(argv[1]), std::stoi(argv[2]), std::stoi(argv[3]));
}
