// Cuts a call into launches whose scratch is bounded, and runs them.
#ifndef WARPLINE_KERNELS_PYTHON_NATIVE_OPERATIONS_H_
#define WARPLINE_KERNELS_PYTHON_NATIVE_OPERATIONS_H_

#include "absl/status/status.h"
#include "kernels/python/native/call.h"
#include "kernels/python/native/device.h"

namespace warpline::library {

// INVALID_ARGUMENT for a bad option, before any work is queued.
absl::Status RunRows(RowsCall& call, Device& device, Allocate allocate);

absl::Status RunGemm(const GemmCall& call, Device& device, Allocate allocate);

}  // namespace warpline::library

#endif  // WARPLINE_KERNELS_PYTHON_NATIVE_OPERATIONS_H_
