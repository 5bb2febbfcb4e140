#include "kernels/python/native/cuda_rows.h"

#include <algorithm>
#include <cstring>
#include <cub/block/block_scan.cuh>
#include <utility>

#include "kernels/cuda/status.h"
#include "kernels/gemm/arithmetic.h"
#include "kernels/sampling/option_rules.h"

namespace warpline::library {
namespace {

using kernels::DivideUp;
using kernels::RowParams;
using kernels::TokenEdit;

constexpr int kThreads = 128;
constexpr int kListThreads = 1024;

// From compute capability 9.0, every kernel here may start before the one ahead of it has ended,
// which hides most of the time that a launch takes. So each calls this before it touches memory.
__device__ void AwaitEarlierWork() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

struct Queue {
  template <typename... Args>
  absl::Status operator()(void (*kernel)(Args...), dim3 grid, int threads,
                          const std::type_identity_t<Args>&... args) const {
    cudaLaunchAttribute early = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
    early.val.programmaticStreamSerializationAllowed = 1;
    const unsigned attributes = starts_early ? 1 : 0;
    const cudaLaunchConfig_t config = {grid, dim3(threads), 0, stream, &early, attributes};
    WARPLINE_RETURN_IF_CUDA_ERROR(cudaLaunchKernelEx(&config, kernel, args...));
    return absl::OkStatus();
  }

  cudaStream_t stream;
  bool starts_early;
};

// ---- Uploads ----

template <int kCount>
struct Parcel {
  uint4 pieces[kCount];
};
constexpr int kSmallParcel = 128;
constexpr int kLargeParcel = 2000;  // A kernel's arguments may take 32,764 bytes.

template <int kCount>
__global__ void Unpack(const __grid_constant__ Parcel<kCount> parcel, int count, uint4* to) {
  AwaitEarlierWork();
  const int i = blockIdx.x * kThreads + threadIdx.x;
  if (i < count) to[i] = parcel.pieces[i];
}

template <int kCount>
absl::Status SendParcels(std::span<const std::byte> bytes, uint4* to, const Queue& queue) {
  Parcel<kCount> parcel = {};
  for (; !bytes.empty(); to += kCount) {
    const size_t size = std::min(bytes.size(), sizeof(parcel));
    std::memcpy(&parcel, bytes.data(), size);
    bytes = bytes.subspan(size);
    const int count = DivideUp(size, sizeof(uint4));
    WARPLINE_RETURN_IF_ERROR(
        queue(Unpack<kCount>, dim3(DivideUp(count, kThreads)), kThreads, parcel, count, to));
  }
  return absl::OkStatus();
}

// ---- Numbers ----

template <int kIndex>
__device__ bool TakeFloat(const Array& option, int64_t row, RowParams& params) {
  constexpr kernels::FloatOption kRule = kernels::kFloatOptions[kIndex];
  if (!option.given()) return true;
  const auto value = option.At<float>(row);
  if (kRule.Accepts(value)) kRule.Set(params, value);
  return kRule.Accepts(value);
}

template <int... kIndex>
__device__ bool TakeFloats(const NumberOptions& options, int64_t row, RowParams& params,
                           std::integer_sequence<int, kIndex...>) {
  return (int{TakeFloat<kIndex>(options.floats[kIndex], row, params)} & ...) != 0;
}

// A thread takes a row.
__global__ void WriteParams(const __grid_constant__ NumberOptions options, RowParams params,
                            const Launch launch, int32_t* status) {
  AwaitEarlierWork();
  const int32_t i = blockIdx.x * kThreads + threadIdx.x;
  if (i >= launch.rows) return;
  const int64_t row = launch.first + i;
  launch.SetOffsets(i, params);
  if (options.seed.given()) params.seed = options.seed.Integer(0);
  if (options.row_seeds.given()) {
    params.seed = options.row_seeds.Integer(row);
  } else {
    params.row_key += row;
  }
  if (options.step.given()) params.step = options.step.Integer(row);
  if (options.top_k.given()) {
    params.top_k = kernels::TopKParam(options.top_k.Integer(row), launch.vocabulary);
  }
  bool good =
      TakeFloats(options, row, params, std::make_integer_sequence<int, kFloatOptionCount>());
  if (options.tokens.given()) {
    const int64_t token = options.tokens.Integer(row);
    good &= token < launch.vocabulary;
    params.token = token >= 0 && token < launch.vocabulary ? token : 0;
  }
  launch.params[i] = params;
  status[row] = good ? 0 : kBadOption;
}

// ---- Masks ----

// A thread takes a word.
__global__ void WriteMasks(const Array mask, const Launch launch) {
  AwaitEarlierWork();
  const int32_t word = blockIdx.x * kThreads + threadIdx.x;
  if (word >= launch.mask_words) return;
  launch.masks[blockIdx.y * launch.mask_words + word] =
      MaskWord(mask, launch.first + blockIdx.y, word);
}

// For a block that takes a row. Calls `visit(token)` for each id but padding.
template <typename Visit>
__device__ void ForEachId(const Array& ids, const Launch& launch, int32_t* status, Visit visit) {
  const int64_t row = launch.first + blockIdx.x;
  for (int64_t i = threadIdx.x; i < ids.columns; i += kListThreads) {
    const int64_t token = ids.Integer(row, i);
    if (token >= launch.vocabulary) {
      status[row] = kBadOption;
    } else if (token >= 0) {
      visit(static_cast<int32_t>(token));
    }
  }
}

__global__ __launch_bounds__(kListThreads) void WriteAllowed(const Array ids, const Array all,
                                                             const Launch launch, int32_t* status) {
  AwaitEarlierWork();
  uint32_t* words = launch.masks + blockIdx.x * launch.mask_words;
  const bool allows_all = all.given() && all.At<uint8_t>(launch.first + blockIdx.x) != 0;
  for (int i = threadIdx.x; i < launch.mask_words; i += kListThreads) {
    words[i] = allows_all ? ~0U : 0;
  }
  __syncthreads();
  ForEachId(ids, launch, status,
            [&](int32_t token) { atomicOr(words + token / 32, 1U << token % 32); });
}

// ---- Edits ----

// Calls `visit(token, value)` for each bias that has an effect.
template <typename Visit>
__device__ void ForEachBias(const ListOptions& lists, const Launch& launch, int32_t* status,
                            Visit visit) {
  const int64_t row = launch.first + blockIdx.x;
  for (int64_t i = threadIdx.x; i < lists.bias_values.columns; i += kListThreads) {
    const auto value = lists.bias_values.At<float>(row, i);
    const int64_t token = lists.bias_ids.given() ? lists.bias_ids.Integer(row, i) : i;
    if (!kernels::IsBias(value) || token < 0 || token >= launch.vocabulary) {
      status[row] = kBadOption;
    } else if (value != 0) {
      visit(static_cast<int32_t>(token), value);
    }
  }
}

// The bitmap of a window takes 40 KiB, so it fits in any GPU's shared memory.
constexpr int kMostWordsEach = 10;
constexpr int kWindowTokens = 32 * kMostWordsEach * kListThreads;

// For a block that takes a row. Writes the edits of the window of tokens that begins at `start`,
// after the `written` ones of earlier windows, and returns how many there now are. It marks the
// edited tokens in a bitmap, which sorts them: a token's place is the number of marks before it.
__device__ int WriteWindow(const ListOptions& lists, const Launch& launch, int32_t* status,
                           int32_t start, int written) {
  using Scan = cub::BlockScan<int, kListThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ uint32_t marks[kMostWordsEach * kListThreads];
  __shared__ Scan::TempStorage scan;
  __shared__ int marks_before[kListThreads];  // Before each thread's own words.
  const int32_t tokens = min(kWindowTokens, launch.vocabulary - start);
  const int each = DivideUp(tokens, 32 * kListThreads);
  const int own = threadIdx.x * each;
  for (int word = own; word < own + each; ++word) marks[word] = start == 0 && word == 0 ? 1 : 0;
  __syncthreads();

  // Calls `visit(token - start, ...)` for the window's tokens alone.
  const auto within = [&](auto visit) {
    return [=](int32_t token, auto... value) {
      if (token >= start && token - start < tokens) visit(token - start, value...);
    };
  };
  const auto mark = within([&](int32_t at, auto...) { atomicOr(marks + at / 32, 1U << at % 32); });
  ForEachBias(lists, launch, status, mark);
  ForEachId(lists.prompt_tokens, launch, status, mark);
  ForEachId(lists.output_tokens, launch, status, mark);
  __syncthreads();

  int count = 0;
  for (int word = own; word < own + each; ++word) count += __popc(marks[word]);
  int next = 0;
  int marked = 0;
  Scan(scan).ExclusiveSum(count, next, marked);
  next += written;
  marks_before[threadIdx.x] = next;
  // A place is past the end only if another stream changes the lists while they are read.
  const int total = min(written + marked, launch.edit_places);
  TokenEdit* edits = launch.edits + blockIdx.x * launch.edit_places;
  for (int word = own; word < own + each; ++word) {
    for (uint32_t bits = marks[word]; bits != 0 && next < total; bits &= bits - 1) {
      edits[next++] = {.token = start + 32 * word + __ffs(bits) - 1};
    }
  }
  __syncthreads();

  const auto edit_of = [&](int32_t at) -> TokenEdit& {
    const int word = at / 32;
    int place = marks_before[word / each] + __popc(marks[word] & ((1U << at % 32) - 1));
    for (int earlier = word / each * each; earlier < word; ++earlier) {
      place += __popc(marks[earlier]);
    }
    return edits[min(place, total - 1)];
  };
  ForEachBias(lists, launch, status,
              within([&](int32_t at, float value) { edit_of(at).bias = value; }));
  ForEachId(lists.prompt_tokens, launch, status,
            within([&](int32_t at) { edit_of(at).repeated = 1; }));
  ForEachId(lists.output_tokens, launch, status, within([&](int32_t at) {
              TokenEdit& edit = edit_of(at);
              edit.repeated = 1;
              atomicAdd(&edit.count, 1);
            }));
  __syncthreads();
  return total;
}

__global__ __launch_bounds__(kListThreads) void WriteEdits(
    const __grid_constant__ ListOptions lists, const Launch launch, int32_t* status) {
  AwaitEarlierWork();
  int written = 0;
  for (int32_t start = 0; start < launch.vocabulary; start += kWindowTokens) {
    written = WriteWindow(lists, launch, status, start, written);
  }
  if (threadIdx.x == 0) launch.params[blockIdx.x].edit_count = written;
}

// ---- Results ----

// `lanes` threads take a row.
__global__ void WriteOutputs(const Launch launch, const Array scored, const RowOutputs outputs,
                             int lanes) {
  AwaitEarlierWork();
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  const int32_t i = thread / lanes;
  const bool bad_option = i < launch.rows && outputs.status[launch.first + i] == kBadOption;
  __syncthreads();
  if (i < launch.rows) FinishRow(launch, scored, outputs, i, bad_option, thread % lanes, lanes);
}

}  // namespace

absl::StatusOr<std::unique_ptr<RowKernels>> RowKernels::Create() {
  absl::Status status;
  cudaFuncAttributes attributes = {};
  const auto load = [&](auto... kernel) {
    (status.Update(kernels::CudaStatus(cudaFuncGetAttributes(&attributes, kernel), "loading")),
     ...);
  };
  load(Unpack<kSmallParcel>, Unpack<kLargeParcel>, WriteParams, WriteMasks, WriteAllowed,
       WriteEdits, WriteOutputs);
  WARPLINE_RETURN_IF_ERROR(status);
  // The code decides, not the GPU: a new GPU can run code for an older one, which does not wait.
  return std::make_unique<RowKernels>(/*starts_early=*/attributes.ptxVersion >= 90);
}

absl::Status RowKernels::Upload(std::span<const std::byte> bytes, void* to,
                                cudaStream_t stream) const {
  const Queue queue = {stream, starts_early_};
  return bytes.size() <= sizeof(Parcel<kSmallParcel>)
             ? SendParcels<kSmallParcel>(bytes, static_cast<uint4*>(to), queue)
             : SendParcels<kLargeParcel>(bytes, static_cast<uint4*>(to), queue);
}

absl::Status RowKernels::Prepare(const RowsCall& call, const RowParams& common,
                                 const Launch& launch, cudaStream_t stream) const {
  const Queue queue = {stream, starts_early_};
  const ListOptions& lists = call.lists;
  int32_t* const status = call.outputs.status;
  WARPLINE_RETURN_IF_ERROR(queue(WriteParams, dim3(DivideUp(launch.rows, kThreads)), kThreads,
                                 call.numbers, common, launch, status));
  if (lists.mask.given()) {
    const dim3 grid(DivideUp(launch.mask_words, kThreads), launch.rows);
    WARPLINE_RETURN_IF_ERROR(queue(WriteMasks, grid, kThreads, lists.mask, launch));
  } else if (lists.allowed_ids.given()) {
    WARPLINE_RETURN_IF_ERROR(queue(WriteAllowed, dim3(launch.rows), kListThreads, lists.allowed_ids,
                                   lists.allows_all, launch, status));
  }
  if (launch.edit_places == 0) return absl::OkStatus();
  return queue(WriteEdits, dim3(launch.rows), kListThreads, lists, launch, status);
}

absl::Status RowKernels::Finish(const RowsCall& call, const Launch& launch,
                                cudaStream_t stream) const {
  const Queue queue = {stream, starts_early_};
  const RowOutputs& outputs = call.outputs;
  const int lanes = outputs.top.places + outputs.list.places > 0 ? kThreads : 1;
  return queue(WriteOutputs, dim3(DivideUp(launch.rows * lanes, kThreads)), kThreads, launch,
               call.numbers.tokens, outputs, lanes);
}

}  // namespace warpline::library
