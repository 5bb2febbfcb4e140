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

// Every kernel here may start before the one ahead of it has ended, which hides most of the time
// that a launch takes. So each calls this before it touches memory.
__device__ void AwaitEarlierWork() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

template <typename... Args>
absl::Status Queue(void (*kernel)(Args...), dim3 grid, int threads, size_t shared_bytes,
                   cudaStream_t stream, const std::type_identity_t<Args>&... args) {
  cudaLaunchAttribute early = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {grid, dim3(threads), shared_bytes, stream, &early, 1};
  WARPLINE_RETURN_IF_CUDA_ERROR(cudaLaunchKernelEx(&config, kernel, args...));
  return absl::OkStatus();
}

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
absl::Status Upload(std::span<const std::byte> bytes, uint4* to, cudaStream_t stream) {
  Parcel<kCount> parcel = {};
  for (; !bytes.empty(); to += kCount) {
    const size_t size = std::min(bytes.size(), sizeof(parcel));
    std::memcpy(&parcel, bytes.data(), size);
    bytes = bytes.subspan(size);
    const int count = DivideUp(size, sizeof(uint4));
    WARPLINE_RETURN_IF_ERROR(Queue(Unpack<kCount>, dim3(DivideUp(count, kThreads)), kThreads, 0,
                                   stream, parcel, count, to));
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

__host__ __device__ constexpr int MarkWordsEach(int vocabulary) {
  return DivideUp(vocabulary, 32 * kListThreads);
}

constexpr size_t MarkBytes(int vocabulary) {
  return MarkWordsEach(vocabulary) * kListThreads * sizeof(uint32_t);
}

// A block takes a row. It marks the edited tokens in a bitmap, which sorts them: a token's place
// among the edits is the number of marks before its own.
__global__ __launch_bounds__(kListThreads) void WriteEdits(
    const __grid_constant__ ListOptions lists, const Launch launch, int32_t* status) {
  using Scan = cub::BlockScan<int, kListThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  extern __shared__ uint32_t marks[];
  __shared__ Scan::TempStorage scan;
  __shared__ int marks_before[kListThreads];  // Before each thread's own words.
  const int each = MarkWordsEach(launch.vocabulary);
  const int own = threadIdx.x * each;
  for (int word = own; word < own + each; ++word) marks[word] = word == 0 ? 1 : 0;
  AwaitEarlierWork();
  __syncthreads();

  const auto mark = [&](int32_t token) { atomicOr(marks + token / 32, 1U << token % 32); };
  ForEachBias(lists, launch, status, [&](int32_t token, float) { mark(token); });
  ForEachId(lists.prompt_tokens, launch, status, mark);
  ForEachId(lists.output_tokens, launch, status, mark);
  __syncthreads();

  int count = 0;
  for (int word = own; word < own + each; ++word) count += __popc(marks[word]);
  int next = 0;
  int total = 0;
  Scan(scan).ExclusiveSum(count, next, total);
  marks_before[threadIdx.x] = next;
  TokenEdit* edits = launch.edits + blockIdx.x * launch.edit_places;
  for (int word = own; word < own + each; ++word) {
    for (uint32_t bits = marks[word]; bits != 0; bits &= bits - 1) {
      edits[next++] = {.token = 32 * word + __ffs(bits) - 1};
    }
  }
  if (threadIdx.x == 0) launch.params[blockIdx.x].edit_count = total;
  __syncthreads();

  const auto edit_of = [&](int32_t token) -> TokenEdit& {
    const int word = token / 32;
    int place = marks_before[word / each] + __popc(marks[word] & ((1U << token % 32) - 1));
    for (int earlier = word / each * each; earlier < word; ++earlier) {
      place += __popc(marks[earlier]);
    }
    // Past the end only if another stream has changed the lists since they were marked.
    return edits[min(place, total - 1)];
  };
  ForEachBias(lists, launch, status,
              [&](int32_t token, float value) { edit_of(token).bias = value; });
  ForEachId(lists.prompt_tokens, launch, status,
            [&](int32_t token) { edit_of(token).repeated = 1; });
  ForEachId(lists.output_tokens, launch, status, [&](int32_t token) {
    TokenEdit& edit = edit_of(token);
    edit.repeated = 1;
    atomicAdd(&edit.count, 1);
  });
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

absl::Status LoadRowKernels() {
  WARPLINE_RETURN_IF_CUDA_ERROR(cudaFuncSetAttribute(
      WriteEdits, cudaFuncAttributeMaxDynamicSharedMemorySize, MarkBytes(kernels::kMaxVocabulary)));
  const auto load = [](auto... kernel) {
    absl::Status status;
    cudaFuncAttributes attributes;
    (status.Update(kernels::CudaStatus(cudaFuncGetAttributes(&attributes, kernel), "loading")),
     ...);
    return status;
  };
  return load(Unpack<kSmallParcel>, Unpack<kLargeParcel>, WriteParams, WriteMasks, WriteAllowed,
              WriteOutputs);
}

absl::Status LaunchUpload(std::span<const std::byte> bytes, void* to, cudaStream_t stream) {
  return bytes.size() <= sizeof(Parcel<kSmallParcel>)
             ? Upload<kSmallParcel>(bytes, static_cast<uint4*>(to), stream)
             : Upload<kLargeParcel>(bytes, static_cast<uint4*>(to), stream);
}

absl::Status LaunchPrepare(const RowsCall& call, const RowParams& common, const Launch& launch,
                           cudaStream_t stream) {
  const ListOptions& lists = call.lists;
  int32_t* const status = call.outputs.status;
  WARPLINE_RETURN_IF_ERROR(Queue(WriteParams, dim3(DivideUp(launch.rows, kThreads)), kThreads, 0,
                                 stream, call.numbers, common, launch, status));
  if (lists.mask.given()) {
    const dim3 grid(DivideUp(launch.mask_words, kThreads), launch.rows);
    WARPLINE_RETURN_IF_ERROR(Queue(WriteMasks, grid, kThreads, 0, stream, lists.mask, launch));
  } else if (lists.allowed_ids.given()) {
    WARPLINE_RETURN_IF_ERROR(Queue(WriteAllowed, dim3(launch.rows), kListThreads, 0, stream,
                                   lists.allowed_ids, lists.allows_all, launch, status));
  }
  if (launch.edit_places == 0) return absl::OkStatus();
  return Queue(WriteEdits, dim3(launch.rows), kListThreads, MarkBytes(launch.vocabulary), stream,
               lists, launch, status);
}

absl::Status LaunchFinish(const RowsCall& call, const Launch& launch, cudaStream_t stream) {
  const RowOutputs& outputs = call.outputs;
  const int lanes = outputs.top.places + outputs.list.places > 0 ? kThreads : 1;
  return Queue(WriteOutputs, dim3(DivideUp(launch.rows * lanes, kThreads)), kThreads, 0, stream,
               launch, call.numbers.tokens, outputs, lanes);
}

}  // namespace warpline::library
