#include "kernels/sampling/cpu.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <span>
#include <vector>

#include "kernels/sampling/cpu_passes.h"
#include "kernels/sampling/draw.h"

namespace warpline::kernels {
namespace sampling {
namespace {

// Enough work to pay for handing a task to another thread.
constexpr int64_t kTokensPerTask = 1 << 16;

// Values as Draw wants them.
class WeighedValues {
 public:
  WeighedValues(std::span<const float> values, const Weigher& weigher)
      : values_(values), weigher_(weigher), masses_((values.size() + kCpuBlock - 1) / kCpuBlock) {}

  uint64_t Weigh(Key cut) {
    cut_ = cut;
    WeighBlocks(values_, weigher_, cut, masses_.data());
    return std::reduce(masses_.begin(), masses_.end());
  }

  Located Locate(uint64_t mass) const {
    int32_t block = 0;
    while (mass >= masses_[block]) mass -= masses_[block++];
    for (int32_t i = block * kCpuBlock;; ++i) {
      const Key key = MakeKey(values_[i], i);
      const uint64_t weight = key >= cut_ ? weigher_.Weight(values_[i]) : 0;
      if (mass < weight) return {key, weight};
      mass -= weight;
    }
  }

 private:
  std::span<const float> values_;
  Weigher weigher_;
  std::vector<uint64_t> masses_;
  Key cut_ = 0;
};

// A value that at least k tokens exceed, and usually not many more; or -inf.
float BarForFirst(std::span<const float> values, size_t k) {
  const size_t count = (2 * k / kCpuBlock + 1) * kCpuBlock;
  if (4 * count > values.size()) return -INFINITY;
  std::vector<float> groups(count);
  FindGroupMaxima(values, groups);
  std::ranges::nth_element(groups, groups.begin() + (k - 1), std::greater());
  return std::nextafter(groups[k - 1], -INFINITY);
}

// The first k keys of those whose value exceeds `bar`, in order of position.
std::vector<Key> FirstKeys(std::span<const float> values, float bar, size_t k) {
  bar = std::max(bar, BarForFirst(values, k));
  std::vector<Key> keys(std::min(3 * k, values.size()) + kCpuBlock);
  std::vector<Key> ranked;
  size_t count = 0;
  for (int32_t position = 0; position < std::ssize(values);) {
    count += CollectAbove(values, bar, position, std::span(keys).subspan(count));
    if (count <= k) continue;
    ranked.assign(keys.begin(), keys.begin() + count);
    std::nth_element(ranked.begin(), ranked.begin() + (k - 1), ranked.end(), std::greater());
    const Key cut = ranked[k - 1];
    count = 0;
    for (size_t i = 0; i < ranked.size(); ++i) {
      keys[count] = keys[i];
      count += keys[i] >= cut ? 1 : 0;
    }
    // A later token that ties with the cut ranks after it.
    bar = ValueOf(cut);
  }
  keys.resize(count);
  return keys;
}

int32_t DrawToken(std::span<const float> values, InputKind kind, float max, const RowParams& row) {
  const Weigher weigher(kind, max, row.temperature, row.min_p);
  const Key floor = Floor(kind, row.temperature, row.min_p).Under(max);
  const auto draw = [&](std::span<const float> from) {
    WeighedValues weighed(from, weigher);
    return PositionOf(Draw(weighed, floor, row, FirstWord(row)));
  };
  const int32_t k = EffectiveTopK(row);
  if (k == 0) return draw(values);
  const std::vector<Key> keys = FirstKeys(values, ValueOf(floor - 1), k);
  std::vector<float> kept(keys.size());
  std::ranges::transform(keys, kept.begin(), ValueOf);
  return PositionOf(keys[draw(kept)]);
}

void ApplyEdits(const SampleArgs& args, const RowParams& row, std::span<float> logits) {
  if (row.first_mask_word >= 0) {
    const uint32_t* mask = args.masks + row.first_mask_word;
    for (size_t i = 0; i < logits.size(); ++i) {
      const float choices[] = {Ban(logits[i]), logits[i]};
      logits[i] = choices[mask[i / 32] >> i % 32 & 1];
    }
  }
  for (int32_t i = 0; i < row.edit_count; ++i) {
    const TokenEdit& edit = args.edits[row.first_edit + i];
    logits[edit.token] = EditLogit(logits[edit.token], edit, row);
  }
}

void WriteLogprobs(const SampleArgs& args, int64_t index, std::span<const float> values,
                   float max) {
  const Weigher weigher(args.kind, max);
  const uint64_t mass = WeighedValues(values, weigher).Weigh(Floor(args.kind).Under(max));
  RowResult& result = args.results[index];
  result.logprob = weigher.Logprob(values[result.token], mass);
  const int32_t wanted = args.params[index].top_logprobs;
  if (wanted == 0) return;
  std::vector<Key> keys = FirstKeys(values, Massless(args.kind), wanted);
  std::ranges::sort(keys, std::greater());
  TokenLogprob* top = args.top + index * args.top_stride;
  std::fill_n(top, wanted, TokenLogprob{-1, -INFINITY});
  for (const Key key : keys) {
    *top++ = {static_cast<int32_t>(PositionOf(key)), weigher.Logprob(ValueOf(key), mass)};
  }
}

void SampleRow(const SampleArgs& args, int64_t index) {
  const RowParams& row = args.params[index];
  const int64_t offset = index * args.row_stride;
  std::vector<float> widened;
  std::span<const float> input;
  if (args.dtype == DType::kF32) {
    input = {static_cast<const float*>(args.input) + offset, static_cast<size_t>(args.vocabulary)};
  } else {
    widened.resize(args.vocabulary);
    Widen(args.dtype, static_cast<const uint16_t*>(args.input) + offset, widened);
    input = widened;
  }

  std::vector<float> edited;
  std::span<const float> values = input;
  if (HasEdits(row)) {
    edited.assign(input.begin(), input.end());
    ApplyEdits(args, row, edited);
    values = edited;
  }

  const auto [min, max] = FindExtremes(values);
  RowResult& result = args.results[index];
  result.token = -1;
  result.status = Judge(args.kind, min, max);
  if (result.status != RowStatus::kOk) return;
  result.token = DrawToken(values, args.kind, max, row);
  if (row.top_logprobs >= 0) {
    WriteLogprobs(args, index, input, HasEdits(row) ? FindExtremes(input).max : max);
  }
}

}  // namespace
}  // namespace sampling

void SampleOnCpu(const SampleArgs& args, ThreadPool& pool) {
  const int64_t per_task = std::max<int64_t>(1, sampling::kTokensPerTask / args.vocabulary);
  pool.ParallelFor((args.rows + per_task - 1) / per_task, [&](int64_t task) {
    const int64_t end = std::min((task + 1) * per_task, args.rows);
    for (int64_t row = task * per_task; row < end; ++row) sampling::SampleRow(args, row);
  });
}

}  // namespace warpline::kernels
