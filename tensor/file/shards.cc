#include "tensor/file/shards.h"

#include <unistd.h>

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tensor/status_macros.h"

namespace warpline {
namespace {

namespace fs = std::filesystem;

constexpr char kSingleFile[] = "model.safetensors";
constexpr char kIndexFile[] = "model.safetensors.index.json";

absl::StatusOr<std::vector<SafetensorsEntry>> ReadEntries(const std::string& path) {
  const absl::StatusOr<InputFile> file = InputFile::Open(path);
  if (!file.ok()) return AtPath(path, file.status());
  absl::StatusOr<SafetensorsContents> contents = ReadSafetensorsContents(*file);
  if (contents.ok()) return std::move(contents->entries);
  // TensorFile can say what the file is instead, such as a Git LFS pointer.
  WARPLINE_RETURN_IF_ERROR(TensorFile::Open(path).status());
  return absl::InvalidArgumentError(absl::StrCat(path, ": is not a .safetensors file"));
}

absl::StatusOr<ShardIndex> ReadIndex(const std::string& path) {
  const absl::StatusOr<std::string> text = ReadJsonText(path);
  if (!text.ok()) return AtPath(path, text.status());
  absl::StatusOr<ShardIndex> index = ParseShardIndex(*text);
  if (!index.ok()) return AtPath(path, index.status());
  return index;
}

absl::StatusOr<ShardIndex> ReadFolder(const fs::path& folder) {
  // A link to nothing counts here, so that the error names it.
  const auto has = [&](const char* name) {
    std::error_code ignored;
    return fs::exists(fs::symlink_status(folder / name, ignored));
  };
  // transformers also prefers the single file when a folder has both.
  if (has(kSingleFile)) {
    WARPLINE_ASSIGN_OR_RETURN(const auto entries, ReadEntries(folder / kSingleFile));
    ShardIndex index;
    for (const SafetensorsEntry& entry : entries) index[entry.name] = kSingleFile;
    return index;
  }
  if (has(kIndexFile)) return ReadIndex(folder / kIndexFile);

  std::string cause = absl::StrCat("is a directory with no ", kSingleFile, " or ", kIndexFile,
                                   "; name a model's folder, or a .npy or .safetensors file");
  if (has("pytorch_model.bin") || has("pytorch_model.bin.index.json")) {
    cause =
        "has its weights only as pytorch_model.bin, a Python pickle; load the model with "
        "transformers and write it again with save_pretrained";
  } else if (has("adapter_config.json")) {
    cause =
        "holds only an adapter; merge it into its base model with merge_and_unload, and save that";
  } else if (has("snapshots")) {
    cause =
        "is a model's place in the hub's cache; name one of the folders in its snapshots folder";
  }
  return AtPath(folder, absl::InvalidArgumentError(cause));
}

}  // namespace

bool Exists(const fs::path& path) { return access(path.c_str(), F_OK) == 0; }

absl::Status AtPath(const std::string& path, const absl::Status& status) {
  return {status.code(), absl::StrCat(path, ": ", status.message())};
}

absl::StatusOr<Shards> Shards::Open(const std::string& path) {
  std::error_code ignored;
  const bool is_folder = fs::is_directory(path, ignored);
  Shards shards;
  shards.path_ = path;
  // Links are not resolved: in the hub's cache they lead away from the checkpoint's other files.
  shards.folder_ = is_folder ? fs::path(path) : fs::path(path).parent_path();
  WARPLINE_ASSIGN_OR_RETURN(shards.index_, is_folder ? ReadFolder(path) : ReadIndex(path));
  return shards;
}

absl::StatusOr<SafetensorsEntry> Shards::Describe(const std::string& name) const {
  const auto listed = index_.find(name);
  if (listed == index_.end()) {
    return absl::NotFoundError(absl::StrCat(path_, ": has no tensor '", Printable(name),
                                            "'. Its largest are:", Listing()));
  }
  const std::string shard = folder_ / listed->second;
  if (!Exists(shard)) {
    return absl::NotFoundError(absl::StrCat(path_, ": the shard ", Printable(listed->second),
                                            ", which holds '", Printable(name),
                                            "', is missing; download it"));
  }
  WARPLINE_ASSIGN_OR_RETURN(const auto entries, ReadEntries(shard));
  const auto found = std::ranges::find(entries, name, &SafetensorsEntry::name);
  if (found != entries.end()) return *found;
  return absl::InvalidArgumentError(absl::StrCat(shard, ": has no tensor '", Printable(name),
                                                 "', though the index says that it does"));
}

absl::StatusOr<std::unique_ptr<TensorFile>> Shards::OpenTensor(const std::string& name,
                                                               Rank rank) const {
  WARPLINE_RETURN_IF_ERROR(Describe(name).status());
  return TensorFile::Open(absl::StrCat((folder_ / index_.at(name)).string(), ":", name), rank);
}

std::set<std::string> Shards::Files() const {
  std::set<std::string> files = {folder_ / kSingleFile, folder_ / kIndexFile};
  for (const auto& [name, shard] : index_) files.insert(folder_ / shard);
  return files;
}

std::string Shards::Listing() const {
  std::set<std::string> shards;
  for (const auto& [name, shard] : index_) shards.insert(shard);
  std::vector<SafetensorsEntry> all;
  int64_t unread = 0;
  for (const std::string& shard : shards) {
    if (const auto entries = ReadEntries(folder_ / shard); entries.ok()) {
      all.insert(all.end(), entries->begin(), entries->end());
    } else {
      ++unread;
    }
  }
  std::string text = ListLargest(all);
  if (unread > 0) {
    absl::StrAppend(&text, "\n  (", unread, " of ", shards.size(), " shards cannot be read)");
  }
  return text;
}

}  // namespace warpline
