#include "client/transport/client_core.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "tensor/status_macros.h"

namespace warpline::client {
namespace {

constexpr absl::Duration kFirstBackoff = absl::Milliseconds(5);
constexpr absl::Duration kMaxBackoff = absl::Milliseconds(500);

bool IsBusy(const absl::Status& status) {
  return absl::IsResourceExhausted(status) && absl::EndsWith(status.message(), "try again");
}

// Between half of `duration` and all of it, so that callers who failed together part ways.
absl::Duration Jitter(absl::Duration duration) {
  return duration * static_cast<int64_t>(512 + RandomBits() % 512) / 1024;
}

}  // namespace

// Helpers that wait for an operand must leave others free to send it.
ClientCore::ClientCore(ClientOptions options, std::unique_ptr<Transport> transport)
    : options(std::move(options)),
      transport(std::move(transport)),
      streams(*this->transport, this->options.connections, this->options.max_stream_age),
      helpers(8 * this->options.connections) {}

absl::Status ClientCore::Retry(CallContext& call, absl::FunctionRef<absl::Status()> attempt) const {
  WARPLINE_RETURN_IF_ERROR(call.status());
  absl::Status status = attempt();
  const absl::Time give_up = absl::Now() + options.retry_for;
  // A lost stream is replaced at once: another replica is probably there.
  absl::Duration backoff = IsBusy(status) ? kFirstBackoff : absl::ZeroDuration();
  while (IsBusy(status) || absl::IsUnavailable(status)) {
    if (!IsBusy(status) && !transport->answered()) {
      return absl::UnavailableError(
          absl::StrCat("cannot reach a Warpline server at ", options.target,
                       options.tls ? " with TLS: " : " without TLS: ", status.message()));
    }
    if (absl::Now() >= give_up) {
      return {status.code(),
              absl::StrCat("gave up on ", options.target, " after ",
                           absl::FormatDuration(options.retry_for), ": ", status.message())};
    }
    call.Sleep(Jitter(backoff));
    backoff = std::clamp(2 * backoff, kFirstBackoff, kMaxBackoff);
    const absl::Status previous = std::exchange(status, call.status());
    if (status.ok()) status = attempt();
    if (absl::IsDeadlineExceeded(status)) {
      return {status.code(), absl::StrCat(status.message(), ", after: ", previous.message())};
    }
  }
  return status;
}

absl::Status ClientCore::RetryOnStream(
    CallContext& call, absl::FunctionRef<absl::Status(StreamPool::Lease&)> attempt) {
  return Retry(call, [&]() -> absl::Status {
    WARPLINE_ASSIGN_OR_RETURN(StreamPool::Lease lease, streams.Take(call));
    absl::Status status = attempt(lease);
    if (absl::IsUnavailable(status)) {
      lease.set_idle(false);
      streams.Forget(lease.replica());
    }
    return status;
  });
}

}  // namespace warpline::client
