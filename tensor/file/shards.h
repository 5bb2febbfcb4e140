#ifndef WARPLINE_TENSOR_FILE_SHARDS_H_
#define WARPLINE_TENSOR_FILE_SHARDS_H_

#include <filesystem>
#include <memory>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "tensor/file/checkpoint_json.h"
#include "tensor/file/safetensors.h"
#include "tensor/file/tensor_file.h"

namespace warpline {

// The tensors of a checkpoint, whether it has one .safetensors file or many. A shard is opened only
// when a tensor in it is asked for. Errors name the file and the cause. Thread-safe.
class Shards {
 public:
  // `path` is a checkpoint's folder or its index.
  static absl::StatusOr<Shards> Open(const std::string& path);

  const std::filesystem::path& folder() const { return folder_; }
  const ShardIndex& index() const { return index_; }

  // Both are NOT_FOUND for a wrong name, and then list the largest tensors.
  absl::StatusOr<SafetensorsEntry> Describe(const std::string& name) const;
  absl::StatusOr<std::unique_ptr<TensorFile>> OpenTensor(const std::string& name,
                                                         Rank rank = Rank::kUpToTwo) const;

  // The paths that decide what the checkpoint's tensors are, whether or not they exist.
  std::set<std::string> Files() const;

  // Lines to end an error with: the largest tensors of the shards that can be read.
  std::string Listing() const;

 private:
  Shards() = default;

  std::string path_;
  std::filesystem::path folder_;
  ShardIndex index_;
};

// Follows links, so a link to nothing does not exist.
bool Exists(const std::filesystem::path& path);

// The error `status`, with `path` in front of its message.
absl::Status AtPath(const std::string& path, const absl::Status& status);

}  // namespace warpline

#endif  // WARPLINE_TENSOR_FILE_SHARDS_H_
