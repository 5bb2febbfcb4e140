// Reads each input both as a checkpoint's config.json and as its index.
#include <algorithm>
#include <cmath>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "tensor/file/checkpoint_json.h"
#include "tests/fuzz/fuzz.h"

namespace warpline::fuzz {
namespace {

bool CheckStatus(const absl::Status& status) {
  const auto is_safe = [](char c) { return absl::ascii_isprint(c); };
  Require(status.message().size() < 1000 && std::ranges::all_of(status.message(), is_safe),
          "an error is one short, printable line");
  return status.ok();
}

bool CheckConfig(const std::string& input) {
  const absl::StatusOr<HeadConfig> config = ParseModelConfig(input);
  if (!CheckStatus(config.status())) return false;
  Require(config->rows > 0 && config->columns > 0, "sizes are positive");
  Require(!config->heads.empty() && !config->embeddings.empty(), "the head has a name");
  for (const float factor : {config->scale.value_or(1), config->soft_cap.value_or(1)}) {
    Require(factor > 0 && std::isfinite(factor), "the scale and the cap are positive and finite");
  }
  Require(config->scale != 1.0F, "a scale of 1 is left out");
  return true;
}

bool CheckIndex(const std::string& input) {
  const absl::StatusOr<ShardIndex> index = ParseShardIndex(input);
  if (!CheckStatus(index.status())) return false;
  for (const auto& [name, shard] : *index) {
    const std::filesystem::path path = std::filesystem::path("/models/one") / shard.c_str();
    Require(path.lexically_normal().string().starts_with("/models/one/"),
            "a shard is inside the folder");
  }
  return true;
}

}  // namespace

std::vector<std::string> Seeds() {
  constexpr char kCapped[] = R"({"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"],
      "vocab_size": 256000, "final_logit_softcapping": 30.0, "tie_word_embeddings": null})";
  constexpr char kScaled[] = R"({"model_type": "cohere", "architectures": ["CohereForCausalLM"],
      "logit_scale": 6.25e-2, "limits": [NaN, Infinity, -Infinity], "note": "a \"NaN\" \\"})";
  constexpr char kDivided[] = R"({"model_type": "granite", "architectures": ["GraniteForCausalLM"],
      "logits_scaling": 16, "auto_map": {}})";
  constexpr char kNested[] = R"({"model_type": "gemma3", "text_config": {"hidden_size": 2560},
      "architectures": ["Gemma3ForConditionalGeneration"]})";
  constexpr char kIndex[] = R"({"metadata": {"total_size": 16060522496}, "weight_map": {
      "lm_head.weight": "model-00004-of-00004.safetensors", "\u00e9": "./a../..b/c"}})";
  const std::string byte_order_mark = "\xef\xbb\xbf";
  return {kCapped, byte_order_mark + kScaled, kDivided, kNested, kIndex};
}

bool Check(const std::string& input) {
  const bool is_config = CheckConfig(input);
  return CheckIndex(input) || is_config;
}

}  // namespace warpline::fuzz
