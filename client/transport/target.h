// What the client needs to know about a target string. gRPC resolves it.
#ifndef WARPLINE_CLIENT_TRANSPORT_TARGET_H_
#define WARPLINE_CLIENT_TRANSPORT_TARGET_H_

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace warpline::client {

// Refuses ports that gRPC would misread: it takes the leading digits, modulo 65,536.
absl::Status CheckTarget(absl::string_view target);

// Whether the target is a Unix socket or names a loopback address, which no proxy can reach.
bool IsLocal(absl::string_view target);

// Whether the target is written for several replicas: with dns:, or as a list.
bool NamesSeveral(absl::string_view target);

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_TRANSPORT_TARGET_H_
