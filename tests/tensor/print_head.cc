// Shows tests/e2e/checkpoint_readers.py what the C++ reader of checkpoints finds.
//
// Usage: print-head head|tensor SPEC FOLDER
//
// Prints the types, shapes, scale and cap as JSON, and writes the bytes of each tensor to FOLDER.
#include <fstream>
#include <iostream>
#include <string>

#include "absl/strings/str_format.h"
#include "tensor/file/checkpoint.h"
#include "tensor/shape.h"
#include "tensor/status_macros.h"

namespace warpline {
namespace {

absl::StatusOr<std::string> Save(const TensorFile* file, const std::string& path) {
  if (file == nullptr) return "null";
  std::string bytes(file->rows() * file->columns() * ElementBytes(file->dtype()), '\0');
  WARPLINE_RETURN_IF_ERROR(file->ReadRows(0, file->rows(), file->dtype(), bytes.data()));
  std::ofstream(path, std::ios::binary) << bytes;
  return absl::StrFormat(R"(["%s", %s])", DTypeName(file->dtype()), ShapeText(file->shape()));
}

std::string Number(std::optional<float> value) {
  return value ? absl::StrFormat("%.17g", *value) : "null";
}

absl::Status Print(const std::string& what, const std::string& spec, const std::string& folder) {
  HeadFiles head;
  if (what == "head") {
    WARPLINE_ASSIGN_OR_RETURN(head, OpenHead(spec));
  } else {
    WARPLINE_ASSIGN_OR_RETURN(head.matrix, OpenTensor(spec));
  }
  WARPLINE_ASSIGN_OR_RETURN(const std::string matrix, Save(head.matrix.get(), folder + "/matrix"));
  WARPLINE_ASSIGN_OR_RETURN(const std::string bias, Save(head.bias.get(), folder + "/bias"));
  absl::PrintF("{\"matrix\": %s, \"bias\": %s, \"scale\": %s, \"soft_cap\": %s}\n", matrix, bias,
               Number(head.scale), Number(head.soft_cap));
  return absl::OkStatus();
}

}  // namespace
}  // namespace warpline

int main(int argc, char** argv) {
  if (argc != 4) {
    std::cerr << "Usage: print-head head|tensor SPEC FOLDER\n";
    return 2;
  }
  const absl::Status status = warpline::Print(argv[1], argv[2], argv[3]);
  std::cerr << status.message();
  return status.ok() ? 0 : 1;
}
