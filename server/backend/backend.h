// The seam between the engine and the hardware. Tests wrap it to stall or fail a device.
#ifndef WARPLINE_SERVER_BACKEND_BACKEND_H_
#define WARPLINE_SERVER_BACKEND_BACKEND_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/gemm/args.h"
#include "kernels/head/args.h"
#include "kernels/sampling/args.h"
#include "kernels/screen/args.h"
#include "server/base/claim.h"
#include "server/base/clock.h"

namespace warpline::server {

inline constexpr int64_t kBufferAlignment = 256;

constexpr int64_t AlignUp(int64_t value, int64_t unit = kBufferAlignment) {
  return (value + unit - 1) / unit * unit;
}

// Host memory and its twin on the device. On the CPU they are the same bytes.
struct Staging {
  std::byte* host = nullptr;
  std::byte* device = nullptr;
};

// One lane's memory, reused by every launch: it holds other callers' bytes until overwritten.
struct Buffers {
  // The widest row is a vocabulary of 2^20 in f32, with a mask and an edit for every token.
  static constexpr int64_t kInputBytes = int64_t{21} << 20;
  static constexpr int64_t kOutputBytes = int64_t{8} << 20;
  static constexpr int64_t kScratchBytes = int64_t{128} << 20;

  Staging input;
  Staging output;
  std::byte* scratch = nullptr;  // On the device.
};

// Between staging or pinned memory, and the memory of any of the back end's devices.
struct Copy {
  const std::byte* from = nullptr;
  std::byte* to = nullptr;
  int64_t bytes = 0;
};

using Command = std::variant<Copy, kernels::GemmArgs, kernels::LogitsArgs, kernels::SampleArgs,
                             kernels::BuildScreenArgs, kernels::ScreenArgs>;

inline bool IsKernel(const Command& command) { return !std::holds_alternative<Copy>(command); }

// An ordered queue of work on one device. Used by one thread at a time.
class Stream {
 public:
  virtual ~Stream() = default;

  virtual const Buffers& buffers() const = 0;

  // Runs `commands` in order, waits, and returns the time from the first kernel's start to the last
  // one's end. UNAVAILABLE means that the device is lost; after other errors it is still usable.
  virtual absl::StatusOr<Clock::duration> Run(absl::Span<const Command> commands) = 0;

  // Tells a profiler what this thread does from now on. Null means nothing.
  virtual void Mark(const char* /*stage*/) {}
};

struct DeviceInfo {
  std::string name;
  std::string compute_capability;
  int64_t memory_bytes = 0;
};

// What the back end has allocated for streams and weights.
struct MemoryUse {
  int64_t pinned_bytes = 0;
  int64_t device_bytes = 0;
};

// The allocating methods are for start-up, on one thread. The back end outlives what they return.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::string name() const = 0;
  virtual const std::vector<DeviceInfo>& devices() const = 0;
  virtual MemoryUse memory() const = 0;
  // The most that Allocate could now give on every device.
  virtual absl::StatusOr<int64_t> FreeBytes() const = 0;

  // Whether a screen should be quicker than the GEMM for a launch of these rows.
  virtual bool ScreenPays(const kernels::ScreenedHead& head,
                          std::span<const kernels::RowParams> rows) const = 0;

  // `device` indexes devices().
  virtual absl::StatusOr<std::unique_ptr<Stream>> CreateStream(int device) = 0;
  virtual absl::StatusOr<std::shared_ptr<std::byte>> Allocate(int device, int64_t bytes) = 0;

  // Lets every device copy from and to this host memory while the claim lasts. Thread-safe.
  virtual absl::StatusOr<Claim<Backend>> Pin(std::byte* start, int64_t bytes) = 0;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_BACKEND_BACKEND_H_
