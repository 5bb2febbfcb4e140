#include "server/rpc/inference/models.h"

#include <utility>

#include "absl/strings/str_split.h"
#include "server/base/quote.h"

namespace warpline::server {
namespace {

Model Sampler(const std::string& name, const TensorSpec& input, const std::string& weights = "") {
  Model model{.name = name,
              .samples = true,
              .weights = weights,
              .inputs = {{"top_k", "INT32", {-1}},
                         {"top_p", "FP32", {-1}},
                         {"min_p", "FP32", {-1}},
                         {"seed", "UINT64", {1}},
                         {"row_seeds", "UINT64", {-1}},
                         {"step", "UINT64", {-1}},
                         {"first_row", "UINT64", {1}},
                         {"skip_bad_rows", "BOOL", {1}},
                         {"logprobs", "INT32", {1}},
                         {"temperature", "FP32", {-1}},
                         {"allowed_tokens", "INT32", {-1, -1}},
                         {"logit_bias_tokens", "INT32", {-1, -1}},
                         {"logit_bias_values", "FP32", {-1, -1}},
                         {"prompt_tokens", "INT32", {-1, -1}},
                         {"output_tokens", "INT32", {-1, -1}},
                         {"repetition_penalty", "FP32", {-1}},
                         {"frequency_penalty", "FP32", {-1}},
                         {"presence_penalty", "FP32", {-1}}},
              .outputs = {{"samples", "INT64", {-1}},
                          {"seed", "UINT64", {-1}},
                          {"logprobs", "FP32", {-1}},
                          {"top_tokens", "INT32", {-1, -1}},
                          {"top_logprobs", "FP32", {-1, -1}}}};
  for (TensorSpec& option : model.inputs) option.optional = true;
  model.inputs.insert(model.inputs.begin(), input);
  return model;
}

}  // namespace

absl::StatusOr<Model> FindModel(const std::string& name, const std::string& version,
                                const WeightStore& store) {
  if (!version.empty() && version != kModelVersion) {
    return absl::NotFoundError(
        absl::StrCat("model_version: there is no version ", Quote(version), "; expected 1"));
  }
  if (name == "sample_probs") return Sampler(name, {"probs", "FP32", {-1, -1}});
  if (name == "sample_logits") return Sampler(name, {"logits", "FP32", {-1, -1}});
  if (name == "gemm") {
    return Model{.name = name,
                 .inputs = {{"A", "FP16", {-1, -1}}, {"B", "FP16", {-1, -1}}},
                 .outputs = {{"C", "FP16", {-1, -1}}}};
  }
  const std::pair<std::string, std::string> parts = absl::StrSplit(name, absl::MaxSplits('.', 1));
  if (const auto weights = store.Find(parts.second)) {
    const char* datatype = DatatypeName(weights->dtype);
    if (parts.first == "sample") {
      return Sampler(name, {"hidden", datatype, {-1, weights->columns}}, parts.second);
    }
    if (parts.first == "gemm") {
      return Model{.name = name,
                   .weights = parts.second,
                   .inputs = {{"A", datatype, {-1, weights->columns}}},
                   .outputs = {{"C", datatype, {-1, weights->rows}}}};
    }
  }
  return absl::NotFoundError(
      absl::StrCat("model_name: there is no model ", Quote(name),
                   "; expected sample_probs, sample_logits, gemm, or gemm.NAME or sample.NAME for "
                   "preloaded weights"));
}

const char* DatatypeName(DType dtype) {
  switch (dtype) {
    case DType::kF32:
      return "FP32";
    case DType::kF16:
      return "FP16";
    case DType::kBF16:
      return "BF16";
    case DType::kI32:
      return "INT32";
    case DType::kI64:
      return "INT64";
    case DType::kF64:
      return "FP64";
    case DType::kBool:
      return "BOOL";
  }
  return "INVALID";
}

}  // namespace warpline::server
