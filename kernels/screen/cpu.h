#ifndef WARPLINE_KERNELS_SCREEN_CPU_H_
#define WARPLINE_KERNELS_SCREEN_CPU_H_

#include <span>

#include "kernels/screen/args.h"
#include "kernels/thread_pool.h"

namespace warpline::kernels {

// Whether the screen should be quicker than the GEMM for these rows, and take at most 1.7 times as
// long if it falls back, in a pool of so many threads. It reads only the head's shape.
bool ScreenPaysOnCpu(const ScreenedHead& head, std::span<const RowParams> rows, int threads);

// Both return when done. Thread-safe.
void BuildScreenOnCpu(const BuildScreenArgs& args, ThreadPool& pool);
void ScreenOnCpu(const ScreenArgs& args, ThreadPool& pool);

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_SCREEN_CPU_H_
