// Finds a language-model head in a Hugging Face checkpoint. The Python client has a twin of this
// code in _checkpoint.py, and tests/e2e/test_checkpoints.py holds the two to the same answers.
//
// A `spec` is PATH[:TENSOR]. PATH is a .npy or .safetensors file, a checkpoint's folder, or the
// model.safetensors.index.json in that folder. Errors name the file and the cause.
#ifndef WARPLINE_TENSOR_FILE_CHECKPOINT_H_
#define WARPLINE_TENSOR_FILE_CHECKPOINT_H_

#include <memory>
#include <optional>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "tensor/file/tensor_file.h"

namespace warpline {

// A token's logit is soft_cap * tanh(scale * (sum + bias) / soft_cap), where `sum` is the product
// of a hidden state and the token's row of `matrix`. A step whose member is unset is left out.
//
// Owns the open files. The tensors have the types that they were saved with; uploading stores an
// f32 or f64 matrix as f16, unless the caller asks for bf16.
struct HeadFiles {
  std::unique_ptr<TensorFile> matrix;
  std::unique_ptr<TensorFile> bias;  // Null, or one value for each row of `matrix`.
  std::optional<float> scale;        // Positive and finite. Never 1, so a plain head stays plain.
  std::optional<float> soft_cap;     // Positive and finite.
};

// Given a folder or an index and no tensor name, opens the head that config.json describes: floats
// of shape [vocabulary, hidden size]. Anything that leaves the logits in doubt is an error. Only
// the shards that hold the head need to be present.
//
// Any other `spec` gives only `matrix`, as OpenTensor does.
absl::StatusOr<HeadFiles> OpenHead(const std::string& spec);

// As TensorFile::Open, and also finds a named tensor in a folder or an index. It does not read
// config.json, and the caller checks the tensor's type and shape.
absl::StatusOr<std::unique_ptr<TensorFile>> OpenTensor(const std::string& spec,
                                                       Rank rank = Rank::kUpToTwo);

// If `spec` names a folder or an index: the files that make up that checkpoint, and those that
// would change it if they were added. Otherwise nothing.
std::set<std::string> CheckpointFiles(const std::string& spec);

}  // namespace warpline

#endif  // WARPLINE_TENSOR_FILE_CHECKPOINT_H_
