// The functions that Python calls, through TVM FFI. It passes tensors by DLPack, and lends us
// PyTorch's current stream and its allocator, so nothing here is built against PyTorch or Python.
// warpline_kernels/_launch.py gives the arguments in the order in which they are read here.

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>
#include <optional>
#include <span>
#include <string>

#include "absl/container/inlined_vector.h"
#include "kernels/python/native/operations.h"

namespace warpline::library {
namespace {

namespace ffi = tvm::ffi;

constexpr int64_t kMaxDimension = kernels::kMaxVocabulary;

DType DTypeOf(DLDataType type) {
  if (type.code == kDLBool) return DType::kBool;
  if (type.code == kDLBfloat) return DType::kBF16;
  if (type.code == kDLFloat) return type.bits == 16 ? DType::kF16 : DType::kF32;
  return type.bits == 32 ? DType::kI32 : DType::kI64;
}

void* DataOf(const DLTensor& tensor) {
  return static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
}

template <typename T>
T* AlignedUp(void* memory) {
  const auto address = reinterpret_cast<uintptr_t>(memory);
  return reinterpret_cast<T*>(static_cast<std::byte*>(memory) + -address % 256);
}

// Reads a call's arguments in order. The first is a tensor on the device that runs the call.
class Arguments {
 public:
  explicit Arguments(ffi::PackedArgs args)
      : args_(args), device_(args[0].cast<DLTensor*>()->device) {}

  template <typename T>
  T Next() {
    return NextValue().cast<T>();
  }

  template <typename T>
  std::optional<T> NextOrNone() {
    const ffi::AnyView value = NextValue();
    return value == nullptr ? std::nullopt : std::optional(value.cast<T>());
  }

  // The start of a tensor, or null for None.
  template <typename T>
  T* NextData() {
    const auto tensor = NextOrNone<DLTensor*>();
    return tensor ? static_cast<T*>(DataOf(**tensor)) : nullptr;
  }

  // None, a number, or a tensor of up to two dimensions. A vector is a column.
  Array NextArray() {
    const ffi::AnyView value = NextValue();
    if (value == nullptr) return {};
    if (value.type_index() == ffi::TypeIndex::kTVMFFIInt) {
      return {&(numbers_.at(next_).integer = value.cast<int64_t>()), 1, 1, 0, 0, DType::kI64};
    }
    if (value.type_index() == ffi::TypeIndex::kTVMFFIFloat) {
      return {&(numbers_.at(next_).real = value.cast<double>()), 1, 1, 0, 0, DType::kF32};
    }
    const DLTensor& tensor = *value.cast<DLTensor*>();
    const int64_t rows = tensor.ndim > 0 ? tensor.shape[0] : 1;
    const int64_t columns = tensor.ndim > 1 ? tensor.shape[1] : 1;
    const bool dense = tensor.strides == nullptr;
    return {.data = DataOf(tensor),
            .rows = rows,
            .columns = columns,
            .row_stride = dense || tensor.ndim < 1 ? columns : tensor.strides[0],
            .column_stride = dense || tensor.ndim < 2 ? 1 : tensor.strides[1],
            .dtype = DTypeOf(tensor.dtype),
            .on_host = tensor.device.device_type != kDLCUDA};
  }

  // An empty tensor counts as None.
  void NextOption(Array& option) {
    if (const Array given = NextArray(); given.given()) option = given;
  }

  // A contiguous tensor, with all its leading dimensions as rows.
  Array NextDense() {
    const DLTensor& tensor = *Next<DLTensor*>();
    const int64_t* const last = tensor.shape + tensor.ndim - 1;
    const int64_t rows =
        std::reduce<const int64_t*>(tensor.shape, last, int64_t{1}, std::multiplies());
    return {DataOf(tensor), rows, *last, *last, 1, DTypeOf(tensor.dtype)};
  }

  // Weights, and their screen if any argument follows.
  kernels::ScreenedHead NextWeights() {
    const DLTensor& weights = *Next<DLTensor*>();
    void* const screen = done() ? nullptr : NextData<void>();
    return {DTypeOf(weights.dtype), DataOf(weights), weights.shape[0], weights.shape[1],
            screen == nullptr ? nullptr : AlignedUp<void>(screen)};
  }

  // A head comes last, if there is one. It may stop after its weights.
  std::optional<Head> NextHead() {
    if (done()) return std::nullopt;
    const kernels::ScreenedHead weights = NextWeights();
    if (done()) return Head{weights};
    // Braces evaluate in order.
    return Head{weights, {NextData<float>(), Next<float>(), Next<float>()}, Next<bool>()};
  }

  // Runs `body(device, allocate)`, and raises its error.
  template <typename Body>
  void Run(Body body) {
    absl::InlinedVector<ffi::Tensor, 2> scratch;
    const auto allocate = [&](int64_t bytes) {
      // PyTorch aligns memory to 256 bytes only on a GPU.
      const int64_t size = bytes + (device_.device_type == kDLCUDA ? 0 : 256);
      scratch.push_back(ffi::Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, {&size, 1},
                                                  DLDataType{kDLUInt, 8, 1}, device_));
      return AlignedUp<std::byte>(scratch.back().data_ptr());
    };
    const Place place{device_.device_id, TVMFFIEnvGetStream(device_.device_type, device_.device_id),
                      allocate};
    const absl::Status status =
        WithDevice(place, [&](Device& device) { return body(device, place.allocate); });
    if (status.ok()) return;
    throw ffi::Error(absl::IsInvalidArgument(status) ? "ValueError" : "RuntimeError",
                     std::string(status.message()), "");
  }

 private:
  union Number {
    int64_t integer;
    float real;
  };

  bool done() const { return next_ == args_.size(); }

  ffi::AnyView NextValue() {
    TVM_FFI_ICHECK_LT(next_, args_.size());
    return args_[next_++];
  }

  const ffi::PackedArgs args_;
  const DLDevice device_;
  int next_ = 0;
  std::array<Number, 32> numbers_;  // What the Array of a number points to, by argument.
};

void Rows(ffi::PackedArgs packed) {
  Arguments args(packed);
  RowsCall call;
  call.input = args.NextArray();
  call.task = static_cast<kernels::RowTask>(args.Next<int>());
  call.logprobs = args.NextOrNone<int32_t>();
  call.list_size = args.NextOrNone<int32_t>();
  call.kind = static_cast<kernels::InputKind>(args.Next<int>());
  call.first_row = args.Next<int64_t>();
  call.mode = static_cast<kernels::LogprobsMode>(args.Next<int>());
  const auto read = [&](Array& option) { args.NextOption(option); };
  call.numbers.ForEach(read);
  call.lists.ForEach(read);
  call.outputs = {args.NextData<int32_t>(),
                  args.NextData<int64_t>(),
                  args.NextData<float>(),
                  args.NextData<float>(),
                  args.NextData<int64_t>(),
                  {args.NextData<int64_t>(), args.NextData<float>(), call.logprobs.value_or(0)},
                  {args.NextData<int64_t>(), args.NextData<float>(), call.list_size.value_or(0)}};
  call.head = args.NextHead();
  args.Run([&](Device& device, Allocate allocate) { return RunRows(call, device, allocate); });
}

// Draw and Gemm are given tensors that Python has not checked, because checking them there takes
// longer, and a small call waits for the host. Unless these are right and need no conversion, both
// do nothing and return false.

bool IsHalf(DLDataType type) {
  return (type.code == kDLFloat || type.code == kDLBfloat) && type.bits == 16;
}

bool ShareDevice(const DLTensor& a, const DLTensor& b) {
  return a.device.device_type == b.device.device_type && a.device.device_id == b.device.device_id;
}

bool AreRows(const DLTensor& rows) {
  const bool is_float =
      IsHalf(rows.dtype) || (rows.dtype.code == kDLFloat && rows.dtype.bits == 32);
  return is_float && rows.ndim > 0 && rows.shape[rows.ndim - 1] > 0 &&
         rows.shape[rows.ndim - 1] <= kMaxDimension && ffi::IsContiguous(rows);
}

// None, a number from 0 to below 2^63, or a tensor of integers beside `rows`.
bool AreIntegers(ffi::AnyView option, const DLTensor& rows, int most_dimensions) {
  if (option == nullptr) return true;
  if (option.type_index() == ffi::TypeIndex::kTVMFFIInt) return option.cast<int64_t>() >= 0;
  if (option.type_index() != ffi::TypeIndex::kTVMFFITensor) return false;
  const DLTensor& tensor = *option.cast<DLTensor*>();
  return tensor.dtype.code == kDLInt && tensor.dtype.bits >= 32 && tensor.ndim <= most_dimensions &&
         ShareDevice(tensor, rows);
}

// Rows, for tokens alone and with only the usual options.
bool Draw(ffi::PackedArgs packed) {
  const DLTensor& rows = *packed[0].cast<DLTensor*>();
  if (!AreRows(rows) || !AreIntegers(packed[1], rows, 0) || !AreIntegers(packed[2], rows, 1) ||
      !AreIntegers(packed[3], rows, 1) || !AreIntegers(packed[4], rows, 1)) {
    return false;
  }
  Arguments args(packed);
  RowsCall call;
  call.input = args.NextDense();
  NumberOptions& numbers = call.numbers;
  for (Array* option : {&numbers.seed, &numbers.row_seeds, &numbers.step, &numbers.top_k}) {
    args.NextOption(*option);
  }
  // These are top-p, min-p and the temperature.
  for (Array& option : std::span(numbers.floats).first(3)) args.NextOption(option);
  call.kind = static_cast<kernels::InputKind>(args.Next<int>());
  call.outputs = {args.NextData<int32_t>(), args.NextData<int64_t>()};
  args.Run([&](Device& device, Allocate allocate) { return RunRows(call, device, allocate); });
  return true;
}

bool AreOperands(const DLTensor& a, const DLTensor& b) {
  const auto is_ready = [](const DLTensor& tensor) {
    const bool aligned = reinterpret_cast<uintptr_t>(DataOf(tensor)) % 16 == 0;
    return IsHalf(tensor.dtype) && ffi::IsContiguous(tensor) &&
           (aligned || tensor.device.device_type == kDLCPU);
  };
  return a.ndim > 0 && b.ndim == 2 && a.shape[a.ndim - 1] == b.shape[1] &&
         std::max(b.shape[0], b.shape[1]) <= kMaxDimension && is_ready(a) && is_ready(b) &&
         a.dtype.code == b.dtype.code && ShareDevice(a, b);
}

bool Gemm(ffi::PackedArgs packed) {
  if (!AreOperands(*packed[0].cast<DLTensor*>(), *packed[2].cast<DLTensor*>())) return false;
  Arguments args(packed);
  const Array a = args.NextDense();
  const DLTensor& c = *args.Next<DLTensor*>();
  const GemmCall call{a, args.NextHead().value(), DTypeOf(c.dtype), DataOf(c)};
  args.Run([&](Device& device, Allocate allocate) { return RunGemm(call, device, allocate); });
  return true;
}

// The size of the tensor for the weights' screen. 0 if they can have none, or unless `always`, if
// not even a greedy row would gain by one.
int64_t ScreenSize(ffi::PackedArgs packed) {
  Arguments args(packed);
  const kernels::ScreenedHead head = args.NextWeights();
  if (!kernels::CanScreen(head.tokens, head.width)) return 0;
  bool wanted = args.Next<bool>();
  args.Run([&](Device& device, Allocate /*allocate*/) {
    const kernels::RowParams greedy[] = {{.temperature = 0}};
    wanted |= device.ScreenPays(head, greedy);
    return absl::OkStatus();
  });
  return wanted ? kernels::ScreenBytes(head.tokens, head.width) + 256 : 0;
}

void BuildScreen(ffi::PackedArgs packed) {
  Arguments args(packed);
  const kernels::ScreenedHead head = args.NextWeights();
  args.Run([&](Device& device, Allocate /*allocate*/) {
    return device.BuildScreen({head, 0, head.tokens});
  });
}

void StartWith(int threads, bool use_cublas) { Start({threads, use_cublas}); }

template <auto kFunction>
int CallPacked(const TVMFFIAny* args, int32_t count, TVMFFIAny* result) {
  TVM_FFI_SAFE_CALL_BEGIN();
  const ffi::PackedArgs packed(reinterpret_cast<const ffi::AnyView*>(args), count);
  if constexpr (std::is_void_v<decltype(kFunction(packed))>) {
    kFunction(packed);
  } else {
    *reinterpret_cast<ffi::Any*>(result) = kFunction(packed);
  }
  TVM_FFI_SAFE_CALL_END();
}

}  // namespace

#define WARPLINE_EXPORT_PACKED(name, function)                                                    \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void*, const TVMFFIAny* args, int32_t count, \
                                                     TVMFFIAny* result) {                         \
    return CallPacked<function>(args, count, result);                                             \
  }

WARPLINE_EXPORT_PACKED(rows, Rows)
WARPLINE_EXPORT_PACKED(draw, Draw)
WARPLINE_EXPORT_PACKED(gemm, Gemm)
WARPLINE_EXPORT_PACKED(screen_size, ScreenSize)
WARPLINE_EXPORT_PACKED(build_screen, BuildScreen)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(start, StartWith)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(await_background, AwaitBackground)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(stop, Stop)

}  // namespace warpline::library
