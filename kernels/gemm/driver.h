#ifndef WARPLINE_KERNELS_GEMM_DRIVER_H_
#define WARPLINE_KERNELS_GEMM_DRIVER_H_

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "absl/status/status.h"
#include "kernels/cuda/status.h"

namespace warpline::kernels {

// A function of the CUDA driver, reached through the runtime: a program linked with the driver
// could not start on a machine that has none.
template <typename Signature>
class DriverFunction {
 public:
  explicit DriverFunction(const char* name) : name_(name) {
    cudaGetDriverEntryPointByVersion(name, &address_, kVersion, cudaEnableDefault);
  }

  template <typename... Args>
  absl::Status operator()(Args... args) const {
    const CUresult result = address_ == nullptr ? CUDA_ERROR_NOT_FOUND
                                                : reinterpret_cast<Signature*>(address_)(args...);
    // The runtime's error codes have the driver's values.
    return CudaStatus(static_cast<cudaError_t>(result), name_);
  }

 private:
  static constexpr unsigned kVersion = 13000;  // Not the toolkit's, which a driver may predate.

  const char* name_;
  void* address_ = nullptr;
};

}  // namespace warpline::kernels

#define WARPLINE_DRIVER_FUNCTION(name) ::warpline::kernels::DriverFunction<decltype(name)>(#name)

#endif  // WARPLINE_KERNELS_GEMM_DRIVER_H_
