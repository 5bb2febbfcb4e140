// Listing the tensors of a .safetensors file. To read one of them, use TensorFile.
#ifndef WARPLINE_TENSOR_FILE_SAFETENSORS_H_
#define WARPLINE_TENSOR_FILE_SAFETENSORS_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tensor/file/input_file.h"

namespace warpline {

// A tensor as the file's header describes it. Its type may be one that Warpline cannot read.
struct SafetensorsEntry {
  int64_t bytes() const { return offsets[1] - offsets[0]; }

  std::string name;
  std::string dtype;
  std::vector<int64_t> shape;
  std::vector<int64_t> offsets;  // Its start and end, counted from the start of the data.
};

struct SafetensorsContents {
  std::vector<SafetensorsEntry> entries;
  int64_t data_at = 0;
};

// Errors do not repeat the file's path.
absl::StatusOr<SafetensorsContents> ReadSafetensorsContents(const InputFile& file);

// Lines to end an error with: the 20 largest tensors, with their types and shapes. A checkpoint has
// hundreds of tensors, and its head is among the largest.
std::string ListLargest(const std::vector<SafetensorsEntry>& entries);

}  // namespace warpline

#endif  // WARPLINE_TENSOR_FILE_SAFETENSORS_H_
