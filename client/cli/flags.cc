#include "client/cli/flags.h"

#include <cmath>
#include <concepts>
#include <type_traits>

#include "absl/strings/str_cat.h"
#include "client/cli/numbers.h"

namespace warpline::cli {
namespace {

constexpr int32_t kMaxListed = 1024;

// An unset shell variable must not pass for a flag that was left out.
CLI::Validator NotEmpty() {
  return {[](const std::string& text) { return text.empty() ? "is empty" : ""; }, ""};
}

CLI::Option* AddText(CLI::App& app, const char* name, const char* type, std::string& value,
                     const char* help) {
  return app.add_option(name, value, help)->type_name(type)->check(NotEmpty());
}

// Empty text is an empty list.
CLI::Option* AddList(CLI::App& app, const char* name, const char* type, ValueOrFile& value,
                     const char* help) {
  const auto set = [&value](const std::string& text) { value = text; };
  return app.add_option_function<std::string>(name, set, help)->type_name(type);
}

CLI::Option* AddText(CLI::App& app, const char* name, const char* type, ValueOrFile& value,
                     const char* help) {
  return AddList(app, name, type, value, help)->check(NotEmpty());
}

// CLI11 would read 010 as octal, and its range checks let NaN through. `value` is a T or an
// optional one.
template <typename T>
CLI::Option* AddNumberOf(CLI::App& app, const char* name, auto& value, T low, T high,
                         const char* help) {
  const auto set = [=, &value](const std::string& text) {
    using Widest = std::conditional_t<std::integral<T>, int64_t, double>;
    const std::optional<Widest> number = ParseNumber<Widest>(text);
    if (number && *number >= static_cast<Widest>(low) && *number <= static_cast<Widest>(high)) {
      value = static_cast<T>(*number);
      return;
    }
    const char* kind = std::integral<T> ? "an integer in decimal digits, " : "a number, ";
    throw CLI::ValidationError(name, absl::StrCat("got '", text, "'; expected ", number ? "" : kind,
                                                  low, " to ", static_cast<int64_t>(high)));
  };
  return app.add_option_function<std::string>(name, set, help)->type_name("N");
}

// The help shows the default, unless that is zero, which stands for "off".
template <typename T>
CLI::Option* AddNumber(CLI::App& app, const char* name, T& value, std::type_identity_t<T> low,
                       std::type_identity_t<T> high, const char* help) {
  return AddNumberOf<T>(app, name, value, low, high, help)
      ->default_str(value == 0 ? "" : absl::StrCat(value));
}

void AddDType(CLI::App& app, std::optional<DType>& dtype, const char* help) {
  const auto set = [&](const std::string& name) {
    dtype = name == "f16" ? DType::kF16 : DType::kBF16;
  };
  app.add_option_function<std::string>("--dtype", set, help)
      ->type_name("f16|bf16")
      ->check(CLI::IsMember({"f16", "bf16"}).description(""));
}

// Rounds to f32 first, so that a value which becomes 0 or infinity there is refused.
void AddFactor(CLI::App& app, const char* name, const char* type, std::optional<float>& value,
               const char* help) {
  const auto set = [name, &value](const std::string& text) {
    value = ParseNumber<float>(text);
    if (value && *value > 0 && std::isfinite(*value)) return;
    throw CLI::ValidationError(name,
                               absl::StrCat("got '", text, "'; expected a finite number above 0"));
  };
  app.add_option_function<std::string>(name, set, help)->type_name(type);
}

constexpr char kForLogits[] = "With --logits or --hidden";

CLI::Option* AddHidden(CLI::App& app, CLI::App& group, RowFlags& flags) {
  CLI::Option* hidden = AddText(group, "--hidden", "FILE", flags.hidden, "[B, K] hidden states");
  return hidden->needs(
      AddText(app, "--weights", "ID|NAME", flags.weights, "The [V, K] head that the server holds")
          ->needs(hidden));
}

void AddInput(CLI::App& app, RowFlags& flags) {
  CLI::App& input = *app.add_option_group("Input")->require_option(1);
  AddText(input, "--probs", "FILE", flags.probs, "[B, V] probabilities; they need not sum to 1");
  AddText(input, "--logits", "FILE", flags.logits, "[B, V] logits");
  AddHidden(app, input, flags);
}

void AddRowHandling(CLI::App& app, RowFlags& flags, const char* skip_help) {
  AddNumber(app, "--first-row", flags.first_row, 0, uint64_t{1} << 62,
            "Act as if the input began at row N of a larger one");
  app.add_flag("--skip-bad-rows", flags.skip_bad_rows, skip_help);
}

void AddAllowedSet(CLI::App& app, RowFlags& flags, const char* group) {
  CLI::Option* bools = AddList(app, "--allowed-tokens", "ID,...|FILE", flags.allowed_tokens,
                               "Allow only these. FILE is bool [B or 1, V]")
                           ->group(group);
  CLI::Option* ids = AddList(app, "--allowed-ids", "ID,...|FILE", flags.allowed_ids,
                             "The same as ids. FILE is [B or 1, L], padded with -1")
                         ->group(group)
                         ->excludes(bools);
  AddText(app, "--allowed-bitmask", "FILE", flags.allowed_bitmask,
          "The same as bits: [B or 1, ceil(V / 32)] words, low bit first")
      ->group(group)
      ->excludes(bools)
      ->excludes(ids);
}

// The options that shape the distribution, and what to report about it.
void AddDistribution(CLI::App& app, RowFlags& flags, const char* logprobs_help) {
  AddText(app, "--top-k", "K|FILE", flags.top_k, "Keep the K likeliest tokens; 1 is greedy");
  AddText(app, "--top-p", "P|FILE", flags.top_p, "Keep the likeliest tokens up to a mass of P");
  AddText(app, "--min-p", "P|FILE", flags.min_p, "Keep tokens at least P times the likeliest");
  AddNumberOf<int32_t>(app, "--logprobs", flags.logprobs, 0, 32, logprobs_help);
  const auto set_mode = [&flags](const std::string& mode) {
    flags.logprobs_mode = mode == "raw" ? LogprobsMode::kRaw : LogprobsMode::kProcessed;
  };
  app.add_option_function<std::string>(
         "--logprobs-mode", set_mode,
         "Log-probabilities from before the options (the default), or after")
      ->type_name("raw|processed")
      ->check(CLI::IsMember({"raw", "processed"}).description(""));
  AddNumberOf<int32_t>(app, "--kept", flags.kept, 0, kMaxListed,
                       "Add how many tokens the options keep, and the N likeliest of them");

  const auto for_logits = [&](const char* name, const char* type, ValueOrFile& value,
                              const char* help) {
    AddText(app, name, type, value, help)->group(kForLogits);
  };
  const auto list = [&](const char* name, const char* type, ValueOrFile& value, const char* help) {
    AddList(app, name, type, value, help)->group(kForLogits);
  };
  for_logits("--temperature", "T|FILE", flags.temperature, "Divides the logits; 0 is greedy");
  AddAllowedSet(app, flags, kForLogits);
  list("--logit-bias", "ID=X,...|FILE", flags.logit_bias,
       "Added to the logits; -inf bans a token. FILE is [B or 1, V]");
  list("--prompt-tokens", "ID,...|FILE", flags.prompt_tokens,
       "They get the repetition penalty. FILE is [B or 1, L], padded with -1");
  list("--output-tokens", "ID,...|FILE", flags.output_tokens, "They get all three penalties");
  for_logits("--repetition-penalty", "X|FILE", flags.repetition_penalty,
             "Divides positive logits and multiplies negative ones");
  for_logits("--frequency-penalty", "X|FILE", flags.frequency_penalty,
             "Subtracted for each time that a token was output");
  for_logits("--presence-penalty", "X|FILE", flags.presence_penalty,
             "Subtracted once if a token was output");
}

}  // namespace

void AddConnection(CLI::App& app, ConnectionFlags& flags) {
  AddText(app, "--target", "ADDR", flags.client.target,
          "HOST:PORT, unix:PATH, or dns:///NAME:PORT for replicas")
      ->envname("WARPLINE_TARGET")
      ->capture_default_str();
  AddNumber(app, "--timeout", flags.seconds, 1e-6, 1e9,
            "Give up after N seconds; for bench, on each call");
  AddNumber(app, "--connections", flags.client.connections, 1, 256,
            "The most connections to each replica: 8, or 16 with TLS");
  app.add_flag("--tls", flags.use_tls, "Use TLS with the system's roots; the flags below imply it");
  AddText(app, "--tls-ca", "PEM", flags.tls.ca, "Who signed the server's certificate")
      ->envname("WARPLINE_TLS_CA");
  CLI::Option* cert = AddText(app, "--tls-cert", "PEM", flags.tls.cert, "Ours, for mutual TLS");
  CLI::Option* key = AddText(app, "--tls-key", "PEM", flags.tls.key, "Its private key");
  cert->envname("WARPLINE_TLS_CERT")->needs(key);
  key->envname("WARPLINE_TLS_KEY")->needs(cert);
  AddText(app, "--tls-server-name", "NAME", flags.tls.server_name,
          "The name in the server's certificate, if not the target's")
      ->envname("WARPLINE_TLS_SERVER_NAME");
}

void AddSample(CLI::App& app, RowFlags& flags) {
  AddInput(app, flags);
  AddText(app, "--seed", "S|FILE", flags.seed, "By default one is picked and reported");
  AddText(app, "--step", "N|FILE", flags.step, "The position in a decode loop; 0 by default");
  AddDistribution(app, flags, "Add the token's log-probability, and the N likeliest with theirs");
  AddRowHandling(app, flags, "Give -1 for a row with NaN or no mass");
}

void AddScore(CLI::App& app, RowFlags& flags) {
  AddInput(app, flags);
  AddText(app, "--tokens", "FILE", flags.tokens,
          "An id for each row: a tensor, text, - for standard input, or ID,...")
      ->required();
  AddDistribution(app, flags, "Add the N likeliest tokens with their log-probabilities");
  AddRowHandling(app, flags, "Give nan for a row with NaN or no mass");
}

void AddTop(CLI::App& app, RowFlags& flags) {
  AddHidden(app, app, flags)->required();
  AddNumber(app, "--n", flags.n, 1, kMaxListed, "How many to list for each row");
  AddRowHandling(app, flags, "Give an empty line for a row with NaN or +inf");
  AddAllowedSet(app, flags, "The ids to choose among");
}

void AddGemm(CLI::App& app, GemmFlags& flags) {
  AddText(app, "--a", "FILE", flags.a, "[M, K] activations")->required();
  CLI::App& b = *app.add_option_group("B")->require_option(1);
  AddText(b, "--b", "FILE", flags.b, "[N, K] weights or a model's folder, sent for this call only");
  AddText(b, "--weights", "ID|NAME", flags.weights, "[N, K] weights that the server holds");
  AddText(app, "--out", "FILE", flags.out,
          "Where C [M, N] goes: .npy, .safetensors, or - for standard output")
      ->required();
  AddDType(app, flags.dtype,
           "Round the files to this type. By default the other operand's, or f16");
  app.add_flag("--f32-result", flags.f32_result, "Keep C in f32 and not the operands' type");
}

void AddPut(CLI::App& app, PutFlags& flags) {
  AddText(app, "path", "PATH[:TENSOR]", flags.path,
          "An [N, K] matrix, or a Hugging Face folder for its model's head")
      ->required();
  AddText(app, "--name", "NAME", flags.name,
          "Put them on every replica, and move this name to them");
  AddText(app, "--bias", "FILE[:TENSOR]", flags.bias, "[N] values to add to the sums");
  AddFactor(app, "--scale", "S", flags.scale, "Then multiply by S");
  AddFactor(app, "--soft-cap", "C", flags.soft_cap, "Then take C * tanh(x / C)");
  AddDType(app, flags.dtype, "Round to this type. By default f32 and f64 become f16");
}

void AddBench(CLI::App& app, BenchFlags& flags) {
  constexpr int64_t kMaxSize = 1 << 24;
  app.option_defaults()->always_capture_default();
  AddText(app, "--job", "JOB", flags.job,
          "probs, hidden, score, top, gemm, or gemm-inline, which sends B each call")
      ->check(CLI::IsMember({"probs", "hidden", "score", "top", "gemm", "gemm-inline"})
                  .description(""));
  AddNumber(app, "--rows", flags.rows, 1, kMaxSize, "Rows in a call");
  AddNumber(app, "--vocab", flags.vocabulary, 1, 1 << 20, "V, for all but gemm");
  AddNumber(app, "--n", flags.n, 1, kMaxSize, "N, for gemm");
  AddNumber(app, "--k", flags.k, 1, kMaxSize, "K, for all but probs");
  AddNumber(app, "--top-k", flags.top_k, 0, kMaxSize,
            "For probs and hidden, where 0 is no filter; for top, how many to list");
  AddText(app, "--weights", "ID|NAME", flags.weights,
          "Use these, and their shape, not random ones");
  AddNumber(app, "--callers", flags.callers, 1, 4096, "The most calls under way at once");
  CLI::Option* rate = AddNumber(app, "--rate", flags.rate, 0, 1e9,
                                "Calls a second over all callers; 0 is a closed loop");
  CLI::Option* duration = AddNumber(app, "--duration", flags.seconds, 1e-3, 1e9, "Seconds to run");
  AddNumber(app, "--count", flags.count, 1, 1'000'000'000'000, "Calls to make")->excludes(duration);
  AddNumber(app, "--warmup", flags.warmup, 0, 1'000'000'000,
            "Calls by each caller before timing starts");
  app.add_flag("--async", flags.async,
               "Callers have no threads: each call's callback starts the next")
      ->excludes(rate);
  app.add_flag("--shared", flags.shared,
               "Keep inputs and results in shared memory, for a unix: target");
  app.add_flag("--json", flags.json, "Print one JSON object and not a table");
}

void AddDelete(CLI::App& app, std::string& id_or_name) {
  AddText(app, "id", "ID|NAME", id_or_name, "As printed by put or list")->required();
}

}  // namespace warpline::cli
