#ifndef WARPLINE_SERVER_CONFIG_H_
#define WARPLINE_SERVER_CONFIG_H_

#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "server/observe/log.h"
#include "server/rpc/limits.h"

namespace warpline::server {

struct TlsFiles {
  std::string cert;
  std::string key;
  std::string client_ca;
};

// The command line. `warpline-server --help` describes each member.
struct Config {
  std::string listen = "127.0.0.1:50051";
  std::string admin_listen;
  TlsFiles tls;
  bool insecure = false;

  std::string backend = "auto";
  std::vector<int> devices = {0};
  int lanes = 8;
  int rpc_threads = 0;
  bool no_merge = false;
  bool no_cublas = false;
  bool no_screen = false;
  bool gpu_report = false;
  std::map<std::string, std::string> preload;  // Name to PATH[:TENSOR].

  Limits limits;
  Seconds lane_timeout{60};
  Seconds drain_delay{0};
  Seconds drain_timeout{20};
  std::optional<Seconds> max_connection_age;

  Log::Level log_level = Log::Level::kInfo;
  Log::Format log_format = Log::Format::kText;

  // 0 is no limit. With mutual TLS the default is short enough to shut out a client within ten
  // minutes of its certificate's end.
  Seconds connection_age() const {
    return max_connection_age.value_or(Seconds(tls.client_ca.empty() ? 0 : 240));
  }
};

// The configuration, or the code to exit with now that help or an error has been printed.
std::variant<Config, int> ParseFlags(int argc, const char* const* argv);

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_CONFIG_H_
