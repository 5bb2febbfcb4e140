// Settings of gRPC that the server and the client share, and that differ between its versions.
#ifndef WARPLINE_PROTO_GRPC_SETUP_H_
#define WARPLINE_PROTO_GRPC_SETUP_H_

#include <array>

namespace warpline {

// Changes gRPC and Abseil for the whole process, so a library may not call it. A program calls it
// before it starts a thread or uses gRPC.
void TuneGrpcForProgram();

// Channel arguments, in milliseconds. A current gRPC closes a connection when a ping or a change of
// settings goes unanswered for a minute. On a slow link the answer waits behind a large message for
// longer than that. gRPC 1.51 has neither limit, and ignores these.
inline constexpr std::array kAnswerTimeoutArguments = {"grpc.http2.ping_timeout_ms",
                                                       "grpc.http2.settings_timeout"};
inline constexpr int kAnswerTimeoutMilliseconds = 600'000;

// Makes TLS `options` take the trusted roots, the own certificate, or both from `provider`.
template <typename Options, typename Provider>
void WatchTlsFiles(Options& options, const Provider& provider, bool roots, bool identity) {
  if constexpr (requires { options.set_root_certificate_provider(provider); }) {
    if (roots) options.set_root_certificate_provider(provider);
    if (identity) options.set_identity_certificate_provider(provider);
  } else {
    options.set_certificate_provider(provider);
    if (roots) options.watch_root_certs();
    if (identity) options.watch_identity_key_cert_pairs();
  }
}

}  // namespace warpline

#endif  // WARPLINE_PROTO_GRPC_SETUP_H_
