// The server's TLS files, and checks on certificates that gRPC does not make.
#ifndef WARPLINE_SERVER_RPC_TRANSPORT_TLS_H_
#define WARPLINE_SERVER_RPC_TRANSPORT_TLS_H_

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "server/config.h"

namespace grpc {
class AuthContext;
class ServerCredentials;
}  // namespace grpc

namespace warpline::server {

// gRPC itself would start with files that it cannot use, or that have expired, and then fail every
// handshake.
absl::Status CheckTlsFiles(const TlsFiles& files);

// Plaintext without a certificate.
std::shared_ptr<grpc::ServerCredentials> Credentials(const TlsFiles& files);

// Whether the connection resumed an earlier TLS session, and so showed no certificate of its own.
bool IsResumed(const grpc::AuthContext& connection);

// Whether the certificate that opened a connection would still pass today, against the file
// `client_ca` as it is now. A file that cannot be read, as when it is being replaced, fails nobody.
absl::Status RecheckClient(const grpc::AuthContext& connection, const std::string& client_ca);

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_RPC_TRANSPORT_TLS_H_
