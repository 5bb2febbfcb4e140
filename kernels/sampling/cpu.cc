#include "kernels/sampling/cpu.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <span>
#include <vector>

#include "kernels/head/cpu.h"
#include "kernels/sampling/cpu_passes.h"
#include "kernels/sampling/draw.h"
#include "kernels/sampling/report.h"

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

// The same keys, best first.
std::vector<Key> RankedKeys(std::span<const float> values, float bar, size_t k) {
  if (k == 0) return {};
  std::vector<Key> keys = FirstKeys(values, bar, k);
  std::ranges::sort(keys, std::greater());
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

// The cut that keeps exactly the tokens that pass top-k and top-p.
Key CutAtFilters(std::span<const float> values, InputKind kind, const Weigher& weigher,
                 const RowParams& row) {
  Key cut = Floor(kind, row.temperature, row.min_p).Under(weigher.max);
  const float bar = ValueOf(cut - 1);
  if (const int32_t k = EffectiveTopK(row); k > 0)
    cut = std::ranges::min(FirstKeys(values, bar, k));
  if (row.top_p >= 1) return cut;
  const uint64_t limit = NucleusLimit(row.top_p, WeighedValues(values, weigher).Weigh(cut));
  // Most nuclei are small, so a few tokens are ranked before many are.
  for (size_t ranked = 256;; ranked *= 16) {
    uint64_t mass = 0;
    for (const Key key : RankedKeys(values, bar, ranked)) {
      mass += weigher.Weight(ValueOf(key));
      if (mass >= limit) return key;
    }
  }
}

// The first `count` keys that have weight, best first. The row has at least so many from `cut` up.
std::vector<Key> RankedKeysWithWeight(std::span<const float> values, const Weigher& weigher,
                                      Key cut, size_t count) {
  // By rounding, a token at the edge of min-p can lose its weight while a later one keeps its own.
  for (size_t ranked = count;; ranked *= 2) {
    std::vector<Key> keys = RankedKeys(values, ValueOf(CutAt(ValueOf(cut)) - 1), ranked);
    std::erase_if(keys, [&](Key key) { return weigher.Weight(ValueOf(key)) == 0; });
    if (keys.size() < count) continue;
    keys.resize(count);
    return keys;
  }
}

// Fills `size` places from `keys`, with the number that `report` gives for each key's value.
template <typename Report>
void WriteList(std::span<const Key> keys, Report report, TokenLogprob* list, int32_t size) {
  for (int32_t i = 0; i < size; ++i) {
    list[i] = i >= std::ssize(keys) ? kEmptyPlace
                                    : TokenLogprob{static_cast<int32_t>(PositionOf(keys[i])),
                                                   report(ValueOf(keys[i]))};
  }
}

void ReportRaw(const SampleArgs& args, int64_t index, std::span<const float> values, float max) {
  const Weigher weigher(args.kind, max);
  const Distribution distribution(weigher,
                                  args.kind == InputKind::kLogits
                                      ? SumSpans(values, weigher)
                                      : SumTokens(values, weigher, Floor(args.kind).Under(max)));
  const auto logprob = [&](float value) { return distribution.Logprob(value); };
  RowResult& result = args.results[index];
  result.logprob = logprob(values[result.token]);
  result.entropy = distribution.Entropy();
  const int32_t size = std::max(args.params[index].top_logprobs, 0);
  WriteList(RankedKeys(values, Massless(args.kind), size), logprob,
            args.top + index * args.top_stride, size);
}

void ReportProcessed(const SampleArgs& args, int64_t index, std::span<const float> values,
                     float max) {
  const RowParams& row = args.params[index];
  const Weigher weigher(args.kind, max, row.temperature, row.min_p);
  const Key cut = CutAtFilters(values, args.kind, weigher, row);
  const Totals totals = SumTokens(values, weigher, cut);
  const Distribution distribution(weigher, totals);
  const auto logprob = [&](float value) { return distribution.Logprob(value); };
  const int32_t top_size = WantsLogprobs(row, LogprobsMode::kProcessed) ? row.top_logprobs : 0;
  const int32_t listed = std::clamp(std::max(top_size, row.list_size), 0, totals.count);
  const std::vector<Key> keys = RankedKeysWithWeight(values, weigher, cut, listed);
  RowResult& result = args.results[index];
  if (WantsLogprobs(row, LogprobsMode::kProcessed)) {
    const float value = values[result.token];
    const bool kept = IsKept(weigher, cut, MakeKey(value, result.token));
    result.logprob = kept ? logprob(value) : -INFINITY;
    result.entropy = distribution.Entropy();
    WriteList(keys, logprob, args.top + index * args.top_stride, top_size);
  }
  if (WantsKeptSet(row)) {
    result.kept_count = totals.count;
    WriteList(keys, logprob, args.lists + row.first_listed, row.list_size);
  }
}

// The row as f32, after the head. It lies in `room` unless the input is that already.
std::span<const float> ReadRow(const SampleArgs& args, int64_t index, std::vector<float>& room) {
  const int64_t offset = index * args.row_stride;
  if (args.dtype != DType::kF32) {
    room.resize(args.vocabulary);
    Widen(args.dtype, static_cast<const uint16_t*>(args.input) + offset, room);
    return room;
  }
  const std::span input(static_cast<const float*>(args.input) + offset, args.vocabulary);
  if (!args.head.changes_sums()) return input;
  room.resize(args.vocabulary);
  ApplyHead(args.head, 0, input, room.data());
  return room;
}

void ServeRow(const SampleArgs& args, int64_t index) {
  const RowParams& row = args.params[index];
  std::vector<float> converted;
  const std::span<const float> input = ReadRow(args, index, converted);
  std::vector<float> edited;
  std::span<const float> values = input;
  if (UsesEdits(row)) {
    edited.assign(input.begin(), input.end());
    ApplyEdits(args, row, edited);
    values = edited;
  }

  const auto [min, max] = FindExtremes(values);
  RowResult& result = args.results[index];
  result.token = -1;
  result.status = StatusFor(row, Judge(args.kind, min, max));
  if (result.status != RowStatus::kOk) return;
  if (row.task == RowTask::kTop) {
    WriteList(RankedKeys(values, -INFINITY, row.list_size), std::identity(),
              args.lists + row.first_listed, row.list_size);
    return;
  }
  result.token = row.task == RowTask::kDraw ? DrawToken(values, args.kind, max, row) : row.token;
  if (NeedsKeptSet(row)) ReportProcessed(args, index, values, max);
  if (WantsLogprobs(row, LogprobsMode::kRaw)) {
    ReportRaw(args, index, input, UsesEdits(row) ? FindExtremes(input).max : max);
  }
}

}  // namespace
}  // namespace sampling

void SampleOnCpu(const SampleArgs& args, ThreadPool& pool) {
  const int64_t per_task = std::max<int64_t>(1, sampling::kTokensPerTask / args.vocabulary);
  pool.ParallelFor((args.rows + per_task - 1) / per_task, [&](int64_t task) {
    const int64_t end = std::min((task + 1) * per_task, args.rows);
    for (int64_t row = task * per_task; row < end; ++row) sampling::ServeRow(args, row);
  });
}

}  // namespace warpline::kernels
