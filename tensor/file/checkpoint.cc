#include "tensor/file/checkpoint.h"

#include <algorithm>
#include <cctype>
#include <filesystem>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tensor/file/checkpoint_json.h"
#include "tensor/file/shards.h"
#include "tensor/shape.h"
#include "tensor/status_macros.h"

namespace warpline {
namespace {

struct CheckpointSpec {
  std::string path;
  std::string tensor;
};

// Nothing unless `spec` names a folder or an index. As in TensorFile::Open, the path is the longest
// part before a colon that exists.
std::optional<CheckpointSpec> AsCheckpoint(const std::string& spec) {
  std::string path = spec;
  while (!Exists(path)) {
    const size_t colon = path.rfind(':');
    if (colon == std::string::npos) return std::nullopt;
    path.resize(colon);
  }
  std::error_code ignored;
  if (!std::filesystem::is_directory(path, ignored) && !path.ends_with(".json"))
    return std::nullopt;
  return CheckpointSpec{path, spec.substr(std::min(path.size() + 1, spec.size()))};
}

absl::StatusOr<HeadConfig> ReadConfig(const std::string& path) {
  const absl::StatusOr<std::string> text = ReadJsonText(path);
  if (!text.ok()) return AtPath(path, CannotFindHead(text.status().message()));
  absl::StatusOr<HeadConfig> config = ParseModelConfig(*text);
  if (!config.ok()) return AtPath(path, config.status());
  return config;
}

// The one of `modules` whose matrix is stored, or "". Each may hold only a matrix, and a bias if
// `may_have_bias`. Errors do not repeat the path.
absl::StatusOr<std::string> FindModule(const ShardIndex& index,
                                       const std::vector<std::string>& modules,
                                       bool may_have_bias) {
  std::string found;
  for (const std::string& module : modules) {
    const std::string prefix = module + ".";
    for (auto it = index.lower_bound(prefix); it != index.end() && it->first.starts_with(prefix);
         ++it) {
      const std::string& name = it->first;
      if (name == prefix + "weight") {
        if (!found.empty()) {
          return CannotFindHead(absl::StrCat("has both '", found, ".weight' and '", name, "'"));
        }
        found = module;
      } else if (name != prefix + "bias") {
        return absl::InvalidArgumentError(
            absl::StrCat("has '", Printable(name),
                         "', so its head is quantised or has parts that are not known; use a "
                         "checkpoint whose head is a matrix of floats"));
      } else if (!may_have_bias) {
        return CannotFindHead(
            absl::StrCat("has '", name, "', but its model type has no such bias"));
      }
    }
  }
  return found;
}

// The name of the head's matrix. A stored head is used even if the model is tied, as it is by
// transformers 5. Errors do not repeat the path.
absl::StatusOr<std::string> FindMatrix(const ShardIndex& index, const HeadConfig& config) {
  WARPLINE_ASSIGN_OR_RETURN(std::string module, FindModule(index, config.heads, config.has_bias));
  if (module.empty() && config.tied) {
    WARPLINE_ASSIGN_OR_RETURN(module,
                              FindModule(index, config.embeddings, /*may_have_bias=*/false));
  }
  if (!module.empty()) return module + ".weight";
  return CannotFindHead(
      absl::StrCat("has no '", config.heads.front(), ".weight'",
                   config.tied ? absl::StrCat(" or '", config.embeddings.front(), ".weight'")
                               : ", and config.json does not tie the head to the embedding"));
}

// Opens the matrix or the bias, which must be floats of the given shape.
absl::StatusOr<std::unique_ptr<TensorFile>> OpenPart(const std::string& path, const Shards& shards,
                                                     const std::string& name,
                                                     const std::vector<int64_t>& shape) {
  WARPLINE_ASSIGN_OR_RETURN(const SafetensorsEntry entry, shards.Describe(name));
  constexpr const char* kFloats[] = {"F16", "BF16", "F32", "F64"};
  if (std::ranges::count(kFloats, entry.dtype) == 0) {
    return absl::InvalidArgumentError(
        absl::StrCat(path, ": '", name, "' has type ", Printable(entry.dtype),
                     ", so the head is quantised; expected F16, BF16, F32 or F64"));
  }
  if (entry.shape != shape) {
    return absl::InvalidArgumentError(absl::StrCat(path, ": '", name, "' has shape ",
                                                   ShapeText(entry.shape),
                                                   ", but config.json implies ", ShapeText(shape)));
  }
  return shards.OpenTensor(name);
}

absl::StatusOr<HeadFiles> FindHead(const std::string& path) {
  WARPLINE_ASSIGN_OR_RETURN(const Shards shards, Shards::Open(path));
  if (Exists(shards.folder() / "adapter_config.json")) {
    return AtPath(path, CannotFindHead("has an adapter (adapter_config.json) beside the model, "
                                       "which may change the head"));
  }
  WARPLINE_ASSIGN_OR_RETURN(const HeadConfig config, ReadConfig(shards.folder() / "config.json"));
  const absl::StatusOr<std::string> matrix = FindMatrix(shards.index(), config);
  if (!matrix.ok()) return AtPath(path, matrix.status());

  HeadFiles head = {.scale = config.scale, .soft_cap = config.soft_cap};
  WARPLINE_ASSIGN_OR_RETURN(head.matrix,
                            OpenPart(path, shards, *matrix, {config.rows, config.columns}));
  if (config.has_bias) {
    WARPLINE_ASSIGN_OR_RETURN(
        head.bias, OpenPart(path, shards, config.heads.front() + ".bias", {config.rows}));
  }
  return head;
}

// OWNER/MODEL, and not a file's name.
bool LooksLikeHubName(const std::string& spec) {
  return std::ranges::count(spec, '/') == 1 &&
         std::isalnum(static_cast<unsigned char>(spec[0])) != 0 &&
         spec.find(':') == std::string::npos && !spec.ends_with(".npy") &&
         !spec.ends_with(".safetensors");
}

}  // namespace

absl::StatusOr<HeadFiles> OpenHead(const std::string& spec) {
  const std::optional<CheckpointSpec> checkpoint = AsCheckpoint(spec);
  if (checkpoint && checkpoint->tensor.empty()) return FindHead(checkpoint->path);
  absl::StatusOr<std::unique_ptr<TensorFile>> matrix = OpenTensor(spec);
  if (absl::IsNotFound(matrix.status()) && LooksLikeHubName(spec)) {
    return absl::NotFoundError(
        absl::StrCat(matrix.status().message(), ". A model on a hub must be downloaded first"));
  }
  HeadFiles head;
  WARPLINE_ASSIGN_OR_RETURN(head.matrix, std::move(matrix));
  return head;
}

absl::StatusOr<std::unique_ptr<TensorFile>> OpenTensor(const std::string& spec, Rank rank) {
  const std::optional<CheckpointSpec> checkpoint = AsCheckpoint(spec);
  if (!checkpoint) return TensorFile::Open(spec, rank);
  WARPLINE_ASSIGN_OR_RETURN(const Shards shards, Shards::Open(checkpoint->path));
  if (!checkpoint->tensor.empty()) return shards.OpenTensor(checkpoint->tensor, rank);
  return absl::InvalidArgumentError(absl::StrCat(
      checkpoint->path, ": is a checkpoint; choose a tensor with PATH:TENSOR", shards.Listing()));
}

std::set<std::string> CheckpointFiles(const std::string& spec) {
  const std::optional<CheckpointSpec> checkpoint = AsCheckpoint(spec);
  if (!checkpoint) return {};
  const absl::StatusOr<Shards> shards = Shards::Open(checkpoint->path);
  if (!shards.ok()) return {};
  std::set<std::string> files = shards->Files();
  files.insert(shards->folder() / "config.json");
  return files;
}

}  // namespace warpline
