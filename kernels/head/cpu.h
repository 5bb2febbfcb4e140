#ifndef WARPLINE_KERNELS_HEAD_CPU_H_
#define WARPLINE_KERNELS_HEAD_CPU_H_

#include <cstdint>
#include <span>

#include "kernels/head/args.h"
#include "kernels/thread_pool.h"

namespace warpline::kernels {

// Writes HeadLogit of each of `sums`, which belong to the tokens from `first_token` on. `logits`
// may be where the sums are.
void ApplyHead(const HeadTransform& head, int64_t first_token, std::span<const float> sums,
               float* logits);

// Writes the logits and returns when done. Thread-safe.
void LogitsOnCpu(const LogitsArgs& args, ThreadPool& pool);

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_HEAD_CPU_H_
