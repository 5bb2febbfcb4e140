#include "kernels/gemm/plan/trials.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "kernels/cuda/owners.h"
#include "kernels/cuda/status.h"
#include "kernels/gemm/arithmetic.h"
#include "kernels/gemm/cuda.h"
#include "kernels/gemm/plan/looped_memory.h"
#include "kernels/gemm/plan/trial_kernels.h"

namespace warpline::kernels {
namespace {

constexpr int64_t kMaxOperandBytes = int64_t{4} << 30;
constexpr int64_t kResultBytes = int64_t{192} << 20;
constexpr int64_t kSlack = CudaGemm::kSlackBytes;
constexpr int64_t kShortWork = int64_t{1} << 33;  // Multiplications.
constexpr int kPauseMicroseconds = 80;

class DeviceTrials final : public Trials {
 public:
  explicit DeviceTrials(LaunchPlan launch) : launch_(std::move(launch)) {}

  absl::Status Allocate() {
    int cache_bytes = 0;
    WARPLINE_RETURN_IF_CUDA_ERROR(cudaGetDevice(&device_));
    WARPLINE_RETURN_IF_CUDA_ERROR(
        cudaDeviceGetAttribute(&cache_bytes, cudaDevAttrL2CacheSize, device_));
    WARPLINE_ASSIGN_OR_RETURN(result_, AllocateDevice(kResultBytes + kSlack));
    WARPLINE_ASSIGN_OR_RETURN(workspace_, AllocateDevice(CudaGemm::kWorkspaceBytes + kSlack));
    WARPLINE_ASSIGN_OR_RETURN(digest_, AllocateDevice(sizeof(uint64_t)));
    WARPLINE_ASSIGN_OR_RETURN(host_digest_, AllocatePinned(sizeof(uint64_t)));
    WARPLINE_ASSIGN_OR_RETURN(operands_, LoopedMemory::Create(int64_t{3} * cache_bytes,
                                                              kMaxOperandBytes * 5 / 4 + kSlack));
    WARPLINE_ASSIGN_OR_RETURN(start_, CreateEvent());
    WARPLINE_ASSIGN_OR_RETURN(stop_, CreateEvent(cudaEventBlockingSync));
    WARPLINE_ASSIGN_OR_RETURN(stream_, CreateStream());
    return absl::OkStatus();
  }

  absl::StatusOr<int64_t> Prepare(const GemmArgs& shape) override {
    if (OperandBytes(shape.n, shape) > kMaxOperandBytes) return 0;
    WARPLINE_RETURN_IF_CUDA_ERROR(cudaSetDevice(device_));
    WARPLINE_RETURN_IF_CUDA_ERROR(LaunchFillTrialRows(
        operands_->data(), shape.operand, operands_->period() / 2, shape.k, stream_.get()));
    WARPLINE_RETURN_IF_ERROR(Finish());
    return std::min(kMaxOperandBytes / OperandBytes(1, shape),
                    kResultBytes / (shape.c_stride * ElementBytes(shape.result)));
  }

  absl::StatusOr<float> Time(const GemmPlan& plan, const GemmArgs& shape) override {
    const GemmArgs timed = WithoutEchoes(shape);
    const auto launch = [&] {
      const void* a = NextOperand(timed.m, timed);
      return Launch(plan, timed, a, NextOperand(timed.n, timed));
    };
    // One short launch would show the clock's jitter and the fetching of its code.
    const int launches = timed.n * timed.k * std::max<int64_t>(timed.m, 256) <= kShortWork ? 4 : 1;
    if (launches > 1) WARPLINE_RETURN_IF_ERROR(launch());
    WARPLINE_RETURN_IF_CUDA_ERROR(LaunchPause(kPauseMicroseconds, stream_.get()));
    WARPLINE_RETURN_IF_CUDA_ERROR(cudaEventRecord(start_.get(), stream_.get()));
    for (int i = 0; i < launches; ++i) WARPLINE_RETURN_IF_ERROR(launch());
    WARPLINE_RETURN_IF_ERROR(Finish());
    float milliseconds = 0;
    WARPLINE_RETURN_IF_CUDA_ERROR(cudaEventElapsedTime(&milliseconds, start_.get(), stop_.get()));
    return milliseconds / launches;
  }

  absl::StatusOr<uint64_t> Digest(const GemmPlan& plan, const GemmArgs& shape) override {
    const int64_t words = DivideUp(shape.m * shape.c_stride * ElementBytes(shape.result), 4);
    auto* digest = reinterpret_cast<uint64_t*>(digest_.get());
    cudaStream_t stream = stream_.get();
    // Poison keeps an earlier trial's result from standing in for elements left unwritten.
    WARPLINE_RETURN_IF_CUDA_ERROR(cudaMemsetAsync(result_.get(), 0xff, words * 4, stream));
    WARPLINE_RETURN_IF_CUDA_ERROR(cudaMemsetAsync(digest, 0, sizeof(*digest), stream));
    WARPLINE_RETURN_IF_ERROR(Launch(plan, shape, operands_->data(), operands_->data()));
    WARPLINE_RETURN_IF_CUDA_ERROR(LaunchDigest(result_.get(), words, digest, stream));
    WARPLINE_RETURN_IF_CUDA_ERROR(cudaMemcpyAsync(host_digest_.get(), digest, sizeof(*digest),
                                                  cudaMemcpyDeviceToHost, stream));
    WARPLINE_RETURN_IF_ERROR(Finish());
    return *reinterpret_cast<const uint64_t*>(host_digest_.get());
  }

 private:
  static int64_t OperandBytes(int64_t rows, const GemmArgs& shape) {
    return rows * shape.k * ElementBytes(shape.operand);
  }

  // Blocks walk K in step, so rows of B that lie one period apart would be read at the same moment
  // and come from the cache. A slightly longer K puts such echoes at different points of the walk.
  GemmArgs WithoutEchoes(const GemmArgs& shape) const {
    if (OperandBytes(shape.n, shape) <= operands_->period()) return shape;
    for (GemmArgs longer = shape; longer.k <= shape.k * 5 / 4; longer.k += 64) {
      const int64_t row = OperandBytes(1, longer);
      const double shift = std::abs(std::remainder(operands_->period(), row)) / row;
      if (shift >= 0.2 && shift <= 0.4) return longer;
    }
    return shape;
  }

  // Going round the loop, an operand has left the cache before it is read again.
  const void* NextOperand(int64_t rows, const GemmArgs& shape) {
    const int64_t offset = cursor_;
    cursor_ = (cursor_ + RoundUp(OperandBytes(rows, shape), 1 << 16)) % operands_->period();
    return operands_->data() + offset;
  }

  absl::Status Launch(const GemmPlan& plan, GemmArgs args, const void* a, const void* b) {
    args.a = a;
    args.b = b;
    args.c = result_.get();
    return launch_(plan, args, workspace_.get(), stream_.get());
  }

  absl::Status Finish() {
    WARPLINE_RETURN_IF_CUDA_ERROR(cudaEventRecord(stop_.get(), stream_.get()));
    WARPLINE_RETURN_IF_CUDA_ERROR(cudaEventSynchronize(stop_.get()));
    return absl::OkStatus();
  }

  const LaunchPlan launch_;
  int device_ = 0;
  std::unique_ptr<LoopedMemory> operands_;
  int64_t cursor_ = 0;
  DeviceMemory result_;
  DeviceMemory workspace_;
  DeviceMemory digest_;
  PinnedMemory host_digest_;
  CudaEvent start_;
  CudaEvent stop_;
  CudaStream stream_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Trials>> CreateDeviceTrials(LaunchPlan launch) {
  auto trials = std::make_unique<DeviceTrials>(std::move(launch));
  WARPLINE_RETURN_IF_ERROR(trials->Allocate());
  return trials;
}

}  // namespace warpline::kernels
