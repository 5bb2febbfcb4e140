// Turns the command line into one call of commands.h.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <functional>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/cli/commands.h"
#include "client/cli/console.h"
#include "client/cli/flags.h"
#include "client/cli/watchdog.h"
#include "proto/grpc_setup.h"

namespace warpline::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kBadUsage = 2;

constexpr char kExamples[] = R"(Examples:
  warpline verify
  warpline sample --probs probs.npy --top-k 50
  warpline gemm --a a.npy --b b.npy --out c.npy
  warpline put Qwen3-8B --name head
  warpline sample --hidden h.npy --weights head

FILE is a .npy file, or a .safetensors file as FILE:TENSOR. `warpline COMMAND --help` says more.)";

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
  RowFlags sample;
  AddSample(add("sample", "Draw a token for each row, and print one id a line",
                "  warpline sample --probs probs.npy --top-k 50 --seed 1\n"
                "  warpline sample --logits logits.npy --temperature per_row.npy --top-p 0.9\n"
                "  warpline sample --hidden h.npy --weights head --logit-bias 13=-inf --logprobs 5",
                [&](const RemoteOptions& options) { return Sample(options, sample); }),
            sample);
  RowFlags score;
  AddScore(add("score", "Print each given token's log-probability, and its row's entropy",
               "  warpline score --logits logits.npy --tokens tokens.npy\n"
               "  warpline score --hidden h.npy --weights head --tokens tokens.txt --top-p 0.9 "
               "--logprobs-mode processed",
               [&](const RemoteOptions& options) { return Score(options, score); }),
           score);
  RowFlags top;
  AddTop(add("top", "Print each row's largest logits as id=score, best first",
             "  warpline top --hidden h.npy --weights head --n 5\n"
             "  warpline top --hidden queries.npy --weights $(warpline put vectors.npy) --n 100",
             [&](const RemoteOptions& options) { return Top(options, top); }),
         top);
  GemmFlags gemm;
  AddGemm(add("gemm", "Compute C = A * transpose(B)",
              "  warpline gemm --a a.npy --b b.npy --out c.npy\n"
              "  warpline gemm --a a.npy --weights $(warpline put b.npy) --out c.npy",
              [&](const RemoteOptions& options) { return Gemm(options, gemm); }),
          gemm);
  PutFlags put;
  AddPut(
      add("put", "Upload weights, and print their id",
          "  warpline put b.npy\n"
          "  warpline put Qwen3-8B --name head\n"
          "  warpline put model.safetensors:lm_head.weight --bias model.safetensors:lm_head.bias",
          [&](const RemoteOptions& options) { return Put(options, put); }),
      put);
  add("list", "List the server's weights: id, shape, size, names, age and last use",
      "  warpline list", List);
  std::string id;
  AddDelete(add("delete", "Remove weights, or one of their names, from every replica",
                "  warpline delete head\n  warpline delete 9f86d081884c7d659a2feaa0c55ad015",
                [&](const RemoteOptions& options) { return Delete(options, id); }),
            id);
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
  warpline::TuneGrpcForProgram();
  return warpline::cli::Main(argc, argv);
}
