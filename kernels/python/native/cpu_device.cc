#include <optional>

#include "kernels/gemm/cpu.h"
#include "kernels/head/cpu.h"
#include "kernels/python/native/device.h"
#include "kernels/sampling/cpu.h"
#include "kernels/screen/cpu.h"
#include "kernels/thread_pool.h"

namespace warpline::library {
namespace {

// Never destroyed: a forked child has none of the threads, and would wait for them at its exit.
kernels::ThreadPool* pool = nullptr;

class CpuDevice final : public Device {
 public:
  absl::StatusOr<bool> TryShortcut(const HostOptions& /*options*/,
                                   const RowsCall& /*call*/) override {
    return false;
  }

  absl::Status TakeOptions(const HostOptions& options, RowsCall& call) override {
    options_.emplace(options.get(), call.shape());
    return absl::OkStatus();
  }

  absl::Status Prepare(const RowsCall& call, const Launch& launch) override {
    for (int32_t i = 0; i < launch.rows; ++i) {
      const int64_t row = launch.first + i;
      kernels::RowParams& params = launch.params[i] = options_->params(row);
      launch.SetOffsets(i, params);
      params.edit_count = options_->WriteEdits(row, launch.edits + params.first_edit);
      uint32_t* const words = launch.masks + i * launch.mask_words;
      if (call.lists.mask.given()) {
        for (int32_t word = 0; word < launch.mask_words; ++word) {
          words[word] = MaskWord(call.lists.mask, row, word);
        }
      } else if (!options_->WriteAllowed(row, words)) {
        params.first_mask_word = -1;
      }
    }
    params_ = {launch.params, static_cast<size_t>(launch.rows)};
    return absl::OkStatus();
  }

  std::span<const kernels::RowParams> host_params() const override { return params_; }

  absl::Status Finish(const RowsCall& call, const Launch& launch) override {
    for (int32_t i = 0; i < launch.rows; ++i) {
      FinishRow(launch, call.numbers.tokens, call.outputs, i, /*bad_option=*/false, 0, 1);
    }
    return absl::OkStatus();
  }

  absl::Status Sample(const kernels::SampleArgs& args) override {
    return Run(kernels::SampleOnCpu, args);
  }
  absl::Status Gemm(const kernels::GemmArgs& args) override {
    return Run(kernels::GemmOnCpu, args);
  }
  absl::Status Logits(const kernels::LogitsArgs& args) override {
    return Run(kernels::LogitsOnCpu, args);
  }

  bool ScreenPays(const kernels::ScreenedHead& head,
                  std::span<const kernels::RowParams> rows) const override {
    return kernels::ScreenPaysOnCpu(head, rows, pool->threads());
  }
  absl::Status BuildScreen(const kernels::BuildScreenArgs& args) override {
    return Run(kernels::BuildScreenOnCpu, args);
  }
  absl::Status Screen(const kernels::ScreenArgs& args) override {
    return Run(kernels::ScreenOnCpu, args);
  }

 private:
  template <typename Args>
  static absl::Status Run(void (*kernel)(const Args&, kernels::ThreadPool&), const Args& args) {
    kernel(args, *pool);
    return absl::OkStatus();
  }

  std::optional<kernels::RowOptions> options_;
  std::span<const kernels::RowParams> params_;
};

}  // namespace

absl::Status WithDevice(const Place& /*place*/, absl::FunctionRef<absl::Status(Device&)> body) {
  CpuDevice device;
  return body(device);
}

void Start(const Settings& settings) { pool = new kernels::ThreadPool(settings.threads); }
void AwaitBackground() {}
void Stop() {}

}  // namespace warpline::library
