// A .safetensors file is a 64-bit length, a JSON object of that length, and the tensors' data.
#include "tensor/file/safetensors.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tensor/file/layout.h"
#include "tensor/shape.h"
#include "tensor/status_macros.h"

namespace warpline {
namespace {

constexpr int64_t kLengthBytes = 8;
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.

using Entry = SafetensorsEntry;

// Collects the tensors of {"name": {"dtype": "F16", "shape": [2, 3], "data_offsets": [0, 12]}}.
// It takes events, since a document tree can be 80 times the size of its text.
class HeaderReader final : public nlohmann::json::json_sax_t {
 public:
  std::vector<Entry> entries;

  bool key(std::string& text) override {
    if (depth_ == 1) entry_ = {.name = text};
    if (depth_ == 2) field_ = text;
    return true;
  }
  bool string(std::string& text) override {
    if (depth_ != 2 || !In("dtype")) return Ignorable();
    entry_.dtype = text;
    return true;
  }
  bool number_unsigned(uint64_t value) override {
    if (depth_ != 3 || !(In("shape") || In("data_offsets"))) return Ignorable();
    std::vector<int64_t>& values = In("shape") ? entry_.shape : entry_.offsets;
    values.push_back(static_cast<int64_t>(value));
    return values.back() >= 0 && values.size() <= kMaxRank;
  }
  bool start_object(size_t /*size*/) override { return ++depth_ <= 2 || Ignorable(); }
  bool end_object() override {
    if (--depth_ != 1 || InMetadata()) return true;
    const Entry& entry = entries.emplace_back(std::move(entry_));
    return !entry.dtype.empty() && entry.offsets.size() == 2 && entry.bytes() >= 0;
  }
  bool start_array(size_t /*size*/) override { return ++depth_ == 3 || InMetadata(); }
  bool end_array() override { return --depth_ > 0; }
  bool null() override { return Ignorable(); }
  bool boolean(bool /*value*/) override { return Ignorable(); }
  bool number_integer(int64_t /*value*/) override { return Ignorable(); }
  bool number_float(double /*value*/, const std::string& /*text*/) override { return Ignorable(); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::json::exception& /*error*/) override {
    return false;
  }

 private:
  static constexpr size_t kMaxRank = 64;

  bool InMetadata() const { return entry_.name == "__metadata__"; }
  bool In(const char* field) const { return !InMetadata() && field_ == field; }
  bool Ignorable() const {
    return InMetadata() || (depth_ >= 2 && !In("dtype") && !In("shape") && !In("data_offsets"));
  }

  int depth_ = 0;
  Entry entry_;
  std::string field_;
};

absl::StatusOr<Entry> Choose(const std::vector<Entry>& entries, const std::string& name) {
  if (entries.empty()) return absl::InvalidArgumentError("holds no tensors");
  if (name.empty()) {
    if (entries.size() == 1) return entries.front();
    return absl::InvalidArgumentError(absl::StrCat(
        "holds ", entries.size(), " tensors; choose one with FILE:TENSOR", ListLargest(entries)));
  }
  const auto found = std::ranges::find(entries, name, &Entry::name);
  if (found != entries.end()) return *found;
  return absl::NotFoundError(absl::StrCat("has no tensor '", Printable(name),
                                          "'. Its largest are:", ListLargest(entries)));
}

}  // namespace

std::string ListLargest(const std::vector<Entry>& entries) {
  constexpr size_t kShown = 20;
  std::vector<const Entry*> ranked;
  ranked.reserve(entries.size());
  for (const Entry& entry : entries) ranked.push_back(&entry);
  std::ranges::sort(ranked, {}, [](const Entry* entry) {
    return std::pair<int64_t, absl::string_view>(-entry->bytes(), entry->name);
  });
  std::string text;
  for (const Entry* entry : absl::MakeSpan(ranked).subspan(0, kShown)) {
    absl::StrAppend(&text, "\n  ", Printable(entry->name), "  ", Printable(entry->dtype), " ",
                    ShapeText(entry->shape));
  }
  if (ranked.size() > kShown) absl::StrAppend(&text, "\n  and ", ranked.size() - kShown, " more");
  return text;
}

absl::StatusOr<SafetensorsContents> ReadSafetensorsContents(const InputFile& file) {
  WARPLINE_ASSIGN_OR_RETURN(const uint64_t length, file.ReadNumber(0, kLengthBytes));
  if (length > kMaxHeaderBytes) {
    return absl::InvalidArgumentError(absl::StrCat("has a .safetensors header of ", length,
                                                   " bytes; the limit is ", kMaxHeaderBytes));
  }
  WARPLINE_ASSIGN_OR_RETURN(const std::string header, file.ReadString(kLengthBytes, length));
  HeaderReader reader;
  if (!nlohmann::json::sax_parse(header, &reader)) {
    return absl::InvalidArgumentError(
        "has a damaged .safetensors header; expected JSON with a dtype, a shape and data_offsets "
        "for each tensor");
  }
  // A download that stopped early is reported even if the chosen tensor arrived.
  const int64_t data_at = kLengthBytes + length;
  int64_t data_bytes = 0;
  for (const Entry& entry : reader.entries) data_bytes = std::max(data_bytes, entry.offsets[1]);
  WARPLINE_RETURN_IF_ERROR(file.Require(data_at, data_bytes));
  return SafetensorsContents{.entries = std::move(reader.entries), .data_at = data_at};
}

absl::StatusOr<Layout> ReadSafetensorsLayout(const InputFile& file, const std::string& name) {
  WARPLINE_ASSIGN_OR_RETURN(const SafetensorsContents contents, ReadSafetensorsContents(file));
  WARPLINE_ASSIGN_OR_RETURN(const Entry entry, Choose(contents.entries, name));
  const auto* type = std::ranges::find(kStoredTypes, entry.dtype, &StoredType::safetensors);
  if (type == std::end(kStoredTypes)) {
    return absl::InvalidArgumentError(
        absl::StrCat("tensor '", Printable(entry.name), "' has type ", Printable(entry.dtype),
                     "; expected F16, BF16, F32, F64, BOOL or a 32- or 64-bit integer type"));
  }
  Layout layout = {.dtype = type->dtype,
                   .is_unsigned = type->is_unsigned,
                   .is_short = type->is_short,
                   .shape = entry.shape,
                   .offset = contents.data_at + entry.offsets[0]};
  WARPLINE_ASSIGN_OR_RETURN(const int64_t bytes, layout.bytes());
  if (bytes != entry.bytes()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "tensor '", Printable(entry.name), "' of ", entry.dtype, " ", ShapeText(entry.shape),
        " needs ", bytes, " bytes, but its data_offsets give ", entry.bytes()));
  }
  return layout;
}

std::string SafetensorsHeader(const std::string& name, DType dtype,
                              absl::Span<const int64_t> shape) {
  std::string json =
      absl::StrCat("{\"", name, R"(":{"dtype":")",
                   std::ranges::find(kStoredTypes, dtype, &StoredType::dtype)->safetensors,
                   R"(","shape":[)", absl::StrJoin(shape, ", "), R"(],"data_offsets":[0,)",
                   TensorBytes(dtype, shape).value_or(0), "]}}");
  const uint64_t length = (json.size() + 7) / 8 * 8;  // Readers that map the file want it aligned.
  json.resize(length, ' ');
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + json;
}

}  // namespace warpline
