#ifndef WARPLINE_KERNELS_GEMM_CPU_H_
#define WARPLINE_KERNELS_GEMM_CPU_H_

#include "kernels/gemm/args.h"
#include "kernels/thread_pool.h"

namespace warpline::kernels {

// Multiplies and returns when done. Thread-safe.
void GemmOnCpu(const GemmArgs& args, ThreadPool& pool);

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_GEMM_CPU_H_
