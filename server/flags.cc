#include <CLI/CLI.hpp>

#include <algorithm>
#include <climits>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "server/config.h"
#include "server/store/weight_store.h"

namespace warpline::server {
namespace {

constexpr char kExamples[] = R"(Sizes take KiB, MiB or GiB. docs/operations.md has the details.

Examples:
  warpline-server
  warpline-server --preload head=models/Qwen3-8B --admin-listen 127.0.0.1:9090
  warpline-server --listen 0.0.0.0:50051 --tls-cert tls.crt --tls-key tls.key --tls-client-ca ca.crt)";

void AddPreloads(const std::vector<std::string>& specs, Config& config) {
  for (const std::string& spec : specs) {
    const std::pair<std::string, std::string> parts = absl::StrSplit(spec, absl::MaxSplits('=', 1));
    const auto& [name, file] = parts;
    if (file.empty()) {
      throw CLI::ValidationError("--preload",
                                 spec + " is not NAME=PATH[:TENSOR], such as head=head.npy");
    }
    if (const absl::Status status = CheckName("--preload", name); !status.ok()) {
      throw CLI::ValidationError(std::string(status.message()));
    }
    if (!config.preload.emplace(name, file).second) {
      throw CLI::ValidationError("--preload", "the name " + name + " is used twice");
    }
  }
}

// CLI11 would read 010 as eight, and refuse 08.
CLI::Validator Decimal() {
  const auto drop_leading_zeros = [](std::string& text) {
    absl::StripAsciiWhitespace(&text);
    const size_t start = text.starts_with('+') ? 1 : 0;
    size_t end = start;
    while (text[end] == '0' && absl::ascii_isdigit(text[end + 1])) ++end;
    text.erase(0, end);
    const bool other_base = text.starts_with('0') && text.find_first_of("xXoO") == 1;
    return other_base ? text + " is not a decimal number" : std::string();
  };
  return {drop_leading_zeros, ""};
}

template <typename Integers>
CLI::Option* AddIntegers(CLI::App& app, const char* flag, Integers& value, int least, int most,
                         const char* help) {
  return app.add_option(flag, value, help)
      ->transform(Decimal())
      ->check(CLI::Range(least, most).description(""));
}

// A size whose default is 0 also takes the word "auto", which stands for that.
void AddSize(CLI::App& app, const char* flag, int64_t& bytes, int64_t most, const char* help) {
  const auto to_bytes = [takes_auto = bytes == 0, most](std::string& text) {
    std::string error;
    if (takes_auto && text == "auto") {
      text = "0";
      return error;
    }
    for (const CLI::Validator& step :
         std::initializer_list<CLI::Validator>{Decimal(), CLI::AsSizeValue(/*kb_is_1000=*/true),
                                               CLI::Range(int64_t{1} << 17, most)}) {
      if (error.empty()) error = step(text);
    }
    return error;
  };
  app.add_option(flag, bytes, help)
      ->transform(CLI::Validator(to_bytes, ""))
      ->type_name("SIZE")
      ->default_str(bytes == 0 ? "auto" : absl::StrCat(bytes >> 20, "MiB"));
}

void AddCount(CLI::App& app, const char* flag, int64_t& count, int least, const char* help) {
  AddIntegers(app, flag, count, least, 1 << 20, help);
}

// `Time` is Seconds, or an optional one.
template <typename Time>
void AddSeconds(CLI::App& app, const char* flag, Time& time, double least, const char* help) {
  const auto set = [&time, flag](double value) {
    if (std::isnan(value)) throw CLI::ValidationError(flag, "nan is not a number of seconds");
    time = Seconds(value);
  };
  const std::optional<Seconds> usual = time;
  app.add_option_function<double>(flag, set, help)
      ->check(CLI::Number.description(""))
      ->check(CLI::Range(least, 1e6).description(""))
      ->type_name("SECONDS")
      ->default_str(usual ? absl::StrCat(usual->count()) : "");
}

template <typename Enum>
void AddChoice(CLI::App& app, const char* flag, Enum& value, const char* help,
               const std::map<std::string, Enum>& choices) {
  app.add_option_function<std::string>(
         flag, [&value, choices](const std::string& name) { value = choices.at(name); }, help)
      ->check(CLI::IsMember(choices));
}

void AddNetworkFlags(CLI::App& app, Config& config) {
  app.option_defaults()->group("Network");
  app.add_option("--listen", config.listen, "HOST:PORT or unix:PATH; port 0 picks a free one");
  app.add_option("--admin-listen", config.admin_listen,
                 "HOST:PORT for /metrics, /healthz, /readyz");
  auto* cert = app.add_option("--tls-cert", config.tls.cert, "PEM certificate chain");
  auto* key = app.add_option("--tls-key", config.tls.key, "PEM private key")->needs(cert);
  cert->needs(key);
  app.add_option("--tls-client-ca", config.tls.client_ca,
                 "Require client certificates from this CA")
      ->needs(cert);
  app.add_flag("--insecure", config.insecure, "Listen beyond loopback without mutual TLS");
  AddSeconds(app, "--max-connection-age", config.max_connection_age, 0,
             "Ask clients to reconnect this often; 0 is never. The default is 240 with "
             "--tls-client-ca, and otherwise 0");
}

void AddComputeFlags(CLI::App& app, Config& config) {
  app.option_defaults()->group("Compute");
  app.add_option("--backend", config.backend, "auto is cpu only where there is no NVIDIA GPU")
      ->check(CLI::IsMember({"auto", "cuda", "cpu"}));
  AddIntegers(app, "--devices", config.devices, 0, 1023, "GPUs to use, such as 0,1")
      ->delimiter(',');
  app.add_option_function<std::vector<std::string>>(
         "--preload", [&config](const auto& specs) { AddPreloads(specs, config); },
         "Load named weights from a Hugging Face folder, or a .npy or .safetensors file; may "
         "repeat")
      ->type_name("NAME=PATH[:TENSOR]");
  AddIntegers(app, "--lanes", config.lanes, 1, 64, "Launches under way on each device");
  AddIntegers(app, "--rpc-threads", config.rpc_threads, 0, 256,
              "Threads for gRPC; 0 is one for each core, 2 to 16");
  app.add_flag("--no-merge", config.no_merge, "Give every request launches of its own");
  app.add_flag("--no-cublas", config.no_cublas, "Run every GEMM on Warpline's own kernel");
  app.add_flag("--no-screen", config.no_screen, "Read all of a head for every launch");
  app.add_flag("--gpu-report", config.gpu_report,
               "Check and time the first of --devices, print Markdown, and exit");
}

void AddLimitFlags(CLI::App& app, Config& config) {
  constexpr int64_t kTebibyte = int64_t{1} << 40;
  Limits& limits = config.limits;
  app.option_defaults()->group("Limits");
  AddSize(app, "--max-message-bytes", limits.max_message_bytes, INT_MAX, "One request message");
  AddSize(app, "--max-admitted-bytes", limits.max_admitted_bytes, kTebibyte,
          "Input and output of all requests in progress; one gets at most half");
  AddSize(app, "--max-weights-bytes", limits.max_weights_bytes, kTebibyte,
          "The store, reserved on each device at start; one upload gets at most half. auto is 8 "
          "GiB, or 3/4 of the GPU's free memory if that is less");
  AddSize(app, "--max-shared-bytes", limits.max_shared_bytes, kTebibyte,
          "Shared memory of callers on a Unix socket; one gets at most half");
  AddCount(app, "--max-connections", limits.max_connections, 1, "Connections with calls open");
  AddCount(app, "--max-streams", limits.max_streams, 2,
           "Open calls; a connection gets at most half");
  AddCount(app, "--max-receiving", limits.max_receiving, 1, "Unary requests being read at once");
  AddSeconds(app, "--stall-timeout", limits.stall_timeout, 0.01,
             "End a call whose upload stops or whose reply goes unread");
  AddSeconds(app, "--idle-timeout", limits.idle_timeout, 0.01, "End idle streams and connections");
  AddSeconds(app, "--lane-timeout", config.lane_timeout, 0.01, "Exit if a launch takes this long");
}

}  // namespace

std::variant<Config, int> ParseFlags(int argc, const char* const* argv) {
  Config config;
  CLI::App app("Serves token sampling and FP16 GEMM over gRPC.", "warpline-server");
  app.set_version_flag("--version", "warpline-server " WARPLINE_VERSION);
  app.footer(kExamples);
  app.option_defaults()->always_capture_default();
  AddNetworkFlags(app, config);
  AddComputeFlags(app, config);
  AddLimitFlags(app, config);
  app.option_defaults()->group("Stopping and logging");
  AddSeconds(app, "--drain-delay", config.drain_delay, 0,
             "After SIGTERM, serve this long while reporting not ready");
  AddSeconds(app, "--drain-timeout", config.drain_timeout, 0, "Then give admitted work this long");
  AddChoice(app, "--log-format", config.log_format, "The default is text",
            {{"text", Log::Format::kText}, {"json", Log::Format::kJson}});
  AddChoice(app, "--log-level", config.log_level, "The default is info; debug logs every request",
            {{"debug", Log::Level::kDebug},
             {"info", Log::Level::kInfo},
             {"warning", Log::Level::kWarning},
             {"error", Log::Level::kError}});
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  return config;
}

}  // namespace warpline::server
