#include "server/backend/cpu_backend.h"

#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "absl/strings/str_cat.h"
#include "kernels/gemm/cpu.h"
#include "kernels/head/cpu.h"
#include "kernels/sampling/cpu.h"
#include "kernels/screen/cpu.h"
#include "kernels/thread_pool.h"
#include "tensor/status_macros.h"

namespace warpline::server {
namespace {

constexpr int64_t kStreamBytes =
    Buffers::kInputBytes + Buffers::kOutputBytes + Buffers::kScratchBytes;

class CpuStream : public Stream {
 public:
  CpuStream(std::shared_ptr<std::byte> memory, kernels::ThreadPool& pool)
      : memory_(std::move(memory)), pool_(pool) {
    std::byte* input = memory_.get();
    std::byte* output = input + Buffers::kInputBytes;
    buffers_ = {{input, input}, {output, output}, output + Buffers::kOutputBytes};
  }

  const Buffers& buffers() const override { return buffers_; }

  absl::StatusOr<Clock::duration> Run(absl::Span<const Command> commands) override {
    Clock::duration in_kernels{};
    for (const Command& command : commands) {
      const Clock::time_point start = Clock::now();
      std::visit([this](const auto& args) { Execute(args); }, command);
      if (IsKernel(command)) in_kernels += Clock::now() - start;
    }
    return in_kernels;
  }

 private:
  static void Execute(const Copy& copy) {
    if (copy.from != copy.to) std::memcpy(copy.to, copy.from, copy.bytes);
  }
  void Execute(const kernels::GemmArgs& args) { kernels::GemmOnCpu(args, pool_); }
  void Execute(const kernels::LogitsArgs& args) { kernels::LogitsOnCpu(args, pool_); }
  void Execute(const kernels::SampleArgs& args) { kernels::SampleOnCpu(args, pool_); }
  void Execute(const kernels::BuildScreenArgs& args) { kernels::BuildScreenOnCpu(args, pool_); }
  void Execute(const kernels::ScreenArgs& args) { kernels::ScreenOnCpu(args, pool_); }

  std::shared_ptr<std::byte> memory_;
  kernels::ThreadPool& pool_;
  Buffers buffers_;
};

class CpuBackend : public Backend {
 public:
  explicit CpuBackend(int devices)
      : pool_(UsableCores()),
        devices_(devices, {.name = absl::StrCat("CPU, ", pool_.threads(), " threads"),
                           .memory_bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)}) {}

  std::string name() const override { return "cpu"; }
  const std::vector<DeviceInfo>& devices() const override { return devices_; }
  // Pages are taken only as they are used.
  absl::StatusOr<int64_t> FreeBytes() const override { return INT64_MAX; }
  MemoryUse memory() const override { return memory_; }

  bool ScreenPays(const kernels::ScreenedHead& head,
                  std::span<const kernels::RowParams> rows) const override {
    return kernels::ScreenPaysOnCpu(head, rows, pool_.threads());
  }

  absl::StatusOr<std::unique_ptr<Stream>> CreateStream(int device) override {
    WARPLINE_ASSIGN_OR_RETURN(auto memory, Allocate(device, kStreamBytes));
    return std::make_unique<CpuStream>(std::move(memory), pool_);
  }

  // Pages cost nothing until they are written, so a large, mostly empty store suits a laptop.
  absl::StatusOr<std::shared_ptr<std::byte>> Allocate(int /*device*/, int64_t bytes) override {
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) return absl::ErrnoToStatus(errno, "mmap");
    memory_.device_bytes += bytes;
    return std::shared_ptr<std::byte>(static_cast<std::byte*>(memory),
                                      [bytes](std::byte* start) { munmap(start, bytes); });
  }

  absl::StatusOr<Claim<Backend>> Pin(std::byte* /*start*/, int64_t /*bytes*/) override {
    return Claim<Backend>();
  }

 private:
  kernels::ThreadPool pool_;
  std::vector<DeviceInfo> devices_;
  MemoryUse memory_;
};

}  // namespace

int UsableCores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : CPU_SETSIZE;
}

std::unique_ptr<Backend> CreateCpuBackend(int devices) {
  return std::make_unique<CpuBackend>(devices);
}

}  // namespace warpline::server
