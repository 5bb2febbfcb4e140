#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include "kernels/cuda/status.h"
#include "kernels/gemm/arithmetic.h"
#include "kernels/head/cuda.h"
#include "kernels/python/native/cuda_kernels.h"
#include "kernels/python/native/cuda_rows.h"
#include "kernels/python/native/device.h"

namespace warpline::library {
namespace {

using kernels::RoundUp;
using kernels::SampleArgs;

static_assert(kernels::CudaScreen::kMaxWorkspaceBytes <= kernels::CudaGemm::kWorkspaceBytes);
static_assert(kernels::CudaSampler::kWorkspaceBytes <= kernels::CudaGemm::kWorkspaceBytes);

// The sampler reads whole, aligned pieces of this size.
constexpr int64_t kPieceBytes = 16;
// Up to this size, copying all the rows is quicker than launching the first and last on their own.
constexpr int64_t kSmallInputBytes = int64_t{16} << 20;

// Appends the elements of an option in host memory to `bytes`, dense and aligned. Returns where.
int64_t Append(const Array& option, std::vector<std::byte>& bytes) {
  const int64_t size = ElementBytes(option.dtype);
  const int64_t start = std::ssize(bytes);
  bytes.resize(start + RoundUp(option.rows * option.columns * size, kPieceBytes));
  const int64_t run = option.column_stride == 1 ? option.columns : 1;
  for (int64_t row = 0; row < option.rows; ++row) {
    for (int64_t column = 0; column < option.columns; column += run) {
      const int64_t from = row * option.row_stride + column * option.column_stride;
      std::memcpy(&bytes[start + (row * option.columns + column) * size],
                  static_cast<const std::byte*>(option.data) + from * size, run * size);
    }
  }
  return start;
}

SampleArgs SomeRows(SampleArgs args, int64_t first, int64_t count) {
  args.input = static_cast<const std::byte*>(args.input) +
               first * args.row_stride * ElementBytes(args.dtype);
  args.rows = count;
  args.params += first;
  args.host_params += first;
  args.results += first;
  args.top += first * args.top_stride;
  return args;
}

// How many rows, 0 or 1 at each end, have pieces that reach outside the input.
std::pair<int64_t, int64_t> OverhangingRows(const SampleArgs& args) {
  const int64_t elements = (args.rows - 1) * args.row_stride + args.vocabulary;
  const auto start = reinterpret_cast<uintptr_t>(args.input);
  const uintptr_t end = start + elements * ElementBytes(args.dtype);
  return {start % kPieceBytes != 0 ? 1 : 0, end % kPieceBytes != 0 ? 1 : 0};
}

// Whether a SameDraw can stand for the call.
bool IsSameDraw(const RowsCall& call) {
  const auto is_shared = [](const Array& option) { return option.on_host && option.rows <= 1; };
  const auto is_readable = [&](const Array& option) {
    return is_shared(option) || (!option.on_host && option.dtype == DType::kI64);
  };
  const NumberOptions& numbers = call.numbers;
  return call.task == kernels::RowTask::kDraw && !call.head && !call.logprobs && !call.list_size &&
         !call.lists.edits() && !call.lists.restricts() && is_shared(numbers.top_k) &&
         std::ranges::all_of(numbers.floats, is_shared) && is_readable(numbers.seed) &&
         is_readable(numbers.row_seeds) && is_readable(numbers.step);
}

kernels::SameDraw::Numbers OnDevice(const Array& option) {
  if (option.on_host) return {};
  return {static_cast<const uint64_t*>(option.data), option.rows == 1 ? 0 : option.row_stride};
}

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(const Place& place)
      : place_(place), stream_(static_cast<cudaStream_t>(place.stream)) {}

  absl::StatusOr<bool> TryShortcut(const HostOptions& options, const RowsCall& call) override {
    if (!IsSameDraw(call)) return false;
    const SampleArgs args = {.kind = call.kind,
                             .dtype = call.input.dtype,
                             .input = call.input.data,
                             .rows = call.input.rows,
                             .vocabulary = static_cast<int32_t>(call.input.columns),
                             .row_stride = call.input.row_stride};
    if (const auto [before, after] = OverhangingRows(args); before + after > 0) return false;
    const NumberOptions& numbers = call.numbers;
    const bool own_seeds = numbers.row_seeds.given();
    const kernels::RowOptions first(options.get(), {call.kind, 1, args.vocabulary});
    const kernels::SameDraw same = {.params = first.params(0),
                                    .keys_by_row = !own_seeds,
                                    .seeds = OnDevice(own_seeds ? numbers.row_seeds : numbers.seed),
                                    .steps = OnDevice(numbers.step),
                                    .tokens = call.outputs.tokens,
                                    .statuses = call.outputs.status};
    WARPLINE_ASSIGN_OR_RETURN(sampler_, SamplerOn(place_.ordinal));
    WARPLINE_RETURN_IF_ERROR(sampler_->Draw(args, same, SamplerWorkspace(), stream_));
    return true;
  }

  absl::Status TakeOptions(const HostOptions& options, RowsCall& call) override {
    WARPLINE_ASSIGN_OR_RETURN(sampler_, SamplerOn(place_.ordinal));
    WARPLINE_ASSIGN_OR_RETURN(row_kernels_, RowKernelsOn(place_.ordinal));
    // The device makes the edits and masks, so the host need not sort their lists.
    kernels::SamplingOptions numbers = options.get();
    numbers.allowed_ids.clear();
    numbers.logit_bias.clear();
    numbers.prompt_tokens.clear();
    numbers.output_tokens.clear();
    options_.emplace(numbers, call.shape());
    // One number for all rows reaches the device inside the first row's parameters. Finish needs
    // the scored tokens themselves.
    call.numbers.ForEach([&](Array& option) {
      if (option.on_host && option.rows == 1 && &option != &call.numbers.tokens) option = {};
    });
    padded_rows_ = call.head.has_value();
    return UploadOptions(call);
  }

  absl::Status Prepare(const RowsCall& call, const Launch& launch) override {
    params_.resize(launch.rows);
    for (int32_t i = 0; i < launch.rows; ++i) {
      params_[i] = options_->params(launch.first + i);
      launch.SetOffsets(i, params_[i]);
      params_[i].edit_count = launch.edit_places;
    }
    return row_kernels_->Prepare(call, options_->params(0), launch, stream_);
  }

  std::span<const kernels::RowParams> host_params() const override { return params_; }

  absl::Status Finish(const RowsCall& call, const Launch& launch) override {
    return row_kernels_->Finish(call, launch, stream_);
  }

  absl::Status Sample(const SampleArgs& args) override {
    const int64_t row_bytes = args.vocabulary * ElementBytes(args.dtype);
    const auto [before, after] = OverhangingRows(args);
    if (padded_rows_ || before + after == 0) return RunSampler(args);
    if (args.rows * row_bytes <= kSmallInputBytes) return SampleCopy(args);
    WARPLINE_RETURN_IF_ERROR(SampleCopy(SomeRows(args, 0, before)));
    WARPLINE_RETURN_IF_ERROR(SampleCopy(SomeRows(args, args.rows - after, after)));
    return RunSampler(SomeRows(args, before, args.rows - before - after));
  }

  absl::Status Gemm(const kernels::GemmArgs& args) override {
    WARPLINE_ASSIGN_OR_RETURN(const auto gemm, GemmOn(place_.ordinal));
    return gemm->Run(args, gemm->WantsWorkspace(args) ? Workspace() : nullptr, stream_);
  }

  absl::Status Logits(const kernels::LogitsArgs& args) override {
    return kernels::LaunchLogits(args, stream_);
  }

  bool ScreenPays(const kernels::ScreenedHead& head,
                  std::span<const kernels::RowParams> rows) const override {
    return kernels::CudaScreen::Pays(head, rows);
  }

  absl::Status BuildScreen(const kernels::BuildScreenArgs& args) override {
    WARPLINE_ASSIGN_OR_RETURN(const auto screen, ScreenOn(place_.ordinal));
    return screen->Build(args, stream_);
  }

  absl::Status Screen(const kernels::ScreenArgs& args) override {
    WARPLINE_ASSIGN_OR_RETURN(const auto screen, ScreenOn(place_.ordinal));
    return screen->Run(args, Workspace(), stream_);
  }

 private:
  std::byte* Workspace() {
    if (workspace_ == nullptr) workspace_ = place_.allocate(kernels::CudaGemm::kWorkspaceBytes);
    return workspace_;
  }

  std::byte* SamplerWorkspace() { return sampler_->needs_workspace() ? Workspace() : nullptr; }

  absl::Status RunSampler(const SampleArgs& args) {
    return sampler_->Run(args, SamplerWorkspace(), stream_);
  }

  absl::Status UploadOptions(RowsCall& call) {
    std::vector<std::byte> bytes;
    std::vector<std::pair<Array*, int64_t>> offsets;
    const auto append = [&](Array& option) {
      if (option.given() && option.on_host) offsets.emplace_back(&option, Append(option, bytes));
    };
    call.numbers.ForEach(append);
    call.lists.ForEach(append);
    if (bytes.empty()) return absl::OkStatus();
    std::byte* const copy = place_.allocate(std::ssize(bytes));
    for (const auto& [option, offset] : offsets) {
      *option = {copy + offset, option->rows, option->columns, option->columns, 1,
                 option->dtype, false};
    }
    return row_kernels_->Upload(bytes, copy, stream_);
  }

  // Samples from a copy of the rows, in which each is padded to whole pieces.
  absl::Status SampleCopy(SampleArgs args) {
    if (args.rows == 0) return absl::OkStatus();
    const int64_t size = ElementBytes(args.dtype);
    const int64_t row_bytes = args.vocabulary * size;
    const int64_t pitch = RoundUp(row_bytes, kPieceBytes);
    std::byte* const copy = place_.allocate(args.rows * pitch);
    WARPLINE_RETURN_IF_CUDA_ERROR(cudaMemcpy2DAsync(
        copy, pitch, args.input, args.rows == 1 ? row_bytes : args.row_stride * size, row_bytes,
        args.rows, cudaMemcpyDeviceToDevice, stream_));
    args.input = copy;
    args.row_stride = pitch / size;
    return RunSampler(args);
  }

  const Place& place_;
  cudaStream_t stream_;
  std::byte* workspace_ = nullptr;
  std::shared_ptr<kernels::CudaSampler> sampler_;
  std::shared_ptr<RowKernels> row_kernels_;
  std::optional<kernels::RowOptions> options_;
  std::vector<kernels::RowParams> params_;
  bool padded_rows_ = false;  // Whether the sampler's rows are a head's sums in our own scratch.
};

}  // namespace

absl::Status WithDevice(const Place& place, absl::FunctionRef<absl::Status(Device&)> body) {
  // The package has made this PyTorch's current device, but a new thread may have no context yet.
  WARPLINE_RETURN_IF_CUDA_ERROR(cudaSetDevice(place.ordinal));
  CudaDevice device(place);
  return body(device);
}

}  // namespace warpline::library
