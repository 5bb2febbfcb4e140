#include "kernels/sampling/cuda_launch.h"

#include <algorithm>
#include <array>
#include <cstddef>

#include "absl/strings/str_cat.h"
#include "kernels/cuda/status.h"
#include "kernels/sampling/cuda_kernels.h"

namespace warpline::kernels::sampling {
namespace {

Skill SkillFor(const Needs& needs, const Plan& plan) {
  if (needs.more_than_raw) return Skill::kReportAny;
  if (needs.reports) return Skill::kReportRaw;
  return plan.spread ? Skill::kDrawSpread : Skill::kDraw;
}

Call SomeRows(Call call, int64_t first, int64_t count) {
  SampleArgs& args = call.args;
  args.input = static_cast<const std::byte*>(args.input) +
               first * args.row_stride * ElementBytes(args.dtype);
  args.rows = count;
  if (args.params != nullptr) {
    args.params += first;
    args.host_params += first;
    args.results += first;
    args.top += first * args.top_stride;
    return call;
  }
  SameDraw& same = call.same;
  if (same.keys_by_row) same.params.row_key += first;
  for (SameDraw::Numbers* numbers : {&same.seeds, &same.steps}) {
    if (numbers->data != nullptr) numbers->data += first * numbers->stride;
  }
  same.tokens += first;
  same.statuses += first;
  return call;
}

// Queues one leg.
absl::Status Queue(const Call& call, const Needs& needs, const Plan& plan, const Limits& limits,
                   Launch launch) {
  const SampleArgs& args = call.args;
  const Leg leg = launch.relay.leg;
  const unsigned blocks = leg == Leg::kFinish ? 1 : plan.blocks_per_row;
  launch.layout = LayoutOf(args.vocabulary, needs, plan, leg);
  launch.same = call.same;
  if (needs.editor && !launch.second && leg != Leg::kFinish) {
    for (const RowParams& row : HostRows(args)) {
      launch.masks.Include(args.masks, row.first_mask_word, (args.vocabulary + 31) / 32);
      launch.edits.Include(args.edits, row.first_edit, row.edit_count);
    }
    launch.masks.ShareAmong(args.rows * blocks);
    launch.edits.ShareAmong(args.rows * blocks);
  }
  std::array<cudaLaunchAttribute, 3> attributes = {};
  cudaLaunchConfig_t config = {
      .gridDim = limits.has_clusters() ? dim3(args.rows * blocks) : dim3(args.rows, blocks),
      .blockDim = dim3(kThreads),
      .dynamicSmemBytes = static_cast<size_t>(launch.layout.shared_bytes()),
      .stream = call.stream,
      .attrs = attributes.data()};
  const auto add = [&](cudaLaunchAttributeID id) -> cudaLaunchAttributeValue& {
    attributes[config.numAttrs].id = id;
    return attributes[config.numAttrs++].val;
  };
  // Code with clusters also has AwaitEarlierKernel, so it may start early.
  if (limits.has_clusters()) {
    add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed =
        1;
  }
  if (limits.has_clusters() && blocks > 1) {
    add(cudaLaunchAttributeClusterDimension).clusterDim = {blocks, 1, 1};
    add(cudaLaunchAttributeClusterSchedulingPolicyPreference).clusterSchedulingPolicyPreference =
        cudaClusterSchedulingPolicyLoadBalancing;
  }
  const RowKernel kernel = KernelFor(args.dtype, needs.editor, SkillFor(needs, plan));
  std::array<void*, 2> arguments = {const_cast<SampleArgs*>(&args), &launch};
  WARPLINE_RETURN_IF_CUDA_ERROR(
      cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), arguments.data()));
  return absl::OkStatus();
}

// Queues the first or the second launch, for as many rows at a time as the workspace holds.
absl::Status QueueRows(const Call& call, const Needs& needs, const Plan& plan, const Limits& limits,
                       bool second) {
  Launch launch = {.second = second, .defers_raw = plan.defers_raw};
  const bool has_scouts = !limits.has_clusters() && plan.blocks_per_row > 1;
  if (!has_scouts && !plan.arrays_in_workspace) return Queue(call, needs, plan, limits, launch);
  if (call.workspace == nullptr) {
    return absl::InvalidArgumentError("the sampler needs a workspace on this GPU");
  }
  const Layout whole = LayoutOf(call.args.vocabulary, needs, plan, Leg::kFinish);
  Relay& relay = launch.relay;
  relay.scouts = plan.blocks_per_row;
  relay.workspace = static_cast<char*>(call.workspace);
  relay.arrays = has_scouts ? kHandoverStart + whole.handover_bytes() : 0;
  relay.row_bytes = relay.arrays + whole.end - whole.shared_bytes();
  const int64_t most = CudaSampler::kWorkspaceBytes / relay.row_bytes;
  for (int64_t first = 0; first < call.args.rows; first += most) {
    const Call some = SomeRows(call, first, std::min(most, call.args.rows - first));
    if (has_scouts) {
      relay.leg = Leg::kScout;
      WARPLINE_RETURN_IF_ERROR(Queue(some, needs, plan, limits, launch));
      relay.leg = Leg::kFinish;
    }
    WARPLINE_RETURN_IF_ERROR(Queue(some, needs, plan, limits, launch));
  }
  return absl::OkStatus();
}

// Raises one kernel's limits, and lowers `limits` to them. A block can have `block_bytes` in all.
absl::Status Prepare(const void* kernel, int block_bytes, Limits& limits) {
  cudaFuncAttributes attributes;
  WARPLINE_RETURN_IF_CUDA_ERROR(cudaFuncGetAttributes(&attributes, kernel));
  limits.shared_bytes =
      std::min<int>(limits.shared_bytes, block_bytes - attributes.sharedSizeBytes);
  WARPLINE_RETURN_IF_CUDA_ERROR(cudaFuncSetAttribute(
      kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limits.shared_bytes));
  // A GPU that has clusters may still be running code that was compiled for one without.
  if (attributes.ptxVersion < 90) {
    limits.cluster_blocks = 1;
    return absl::OkStatus();
  }
  WARPLINE_RETURN_IF_CUDA_ERROR(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  const cudaLaunchConfig_t largest = {.gridDim = dim3(kMaxClusterBlocks),
                                      .blockDim = dim3(kThreads),
                                      .dynamicSmemBytes = static_cast<size_t>(limits.shared_bytes)};
  int blocks = 0;
  WARPLINE_RETURN_IF_CUDA_ERROR(cudaOccupancyMaxPotentialClusterSize(&blocks, kernel, &largest));
  if (blocks < kLeastClusterBlocks) {
    return absl::FailedPreconditionError(
        absl::StrCat("the sampler needs clusters of ", kLeastClusterBlocks,
                     " blocks; this GPU, or this slice of one, has ", blocks));
  }
  if (blocks < kMaxClusterBlocks) limits.cluster_blocks = kLeastClusterBlocks;
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Limits> PrepareKernels() {
  int device = 0;
  int block_bytes = 0;
  Limits limits = {.cluster_blocks = kMaxClusterBlocks};
  WARPLINE_RETURN_IF_CUDA_ERROR(cudaGetDevice(&device));
  WARPLINE_RETURN_IF_CUDA_ERROR(
      cudaDeviceGetAttribute(&limits.multiprocessors, cudaDevAttrMultiProcessorCount, device));
  WARPLINE_RETURN_IF_CUDA_ERROR(
      cudaDeviceGetAttribute(&block_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  limits.shared_bytes = block_bytes;
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
    for (const bool editor : {false, true}) {
      for (const Skill skill :
           {Skill::kDraw, Skill::kDrawSpread, Skill::kReportRaw, Skill::kReportAny}) {
        const auto* kernel = reinterpret_cast<const void*>(KernelFor(dtype, editor, skill));
        WARPLINE_RETURN_IF_ERROR(Prepare(kernel, block_bytes, limits));
      }
    }
  }
  if (limits.shared_bytes < kLeastSharedBytes) {
    return absl::FailedPreconditionError(
        absl::StrCat("the sampler needs ", kLeastSharedBytes + block_bytes - limits.shared_bytes,
                     " bytes of shared memory in a block; this GPU has ", block_bytes));
  }
  return limits;
}

absl::Status LaunchRows(const Call& call, const Needs& needs, const Plan& wish,
                        const Limits& limits) {
  const Plan plan = FitPlan(wish, call.args.vocabulary, needs, limits);
  const Needs first = plan.defers_raw ? NeedsOf(call.args, /*defers_raw=*/true) : needs;
  WARPLINE_RETURN_IF_ERROR(QueueRows(call, first, plan, limits, /*second=*/false));
  if (!first.second_launch) return absl::OkStatus();
  return QueueRows(call, NeedsOfSecondLaunch(call.args), plan, limits, /*second=*/true);
}

}  // namespace warpline::kernels::sampling
