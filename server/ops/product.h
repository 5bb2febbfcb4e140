// The GEMM of a launch: its staged rows, which start the input buffer, times resident weights.
#ifndef WARPLINE_SERVER_OPS_PRODUCT_H_
#define WARPLINE_SERVER_OPS_PRODUCT_H_

#include <algorithm>
#include <cstdint>

#include "server/engine/job.h"
#include "server/store/weights.h"

namespace warpline::server {

// Where in a lane's memory the result goes.
struct Destination {
  DType dtype;
  std::byte* start;
  int64_t row_bytes;  // Above 0.
  int64_t room;       // In bytes.
};

inline kernels::GemmArgs Product(const Weights& weights, const Batch& batch, const Buffers& buffers,
                                 const Destination& to) {
  return {.operand = weights.dtype,
          .result = to.dtype,
          .a = buffers.input.device,
          .b = weights.data(batch.device),
          .c = to.start,
          .m = batch.rows,
          .n = weights.rows,
          .k = weights.columns,
          .c_stride = to.row_bytes / ElementBytes(to.dtype),
          .row_capacity = std::min(Buffers::kInputBytes / std::max<int64_t>(weights.row_bytes(), 1),
                                   to.room / to.row_bytes),
          .one_off = weights.one_off};
}

// A head's sums go to scratch in f32. The kernel that reads them applies bias, scale and soft cap.
inline int64_t SumsRowBytes(const Weights& head) { return AlignUp(head.rows * sizeof(float)); }

inline kernels::GemmArgs SumsInScratch(const Weights& head, const Batch& batch,
                                       const Buffers& buffers) {
  return Product(head, batch, buffers,
                 {DType::kF32, buffers.scratch, SumsRowBytes(head), Buffers::kScratchBytes});
}

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_OPS_PRODUCT_H_
