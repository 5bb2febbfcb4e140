// warpline-server with a back end that tests can break. It takes a word a line on standard input,
// and prints "ok" once that is in force:
//   stall, resume   hold every launch before it starts, and let them go
//   slow            make each launch take a millisecond longer
//   oom, error      fail the next launch in a way that the device survives
//   lose            fail the next launch as a lost device does
//   wild            give the next GEMM an address that is not mapped
// WARPLINE_FREE_MIB is the memory that the devices claim to have left for the store.
// WARPLINE_FAULT turns the self-check on; gemm, sample or screen also makes that kernel give wrong
// values.

#include <unistd.h>

#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <string>
#include <thread>
#include <utility>

#include "server/backend/cpu_backend.h"
#include "server/server.h"
#include "tensor/status_macros.h"

#ifdef WARPLINE_CUDA
#include "server/backend/cuda_backend.h"
#endif

namespace warpline::server {
namespace {

class Faults {
 public:
  void Set(const std::string& word) {
    const std::lock_guard lock(mutex_);
    if (word == "stall" || word == "resume") {
      stalled_ = word == "stall";
    } else if (word == "slow") {
      slow_ = true;
    } else {
      next_ = word;
    }
    changed_.notify_all();
  }

  // The fault for this launch, if any.
  std::string Await() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return !stalled_; });
    if (slow_) changed_.wait_for(lock, std::chrono::milliseconds(1));
    return std::exchange(next_, "");
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool stalled_ = false;
  bool slow_ = false;
  std::string next_;
};

class FaultyStream : public Stream {
 public:
  FaultyStream(std::unique_ptr<Stream> real, std::shared_ptr<Faults> faults)
      : real_(std::move(real)), faults_(std::move(faults)) {}

  const Buffers& buffers() const override { return real_->buffers(); }

  absl::StatusOr<Clock::duration> Run(absl::Span<const Command> commands) override {
    const std::string fault = faults_->Await();
    if (fault == "oom") return absl::ResourceExhaustedError("out of memory");
    if (fault == "error") return absl::InternalError("the launch was refused");
    if (fault == "lose") return absl::UnavailableError("the GPU failed");
    const char* wrong = std::getenv("WARPLINE_FAULT");
    const std::string kernel = wrong == nullptr ? "" : wrong;
    std::vector<Command> altered(commands.begin(), commands.end());
    for (Command& command : altered) {
      if (auto* gemm = std::get_if<kernels::GemmArgs>(&command)) {
        if (fault == "wild") gemm->c = static_cast<char*>(gemm->c) + (int64_t{1} << 44);
        if (kernel == "gemm") gemm->b = gemm->a;
      } else if (auto* sample = std::get_if<kernels::SampleArgs>(&command)) {
        if (kernel == "sample") sample->vocabulary /= 2;
      } else if (auto* build = std::get_if<kernels::BuildScreenArgs>(&command)) {
        // The screen then describes every token as its neighbour.
        if (kernel == "screen") build->head.weights = build->head.row(1);
      }
    }
    return real_->Run(altered);
  }

 private:
  std::unique_ptr<Stream> real_;
  std::shared_ptr<Faults> faults_;
};

class FaultyBackend : public Backend {
 public:
  FaultyBackend(std::unique_ptr<Backend> real, std::shared_ptr<Faults> faults)
      : real_(std::move(real)), faults_(std::move(faults)) {}

  std::string name() const override { return real_->name(); }
  const std::vector<DeviceInfo>& devices() const override { return real_->devices(); }
  MemoryUse memory() const override { return real_->memory(); }

  absl::StatusOr<int64_t> FreeBytes() const override {
    const char* mebibytes = std::getenv("WARPLINE_FREE_MIB");
    return mebibytes == nullptr ? real_->FreeBytes() : std::strtoll(mebibytes, nullptr, 10) << 20;
  }

  bool ScreenPays(const kernels::ScreenedHead& head,
                  std::span<const kernels::RowParams> rows) const override {
    return real_->ScreenPays(head, rows);
  }

  absl::StatusOr<std::unique_ptr<Stream>> CreateStream(int device) override {
    WARPLINE_ASSIGN_OR_RETURN(auto real, real_->CreateStream(device));
    return std::make_unique<FaultyStream>(std::move(real), faults_);
  }

  absl::StatusOr<std::shared_ptr<std::byte>> Allocate(int device, int64_t bytes) override {
    return real_->Allocate(device, bytes);
  }

  absl::StatusOr<Claim<Backend>> Pin(std::byte* start, int64_t bytes) override {
    return real_->Pin(start, bytes);
  }

 private:
  std::unique_ptr<Backend> real_;
  std::shared_ptr<Faults> faults_;
};

// Not through stdio, whose lock would keep the process from exiting.
void Obey(const std::shared_ptr<Faults>& faults) {
  std::string word;
  for (char letter = 0; read(STDIN_FILENO, &letter, 1) == 1;) {
    if (letter != '\n') {
      word += letter;
      continue;
    }
    faults->Set(std::exchange(word, ""));
    if (write(STDOUT_FILENO, "ok\n", 3) != 3) return;
  }
}

absl::StatusOr<Hardware> Open(const Config& config, const Log& /*log*/) {
  std::unique_ptr<Backend> real = CreateCpuBackend(config.devices.size());
#ifdef WARPLINE_CUDA
  if (config.backend == "cuda") {
    WARPLINE_ASSIGN_OR_RETURN(real, CreateCudaBackend({config.devices, !config.no_cublas}));
  }
#endif
  const auto faults = std::make_shared<Faults>();
  std::thread(Obey, faults).detach();
  return Hardware{std::make_unique<FaultyBackend>(std::move(real), faults),
                  std::getenv("WARPLINE_FAULT") == nullptr ? nullptr : CreateCpuBackend()};
}

}  // namespace
}  // namespace warpline::server

int main(int argc, char** argv) {
  return warpline::server::Serve(argc, argv, warpline::server::Open);
}
