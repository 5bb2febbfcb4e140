#include "kernels/gemm/plan/looped_memory.h"

#include "kernels/cuda/status.h"
#include "kernels/gemm/arithmetic.h"
#include "kernels/gemm/driver.h"

namespace warpline::kernels {

absl::StatusOr<std::unique_ptr<LoopedMemory>> LoopedMemory::Create(int64_t period, int64_t length) {
  CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED};
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  WARPLINE_RETURN_IF_CUDA_ERROR(cudaGetDevice(&properties.location.id));
  size_t page = 0;
  WARPLINE_RETURN_IF_ERROR(WARPLINE_DRIVER_FUNCTION(cuMemGetAllocationGranularity)(
      &page, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED));

  std::unique_ptr<LoopedMemory> memory(new LoopedMemory);
  memory->period_ = period = RoundUp(period, page);
  memory->reserved_ = period + RoundUp(length, period);
  WARPLINE_RETURN_IF_ERROR(
      WARPLINE_DRIVER_FUNCTION(cuMemCreate)(&memory->allocation_, period, &properties, 0));
  WARPLINE_RETURN_IF_ERROR(
      WARPLINE_DRIVER_FUNCTION(cuMemAddressReserve)(&memory->start_, memory->reserved_, 0, 0, 0));
  for (; memory->mapped_ < memory->reserved_; memory->mapped_ += period) {
    WARPLINE_RETURN_IF_ERROR(WARPLINE_DRIVER_FUNCTION(cuMemMap)(memory->start_ + memory->mapped_,
                                                                period, 0, memory->allocation_, 0));
  }
  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  WARPLINE_RETURN_IF_ERROR(
      WARPLINE_DRIVER_FUNCTION(cuMemSetAccess)(memory->start_, memory->reserved_, &access, 1));
  return memory;
}

LoopedMemory::~LoopedMemory() {
  for (int64_t offset = 0; offset < mapped_; offset += period_) {
    WARPLINE_DRIVER_FUNCTION(cuMemUnmap)(start_ + offset, period_).IgnoreError();
  }
  if (start_ != 0) WARPLINE_DRIVER_FUNCTION(cuMemAddressFree)(start_, reserved_).IgnoreError();
  if (allocation_ != 0) WARPLINE_DRIVER_FUNCTION(cuMemRelease)(allocation_).IgnoreError();
}

}  // namespace warpline::kernels
