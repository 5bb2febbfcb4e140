// What a checkpoint's two JSON files say. Both are read as Python's json module writes them, so
// they may hold NaN and Infinity. Errors do not repeat the file's path.
#ifndef WARPLINE_TENSOR_FILE_CHECKPOINT_JSON_H_
#define WARPLINE_TENSOR_FILE_CHECKPOINT_JSON_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace warpline {

// The head that config.json describes, with the defaults of its model type filled in.
struct HeadConfig {
  // The names under which each module may be stored. Its matrix is NAME.weight.
  std::vector<std::string> heads;
  std::vector<std::string> embeddings;

  bool tied = false;  // Whether the embedding stands in for a head that is not stored.
  bool has_bias = false;
  int64_t rows = 0;
  int64_t columns = 0;
  std::optional<float> scale;
  std::optional<float> soft_cap;
};

// For each tensor's name, the path of its shard inside the checkpoint's folder.
using ShardIndex = std::map<std::string, std::string>;

// The text of a JSON file, unless it is too large.
absl::StatusOr<std::string> ReadJsonText(const std::string& path);

absl::StatusOr<HeadConfig> ParseModelConfig(absl::string_view text);
absl::StatusOr<ShardIndex> ParseShardIndex(absl::string_view text);

inline constexpr char kDescribeTheHead[] =
    ". To describe the head yourself, name its matrix as PATH:TENSOR and give --bias, --scale and "
    "--soft-cap as needed";

// The error for a head that only the user can describe: `cause`, and then the advice above.
absl::Status CannotFindHead(absl::string_view cause);

}  // namespace warpline

#endif  // WARPLINE_TENSOR_FILE_CHECKPOINT_JSON_H_
