// Makes the GPU at hand look like a smaller one:
//
//   LD_PRELOAD=build/bin/libsmaller_gpu.so WARPLINE_PRETEND_GPU=l4 build/bin/gemm_test
//
// The CUDA runtime then reports that card's limits, and refuses launches and allocations that pass
// them. PyTorch and cuBLAS still see the real GPU. So does the size of the L2 cache, which
// benchmarks need in order to empty it.
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <span>
#include <string_view>

namespace {

struct Card {
  const char* name;
  int major;
  int minor;
  int multiprocessors;
  int shared_kib;  // This and the next two are for each multiprocessor.
  int threads;
  int blocks;
  size_t memory_mib;

  int block_shared_bytes() const { return (shared_kib - 1) << 10; }
  bool has_clusters() const { return major >= 9; }
};

constexpr Card kCards[] = {{"t4", 7, 5, 40, 64, 1024, 16, 15360},
                           {"a100", 8, 0, 108, 164, 2048, 32, 40326},
                           {"mig-1g.10gb", 8, 0, 14, 164, 2048, 32, 9728},  // Of an A100.
                           {"rtx3070", 8, 6, 46, 100, 1536, 16, 7840},
                           {"l4", 8, 9, 58, 100, 1536, 24, 22478},
                           {"h100-mig-1g.10gb", 9, 0, 16, 228, 2048, 32, 9984},
                           {"b200", 10, 0, 148, 228, 2048, 32, 182631},
                           {"rtx5090", 12, 0, 170, 100, 1536, 24, 32088}};
constexpr int kPortableClusterBlocks = 8;
constexpr size_t kContextBytes = size_t{500} << 20;

const Card* NamedCard() {
  const char* name = std::getenv("WARPLINE_PRETEND_GPU");
  if (name == nullptr || *name == '\0') return nullptr;
  for (const Card& card : kCards) {
    if (std::string_view(card.name) == name) return &card;
  }
  std::fprintf(stderr, "WARPLINE_PRETEND_GPU: no card is called %s\n", name);
  std::abort();
}

// The card that the code at `caller` sees, or null for the real one.
const Card* CardFor(const void* caller) {
  static const Card* const card = NamedCard();
  Dl_info library{};
  if (card == nullptr || dladdr(caller, &library) == 0) return card;
  const std::string_view path = library.dli_fname;
  return path.find("/torch/lib/") == std::string_view::npos ? card : nullptr;
}

#define CALLERS_CARD() CardFor(__builtin_return_address(0))
#define REAL(function) reinterpret_cast<decltype(&(function))>(dlsym(RTLD_NEXT, #function))

cudaError_t Refuse(const Card& card, const char* what, cudaError_t error) {
  std::fprintf(stderr, "%s has no room or support for %s\n", card.name, what);
  return error;
}

int Attribute(const Card& card, cudaDeviceAttr attribute, int real) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      return card.major;
    case cudaDevAttrComputeCapabilityMinor:
      return card.minor;
    case cudaDevAttrMultiProcessorCount:
      // Blocks that wait for each other would hang on multiprocessors that are not there.
      return std::min(card.multiprocessors, real);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return card.block_shared_bytes();
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return card.shared_kib << 10;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      return card.threads;
    case cudaDevAttrMaxBlocksPerMultiprocessor:
      return card.blocks;
    case cudaDevAttrClusterLaunch:
      return card.has_clusters() ? 1 : 0;
    default:
      return real;
  }
}

size_t SharedBytes(const void* kernel, size_t dynamic_bytes) {
  cudaFuncAttributes attributes{};
  cudaFuncGetAttributes(&attributes, kernel);
  return attributes.sharedSizeBytes + dynamic_bytes;
}

int ResidentBlocks(const Card& card, const void* kernel, int threads, size_t dynamic_bytes) {
  int real = 0;
  REAL(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags)(&real, kernel, threads,
                                                               dynamic_bytes, cudaOccupancyDefault);
  const int by_memory = (card.shared_kib << 10) / (SharedBytes(kernel, dynamic_bytes) + 1024);
  return std::min({real, by_memory, card.threads / threads, card.blocks});
}

cudaError_t CheckLaunch(const Card& card, const cudaLaunchConfig_t& config, const void* kernel) {
  const auto count = [](const auto& size) { return static_cast<int>(size.x * size.y * size.z); };
  for (const cudaLaunchAttribute& attribute : std::span(config.attrs, config.numAttrs)) {
    const cudaLaunchAttributeValue& value = attribute.val;
    if (attribute.id == cudaLaunchAttributeClusterDimension &&
        count(value.clusterDim) > (card.has_clusters() ? kPortableClusterBlocks : 0)) {
      return Refuse(card, "this cluster", cudaErrorInvalidClusterSize);
    }
    if (attribute.id == cudaLaunchAttributeProgrammaticStreamSerialization &&
        value.programmaticStreamSerializationAllowed != 0 && card.major < 9) {
      return Refuse(card, "programmatic dependent launch", cudaErrorNotSupported);
    }
    if (attribute.id == cudaLaunchAttributeCooperative && value.cooperative != 0 &&
        count(config.gridDim) >
            card.multiprocessors *
                ResidentBlocks(card, kernel, count(config.blockDim), config.dynamicSmemBytes)) {
      return Refuse(card, "this cooperative launch", cudaErrorCooperativeLaunchTooLarge);
    }
  }
  return cudaSuccess;
}

// What this process has taken with cudaMalloc. Other processes on the real GPU do not count.
class Allocations {
 public:
  static Allocations& Get() {
    static auto* const all = new Allocations;
    return *all;
  }
  void Add(void* memory, size_t bytes) {
    const std::lock_guard lock(mutex_);
    sizes_[memory] = bytes;
  }
  void Remove(void* memory) {
    const std::lock_guard lock(mutex_);
    sizes_.erase(memory);
  }
  size_t FreeBytes(const Card& card) {
    const std::lock_guard lock(mutex_);
    size_t bytes = (card.memory_mib << 20) - kContextBytes;
    for (const auto& [memory, size] : sizes_) bytes -= std::min(bytes, size);
    return bytes;
  }

 private:
  std::mutex mutex_;
  std::map<void*, size_t> sizes_;
};

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  const Card* card = CALLERS_CARD();
  const cudaError_t error = REAL(cudaDeviceGetAttribute)(value, attribute, device);
  if (card != nullptr && error == cudaSuccess) *value = Attribute(*card, attribute, *value);
  return error;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* gpu, int device) {
  const Card* card = CALLERS_CARD();
  const cudaError_t error = REAL(cudaGetDeviceProperties)(gpu, device);
  if (card == nullptr || error != cudaSuccess) return error;
  std::snprintf(gpu->name, sizeof(gpu->name), "Pretend %s", card->name);
  gpu->major = card->major;
  gpu->minor = card->minor;
  gpu->multiProcessorCount = std::min(card->multiprocessors, gpu->multiProcessorCount);
  gpu->sharedMemPerBlockOptin = card->block_shared_bytes();
  gpu->sharedMemPerMultiprocessor = card->shared_kib << 10;
  gpu->maxThreadsPerMultiProcessor = card->threads;
  gpu->maxBlocksPerMultiProcessor = card->blocks;
  gpu->clusterLaunch = card->has_clusters() ? 1 : 0;
  gpu->totalGlobalMem = card->memory_mib << 20;
  return error;
}

// No launch can have more than 48 KiB without this call, so it is the place to check.
cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  const Card* card = CALLERS_CARD();
  if (card != nullptr && attribute == cudaFuncAttributeMaxDynamicSharedMemorySize &&
      SharedBytes(kernel, value) > static_cast<size_t>(card->block_shared_bytes())) {
    return Refuse(*card, "this much shared memory", cudaErrorInvalidValue);
  }
  if (card != nullptr && attribute == cudaFuncAttributeNonPortableClusterSizeAllowed &&
      !card->has_clusters()) {
    return Refuse(*card, "clusters", cudaErrorInvalidValue);
  }
  return REAL(cudaFuncSetAttribute)(kernel, attribute, value);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** args) {
  static const auto real = REAL(cudaLaunchKernelExC);
  const Card* card = config->numAttrs > 0 ? CALLERS_CARD() : nullptr;
  const cudaError_t error = card == nullptr ? cudaSuccess : CheckLaunch(*card, *config, kernel);
  return error != cudaSuccess ? error : real(config, kernel, args);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* kernel,
                                                                   int threads, size_t bytes,
                                                                   unsigned flags) {
  const Card* card = CALLERS_CARD();
  const cudaError_t error = REAL(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags)(
      blocks, kernel, threads, bytes, flags);
  if (card != nullptr && error == cudaSuccess) {
    *blocks = ResidentBlocks(*card, kernel, threads, bytes);
  }
  return error;
}

cudaError_t cudaOccupancyMaxPotentialClusterSize(int* blocks, const void* kernel,
                                                 const cudaLaunchConfig_t* config) {
  const Card* card = CALLERS_CARD();
  if (card != nullptr && !card->has_clusters()) {
    return Refuse(*card, "clusters", cudaErrorNotSupported);
  }
  const cudaError_t error = REAL(cudaOccupancyMaxPotentialClusterSize)(blocks, kernel, config);
  if (card != nullptr) *blocks = std::min(*blocks, kPortableClusterBlocks);
  return error;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const Card* card = CALLERS_CARD();
  const cudaError_t error = REAL(cudaMemGetInfo)(free, total);
  if (card == nullptr || error != cudaSuccess) return error;
  *free = std::min(*free, Allocations::Get().FreeBytes(*card));
  *total = card->memory_mib << 20;
  return error;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  const Card* card = CALLERS_CARD();
  if (card != nullptr && bytes > Allocations::Get().FreeBytes(*card)) {
    return cudaErrorMemoryAllocation;
  }
  const cudaError_t error = REAL(cudaMalloc)(memory, bytes);
  if (card != nullptr && error == cudaSuccess) Allocations::Get().Add(*memory, bytes);
  return error;
}

cudaError_t cudaFree(void* memory) {
  Allocations::Get().Remove(memory);
  return REAL(cudaFree)(memory);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
