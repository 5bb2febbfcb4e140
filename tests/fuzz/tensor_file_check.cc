// The check that the .npy and .safetensors targets share.
#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "tensor/file/tensor_file.h"
#include "tests/fuzz/fuzz.h"
#include "tests/tensor/memory_file.h"

namespace warpline::fuzz {
namespace {

void CheckError(const absl::Status& status, const std::string& path) {
  const absl::string_view message = status.message();
  Require(absl::StartsWith(message, path), "an error names the file");
  Require(message.size() < 32'000, "an error is short");
  Require(std::all_of(message.begin(), message.end(),
                      [](char c) { return absl::ascii_isprint(c) || c == '\n'; }),
          "an error is safe to print");
}

void CheckReads(const TensorFile& file, DType as, const std::string& path) {
  const int64_t row_bytes = file.columns() * ElementBytes(as);
  std::vector<char> whole(file.rows() * row_bytes);
  if (const absl::Status status = file.ReadRows(0, file.rows(), as, whole.data()); !status.ok()) {
    Require(as != file.dtype() && absl::StrContains(status.message(), "does not fit"),
            "a file that opens can be read");
    CheckError(status, path);
    return;
  }
  std::vector<char> row(row_bytes);
  for (int64_t r = 0; r < file.rows(); ++r) {
    Require(file.ReadRows(r, 1, as, row.data()).ok() &&
                std::equal(row.begin(), row.end(), whole.begin() + r * row_bytes),
            "a row read alone is the same");
  }
}

bool CheckTensor(const std::string& path, const char* name, size_t file_bytes) {
  const auto opened = TensorFile::Open(path + name);
  if (!opened.ok()) {
    CheckError(opened.status(), path);
    return false;
  }
  const TensorFile& file = **opened;
  Require(file.rows() >= 0 && file.columns() >= 0, "sizes are not negative");
  Require(!file.ReadRows(file.rows(), 1, file.dtype(), nullptr).ok(), "reads stay in range");
  if (file.rows() == 0 || file.columns() == 0) {
    Require(file.ReadRows(0, file.rows(), file.dtype(), nullptr).ok(), "an empty tensor reads");
    return true;
  }
  const int64_t fewest_bytes = file.dtype() == DType::kI32 ? 2 : ElementBytes(file.dtype());
  Require(file.rows() <= static_cast<int64_t>(file_bytes) / file.columns() / fewest_bytes,
          "the tensor lies inside the file");
  CheckReads(file, file.dtype(), path);
  if (file.is_float()) CheckReads(file, DType::kF16, path);
  if (IsInteger(file.dtype())) CheckReads(file, DType::kI64, path);
  return true;
}

}  // namespace

bool Check(const std::string& input) {
  const MemoryFile file(input);
  const bool unnamed = CheckTensor(file.path(), "", input.size());
  return CheckTensor(file.path(), ":head", input.size()) || unnamed;
}

}  // namespace warpline::fuzz
