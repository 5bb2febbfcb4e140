#include "client/cli/row_options.h"

#include <unistd.h>

#include <concepts>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "tensor/file/tensor_file.h"
#include "tensor/shape.h"
#include "tensor/status_macros.h"

namespace warpline::cli {
namespace {

using File = std::shared_ptr<const TensorFile>;

bool ParseNumber(absl::string_view text, float& value) { return absl::SimpleAtof(text, &value); }
bool ParseNumber(absl::string_view text, std::signed_integral auto& value) {
  return absl::SimpleAtoi(text, &value);
}
// A negative number stands for its bits, as it does in an int64 file.
bool ParseNumber(absl::string_view text, uint64_t& value) {
  if (absl::SimpleAtoi(text, &value)) return true;
  int64_t negative = 0;
  if (!absl::SimpleAtoi(text, &negative)) return false;
  value = negative;
  return true;
}

// "5,17,300".
std::optional<std::vector<int32_t>> ParseTokens(const std::string& text) {
  std::vector<int32_t> tokens;
  for (const absl::string_view item : absl::StrSplit(text, ',')) {
    if (!ParseNumber(item, tokens.emplace_back())) return std::nullopt;
  }
  return tokens;
}

// "5=1.5,17=-inf".
std::optional<LogitBias> ParseBias(const std::string& text) {
  LogitBias bias;
  for (const absl::string_view item : absl::StrSplit(text, ',')) {
    const std::pair<std::string, std::string> pair = absl::StrSplit(item, absl::MaxSplits('=', 1));
    if (!ParseNumber(pair.first, bias.tokens.emplace_back()) ||
        !ParseNumber(pair.second, bias.values.emplace_back())) {
      return std::nullopt;
    }
  }
  return bias;
}

template <typename T>
absl::StatusOr<std::vector<T>> ReadValues(const TensorFile& file, Slab slab) {
  if (file.rows() * file.columns() == 1) slab = {0, 1};
  const auto read = [&]<typename Stored>(DType as, Stored) -> absl::StatusOr<std::vector<T>> {
    std::vector<Stored> values(slab.rows);
    WARPLINE_RETURN_IF_ERROR(file.ReadElements(slab.first, slab.rows, as, values.data()));
    return std::vector<T>(values.begin(), values.end());
  };
  return file.is_float() ? read(DType::kF32, float{}) : read(DType::kI64, int64_t{});
}

// Passes `use` each of the slab's rows, or the only row, as f32 or i64.
template <typename T>
absl::Status ForEachRow(const TensorFile& file, Slab slab, const auto& use) {
  if (file.rows() == 1) slab = {0, 1};
  std::vector<T> values(slab.rows * file.columns());
  const DType as = std::same_as<T, float> ? DType::kF32 : DType::kI64;
  WARPLINE_RETURN_IF_ERROR(file.ReadRows(slab.first, slab.rows, as, values.data()));
  for (int64_t row = 0; row < slab.rows; ++row) {
    WARPLINE_RETURN_IF_ERROR(
        use(absl::MakeConstSpan(values).subspan(row * file.columns(), file.columns())));
  }
  return absl::OkStatus();
}

}  // namespace

// Each public method adds one flag, if it was given.
class RowOptions::Parser {
 public:
  struct Flag {
    absl::Status Error(absl::string_view cause) const {
      return absl::InvalidArgumentError(absl::StrCat(name, " ", text, ": ", cause));
    }

    const char* name;
    std::string text;
  };

  Parser(int64_t rows, int64_t vocabulary) : rows_(rows), vocabulary_(vocabulary) {}

  RowOptions Finish() && { return std::move(options_); }

  template <typename T>
  absl::Status Numbers(const Flag& flag, std::vector<T> SampleArgs::* field) {
    if (flag.text.empty()) return absl::OkStatus();
    if (T value = 0; ParseNumber(flag.text, value)) {
      return Always([=](SlabArgs& out) { out.args.*field = {value}; });
    }
    WARPLINE_ASSIGN_OR_RETURN(const File file, OpenValues(flag, std::integral<T>, true));
    return PerSlab(sizeof(int64_t), [=](Slab slab, SlabArgs& out) {
      WARPLINE_ASSIGN_OR_RETURN(out.args.*field, ReadValues<T>(*file, slab));
      return absl::OkStatus();
    });
  }

  absl::Status Seed(const Flag& flag) {
    if (flag.text.empty()) return absl::OkStatus();
    if (uint64_t seed = 0; ParseNumber(flag.text, seed)) {
      return Always([=](SlabArgs& out) { out.args.seed = seed; });
    }
    WARPLINE_RETURN_IF_ERROR(OpenValues(flag, true, false).status());
    return Numbers(flag, &SampleArgs::row_seeds);
  }

  absl::Status Tokens(const Flag& flag, std::vector<std::vector<int32_t>> SampleArgs::* field) {
    if (flag.text.empty()) return absl::OkStatus();
    if (const auto tokens = ParseTokens(flag.text)) {
      return Always([=](SlabArgs& out) { out.args.*field = {*tokens}; });
    }
    WARPLINE_ASSIGN_OR_RETURN(const File file, OpenRows(flag, "ids such as 5,17,300", true));
    return PerSlab(file->columns() * sizeof(int64_t), [=](Slab slab, SlabArgs& out) {
      return ForEachRow<int64_t>(*file, slab, [&](absl::Span<const int64_t> row) {
        std::vector<int32_t>& tokens = (out.args.*field).emplace_back();
        for (const int64_t id : row) {
          if (id > INT32_MAX) return flag.Error(absl::StrCat(id, " is not a token id"));
          if (id >= 0) tokens.push_back(id);  // The rest is padding.
        }
        return absl::OkStatus();
      });
    });
  }

  absl::Status Bias(const Flag& flag) {
    if (flag.text.empty()) return absl::OkStatus();
    if (const auto bias = ParseBias(flag.text)) {
      return Always([=](SlabArgs& out) { out.args.logit_bias = {*bias}; });
    }
    WARPLINE_ASSIGN_OR_RETURN(const File file,
                              OpenRows(flag, "pairs such as 5=1.5,17=-inf", false));
    if (file->columns() != vocabulary_) {
      return WrongShape(flag, *file, absl::StrCat(vocabulary_, " columns, one for each token"));
    }
    return PerSlab(vocabulary_ * sizeof(int64_t), [=](Slab slab, SlabArgs& out) {
      return ForEachRow<float>(*file, slab, [&](absl::Span<const float> row) {
        LogitBias& bias = out.args.logit_bias.emplace_back();
        for (size_t id = 0; id < row.size(); ++id) {
          if (row[id] == 0) continue;
          bias.tokens.push_back(id);
          bias.values.push_back(row[id]);
        }
        return absl::OkStatus();
      });
    });
  }

  absl::Status Mask(const Flag& flag) {
    if (flag.text.empty()) return absl::OkStatus();
    const int64_t words = (vocabulary_ + 31) / 32;
    if (const auto tokens = ParseTokens(flag.text)) return MaskOf(flag, *tokens, words);
    WARPLINE_ASSIGN_OR_RETURN(const File file, OpenRows(flag, "ids such as 5,17,300", true));
    const bool wide = file->dtype() == DType::kI64 && file->columns() == (words + 1) / 2;
    if (!wide && file->columns() != words) {
      return WrongShape(flag, *file, absl::StrCat(words, " columns, with 32 tokens in each word"));
    }
    return PerSlab(words * sizeof(int64_t), [=](Slab slab, SlabArgs& out) {
      WARPLINE_RETURN_IF_ERROR(ForEachRow<int64_t>(*file, slab, [&](absl::Span<const int64_t> row) {
        for (int64_t i = 0; i < words; ++i) {
          if (!wide && (row[i] < INT32_MIN || row[i] > UINT32_MAX)) {
            return flag.Error(absl::StrCat(row[i], " is not a 32-bit word"));
          }
          out.mask.push_back(wide ? row[i / 2] >> (i % 2 * 32) : row[i]);
        }
        return absl::OkStatus();
      }));
      const int64_t rows = file->rows() == 1 ? 1 : slab.rows;
      out.args.allowed_tokens = {DType::kI32, rows, words, out.mask.data()};
      return absl::OkStatus();
    });
  }

 private:
  absl::Status MaskOf(const Flag& flag, const std::vector<int32_t>& tokens, int64_t words) {
    std::vector<uint32_t> mask(words);
    for (const int32_t id : tokens) {
      if (id < 0 || id >= vocabulary_) {
        return flag.Error(absl::StrCat(id, " is outside the vocabulary of ", vocabulary_));
      }
      mask[id / 32] |= 1U << (id % 32);
    }
    return Always([=](SlabArgs& out) {
      out.mask = mask;
      out.args.allowed_tokens = {DType::kI32, 1, words, out.mask.data()};
    });
  }

  absl::Status PerSlab(int64_t row_bytes, Filler filler) {
    options_.row_bytes_ += row_bytes;
    options_.fillers_.push_back(std::move(filler));
    return absl::OkStatus();
  }

  absl::Status Always(std::function<void(SlabArgs&)> fill) {
    return PerSlab(0, [fill = std::move(fill)](Slab /*slab*/, SlabArgs& out) {
      fill(out);
      return absl::OkStatus();
    });
  }

  static absl::Status WrongShape(const Flag& flag, const TensorFile& file,
                                 const std::string& expected) {
    return flag.Error(absl::StrCat("has shape ", ShapeText(file.shape()), "; expected ", expected));
  }

  static absl::StatusOr<File> Open(const Flag& flag, const char* literal, bool integers) {
    if (!absl::StrContains(flag.text, ':') && access(flag.text.c_str(), F_OK) != 0) {
      return flag.Error(absl::StrCat("expected ", literal, ", or a file that exists"));
    }
    WARPLINE_ASSIGN_OR_RETURN(File file, TensorFile::Open(flag.text));
    if (integers && file->is_float()) {
      return flag.Error(absl::StrCat("holds ", DTypeName(file->dtype()), "; expected integers"));
    }
    return file;
  }

  // A file with a value for each row.
  absl::StatusOr<File> OpenValues(const Flag& flag, bool integers, bool one_will_do) const {
    WARPLINE_ASSIGN_OR_RETURN(File file,
                              Open(flag, integers ? "an integer" : "a number", integers));
    const int64_t count = file->rows() * file->columns();
    const bool flat = file->rows() == 1 || file->columns() == 1;
    if (flat && (count == rows_ || (count == 1 && one_will_do))) return file;
    return WrongShape(flag, *file, absl::StrCat("[", rows_, "], a value for each row"));
  }

  // A file with a row for each row, or one for all.
  absl::StatusOr<File> OpenRows(const Flag& flag, const char* literal, bool integers) const {
    constexpr int64_t kMaxColumns = 1 << 24;
    WARPLINE_ASSIGN_OR_RETURN(File file, Open(flag, literal, integers));
    if (file->columns() > kMaxColumns) {
      return WrongShape(flag, *file, absl::StrCat("at most ", kMaxColumns, " columns"));
    }
    if (file->rows() == rows_ || file->rows() == 1) return file;
    return WrongShape(flag, *file, absl::StrCat(rows_, " rows, or one for all"));
  }

  const int64_t rows_;
  const int64_t vocabulary_;
  RowOptions options_;
};

absl::StatusOr<RowOptions> RowOptions::Parse(const SampleFlags& flags, int64_t rows,
                                             int64_t vocabulary) {
  Parser parser(rows, vocabulary);
  for (const absl::Status& status : {
           parser.Numbers({"--top-k", flags.top_k}, &SampleArgs::top_k),
           parser.Numbers({"--top-p", flags.top_p}, &SampleArgs::top_p),
           parser.Numbers({"--min-p", flags.min_p}, &SampleArgs::min_p),
           parser.Numbers({"--temperature", flags.temperature}, &SampleArgs::temperature),
           parser.Seed({"--seed", flags.seed}),
           parser.Numbers({"--step", flags.step}, &SampleArgs::step),
           parser.Mask({"--allowed-tokens", flags.allowed_tokens}),
           parser.Bias({"--logit-bias", flags.logit_bias}),
           parser.Tokens({"--prompt-tokens", flags.prompt_tokens}, &SampleArgs::prompt_tokens),
           parser.Tokens({"--output-tokens", flags.output_tokens}, &SampleArgs::output_tokens),
           parser.Numbers({"--repetition-penalty", flags.repetition_penalty},
                          &SampleArgs::repetition_penalty),
           parser.Numbers({"--frequency-penalty", flags.frequency_penalty},
                          &SampleArgs::frequency_penalty),
           parser.Numbers({"--presence-penalty", flags.presence_penalty},
                          &SampleArgs::presence_penalty),
       }) {
    WARPLINE_RETURN_IF_ERROR(status);
  }
  return std::move(parser).Finish();
}

absl::Status RowOptions::Fill(Slab slab, SlabArgs& out) const {
  for (const Filler& fill : fillers_) WARPLINE_RETURN_IF_ERROR(fill(slab, out));
  return absl::OkStatus();
}

}  // namespace warpline::cli
