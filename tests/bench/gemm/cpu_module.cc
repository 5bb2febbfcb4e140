// Lets cpu_bench.py call the CPU GEMM in the process that runs NumPy.
#include "kernels/gemm/cpu.h"

namespace warpline::bench {

extern "C" {

kernels::ThreadPool* NewPool(int threads) { return new kernels::ThreadPool(threads); }

void DeletePool(kernels::ThreadPool* pool) { delete pool; }

void MultiplyF16(kernels::ThreadPool* pool, const void* a, const void* b, void* c, int m, int n,
                 int k) {
  kernels::GemmOnCpu({DType::kF16, DType::kF16, a, b, c, m, n, k, n, m}, *pool);
}
}

}  // namespace warpline::bench
