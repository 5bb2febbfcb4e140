#include "kernels/sampling/cuda_plan.h"

#include <algorithm>

#include "kernels/sampling/report.h"

namespace warpline::kernels::sampling {
namespace {

// What the rows of a launch do after the first pass.
struct Work {
  int64_t largest_k = 0;    // The most first tokens that some row gathers.
  bool whole_rows = false;  // Whether some row is read again in full.
};

Work WorkOf(const SampleArgs& args) {
  Work work;
  for (const RowParams& row : HostRows(args)) {
    const int32_t k = row.task == RowTask::kTop ? row.list_size : EffectiveTopK(row);
    const bool has_candidates = k > 0 && k < kMaxCandidates;
    const bool filters = row.task == RowTask::kDraw || NeedsKeptSet(row);
    work.whole_rows |= (filters && !has_candidates) ||
                       (args.kind == InputKind::kProbs && WantsLogprobs(row, LogprobsMode::kRaw));
    work.largest_k = std::max<int64_t>({work.largest_k, has_candidates ? k : 0, row.list_size});
  }
  return work;
}

// The thresholds here and in Scouts come from timing every number of blocks on an H200.
int ClusterBlocks(const SampleArgs& args, const Needs& needs, const Work& work,
                  const Limits& limits) {
  // The more of a row is read again, the fewer rows may be under way if it is to stay in cache.
  const bool large_k = work.largest_k > (args.rows > limits.multiprocessors ? 128 : 1024);
  const bool plain = !needs.editor && !needs.reports;
  int most_tiles = work.whole_rows || large_k ? 64 : kMaxTilesPerBlock;
  if (work.whole_rows && plain) most_tiles = 32;
  const int tiles = (args.vocabulary + kTile - 1) / kTile;
  const auto should_double = [&](int blocks) {
    if (2 * blocks > limits.cluster_blocks || tiles < 8 * blocks) return false;
    // Fill the GPU, and twice over while blocks have much to do.
    const int fills = blocks <= (work.whole_rows && plain ? 4 : 2) ? 2 : 1;
    return tiles > blocks * most_tiles || 2 * blocks * args.rows <= fills * limits.multiprocessors;
  };
  int blocks = 1;
  while (should_double(blocks)) blocks *= 2;
  return blocks;
}

// Fills the GPU twice over. 1 if a relay would not repay its second launch.
int Scouts(const SampleArgs& args, const Limits& limits) {
  const int tiles = (args.vocabulary + kTile - 1) / kTile;
  int scouts = 1;
  while (scouts < kMaxScouts && tiles >= 8 * scouts &&
         scouts * args.rows <= limits.multiprocessors) {
    scouts *= 2;
  }
  const bool two_pay = tiles >= 32 && 4 * args.rows <= 3 * limits.multiprocessors;
  return scouts > 2 || two_pay ? scouts : 1;
}

}  // namespace

Needs NeedsOf(const SampleArgs& args, bool defers_raw) {
  Needs needs = {.editor = args.head.changes_sums()};
  for (const RowParams& row : HostRows(args)) {
    const bool second_launch = NeedsSecondLaunch(row, defers_raw);
    needs.editor |= UsesEdits(row);
    needs.edits |= row.edit_count > 0;
    needs.reports |= row.task != RowTask::kDraw || NeedsKeptSet(row) ||
                     (row.top_logprobs >= 0 && !second_launch);
    needs.more_than_raw |= row.task == RowTask::kTop || NeedsKeptSet(row);
    needs.second_launch |= second_launch;
  }
  needs.more_than_raw |=
      needs.reports && (args.kind == InputKind::kProbs || needs.second_launch || defers_raw);
  needs.spans = needs.reports && !defers_raw;
  return needs;
}

Needs NeedsOfSecondLaunch(const SampleArgs& args) {
  return {.editor = args.head.changes_sums(),
          .reports = true,
          .more_than_raw = args.kind == InputKind::kProbs,
          .spans = true};
}

Layout LayoutOf(int vocabulary, const Needs& needs, const Plan& plan, Leg leg) {
  const int tiles = MaxTiles(vocabulary);
  const int blocks = leg == Leg::kFinish ? 1 : plan.blocks_per_row;
  const int segments = (tiles + blocks - 1) / blocks * (kTile / kSegment);
  Layout layout = {};
  if (leg != Leg::kScout) {
    layout.candidates = plan.candidates;
    layout.inbox_words = std::max(kGroups + kMaxClusterBlocks, tiles + kMostPooled + 7);
    layout.in_workspace = plan.arrays_in_workspace;
  }
  layout.inboxes = layout.candidates * sizeof(Key);
  layout.remembered = layout.inboxes + 2 * sizeof(uint64_t) * layout.inbox_words;
  layout.spans = layout.remembered + (needs.edits ? kRememberedEdits * sizeof(float) : 0);
  layout.maxima = layout.spans + (needs.spans ? tiles * sizeof(SpanMessage) : 0);
  layout.edits = layout.maxima + segments * sizeof(float);
  layout.live = layout.edits + (needs.edits ? segments * sizeof(SegmentEdits) : 0);
  layout.end = layout.live + segments * sizeof(uint16_t);
  return layout;
}

Plan ChoosePlan(const SampleArgs& args, const Needs& needs, const Limits& limits) {
  const Work work = WorkOf(args);
  Plan plan;
  plan.candidates = std::clamp<int64_t>(4 * work.largest_k, 2048, kMaxCandidates);
  plan.blocks_per_row =
      limits.has_clusters() ? ClusterBlocks(args, needs, work, limits) : Scouts(args, limits);
  // Spreading reads all of a row again. That pays if most of it holds candidates anyway, or if
  // the GPU has time to spare.
  const int sparsest = args.rows > limits.multiprocessors ? 27 : 32;
  const bool has_time = limits.has_clusters() && work.largest_k > 2000 && args.rows <= 8;
  plan.spread = work.largest_k > kLargestKForWholeGroups &&
                (sparsest * work.largest_k > args.vocabulary || has_time);
  return plan;
}

Plan FitPlan(Plan plan, int vocabulary, const Needs& needs, const Limits& limits) {
  // The second launch has spans but no edits, and may be the larger.
  Needs largest = needs;
  largest.spans |= needs.second_launch;
  const auto excess = [&](Leg leg) {
    return LayoutOf(vocabulary, largest, plan, leg).shared_bytes() - limits.shared_bytes;
  };
  const int tiles = MaxTiles(vocabulary);
  if (!limits.has_clusters()) {
    plan.arrays_in_workspace |= excess(Leg::kFinish) > 0;
    while (plan.blocks_per_row > 1 && excess(Leg::kScout) > 0) plan.blocks_per_row *= 2;
    return plan;
  }
  plan.arrays_in_workspace = false;
  plan.blocks_per_row = std::min(plan.blocks_per_row, limits.cluster_blocks);
  while (2 * plan.blocks_per_row <= limits.cluster_blocks &&
         (tiles > plan.blocks_per_row * kMaxTilesPerBlock || excess(Leg::kWhole) > 0)) {
    plan.blocks_per_row *= 2;
  }
  const auto room = [&] {
    return plan.candidates - (std::max(excess(Leg::kWhole), 0) + 31) / 32 * 4;
  };
  if (room() < std::min(plan.candidates, kMaxListSize + 4)) {
    // Then neither launch has both spans and edits, and edits take the more room.
    plan.defers_raw = true;
    largest.spans = false;
  }
  plan.candidates = room();
  return plan;
}

}  // namespace warpline::kernels::sampling
