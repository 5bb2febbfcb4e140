// What the client needs to know about a target string. gRPC resolves it.
#ifndef WARPLINE_CLIENT_TRANSPORT_TARGET_H_
#define WARPLINE_CLIENT_TRANSPORT_TARGET_H_

#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"

namespace warpline::client {

// Refuses ports that gRPC would misread: it takes the leading digits, modulo 65,536.
absl::Status CheckTarget(absl::string_view target);

// Whether the target is a Unix socket or names a loopback address, which no proxy can reach.
bool IsLocal(absl::string_view target);

// The path of a Unix target, with a leading NUL if it is abstract. Empty for any other target.
std::string UnixPath(absl::string_view target);

// Whether the target is written for several replicas: with dns:, or as a list.
bool NamesSeveral(absl::string_view target);

// How many replicas such a target lists, which takes a look-up for dns:. A replica may have both an
// IPv4 and an IPv6 address, so this counts the commoner kind. It is 0 if that is not known by
// `deadline`, if the target names its own DNS server, and for any other target.
int CountListed(absl::string_view target, absl::Time deadline);

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_TRANSPORT_TARGET_H_
