#ifndef WARPLINE_CLIENT_TRANSPORT_TLS_H_
#define WARPLINE_CLIENT_TRANSPORT_TLS_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "warpline/client.h"

namespace grpc {
class ChannelCredentials;
}

namespace warpline::client {

// Credentials that follow changes to the files.
absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> TlsCredentials(const TlsOptions& tls);

// A sentence if the client's own certificate is not valid today, and otherwise empty. A server
// refuses such a certificate by closing the connection, which tells the client nothing.
std::string DescribeBadDates(const TlsOptions& tls);

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_TRANSPORT_TLS_H_
