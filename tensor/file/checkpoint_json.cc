#include "tensor/file/checkpoint_json.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "tensor/file/input_file.h"
#include "tensor/file/layout.h"
#include "tensor/status_macros.h"

namespace warpline {
namespace {

using Json = nlohmann::json;

constexpr int64_t kMaxJsonBytes = int64_t{64} << 20;

// A parsed value can take 80 times the memory of its text, so values are limited as well as bytes.
constexpr int64_t kMaxJsonValues = 1'000'000;

constexpr char kModelFamilies[] =
#include "model_families.inc"
    ;

// Replaces each NaN and Infinity outside a string with an array. The parser accepts that, and no
// setting that we read does.
std::string WithoutNonFinite(absl::string_view text) {
  std::string result(text);
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (text[i] == '\\') ++i;
    } else {
      for (const absl::string_view word : {"NaN", "Infinity", "-Infinity"}) {
        if (!absl::StartsWith(text.substr(i), word)) continue;
        result.replace(i, word.size(), word.size(), ' ').replace(i, 3, "[0]");
        i += word.size() - 1;
        break;
      }
    }
  }
  return result;
}

absl::StatusOr<Json> ParseObject(absl::string_view text) {
  if (absl::StartsWith(text, "version https://git-lfs")) {
    return absl::InvalidArgumentError(
        "is a Git LFS pointer; fetch the real file with `git lfs pull`");
  }
  const auto precedes_value = [](char c) { return c == ',' || c == '[' || c == '{'; };
  if (std::ranges::count_if(text, precedes_value) > kMaxJsonValues) {
    return absl::InvalidArgumentError(
        absl::StrCat("has too many JSON values; the limit is ", kMaxJsonValues));
  }
  // The library says where an error is only by throwing.
  try {
    Json value = Json::parse(WithoutNonFinite(text));
    if (value.is_object()) return value;
    return absl::InvalidArgumentError("is not a JSON object");
  } catch (const Json::parse_error& error) {
    const int64_t line = 1 + std::ranges::count(text.substr(0, error.byte - 1), '\n');
    return absl::InvalidArgumentError(absl::StrCat("is not valid JSON in UTF-8, at line ", line));
  } catch (const Json::out_of_range&) {
    return absl::InvalidArgumentError("has a number that does not fit f64");
  }
}

// `object[key]`, or `absent`. Never copies, because copying a deeply nested value would recurse.
const Json* Find(const Json& object, const std::string& key, const Json* absent = nullptr) {
  const auto found = object.find(key);
  return found == object.end() ? absent : &*found;
}

bool IsSet(const Json* value) { return value != nullptr && !value->empty(); }

absl::Status Expected(absl::string_view key, absl::string_view what) {
  return absl::InvalidArgumentError(absl::StrCat(key, " must be ", what));
}

// The table's entry for `model_type`, with every field present.
absl::StatusOr<Json> FindFamily(const std::string& model_type) {
  static const auto* const kTable = new Json(Json::parse(kModelFamilies));
  const Json* own = Find(kTable->at("families"), model_type);
  if (own == nullptr) {
    return CannotFindHead(absl::StrCat("model type '", Printable(model_type),
                                       "' has not been checked, and its head may be more than a "
                                       "product"));
  }
  Json family = kTable->at("usual");
  family.update(*own);
  return family;
}

// Checks that the family's own language model is what reads these weights. `auto_map` is no
// objection: transformers has this class built in, and runs a folder's own code only when asked to.
absl::Status CheckModelClass(const Json& config, const Json& family) {
  const std::string& expected = family.at("architecture").get_ref<const std::string&>();
  const Json* classes = Find(config, "architectures");
  if (!IsSet(classes) || !classes->is_array() || !std::ranges::all_of(*classes, &Json::is_string)) {
    return CannotFindHead(
        absl::StrCat("architectures does not name the model's class; expected ", expected));
  }
  for (const Json& one : *classes) {
    const std::string& name = one.get_ref<const std::string&>();
    if (name == expected) continue;
    return CannotFindHead(absl::StrCat("architectures has '", Printable(name),
                                       "', which is not the causal language model ", expected));
  }
  if (IsSet(Find(config, "transformers_weights"))) {
    return CannotFindHead("transformers_weights says that the weights are in another file");
  }
  return absl::OkStatus();
}

absl::StatusOr<int64_t> ReadSize(const Json& section, const std::string& key, const Json& absent) {
  const Json& value = *Find(section, key, &absent);
  // A value past 2^63 becomes negative here.
  if (value.is_number_integer() && value.get<int64_t>() > 0) return value.get<int64_t>();
  return Expected(key, "a positive integer");
}

// `setting` is a key and its default, from the table. Both the number and its reciprocal fit f32.
absl::StatusOr<double> ReadFactor(const Json& section, const Json& setting) {
  constexpr double kSmallest = std::numeric_limits<float>::min();
  const std::string& key = setting[0].get_ref<const std::string&>();
  const Json& value = *Find(section, key, &setting[1]);
  const double number = value.is_number() ? value.get<double>() : 0;
  if (number >= kSmallest && number <= 1 / kSmallest) return number;
  return Expected(key, "a positive number that fits f32");
}

absl::Status ReadScaleAndCap(const Json& section, const Json& family, HeadConfig& head) {
  double scale = 1;
  if (const Json& setting = family.at("multiply_by"); !setting.is_null()) {
    WARPLINE_ASSIGN_OR_RETURN(scale, ReadFactor(section, setting));
  }
  if (const Json& setting = family.at("divide_by"); !setting.is_null()) {
    WARPLINE_ASSIGN_OR_RETURN(const double divisor, ReadFactor(section, setting));
    scale /= divisor;
  }
  if (static_cast<float>(scale) != 1) head.scale = static_cast<float>(scale);

  // A null cap turns capping off, even in a family that caps by default.
  const Json& cap = family.at("soft_cap");
  if (!cap.is_null() && !Find(section, cap[0], &cap[1])->is_null()) {
    WARPLINE_ASSIGN_OR_RETURN(head.soft_cap, ReadFactor(section, cap));
  }
  return absl::OkStatus();
}

// Judged by the name alone, since the hub's cache links each file to a place outside the folder.
bool StaysInFolder(const std::string& shard) {
  return !shard.empty() && shard.front() != '/' &&
         !absl::StrContains(absl::StrCat("/", shard, "/"), "/../") &&
         std::ranges::none_of(shard, absl::ascii_iscntrl);
}

}  // namespace

absl::Status CannotFindHead(absl::string_view cause) {
  return absl::InvalidArgumentError(absl::StrCat(cause, kDescribeTheHead));
}

absl::StatusOr<std::string> ReadJsonText(const std::string& path) {
  WARPLINE_ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  if (file.size() > kMaxJsonBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("has ", file.size(), " bytes; the limit for JSON is ", kMaxJsonBytes));
  }
  return file.ReadString(0, file.size());
}

absl::StatusOr<HeadConfig> ParseModelConfig(absl::string_view text) {
  WARPLINE_ASSIGN_OR_RETURN(const Json config, ParseObject(text));
  const Json* type = Find(config, "model_type");
  if (type == nullptr || !type->is_string()) return CannotFindHead("has no model_type");

  WARPLINE_ASSIGN_OR_RETURN(const Json family, FindFamily(*type));
  WARPLINE_RETURN_IF_ERROR(CheckModelClass(config, family));
  HeadConfig head;
  family.at("heads").get_to(head.heads);
  family.at("embeddings").get_to(head.embeddings);
  head.has_bias = family.at("bias");

  // transformers takes this from the top even in a multimodal model, and takes null for false.
  const Json& tied = *Find(config, "tie_word_embeddings", &family.at("tied"));
  if (!tied.is_boolean() && !tied.is_null())
    return Expected("tie_word_embeddings", "true or false");
  head.tied = tied.is_boolean() && tied.get<bool>();

  const Json none;
  const Json& nested = family.at("section");
  const Json& section = nested.is_null() ? config : *Find(config, nested, &none);
  if (!section.is_object() && !section.is_null()) {
    return Expected(nested.get<std::string>(), "an object");
  }
  const Json& shape = family.at("shape");
  WARPLINE_ASSIGN_OR_RETURN(head.rows, ReadSize(section, "vocab_size", shape[0]));
  WARPLINE_ASSIGN_OR_RETURN(head.columns, ReadSize(section, family.at("width"), shape[1]));
  WARPLINE_RETURN_IF_ERROR(ReadScaleAndCap(section, family, head));
  return head;
}

absl::StatusOr<ShardIndex> ParseShardIndex(absl::string_view text) {
  WARPLINE_ASSIGN_OR_RETURN(const Json index, ParseObject(text));
  const Json* map = Find(index, "weight_map");
  if (!IsSet(map) || !map->is_object()) {
    return absl::InvalidArgumentError(
        "has no weight_map; name the model's folder or its model.safetensors.index.json");
  }
  ShardIndex shards;
  for (const auto& [name, shard] : map->get_ref<const Json::object_t&>()) {
    if (!shard.is_string() || !StaysInFolder(shard)) {
      return Expected(absl::StrCat("the shard of '", Printable(name), "'"),
                      "the name of a file inside the folder");
    }
    shards.emplace_hint(shards.end(), name, shard.get<std::string>());
  }
  return shards;
}

}  // namespace warpline
