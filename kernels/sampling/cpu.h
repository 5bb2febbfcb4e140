#ifndef WARPLINE_KERNELS_SAMPLING_CPU_H_
#define WARPLINE_KERNELS_SAMPLING_CPU_H_

#include "kernels/sampling/args.h"
#include "kernels/thread_pool.h"

namespace warpline::kernels {

// Serves every row and returns when done. Thread-safe.
void SampleOnCpu(const SampleArgs& args, ThreadPool& pool);

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_SAMPLING_CPU_H_
