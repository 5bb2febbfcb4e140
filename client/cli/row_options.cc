#include "client/cli/row_options.h"

#include <unistd.h>

#include <algorithm>
#include <concepts>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "client/cli/numbers.h"
#include "tensor/file/checkpoint.h"
#include "tensor/shape.h"
#include "tensor/status_macros.h"

namespace warpline::cli {
namespace {

using File = std::shared_ptr<const TensorFile>;

constexpr char kIdsLiteral[] = "ids such as 5,17,300";

// "5,17,300".
std::optional<std::vector<int64_t>> ParseIds(const std::string& text) {
  std::vector<int64_t> ids;
  for (const absl::string_view item : SplitList(text)) {
    const auto id = ParseNumber<int64_t>(item);
    if (!id) return std::nullopt;
    ids.push_back(*id);
  }
  return ids;
}

// "5=1.5,17=-inf".
std::optional<LogitBias> ParseBias(const std::string& text) {
  LogitBias bias;
  for (const absl::string_view item : SplitList(text)) {
    const std::pair<std::string, std::string> pair = absl::StrSplit(item, absl::MaxSplits('=', 1));
    const auto token = ParseNumber<int32_t>(pair.first);
    const auto value = ParseNumber<float>(pair.second);
    if (!token || !value) return std::nullopt;
    bias.tokens.push_back(*token);
    bias.values.push_back(*value);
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
  if (!values.empty()) {
    WARPLINE_RETURN_IF_ERROR(file.ReadRows(slab.first, slab.rows, as, values.data()));
  }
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
      return absl::InvalidArgumentError(absl::StrCat(name, " ", *text, ": ", cause));
    }

    const char* name;
    ValueOrFile text;
  };

  Parser(int64_t rows, int64_t vocabulary) : rows_(rows), vocabulary_(vocabulary) {}

  RowOptions Finish() && { return std::move(options_); }

  template <typename T>
  absl::Status Numbers(const Flag& flag, std::vector<T> SampleArgs::* field) {
    if (!flag.text) return absl::OkStatus();
    if (const auto value = ParseNumber<T>(*flag.text)) {
      return Always([=](SlabArgs& out) { out.args.*field = {*value}; });
    }
    WARPLINE_ASSIGN_OR_RETURN(const File file, OpenValues(flag, std::integral<T>, true));
    return PerSlab(sizeof(int64_t), [=](Slab slab, SlabArgs& out) {
      WARPLINE_ASSIGN_OR_RETURN(out.args.*field, ReadValues<T>(*file, slab));
      return absl::OkStatus();
    });
  }

  // A negative seed stands for its 64 bits.
  absl::Status Seed(const Flag& flag) {
    if (!flag.text) return absl::OkStatus();
    std::optional<uint64_t> seed = ParseNumber<uint64_t>(*flag.text);
    if (!seed) seed = ParseNumber<int64_t>(*flag.text);
    if (seed) return Always([=](SlabArgs& out) { out.args.seed = seed; });
    WARPLINE_RETURN_IF_ERROR(OpenValues(flag, true, false).status());
    return Numbers(flag, &SampleArgs::row_seeds);
  }

  absl::Status Step(const Flag& flag) {
    if (!flag.text) return absl::OkStatus();
    constexpr char kNegative[] = "a step cannot be negative";
    if (ParseNumber<int64_t>(*flag.text).value_or(0) < 0) return flag.Error(kNegative);
    WARPLINE_RETURN_IF_ERROR(Numbers(flag, &SampleArgs::step));
    if (ParseNumber<uint64_t>(*flag.text)) return absl::OkStatus();
    WARPLINE_ASSIGN_OR_RETURN(const File file, OpenValues(flag, true, true));
    if (file->is_unsigned()) return absl::OkStatus();
    return PerSlab(0, [=](Slab /*slab*/, SlabArgs& out) {
      const auto negative = [](int64_t step) { return step < 0; };
      return std::ranges::any_of(out.args.step, negative) ? flag.Error(kNegative)
                                                          : absl::OkStatus();
    });
  }

  // `List` is a vector of ids, or a struct that starts with one.
  template <typename List>
  absl::Status Ids(const Flag& flag, std::vector<List> SampleArgs::* field) {
    if (!flag.text) return absl::OkStatus();
    const auto add = [=](absl::Span<const int64_t> ids, bool is_unsigned, SlabArgs& out) {
      std::vector<int32_t> tokens;
      for (const int64_t id : ids) {
        if (id > INT32_MAX || (id < 0 && is_unsigned)) {
          return flag.Error(absl::StrCat(static_cast<uint64_t>(id), " is not a token id"));
        }
        if (id >= 0) tokens.push_back(id);  // The rest is padding.
      }
      (out.args.*field).push_back(List{std::move(tokens)});
      return absl::OkStatus();
    };
    if (const auto ids = ParseIds(*flag.text)) {
      return PerSlab(0, [=](Slab /*slab*/, SlabArgs& out) { return add(*ids, false, out); });
    }
    WARPLINE_ASSIGN_OR_RETURN(const File file, OpenRows(flag, kIdsLiteral));
    // NumPy gives an empty list the type f64.
    if (file->columns() > 0 && !IsInteger(file->dtype())) return WrongType(flag, *file, "integers");
    return PerSlab(file->columns() * sizeof(int64_t), [=](Slab slab, SlabArgs& out) {
      return ForEachRow<int64_t>(*file, slab, [&](absl::Span<const int64_t> row) {
        return add(row, file->is_unsigned(), out);
      });
    });
  }

  absl::Status Bias(const Flag& flag) {
    if (!flag.text) return absl::OkStatus();
    if (const auto bias = ParseBias(*flag.text)) {
      return Always([=](SlabArgs& out) { out.args.logit_bias = {*bias}; });
    }
    WARPLINE_ASSIGN_OR_RETURN(const File file, OpenRows(flag, "pairs such as 5=1.5,17=-inf"));
    if (!file->is_float()) return WrongType(flag, *file, "floats");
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

  absl::Status AllowedTokens(const Flag& flag) {
    if (!flag.text || ParseIds(*flag.text)) return Ids(flag, &SampleArgs::allowed_ids);
    WARPLINE_ASSIGN_OR_RETURN(const File file, OpenRows(flag, kIdsLiteral));
    if (file->dtype() == DType::kBool) return Mask(file, &SampleArgs::allowed_tokens);
    return WrongType(flag, *file,
                     "a bool for each token. Pass a file of token ids as --allowed-ids, and one of "
                     "packed bits as --allowed-bitmask");
  }

  absl::Status AllowedBitmask(const Flag& flag) {
    if (!flag.text) return absl::OkStatus();
    WARPLINE_ASSIGN_OR_RETURN(const File file, OpenRows(flag, nullptr));
    if (file->is_short()) return flag.Error("holds 16-bit integers; expected 32- or 64-bit words");
    if (IsInteger(file->dtype())) return Mask(file, &SampleArgs::allowed_bitmask);
    return WrongType(flag, *file, "32- or 64-bit words. Pass a file of bools as --allowed-tokens");
  }

 private:
  // The library checks its width.
  absl::Status Mask(const File& file, std::optional<MatrixView> SampleArgs::* field) {
    return PerSlab(file->columns() * ElementBytes(file->dtype()), [=](Slab slab, SlabArgs& out) {
      if (file->rows() == 1) slab = {0, 1};
      Matrix& mask = out.mask.emplace(file->dtype(), slab.rows, file->columns());
      out.args.*field = mask.view();
      return file->ReadRows(slab.first, slab.rows, file->dtype(), mask.mutable_view().data);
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

  static absl::Status WrongType(const Flag& flag, const TensorFile& file, const char* expected) {
    return flag.Error(absl::StrCat("holds ", DTypeName(file.dtype()), "; expected ", expected));
  }

  // `literal` describes what the flag takes besides a file, if anything.
  static absl::StatusOr<File> Open(const Flag& flag, const char* literal) {
    const std::string& spec = *flag.text;
    if (literal != nullptr && !absl::StrContains(spec, ':') && access(spec.c_str(), F_OK) != 0) {
      return flag.Error(absl::StrCat("expected ", literal, ", or a file that exists"));
    }
    WARPLINE_ASSIGN_OR_RETURN(File file, OpenTensor(spec));
    return file;
  }

  // A file with a value for each row.
  absl::StatusOr<File> OpenValues(const Flag& flag, bool integers, bool one_will_do) const {
    WARPLINE_ASSIGN_OR_RETURN(
        File file,
        Open(flag, integers ? "an integer in decimal digits that fits 64 bits" : "a number"));
    if (!IsInteger(file->dtype()) && (integers || !file->is_float())) {
      return WrongType(flag, *file, integers ? "integers" : "numbers");
    }
    const int64_t count = file->rows() * file->columns();
    const bool flat = file->rows() == 1 || file->columns() == 1;
    if (flat && (count == rows_ || (count == 1 && one_will_do))) return file;
    return WrongShape(flag, *file, absl::StrCat("[", rows_, "], a value for each row"));
  }

  // A file with a row for each row, or one for all.
  absl::StatusOr<File> OpenRows(const Flag& flag, const char* literal) const {
    constexpr int64_t kMaxColumns = 1 << 24;
    WARPLINE_ASSIGN_OR_RETURN(File file, Open(flag, literal));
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

absl::StatusOr<RowOptions> RowOptions::Parse(const RowFlags& flags, int64_t rows,
                                             int64_t vocabulary) {
  Parser parser(rows, vocabulary);
  for (const absl::Status& status : {
           parser.Numbers({"--top-k", flags.top_k}, &SampleArgs::top_k),
           parser.Numbers({"--top-p", flags.top_p}, &SampleArgs::top_p),
           parser.Numbers({"--min-p", flags.min_p}, &SampleArgs::min_p),
           parser.Numbers({"--temperature", flags.temperature}, &SampleArgs::temperature),
           parser.Seed({"--seed", flags.seed}),
           parser.Step({"--step", flags.step}),
           parser.AllowedTokens({"--allowed-tokens", flags.allowed_tokens}),
           parser.Ids({"--allowed-ids", flags.allowed_ids}, &SampleArgs::allowed_ids),
           parser.AllowedBitmask({"--allowed-bitmask", flags.allowed_bitmask}),
           parser.Bias({"--logit-bias", flags.logit_bias}),
           parser.Ids({"--prompt-tokens", flags.prompt_tokens}, &SampleArgs::prompt_tokens),
           parser.Ids({"--output-tokens", flags.output_tokens}, &SampleArgs::output_tokens),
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
