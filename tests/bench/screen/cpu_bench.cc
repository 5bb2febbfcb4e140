// Times hidden state to token on the CPU back end, with and without the screen, on Gaussian data.
// Usage: screen_cpu_bench TOKENS WIDTH THREADS...
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <random>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "kernels/gemm/cpu.h"
#include "kernels/sampling/cpu.h"
#include "kernels/screen/cpu.h"
#include "tensor/half.h"

namespace warpline::kernels {
namespace {

constexpr int kMostRows = 4;
constexpr int kRepeats = 9;

std::vector<uint16_t> Gaussian(int64_t rows, int width, float deviation, ThreadPool& pool) {
  std::vector<uint16_t> values(rows * width);
  pool.ParallelFor(rows, [&](int64_t row) {
    std::mt19937_64 engine(rows + row);
    std::normal_distribution<float> normal(0, deviation);
    for (int k = 0; k < width; ++k) values[row * width + k] = FloatToBF16(normal(engine));
  });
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

// The median time of each, in ms. They take turns, so that neither finds its bytes in cache.
std::pair<double, double> DenseAndScreened(const ScreenArgs& args, ThreadPool& pool) {
  std::vector<double> dense;
  std::vector<double> screened;
  for (int i = 0; i < kRepeats; ++i) {
    dense.push_back(Milliseconds([&] {
      GemmOnCpu(args.dense(), pool);
      SampleOnCpu(args.sample, pool);
    }));
    screened.push_back(Milliseconds([&] { ScreenOnCpu(args, pool); }));
  }
  return {Median(dense), Median(screened)};
}

void Compare(const ScreenedHead& head, const std::vector<uint16_t>& hidden, int threads) {
  ThreadPool pool(threads);
  const auto tokens = static_cast<int32_t>(head.tokens);
  for (const int rows : {1, 2, kMostRows}) {
    std::vector<RowParams> params(rows, {.top_k = 50, .top_p = 0.9F});
    std::vector<float> sums(rows * RoundUp(tokens, 4));
    std::vector<RowResult> results(rows);
    std::vector<ScreenReport> reports(rows);
    ScreenArgs args = {.head = head,
                       .hidden = hidden.data(),
                       .sample = {.kind = InputKind::kLogits,
                                  .input = sums.data(),
                                  .rows = rows,
                                  .vocabulary = tokens,
                                  .row_stride = RoundUp(tokens, 4),
                                  .params = params.data(),
                                  .results = results.data()},
                       .reports = reports.data()};
    const auto [dense, screened] = DenseAndScreened(args, pool);
    const ScreenReport report = reports[0];

    // A row of zeros makes every token tie. If the first half of them are banned, that comes to
    // light only once the whole screen has been read.
    std::vector<uint16_t> with_zeros = hidden;
    std::fill_n(with_zeros.begin(), head.width, 0);
    args.hidden = with_zeros.data();
    const auto defeated_over_dense = [&] {
      const auto [tied_dense, tied_screened] = DenseAndScreened(args, pool);
      return reports[0].fell_back != 0 ? tied_screened / tied_dense : NAN;
    };
    const double early = defeated_over_dense();
    std::vector<uint32_t> mask(DivideUp(tokens, 32), ~0U);
    std::fill_n(mask.begin(), mask.size() / 2 + 32, 0);
    args.sample.masks = mask.data();
    params[0].first_mask_word = 0;
    const double late = defeated_over_dense();
    std::printf("%7d  %4d  %8.2f  %11.2f  %8.2f  %11.2f  %16.2f  %d%s\n", threads, rows, dense,
                screened, dense / screened, early, late, report.candidates,
                report.fell_back != 0 ? ", fell back" : "");
  }
}

void Run(int tokens, int width, std::span<char*> thread_counts) {
  ThreadPool pool(static_cast<int>(std::thread::hardware_concurrency()));
  const std::vector<uint16_t> weights = Gaussian(tokens, width, 0.02F, pool);
  const std::vector<uint16_t> hidden = Gaussian(kMostRows, width, 2, pool);
  std::vector<std::byte> screen(ScreenBytes(tokens, width));
  const ScreenedHead head = {DType::kBF16, weights.data(), tokens, width, screen.data()};
  std::printf("%d x %d: %d threads built the screen in %.0f ms\n", tokens, width, pool.threads(),
              Milliseconds([&] { BuildScreenOnCpu({head, 0, tokens}, pool); }));
  std::printf(
      "threads  rows  dense ms  screened ms  speed-up  tie / dense  late tie / dense  candidates "
      "of row 0, "
      "at k = 50\n");
  for (const char* threads : thread_counts) Compare(head, hidden, std::stoi(threads));
}

}  // namespace
}  // namespace warpline::kernels

int main(int argc, char** argv) {
  if (argc < 4) {
    std::fprintf(stderr, "usage: screen_cpu_bench TOKENS WIDTH THREADS...\n");
    return 2;
  }
  warpline::kernels::Run(std::stoi(argv[1]), std::stoi(argv[2]), std::span(argv + 3, argv + argc));
}
