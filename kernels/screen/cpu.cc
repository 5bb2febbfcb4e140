// The CPU keeps a screen's codes row-major.
#include "kernels/screen/cpu.h"

#include <algorithm>
#include <atomic>
#include <functional>
#include <span>
#include <vector>

#include "kernels/gemm/cpu.h"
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

// One call of ScreenOnCpu. Its steps run in order, and return false if the dense path is needed.
class Launch {
 public:
  Launch(const ScreenArgs& args, ThreadPool& pool)
      : args_(args),
        pool_(pool),
        format_(args.head.format()),
        bits_(args.bits == 0 ? kCodeBits : args.bits),
        rows_(args.rows()),
        hidden_codes_(args.rows() * format_.padded_width()) {}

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

  bool FindCandidates() {
    pool_.ParallelFor(DivideUp(format_.segments(), kSegmentsPerTask), [&](int64_t task) {
      const int end = std::min<int>((task + 1) * kSegmentsPerTask, format_.segments());
      for (int segment = task * kSegmentsPerTask; segment < end; ++segment) BoundSegment(segment);
    });
    pool_.ParallelFor(args_.rows(), [&](int64_t index) { Collect(index); });
    int64_t candidates = 0;
    for (const Row& row : rows_) candidates += std::ssize(row.candidates);
    return candidates <= CandidateLimit(args_.head);
  }

  bool Score() {
    std::vector<std::pair<int, std::span<const Candidate>>> tasks;
    for (int index = 0; index < args_.rows(); ++index) {
      for (std::span left(rows_[index].candidates); !left.empty();) {
        const size_t size = std::min<size_t>(left.size(), kCandidatesPerTask);
        tasks.emplace_back(index, left.first(size));
        left = left.subspan(size);
      }
    }
    pool_.ParallelFor(std::ssize(tasks),
                      [&](int64_t task) { ScoreSome(tasks[task].first, tasks[task].second); });
    return std::ranges::all_of(rows_,
                               [](const Row& row) { return row.witnesses >= row.bar.witnesses; });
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
    Bar bar;
    std::vector<Candidate> candidates;
    std::atomic<int> witnesses = 0;
  };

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
      for (int token = first; token < end; ++token) {
        const Estimate estimate =
            EstimateSum(products[index][token - first], norms[token], row.factors);
        sums[token] = estimate.upper;
        best.Add(estimate, BiasOf(args_, token), row.IsPlain(token));
      }
      row.best[segment] = best;
    }
  }

  void Collect(int index) {
    Row& row = rows_[index];
    const RowParams& params = args_.sample.params[index];
    const RowOptions options(args_, params);
    const int k = std::max(ScreenedTopK(params), 1);
    std::vector<float> guesses(std::max(k, format_.segments()), -INFINITY);
    std::ranges::transform(row.best, guesses.begin(), &SegmentBest::guess);
    std::ranges::nth_element(guesses, guesses.begin() + (k - 1), std::greater());
    row.bar = options.ChooseBar(std::ranges::max(guesses), guesses[k - 1]);

    const float* uppers = args_.sums(index);
    for (int segment = 0; segment < format_.segments(); ++segment) {
      if (std::ssize(row.candidates) > CandidateLimit(args_.head)) return;
      if (!row.bar.Passes(options.Value(row.best[segment].upper, row.plain[segment] != 0)))
        continue;
      for (int token = segment * kSegmentTokens; token < EndOf(segment); ++token) {
        const bool plain = row.IsPlain(token);
        if (!row.bar.Passes(options.Value(uppers[token] + BiasOf(args_, token), plain))) continue;
        row.candidates.push_back({token, plain ? Candidate::kPlain : Candidate::kNotPlain});
      }
    }
    for (int i = 0; i < params.edit_count; ++i) {
      const TokenEdit& edit = options.edit(i);
      if (row.bar.Passes(options.EditedValue(uppers[edit.token], edit))) {
        row.candidates.push_back({edit.token, i});
      }
    }
  }

  // A sum's bits depend only on its two rows, so the GEMM itself scores a copy of the weights.
  void ScoreSome(int index, std::span<const Candidate> candidates) {
    std::vector<uint16_t> weights;
    weights.reserve(candidates.size() * args_.head.width);
    for (const Candidate& candidate : candidates) {
      const uint16_t* from = args_.head.row(candidate.token);
      weights.insert(weights.end(), from, from + args_.head.width);
    }
    float sums[kCandidatesPerTask];
    GemmArgs gemm = args_.dense();
    gemm.a = args_.hidden_row(index);
    gemm.b = weights.data();
    gemm.c = sums;
    gemm.m = gemm.row_capacity = 1;
    gemm.n = gemm.c_stride = std::ssize(candidates);
    ThreadPool this_thread(1);
    GemmOnCpu(gemm, this_thread);

    Row& row = rows_[index];
    const RowOptions options(args_, args_.sample.params[index]);
    for (size_t i = 0; i < candidates.size(); ++i) {
      // An edited token may be listed twice, and then another thread may have it too.
      std::atomic_ref(args_.sums(index)[candidates[i].token])
          .store(sums[i], std::memory_order_relaxed);
      if (candidates[i].IsWitness(args_, options, row.bar, sums[i])) ++row.witnesses;
    }
  }

  const ScreenArgs& args_;
  ThreadPool& pool_;
  const Format format_;
  const int bits_;  // Fewer save nothing here. They give the candidates that a GPU would have.
  std::vector<Row> rows_;
  std::vector<int16_t> hidden_codes_;
};

}  // namespace
}  // namespace screen

// The thresholds come from screen_cpu_bench. With more rows, or a head that fits in cache, the
// GEMM is not short of memory bandwidth, and integers are no quicker to multiply.
bool ScreenPaysOnCpu(const ScreenedHead& head, std::span<const RowParams> rows) {
  return rows.size() <= 4 && head.width >= 512 && head.tokens * head.width >= int64_t{16} << 20 &&
         screen::LikelyToScreen(head, rows);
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
  const bool screened = launch.Prepare() && launch.FindCandidates() && launch.Score();
  if (!screened) GemmOnCpu(args.dense(), pool);
  for (int row = 0; row < args.rows(); ++row) {
    args.reports[row] = {launch.candidates(row), screened ? 0 : 1};
  }
}

}  // namespace warpline::kernels
