// For arithmetic that is written once and compiled for both back ends.
#ifndef WARPLINE_KERNELS_SHARED_H_
#define WARPLINE_KERNELS_SHARED_H_

#include <cstring>

#ifdef __CUDACC__
#define WARPLINE_SHARED __host__ __device__ __forceinline__
#else
#define WARPLINE_SHARED inline
#endif

namespace warpline::kernels {

template <typename To, typename From>
WARPLINE_SHARED To BitCast(From from) {
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

}  // namespace warpline::kernels

#endif  // WARPLINE_KERNELS_SHARED_H_
