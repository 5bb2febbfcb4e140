// The CPU keeps a screen's codes row-major. Reading them can take most of the dense path's time, so
// it judges the screen by a *trial* on the first two fifths of the tokens. A launch that falls back
// thus skips most of the screen, or that part of the GEMM.
#include "kernels/screen/cpu.h"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <span>
#include <vector>

#include "kernels/gemm/cpu.h"
#include "kernels/sampling/cpu.h"
#include "kernels/screen/bar.h"
#include "kernels/screen/bound.h"
#include "kernels/screen/cpu_products.h"
#include "kernels/screen/forecast.h"

namespace warpline::kernels {
namespace screen {
namespace {

// Enough work to pay for handing a task to another thread.
constexpr int kSegmentsPerTask = 32;
constexpr int kCandidatesPerTask = 64;

// A team, as bound.h wants it, of one thread.
struct Alone {
  template <typename Body>
  static void ForEach(int count, Body body) {
    for (int i = 0; i < count; ++i) body(i);
  }
  static void Add(auto&... /*sums*/) {}
  static void Max(double& /*size*/) {}
};

Quantiles FindQuantiles(const ScreenedHead& head, int column) {
  float samples[kSamples];
  for (int i = 0; i < kSamples; ++i) samples[i] = SampleOfColumn(head, column, i);
  std::ranges::sort(samples);
  return QuantilesOf(samples);
}

// Lower than a GPU's for a few rows, since these candidates may come on top of most of the GEMM.
int64_t CandidateLimitOnCpu(const ScreenedHead& head, int64_t rows) {
  return std::clamp<int64_t>(head.tokens * (rows + 7) / 64, kLowestCandidateLimit,
                             CandidateLimit(head));
}

// One call of ScreenOnCpu.
class Launch {
 public:
  Launch(const ScreenArgs& args, ThreadPool& pool)
      : args_(args),
        pool_(pool),
        format_(args.head.format()),
        bits_(args.bits == 0 ? kCodeBits : args.bits),
        limit_(CandidateLimitOnCpu(args.head, args.rows())),
        trial_tasks_(DivideUp(2 * format_.segments(), 5 * kSegmentsPerTask)),
        trial_segments_(std::min(trial_tasks_ * kSegmentsPerTask, format_.segments())),
        rows_(args.rows()),
        hidden_codes_(args.rows() * format_.padded_width()) {}

  // Returns how many tokens it served, from the first on. The rest are left to the GEMM.
  int64_t Run() {
    if (!Prepare() || !BoundAll()) return 0;
    int served = format_.segments();
    pool_.ParallelFor(args_.rows(), [&](int64_t index) {
      RaiseBar(index, served);
      Collect(index, served);
    });
    if (TooManyCandidates()) {
      // No bar has fallen since the trial, whose tokens thus still have few enough.
      served = trial_segments_;
      pool_.ParallelFor(args_.rows(), [&](int64_t index) { Collect(index, served); });
    }
    Score();
    return EndOf(served - 1);
  }

  int32_t candidates(int index) const { return std::ssize(rows_[index].candidates); }

 private:
  struct Row {
    bool IsPlain(int token) const {
      return (plain[token / kSegmentTokens] >> token % kSegmentTokens & 1) != 0;
    }

    RowFactors factors;
    std::vector<uint32_t> plain;  // A bit for each token.
    std::vector<SegmentBest> best;
    std::vector<Candidate> favourites;  // Each segment's token with the best guess.
    Bar bar = {.least = -INFINITY};
    std::vector<Candidate> candidates;
  };

  bool Prepare() {
    for (int index = 0; index < args_.rows(); ++index) {
      const RowParams& params = args_.sample.params[index];
      Row& row = rows_[index];
      Alone team;
      int16_t* codes = &hidden_codes_[index * format_.padded_width()];
      row.factors =
          RoundHiddenRow(args_.head, format_.columns(args_.head.screen), args_.hidden_row(index),
                         bits_, team, [&](int column, int16_t code) { codes[column] = code; });
      if (!row.factors.usable() || !ScreenServes(params)) return false;
      // For a row of zeros its products would be subnormal, which some processors are slow at.
      row.factors.doubt_per_step = std::max<float>(row.factors.doubt_per_step, kTiny);

      const RowOptions options(args_, params);
      row.best.resize(format_.segments());
      row.favourites.resize(format_.segments());
      row.plain.resize(format_.segments());
      for (int segment = 0; segment < format_.segments(); ++segment) {
        row.plain[segment] = options.Allowed(segment);
      }
      for (int i = 0; i < params.edit_count; ++i) {
        const int token = options.edit(i).token;
        row.plain[token / kSegmentTokens] &= ~(1U << token % kSegmentTokens);
      }
    }
    return true;
  }

  // Returns false if the trial has too many candidates. The thread that completes its bounds
  // finds out, while the others go on.
  bool BoundAll() {
    std::atomic<int> left_in_trial = trial_tasks_;
    std::atomic<bool> defeated = false;
    pool_.ParallelFor(DivideUp(format_.segments(), kSegmentsPerTask), [&](int64_t task) {
      if (defeated) return;
      const int end = std::min<int>((task + 1) * kSegmentsPerTask, format_.segments());
      for (int segment = task * kSegmentsPerTask; segment < end; ++segment) BoundSegment(segment);
      if (task >= trial_tasks_ || --left_in_trial > 0) return;
      for (int index = 0; index < args_.rows() && !defeated; ++index) {
        RaiseBar(index, trial_segments_);
        Collect(index, trial_segments_);
        defeated = TooManyCandidates();
      }
    });
    return !defeated;
  }

  bool TooManyCandidates() const {
    int64_t count = 0;
    for (const Row& row : rows_) count += std::ssize(row.candidates);
    return count > limit_;
  }

  int EndOf(int segment) const {
    return std::min<int64_t>((segment + 1) * kSegmentTokens, args_.head.tokens);
  }

  void BoundSegment(int segment) {
    const int first = segment * kSegmentTokens;
    const int end = EndOf(segment);
    const TokenNorms* norms = format_.norms(args_.head.screen, bits_);
    float products[kMaxScreenedRows][kSegmentTokens];
    MultiplySegment(format_.codes(args_.head.screen) + int64_t{first} * format_.padded_width(),
                    bits_, hidden_codes_.data(), args_.rows(), format_.padded_width(), products);
    for (int index = 0; index < args_.rows(); ++index) {
      Row& row = rows_[index];
      float* sums = args_.sums(index);
      SegmentBest best;
      int favourite = first;
      for (int token = first; token < end; ++token) {
        const Estimate estimate =
            EstimateSum(products[index][token - first], norms[token], row.factors);
        sums[token] = estimate.upper;
        const float before = best.guess;
        best.Add(estimate, BiasOf(args_, token), row.IsPlain(token));
        favourite = best.guess > before ? token : favourite;
      }
      row.best[segment] = best;
      row.favourites[segment] = {favourite, Candidate::kPlain};
    }
  }

  // Uses the first `segments`. Guesses only choose the tokens here: the bar comes from their dense
  // sums, so it needs no witnesses.
  void RaiseBar(int index, int segments) {
    Row& row = rows_[index];
    const RowParams& params = args_.sample.params[index];
    const size_t k = std::max(ScreenedTopK(params), 1);
    std::vector<int> order(segments);
    std::iota(order.begin(), order.end(), 0);
    const auto guess = [&](int segment) { return row.best[segment].guess; };
    const auto end = order.begin() + std::min(k, order.size());
    std::ranges::partial_sort(order, end, std::ranges::greater(), guess);
    std::vector<Candidate> tokens;
    for (const int segment : std::span(order.begin(), end)) {
      if (guess(segment) > -INFINITY) tokens.push_back(row.favourites[segment]);
    }
    const std::vector<float> sums = DenseSums(index, tokens);
    float best = -INFINITY;
    float kth = tokens.size() == k ? INFINITY : -INFINITY;
    for (size_t i = 0; i < tokens.size(); ++i) {
      const float biased_sum = sums[i] + BiasOf(args_, tokens[i].token);
      best = std::max(best, biased_sum);
      kth = std::min(kth, biased_sum);
    }
    const Bar bar = RowOptions(args_, params).ChooseBar(best, kth);
    if (bar.least > row.bar.least) row.bar = bar;
  }

  // Lists the candidates of the first `segments`. It may stop once they are too many.
  void Collect(int index, int segments) {
    Row& row = rows_[index];
    const RowParams& params = args_.sample.params[index];
    const RowOptions options(args_, params);
    const float* uppers = args_.sums(index);
    row.candidates.clear();
    for (int segment = 0; segment < segments; ++segment) {
      if (std::ssize(row.candidates) > limit_) return;
      if (!row.bar.Passes(options.Value(row.best[segment].upper, row.plain[segment] != 0))) {
        continue;
      }
      for (int token = segment * kSegmentTokens; token < EndOf(segment); ++token) {
        const bool plain = row.IsPlain(token);
        if (!row.bar.Passes(options.Value(uppers[token] + BiasOf(args_, token), plain))) continue;
        row.candidates.push_back({token, plain ? Candidate::kPlain : Candidate::kNotPlain});
      }
    }
    for (int i = 0; i < params.edit_count && options.edit(i).token < EndOf(segments - 1); ++i) {
      const TokenEdit& edit = options.edit(i);
      if (row.bar.Passes(options.EditedValue(uppers[edit.token], edit))) {
        row.candidates.push_back({edit.token, i});
      }
    }
  }

  void Score() {
    std::vector<std::pair<int, std::span<const Candidate>>> tasks;
    for (int index = 0; index < args_.rows(); ++index) {
      for (std::span left(rows_[index].candidates); !left.empty();) {
        const size_t size = std::min<size_t>(left.size(), kCandidatesPerTask);
        tasks.emplace_back(index, left.first(size));
        left = left.subspan(size);
      }
    }
    pool_.ParallelFor(std::ssize(tasks), [&](int64_t task) {
      const auto& [index, candidates] = tasks[task];
      const std::vector<float> sums = DenseSums(index, candidates);
      for (size_t i = 0; i < candidates.size(); ++i) {
        // An edited token may be listed twice, and then another thread may have it too.
        std::atomic_ref(args_.sums(index)[candidates[i].token])
            .store(sums[i], std::memory_order_relaxed);
      }
    });
  }

  // A sum's bits depend only on its two rows, so the GEMM itself scores a copy of the weights.
  std::vector<float> DenseSums(int index, std::span<const Candidate> candidates) const {
    if (candidates.empty()) return {};
    std::vector<uint16_t> weights;
    weights.reserve(candidates.size() * args_.head.width);
    for (const Candidate& candidate : candidates) {
      const uint16_t* from = args_.head.row(candidate.token);
      weights.insert(weights.end(), from, from + args_.head.width);
    }
    std::vector<float> sums(candidates.size());
    GemmArgs gemm = args_.dense();
    gemm.a = args_.hidden_row(index);
    gemm.b = weights.data();
    gemm.c = sums.data();
    gemm.m = gemm.row_capacity = 1;
    gemm.n = gemm.c_stride = std::ssize(candidates);
    ThreadPool this_thread(1);
    GemmOnCpu(gemm, this_thread);
    return sums;
  }

  const ScreenArgs& args_;
  ThreadPool& pool_;
  const Format format_;
  const int bits_;  // Fewer save nothing here. They let tests try a GPU's bounds.
  const int64_t limit_;
  const int trial_tasks_;
  const int trial_segments_;
  std::vector<Row> rows_;
  std::vector<int16_t> hidden_codes_;
};

}  // namespace
}  // namespace screen

// The thresholds come from screen_cpu_bench. With more rows, or a head that fits in cache, the
// GEMM is not short of memory bandwidth, and integers are no quicker to multiply.
bool ScreenPaysOnCpu(const ScreenedHead& head, std::span<const RowParams> rows, int threads) {
  const auto count = std::ssize(rows);
  // One thread judges the trial, which has to be quick beside the GEMM on all of them.
  if (64 * count * threads > head.width) return false;
  // The trial's bar comes from k different segments.
  const auto has_bar = [&](const RowParams& row) {
    return screen::HasMinP(row) || 3 * screen::ScreenedTopK(row) <= head.format().segments();
  };
  return count <= 4 && std::ranges::all_of(rows, has_bar) && head.tokens >= 32000 &&
         head.width >= 512 &&
         screen::LikelyToScreen(head, rows, screen::CandidateLimitOnCpu(head, count));
}

void BuildScreenOnCpu(const BuildScreenArgs& args, ThreadPool& pool) {
  const ScreenedHead& head = args.head;
  const screen::Format format = head.format();
  if (args.first == 0) {
    const screen::Quantiles whole_head = screen::FindQuantiles(head, head.width);
    pool.ParallelFor(head.width, [&](int64_t column) {
      format.columns(head.screen)[column] =
          screen::ChooseColumn(screen::FindQuantiles(head, column), whole_head);
    });
  }
  pool.ParallelFor(args.padded_end() - args.first, [&](int64_t index) {
    const int64_t token = args.first + index;
    int8_t* codes = format.codes(head.screen) + token * format.padded_width();
    screen::Alone team;
    screen::RoundToken(head, token, team, codes);
  });
}

void ScreenOnCpu(const ScreenArgs& args, ThreadPool& pool) {
  if (args.rows() == 0) return;
  screen::Launch launch(args, pool);
  const int64_t served = launch.Run();
  GemmArgs rest = args.dense();
  rest.b = args.head.row(served);
  rest.c = args.sums(0) + served;
  rest.n -= served;
  if (rest.n > 0) GemmOnCpu(rest, pool);
  for (int row = 0; row < args.rows(); ++row) {
    args.reports[row] = {launch.candidates(row), rest.n > 0 ? 1 : 0};
  }
  SampleOnCpu(args.sample, pool);
}

}  // namespace warpline::kernels
