// Where a call runs. Each of the package's two modules links one implementation, so that the one
// for CPU tensors loads on a machine without CUDA.
#ifndef WARPLINE_KERNELS_PYTHON_NATIVE_DEVICE_H_
#define WARPLINE_KERNELS_PYTHON_NATIVE_DEVICE_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "kernels/gemm/args.h"
#include "kernels/head/args.h"
#include "kernels/python/native/call.h"
#include "kernels/python/native/host_options.h"
#include "kernels/python/native/launch.h"
#include "kernels/screen/args.h"

namespace warpline::library {

// Gives 256-byte aligned memory on the device, which lasts until the call's work is done. It throws
// if there is none.
using Allocate = absl::FunctionRef<std::byte*(int64_t bytes)>;

// For one call. On a GPU, each method queues its work on the caller's stream and does not wait.
class Device {
 public:
  virtual ~Device() = default;

  // Serves the whole call, if the device has a shorter way for it than the steps below. Returns
  // whether it had.
  virtual absl::StatusOr<bool> TryShortcut(const HostOptions& options, const RowsCall& call) = 0;

  // Comes before Prepare. It may point the options of `call` at copies that the device can read.
  virtual absl::Status TakeOptions(const HostOptions& options, RowsCall& call) = 0;
  // Writes the launch's parameters, edits and masks, and starts its rows' statuses.
  virtual absl::Status Prepare(const RowsCall& call, const Launch& launch) = 0;
  // The parameters that the last Prepare wrote, or where options are on a GPU, typical ones.
  virtual std::span<const kernels::RowParams> host_params() const = 0;
  // Writes the launch's rows of the outputs.
  virtual absl::Status Finish(const RowsCall& call, const Launch& launch) = 0;

  // Unlike the kernel's own, this reads nothing before the first row or after the last.
  virtual absl::Status Sample(const kernels::SampleArgs& args) = 0;
  virtual absl::Status Gemm(const kernels::GemmArgs& args) = 0;
  virtual absl::Status Logits(const kernels::LogitsArgs& args) = 0;

  virtual bool ScreenPays(const kernels::ScreenedHead& head,
                          std::span<const kernels::RowParams> rows) const = 0;
  virtual absl::Status BuildScreen(const kernels::BuildScreenArgs& args) = 0;
  virtual absl::Status Screen(const kernels::ScreenArgs& args) = 0;
};

struct Place {
  int ordinal = 0;
  void* stream = nullptr;
  Allocate allocate;
};

// Runs `body` with the module's device. Thread-safe.
absl::Status WithDevice(const Place& place, absl::FunctionRef<absl::Status(Device&)> body);

struct Settings {
  int threads = 1;
  bool use_cublas = true;
};

// Comes once, before any call.
void Start(const Settings& settings);
// Waits for the work that the module does in the background.
void AwaitBackground();
// Ends that work for good. It must not outlive the CUDA runtime.
void Stop();

}  // namespace warpline::library

#endif  // WARPLINE_KERNELS_PYTHON_NATIVE_DEVICE_H_
