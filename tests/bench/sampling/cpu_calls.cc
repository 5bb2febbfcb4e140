#include "kernels/sampling/cpu.h"

using warpline::kernels::SampleArgs;
using warpline::kernels::ThreadPool;

extern "C" ThreadPool* NewPool(int threads) { return new ThreadPool(threads); }

extern "C" void SampleOnCpu(ThreadPool* pool, const SampleArgs* args) {
  warpline::kernels::SampleOnCpu(*args, *pool);
}
