#include "tensor/file/tensor_file.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "tensor/file/convert.h"
#include "tensor/shape.h"
#include "tensor/status_macros.h"

namespace warpline {
namespace {

// Elements that are converted or transposed at a time, so that they stay in cache.
constexpr int64_t kBlockElements = 1 << 16;

// Both a path and a tensor's name may have colons, so the file is the longest prefix that exists.
std::pair<std::string, std::string> SplitSpec(const std::string& spec) {
  for (size_t end = spec.size(); end != 0 && end != std::string::npos;
       end = spec.rfind(':', end - 1)) {
    const std::string path = spec.substr(0, end);
    if (access(path.c_str(), F_OK) == 0) return {path, spec.substr(std::min(end + 1, spec.size()))};
  }
  return {spec, ""};
}

// What a file that starts with `start` is, and what to do about it.
const char* DescribeForeign(absl::string_view start) {
  constexpr std::pair<const char*, const char*> kKnown[] = {
      {"PK\x03\x04",
       "is a zip archive, as .npz and PyTorch's .pt files are; save the tensor with numpy.save or "
       "safetensors"},
      {"version https://git-lfs", "is a Git LFS pointer; fetch the real file with `git lfs pull`"},
      {"\x80", "is a Python pickle; save the tensor with numpy.save or safetensors"},
      {"\x1f\x8b", "is compressed with gzip; unpack it first"},
      {"GGUF", "is a GGUF model; use the model's .safetensors checkpoint"},
      {"\x89HDF", "is an HDF5 file; save the tensor with numpy.save or safetensors"}};
  if (start.empty()) return "is empty";
  for (const auto& [magic, description] : kKnown) {
    if (absl::StartsWith(start, magic)) return description;
  }
  const auto is_text = [](char c) { return absl::ascii_isprint(c) || absl::ascii_isspace(c); };
  return std::ranges::all_of(start, is_text)
             ? "is text, not a .npy or .safetensors file; save the tensor with numpy.save"
             : "is not a .npy or .safetensors file, or is truncated in its first bytes";
}

absl::StatusOr<Layout> ReadLayout(const InputFile& file, const std::string& name) {
  WARPLINE_ASSIGN_OR_RETURN(const std::string start,
                            file.ReadString(0, std::min<int64_t>(file.size(), 64)));
  if (absl::StartsWith(start, kNpyMagic)) {
    if (name.empty()) return ReadNpyLayout(file);
    return absl::InvalidArgumentError(
        absl::StrCat("is a .npy file, whose tensor has no name; leave out ':", name, "'"));
  }
  // Safetensors has no magic: look for the high half of a small length, and then JSON.
  if (start.size() > 8 && start.compare(4, 5, "\0\0\0\0{", 5) == 0) {
    return ReadSafetensorsLayout(file, name);
  }
  return absl::InvalidArgumentError(DescribeForeign(start));
}

absl::Status Named(const std::string& name, const absl::Status& status) {
  return status.ok() ? status
                     : absl::Status(status.code(), absl::StrCat(name, ": ", status.message()));
}

absl::Status RoundsToZeros(const std::string& spec, const std::string& what, DType as) {
  return absl::InvalidArgumentError(absl::StrCat(spec, ": rounding to ", DTypeName(as),
                                                 " leaves only zeros of ", what, "; scale it up",
                                                 as == DType::kF16 ? ", or use bf16" : ""));
}

// From 16 bits to 32, in place. It goes backwards, so that no value is overwritten unread.
void WidenShorts(bool is_unsigned, char* data, int64_t count) {
  for (int64_t i = count - 1; i >= 0; --i) {
    uint16_t bits = 0;
    std::memcpy(&bits, data + 2 * i, 2);
    const int32_t value = is_unsigned ? int32_t{bits} : int32_t{static_cast<int16_t>(bits)};
    std::memcpy(data + 4 * i, &value, 4);
  }
}

// Writes the transpose of `in`, which is [columns, rows], to `out`.
template <int64_t kSize>
void Transpose(const char* in, int64_t rows, int64_t columns, char* out, int64_t out_columns) {
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = 0; c < columns; ++c) {
      std::memcpy(out + (r * out_columns + c) * kSize, in + (c * rows + r) * kSize, kSize);
    }
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<TensorFile>> TensorFile::Open(const std::string& spec, Rank rank) {
  const auto [path, name] = SplitSpec(spec);
  absl::StatusOr<InputFile> file = InputFile::Open(path);
  if (!file.ok()) return Named(path, file.status());
  absl::StatusOr<Layout> layout = ReadLayout(*file, name);
  if (!layout.ok()) return Named(path, layout.status());
  if (layout->shape.size() > 2 && rank == Rank::kAny && layout->fortran_order) {
    return absl::InvalidArgumentError(
        absl::StrCat(spec, ": has shape ", ShapeText(layout->shape),
                     " in Fortran order; save it after numpy.ascontiguousarray"));
  }
  // NumPy's own limit is 64.
  if (layout->shape.size() > (rank == Rank::kAny ? 64 : 2)) {
    return absl::InvalidArgumentError(absl::StrCat(
        spec, ": has shape ", ShapeText(layout->shape), "; reshape it to [rows, columns]",
        layout->shape.size() == 3 ? ", or keep each sequence's last position with [:, -1]" : ""));
  }
  return absl::WrapUnique(new TensorFile(spec, path, *std::move(file), *std::move(layout)));
}

TensorFile::TensorFile(std::string spec, std::string path, InputFile file, Layout layout)
    : spec_(std::move(spec)),
      path_(std::move(path)),
      file_(std::move(file)),
      layout_(std::move(layout)) {
  // This cannot overflow: reading the layout multiplied the same sizes in the same order.
  for (size_t i = 1; i < shape().size(); ++i) rows_ *= shape()[i - 1];
}

absl::Status TensorFile::ReadRows(int64_t first, int64_t count, DType as, void* out) const {
  WARPLINE_RETURN_IF_ERROR(CheckRead(first, count, rows(), as));
  auto* bytes = static_cast<char*>(out);
  return Named(spec_, transposed() ? ReadTransposed(first, count, as, bytes)
                                   : ReadStored(first * columns(), count * columns(), as, bytes));
}

absl::Status TensorFile::ReadElements(int64_t first, int64_t count, DType as, void* out) const {
  WARPLINE_RETURN_IF_ERROR(CheckRead(first, count, rows() * columns(), as));
  return Named(spec_, ReadStored(first, count, as, static_cast<char*>(out)));
}

absl::Status TensorFile::CheckSurvivesRounding(DType as) const {
  if (as == dtype()) return absl::OkStatus();
  const int64_t total = rows() * columns();
  std::vector<double> block(std::min(total, kBlockElements));
  bool had_values = false;
  for (int64_t first = 0; first < total; first += kBlockElements) {
    const int64_t count = std::min(total - first, kBlockElements);
    WARPLINE_RETURN_IF_ERROR(ReadElements(first, count, dtype(), block.data()));
    if (AllZero(dtype(), block.data(), count)) continue;
    had_values = true;
    WARPLINE_RETURN_IF_ERROR(ReadElements(first, count, as, block.data()));
    if (!AllZero(as, block.data(), count)) return absl::OkStatus();
  }
  return had_values ? RoundsToZeros(spec_, "the matrix", as) : absl::OkStatus();
}

absl::Status TensorFile::CheckRowsSurvivedRounding(int64_t first, int64_t count, DType as,
                                                   const void* rounded) const {
  if (as == dtype() || columns() == 0) return absl::OkStatus();
  const auto row_is_zero = [&](DType type, const void* rows, int64_t row) {
    return AllZero(type, static_cast<const char*>(rows) + row * columns() * ElementBytes(type),
                   columns());
  };
  // Rows of zeros, such as padding, come in runs, which are read again a block at a time.
  const int64_t block_rows = std::max<int64_t>(kBlockElements / columns(), 1);
  std::vector<double> block;
  for (int64_t row = 0; row < count; ++row) {
    int64_t run = 0;
    while (row + run < count && run < block_rows && row_is_zero(as, rounded, row + run)) ++run;
    if (run == 0) continue;
    block.resize(run * columns());
    WARPLINE_RETURN_IF_ERROR(ReadRows(first + row, run, dtype(), block.data()));
    for (int64_t i = 0; i < run; ++i) {
      if (!row_is_zero(dtype(), block.data(), i)) {
        return RoundsToZeros(spec_, absl::StrCat("row ", first + row + i), as);
      }
    }
    row += run - 1;
  }
  return absl::OkStatus();
}

absl::Status TensorFile::CheckRead(int64_t first, int64_t count, int64_t limit, DType as) const {
  if (first < 0 || count < 0 || count > limit - first) {
    return absl::OutOfRangeError(
        absl::StrCat(spec_, ": cannot read ", count, " from ", first, " of ", limit));
  }
  if (as == dtype() || (is_float() && IsFloat(as)) || (IsInteger(dtype()) && as == DType::kI64)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      absl::StrCat(spec_, ": holds ", DTypeName(dtype()), "; expected ", DTypeName(as)));
}

// `first` and `count` are in elements, in the order in which they are stored.
absl::Status TensorFile::ReadStored(int64_t first, int64_t count, DType as, char* out) const {
  const int64_t size = ElementBytes(dtype());
  const auto read = [&](int64_t from, int64_t elements, char* into) {
    const int64_t stored = layout_.element_bytes();
    WARPLINE_RETURN_IF_ERROR(file_.Read(layout_.offset + from * stored, elements * stored, into));
    if (layout_.big_endian) SwapBytes(layout_.is_short ? DType::kF16 : dtype(), into, elements);
    if (layout_.is_short) WidenShorts(is_unsigned(), into, elements);
    return absl::OkStatus();
  };
  if (as == dtype()) return read(first, count, out);

  std::vector<char> block(std::min(count, kBlockElements) * size);
  for (int64_t done = 0; done < count; done += kBlockElements) {
    const int64_t elements = std::min(count - done, kBlockElements);
    WARPLINE_RETURN_IF_ERROR(read(first + done, elements, block.data()));
    char* into = out + done * ElementBytes(as);
    if (!is_float()) {
      WidenIntegers(is_unsigned(), block.data(), elements, into);
    } else if (const auto misfit = ConvertFloats(dtype(), block.data(), elements, as, into)) {
      const int64_t at = first + done + misfit->index;
      return absl::InvalidArgumentError(absl::StrCat(
          "the value ", misfit->value, " at row ", transposed() ? at % rows() : at / columns(),
          ", column ", transposed() ? at / rows() : at % columns(), " does not fit ",
          DTypeName(as)));
    }
  }
  return absl::OkStatus();
}

absl::Status TensorFile::ReadTransposed(int64_t first, int64_t count, DType as, char* out) const {
  constexpr int64_t kWidth = 32;
  constexpr int64_t kHeight = kBlockElements / kWidth;
  const int64_t size = ElementBytes(as);
  const auto transpose = std::array{Transpose<1>, Transpose<2>, Transpose<4>, Transpose<8>}.at(
      std::countr_zero(static_cast<uint64_t>(size)));
  std::vector<char> block(std::min(count, kHeight) * kWidth * size);
  for (int64_t left = 0; left < columns(); left += kWidth) {
    const int64_t width = std::min(columns() - left, kWidth);
    for (int64_t top = 0; top < count; top += kHeight) {
      const int64_t height = std::min(count - top, kHeight);
      for (int64_t c = 0; c < width; ++c) {
        WARPLINE_RETURN_IF_ERROR(
            ReadStored((left + c) * rows() + first + top, height, as, &block[c * height * size]));
      }
      transpose(block.data(), height, width, out + (top * columns() + left) * size, columns());
    }
  }
  return absl::OkStatus();
}

}  // namespace warpline
