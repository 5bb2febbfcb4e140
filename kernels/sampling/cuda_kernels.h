// The sampler's kernels, for the code that launches them.
#ifndef WARPLINE_KERNELS_SAMPLING_CUDA_KERNELS_H_
#define WARPLINE_KERNELS_SAMPLING_CUDA_KERNELS_H_

#include "kernels/sampling/args.h"
#include "kernels/sampling/cuda.h"
#include "kernels/sampling/cuda_layout.h"

namespace warpline::kernels::sampling {

// What a kernel is told beside the caller's arguments.
struct Launch {
  Layout layout;
  Relay relay;
  bool second = false;      // See NeedsSecondLaunch.
  bool defers_raw = false;  // Likewise.
  Hint masks;
  Hint edits;
  SameDraw same;  // Used if SampleArgs::params is null.
};

// Its blocks have kThreads threads. For its grid, see Deal.
using RowKernel = void (*)(SampleArgs, Launch);

// What a kernel can do for a row. The less it can, the quicker it is.
enum class Skill {
  kDraw,        // Gives a token.
  kDrawSpread,  // The same, with Plan::spread.
  kReportRaw,   // Also gives raw log-probabilities of logits.
  kReportAny,
};

// With `editor`, the kernel applies a head, masks and edits.
RowKernel KernelFor(DType dtype, bool editor, Skill skill);

}  // namespace warpline::kernels::sampling

#endif  // WARPLINE_KERNELS_SAMPLING_CUDA_KERNELS_H_
