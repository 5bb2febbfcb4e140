// What the header of each file format says. Errors do not repeat the file's path.
#ifndef WARPLINE_TENSOR_FILE_LAYOUT_H_
#define WARPLINE_TENSOR_FILE_LAYOUT_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/escaping.h"
#include "tensor/file/input_file.h"
#include "tensor/shape.h"
#include "warpline/dtype.h"

namespace warpline {

// Where a tensor's elements lie in a file. Its bytes are all inside the file.
struct Layout {
  int64_t element_bytes() const { return is_short ? 2 : ElementBytes(dtype); }
  absl::StatusOr<int64_t> bytes() const {
    return TensorBytes(is_short ? DType::kF16 : dtype, shape);
  }

  DType dtype = DType::kF32;
  bool is_unsigned = false;
  bool is_short = false;  // 16-bit integers, as token ids often are. They are read as kI32.
  bool big_endian = false;
  bool fortran_order = false;
  std::vector<int64_t> shape;
  int64_t offset = 0;
};

// An element type, as each format spells it.
struct StoredType {
  const char* npy;
  const char* safetensors;
  DType dtype;
  bool is_unsigned;
  bool is_short = false;
};

// NumPy has no bfloat16; "V2" is what it writes for the one from ml_dtypes.
inline constexpr StoredType kStoredTypes[] = {
    {"f2", "F16", DType::kF16, false},     {"V2", "BF16", DType::kBF16, false},
    {"f4", "F32", DType::kF32, false},     {"f8", "F64", DType::kF64, false},
    {"i4", "I32", DType::kI32, false},     {"i8", "I64", DType::kI64, false},
    {"u4", "U32", DType::kI32, true},      {"u8", "U64", DType::kI64, true},
    {"b1", "BOOL", DType::kBool, false},   {"i2", "I16", DType::kI32, false, true},
    {"u2", "U16", DType::kI32, true, true}};

inline constexpr char kNpyMagic[] = "\x93NUMPY";

absl::StatusOr<Layout> ReadNpyLayout(const InputFile& file);

// An empty `name` stands for the file's only tensor.
absl::StatusOr<Layout> ReadSafetensorsLayout(const InputFile& file, const std::string& name);

// What comes before the rows in a file of one tensor, of two or more dimensions. `name` must need
// no escaping in JSON, and TensorBytes must accept the shape.
std::string NpyHeader(DType dtype, absl::Span<const int64_t> shape);
std::string SafetensorsHeader(const std::string& name, DType dtype,
                              absl::Span<const int64_t> shape);

// Text from a file, made short and safe for a terminal or a log.
inline std::string Printable(absl::string_view text) {
  constexpr size_t kShown = 120;
  return absl::CHexEscape(text.substr(0, kShown)) + (text.size() > kShown ? "..." : "");
}

}  // namespace warpline

#endif  // WARPLINE_TENSOR_FILE_LAYOUT_H_
