#include <CLI/CLI.hpp>

#include <algorithm>
#include <climits>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "server/config.h"

namespace warpline::server {
namespace {

constexpr char kExamples[] = R"(Sizes take KiB, MiB or GiB. docs/operations.md has the details.

Examples:
  warpline-server
  warpline-server --preload head=model.safetensors:lm_head.weight --admin-listen 127.0.0.1:9090
  warpline-server --listen 0.0.0.0:50051 --tls-cert tls.crt --tls-key tls.key --tls-client-ca ca.crt)";

void AddPreloads(const std::vector<std::string>& specs, Config& config) {
  for (const std::string& spec : specs) {
    const std::pair<std::string, std::string> parts = absl::StrSplit(spec, absl::MaxSplits('=', 1));
    const auto& [name, file] = parts;
    const auto plain = [](char c) {
      return absl::ascii_isalnum(c) || c == '_' || c == '-' || c == '.';
    };
    if (name.empty() || file.empty() || !std::ranges::all_of(name, plain)) {
      throw CLI::ValidationError("--preload",
                                 spec +
                                     " is not NAME=FILE[:TENSOR], such as head=head.npy. A name "
                                     "has only letters, digits, '_', '-' and '.'");
    }
    if (!config.preload.emplace(name, file).second) {
      throw CLI::ValidationError("--preload", "the name " + name + " is used twice");
    }
  }
}

void AddSize(CLI::App& app, const char* flag, int64_t& bytes, int64_t most, const char* help) {
  app.add_option(flag, bytes, help)
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->check(CLI::Range(int64_t{1} << 17, most).description(""))
      ->type_name("SIZE")
      ->default_str(absl::StrCat(bytes >> 20, "MiB"));
}

void AddCount(CLI::App& app, const char* flag, int64_t& count, int least, const char* help) {
  app.add_option(flag, count, help)->check(CLI::Range(least, 1 << 20).description(""));
}

void AddSeconds(CLI::App& app, const char* flag, Seconds& time, double least, const char* help) {
  app.add_option_function<double>(
         flag, [&time](double value) { time = Seconds(value); }, help)
      ->check(CLI::Number.description(""))
      ->check(CLI::Range(least, 1e6).description(""))
      ->type_name("SECONDS")
      ->default_str(absl::StrCat(time.count()));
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
             "Ask clients to reconnect this often; 0 is never");
}

void AddComputeFlags(CLI::App& app, Config& config) {
  app.option_defaults()->group("Compute");
  app.add_option("--backend", config.backend, "auto is cpu only where there is no NVIDIA GPU")
      ->check(CLI::IsMember({"auto", "cuda", "cpu"}));
  app.add_option("--devices", config.devices, "GPUs to use, such as 0,1")
      ->delimiter(',')
      ->check(CLI::Range(0, 1023).description(""));
  app.add_option_function<std::vector<std::string>>(
         "--preload", [&config](const auto& specs) { AddPreloads(specs, config); },
         "Load named weights from a .npy or .safetensors file; may repeat")
      ->type_name("NAME=FILE[:TENSOR]");
  app.add_option("--lanes", config.lanes, "Launches under way on each device")
      ->check(CLI::Range(1, 64).description(""));
  app.add_option("--rpc-threads", config.rpc_threads,
                 "Threads for gRPC; 0 is one for each core, 2 to 16")
      ->check(CLI::Range(0, 256).description(""));
  app.add_flag("--no-merge", config.no_merge, "Give every request launches of its own");
  app.add_flag("--no-cublas", config.no_cublas, "Run every GEMM on Warpline's own kernel");
}

void AddLimitFlags(CLI::App& app, Config& config) {
  constexpr int64_t kTebibyte = int64_t{1} << 40;
  Limits& limits = config.limits;
  app.option_defaults()->group("Limits");
  AddSize(app, "--max-message-bytes", limits.max_message_bytes, INT_MAX, "One request message");
  AddSize(app, "--max-admitted-bytes", limits.max_admitted_bytes, kTebibyte,
          "Input and output of all requests in progress; one gets at most half");
  AddSize(app, "--max-weights-bytes", limits.max_weights_bytes, kTebibyte,
          "The store, reserved on each device at start; one upload gets at most half");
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
