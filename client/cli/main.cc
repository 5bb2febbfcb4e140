// Turns the command line into one call of commands.h.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <cerrno>
#include <concepts>
#include <cstdio>
#include <functional>
#include <string>
#include <type_traits>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/synchronization/mutex.h"
#include "client/cli/commands.h"
#include "client/cli/console.h"
#include "client/cli/numbers.h"
#include "client/cli/watchdog.h"

namespace warpline::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kBadUsage = 2;

constexpr char kExamples[] = R"(Examples:
  warpline verify
  warpline sample --probs probs.npy --top-k 50
  warpline gemm --a a.npy --b b.npy --out c.npy
  warpline sample --hidden h.npy --weights $(warpline put model.safetensors:lm_head.weight)

FILE is a .npy file, or a .safetensors file as FILE:TENSOR. `warpline COMMAND --help` says more.)";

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

struct ConnectionFlags {
  RemoteOptions Options() const {
    RemoteOptions options = {client,
                             seconds > 0 ? absl::Seconds(seconds) : absl::InfiniteDuration()};
    if (use_tls || !(tls.ca + tls.cert + tls.server_name).empty()) options.client.tls = tls;
    return options;
  }

  ClientOptions client;
  bool use_tls = false;
  TlsOptions tls;
  double seconds = 0;
};

void AddConnection(CLI::App& app, ConnectionFlags& flags) {
  AddText(app, "--target", "ADDR", flags.client.target,
          "HOST:PORT, unix:PATH, or dns:///NAME:PORT for replicas")
      ->envname("WARPLINE_TARGET")
      ->capture_default_str();
  AddNumber(app, "--timeout", flags.seconds, 1e-6, 1e9,
            "Give up after N seconds; for bench, on each call");
  AddNumber(app, "--connections", flags.client.connections, 1, 256,
            "The most connections to each replica");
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

void AddPut(CLI::App& app, PutFlags& flags) {
  AddText(app, "file", "FILE[:TENSOR]", flags.file, "An [N, K] matrix")->required();
  AddDType(app, flags.dtype, "Round to this type. By default f32 and f64 become f16");
}

void AddGemm(CLI::App& app, GemmFlags& flags) {
  AddText(app, "--a", "FILE", flags.a, "[M, K] activations")->required();
  CLI::App& b = *app.add_option_group("B")->require_option(1);
  AddText(b, "--b", "FILE", flags.b, "[N, K] weights, sent for this call only");
  AddText(b, "--weights", "ID|NAME", flags.weights, "[N, K] weights that the server holds");
  AddText(app, "--out", "FILE", flags.out,
          "Where C [M, N] goes: .npy, .safetensors, or - for standard output")
      ->required();
  AddDType(app, flags.dtype,
           "Round the files to this type. By default the other operand's, or f16");
  app.add_flag("--f32-result", flags.f32_result, "Keep C in f32 and not the operands' type");
}

void AddSample(CLI::App& app, SampleFlags& flags) {
  CLI::App& input = *app.add_option_group("Input")->require_option(1);
  AddText(input, "--probs", "FILE", flags.probs, "[B, V] probabilities; they need not sum to 1");
  AddText(input, "--logits", "FILE", flags.logits, "[B, V] logits");
  CLI::Option* hidden = AddText(input, "--hidden", "FILE", flags.hidden, "[B, K] hidden states");
  hidden->needs(
      AddText(app, "--weights", "ID|NAME", flags.weights, "The [V, K] head that the server holds")
          ->needs(hidden));
  AddText(app, "--top-k", "K|FILE", flags.top_k, "Keep the K likeliest tokens; 1 is greedy");
  AddText(app, "--top-p", "P|FILE", flags.top_p, "Keep the likeliest tokens up to a mass of P");
  AddText(app, "--min-p", "P|FILE", flags.min_p, "Keep tokens at least P times the likeliest");
  AddText(app, "--seed", "S|FILE", flags.seed, "By default one is picked and reported");
  AddText(app, "--step", "N|FILE", flags.step, "The position in a decode loop; 0 by default");
  AddNumber(app, "--first-row", flags.first_row, 0, uint64_t{1} << 62,
            "Draw as if the input began at row N of a larger one");
  app.add_flag("--skip-bad-rows", flags.skip_bad_rows, "Give -1 for a row with NaN or no mass");
  AddNumberOf<int32_t>(app, "--logprobs", flags.logprobs, 0, 32,
                       "Add the token's log-probability, and the N likeliest with theirs");

  constexpr char kForLogits[] = "With --logits or --hidden";
  const auto for_logits = [&](const char* name, const char* type, ValueOrFile& value,
                              const char* help) {
    return AddText(app, name, type, value, help)->group(kForLogits);
  };
  const auto list = [&](const char* name, const char* type, ValueOrFile& value, const char* help) {
    return AddList(app, name, type, value, help)->group(kForLogits);
  };
  for_logits("--temperature", "T|FILE", flags.temperature, "Divides the logits; 0 is greedy");
  CLI::Option* bools = list("--allowed-tokens", "ID,...|FILE", flags.allowed_tokens,
                            "Draw only these. FILE is bool [B or 1, V]");
  CLI::Option* ids = list("--allowed-ids", "ID,...|FILE", flags.allowed_ids,
                          "The same as ids. FILE is [B or 1, L], padded with -1")
                         ->excludes(bools);
  for_logits("--allowed-bitmask", "FILE", flags.allowed_bitmask,
             "The same as bits: [B or 1, ceil(V / 32)] words, low bit first")
      ->excludes(bools)
      ->excludes(ids);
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

void AddBench(CLI::App& app, BenchFlags& flags) {
  constexpr int64_t kMaxSize = 1 << 24;
  app.option_defaults()->always_capture_default();
  AddText(app, "--job", "probs|hidden|gemm|gemm-inline", flags.job,
          "gemm has B on the server; gemm-inline sends it each call")
      ->check(CLI::IsMember({"probs", "hidden", "gemm", "gemm-inline"}).description(""));
  AddNumber(app, "--rows", flags.rows, 1, kMaxSize, "Rows in a call");
  AddNumber(app, "--vocab", flags.vocabulary, 1, 1 << 20, "V, for probs and hidden");
  AddNumber(app, "--n", flags.n, 1, kMaxSize, "N, for gemm");
  AddNumber(app, "--k", flags.k, 1, kMaxSize, "K, for hidden and gemm");
  AddNumber(app, "--top-k", flags.top_k, 0, kMaxSize, "For probs and hidden; 0 is no filter");
  AddText(app, "--weights", "ID|NAME", flags.weights,
          "Use these, and their shape, not random ones");
  AddNumber(app, "--callers", flags.callers, 1, 4096, "The most calls under way at once");
  AddNumber(app, "--rate", flags.rate, 0, 1e9,
            "Calls a second over all callers; 0 is a closed loop");
  CLI::Option* duration = AddNumber(app, "--duration", flags.seconds, 1e-3, 1e9, "Seconds to run");
  AddNumber(app, "--count", flags.count, 1, 1'000'000'000'000, "Calls to make")->excludes(duration);
  AddNumber(app, "--warmup", flags.warmup, 0, 1'000'000'000,
            "Calls by each caller before timing starts");
  app.add_flag("--json", flags.json, "Print one JSON object and not a table");
}

// CLI11 lists unknown words backwards, and not at all if the flag that was meant is required.
std::string UsageError(const CLI::App* app, const CLI::Error& error) {
  std::string message;
  if (const auto unknown = app->remaining(/*recurse=*/true); !unknown.empty()) {
    message = absl::StrCat("warpline: did not expect `", absl::StrJoin(unknown, " "), "`\n");
  }
  if (message.empty() || dynamic_cast<const CLI::ExtrasError*>(&error) == nullptr) {
    absl::StrAppend(&message, "warpline: ", error.what(), "\n");
  }
  const auto commands = app->get_subcommands();
  return absl::StrCat(message, "See `warpline ",
                      commands.empty() ? "" : commands[0]->get_name() + " ", "--help`.\n");
}

// The words in the reverse order that CLI11 takes. It would give `--flag=` the next word as a
// value.
std::vector<std::string> Arguments(int argc, char** argv) {
  std::vector<std::string> words;
  for (const std::string word : absl::MakeSpan(argv, argc).subspan(1)) {
    const bool empty_value = absl::StartsWith(word, "--") && word.find('=') == word.size() - 1;
    words.push_back(word.substr(0, word.size() - (empty_value ? 1 : 0)));
    if (empty_value) words.emplace_back();
  }
  std::ranges::reverse(words);
  return words;
}

int Main(int argc, char** argv) {
  CLI::App app("Token sampling and half-precision GEMM on a Warpline server.", "warpline");
  app.set_version_flag("--version", "warpline " WARPLINE_VERSION);
  app.footer(kExamples)->require_subcommand(0, 1)->fallthrough();
  app.get_formatter()->column_width(36);
  app.failure_message(UsageError);
  ConnectionFlags connection;
  AddConnection(app, connection);

  using Command = std::function<absl::Status(const RemoteOptions&)>;
  Command chosen;
  const auto add = [&](const char* name, const char* summary, const char* examples,
                       const Command& command) -> CLI::App& {
    return *app.add_subcommand(name, summary)
                ->footer(absl::StrCat("Examples:\n", examples,
                                      "\n\n`warpline --help` has --target, --timeout and TLS."))
                ->callback([&chosen, command] { chosen = command; });
  };
  SampleFlags sample;
  AddSample(add("sample", "Draw a token for each row, and print one id a line",
                "  warpline sample --probs probs.npy --top-k 50 --seed 1\n"
                "  warpline sample --logits logits.npy --temperature per_row.npy --top-p 0.9\n"
                "  warpline sample --hidden h.npy --weights head --logit-bias 13=-inf --logprobs 5",
                [&](const RemoteOptions& options) { return Sample(options, sample); }),
            sample);
  GemmFlags gemm;
  AddGemm(add("gemm", "Compute C = A * transpose(B)",
              "  warpline gemm --a a.npy --b b.npy --out c.npy\n"
              "  warpline gemm --a a.npy --weights $(warpline put b.npy) --out c.npy",
              [&](const RemoteOptions& options) { return Gemm(options, gemm); }),
          gemm);
  PutFlags put;
  AddPut(add("put", "Upload weights, and print their id",
             "  warpline put b.npy\n  warpline put model.safetensors:lm_head.weight",
             [&](const RemoteOptions& options) { return Put(options, put); }),
         put);
  add("list", "List the server's weights: id, type and shape, size, names", "  warpline list",
      List);
  std::string id;
  AddText(add("delete", "Remove weights from the server",
              "  warpline delete 9f86d081884c7d659a2feaa0c55ad015",
              [&](const RemoteOptions& options) { return Delete(options, id); }),
          "id", "ID", id, "As printed by put or list")
      ->required();
  add("info", "Describe the server", "  warpline info --target gpu-host:50051", Info);
  add("verify", "Run the core jobs on the server, and check them locally", "  warpline verify",
      Verify);
  BenchFlags bench;
  AddBench(add("bench", "Measure throughput and latency",
               "  warpline bench --job probs --rows 64\n"
               "  warpline bench --job hidden --callers 64 --rate 5000 --duration 10 --json",
               [&](const RemoteOptions& options) { return Bench(options, bench); }),
           bench);

  try {
    app.parse(Arguments(argc, argv));
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kBadUsage;
  }
  if (!chosen) {
    std::fputs(app.help().c_str(), stderr);
    return kBadUsage;
  }
  const RemoteOptions options = connection.Options();
  if (!app.got_subcommand("bench")) StartWatchdog(options.timeout, kFailed);
  absl::Status status = chosen(options);
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
    status.Update(absl::ErrnoToStatus(errno != 0 ? errno : EIO, "cannot write to standard output"));
  }
  if (status.ok()) return 0;
  Note(absl::StrCat(status.message(), absl::IsDeadlineExceeded(status) ? " (see --timeout)" : ""));
  return kFailed;
}

}  // namespace
}  // namespace warpline::cli

int main(int argc, char** argv) {
  // Debian builds Abseil with this on, which puts one global lock under all of gRPC's.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  return warpline::cli::Main(argc, argv);
}
