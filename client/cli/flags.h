// Declares each command's flags to CLI11, which fills in the given struct as it parses.
#ifndef WARPLINE_CLIENT_CLI_FLAGS_H_
#define WARPLINE_CLIENT_CLI_FLAGS_H_

#include <CLI/CLI.hpp>
#include <string>

#include "client/cli/commands.h"

namespace warpline::cli {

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

void AddConnection(CLI::App& app, ConnectionFlags& flags);
void AddSample(CLI::App& app, RowFlags& flags);
void AddScore(CLI::App& app, RowFlags& flags);
void AddTop(CLI::App& app, RowFlags& flags);
void AddGemm(CLI::App& app, GemmFlags& flags);
void AddPut(CLI::App& app, PutFlags& flags);
void AddBench(CLI::App& app, BenchFlags& flags);
void AddDelete(CLI::App& app, std::string& id_or_name);

}  // namespace warpline::cli

#endif  // WARPLINE_CLIENT_CLI_FLAGS_H_
