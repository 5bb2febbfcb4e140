#include "client/transport/client_core.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/transport/tls.h"
#include "tensor/status_macros.h"

namespace warpline::client {
namespace {

constexpr absl::Duration kFirstBackoff = absl::Milliseconds(5);
constexpr absl::Duration kMaxBackoff = absl::Milliseconds(500);
// Connections beyond these speed large calls up under TLS, and should not put off bundling.
constexpr int kMostConnectionsForSmallCalls = 8;

// A replica that answered, and asked for the request to be sent again later.
bool IsBusy(const absl::Status& status) {
  return IsMarkedRetryable(status) && !absl::IsUnavailable(status);
}

// `status`, with what went wrong on this side if that is known.
absl::Status Explain(const ClientOptions& options, const absl::Status& status) {
  const std::string dates = options.tls ? DescribeBadDates(*options.tls) : "";
  if (dates.empty()) return status;
  return {status.code(), absl::StrCat(dates, ": ", status.message())};
}

// Between half of `duration` and all of it, so that callers who failed together part ways.
absl::Duration Jitter(absl::Duration duration) {
  return duration * static_cast<int64_t>(512 + RandomBits() % 512) / 1024;
}

}  // namespace

void Lacking::Add(const std::string& replica, absl::Status answer) {
  const std::lock_guard lock(mutex_);
  replicas_.insert(replica);
  answer_ = std::move(answer);
}

bool Lacking::Has(const std::string& replica) const {
  const std::lock_guard lock(mutex_);
  return replicas_.contains(replica);
}

absl::Status Lacking::answer() const {
  const std::lock_guard lock(mutex_);
  return answer_;
}

// There are more helper threads than connections, so that pieces which wait for weights leave
// threads free to upload them.
ClientCore::ClientCore(ClientOptions options, std::unique_ptr<Transport> transport)
    : options(std::move(options)),
      transport(std::move(transport)),
      shared(this->options),
      streams(*this->transport, this->options.connections, this->options.max_stream_age),
      bundler(streams, this->transport->liveness(),
              std::min(this->options.connections, kMostConnectionsForSmallCalls)),
      helpers(8 * this->options.connections) {}

const ClientOptions& ClientCore::Cutting(bool in_place) const {
  static const auto& coarse =
      *new ClientOptions{.connections = 1, .piece_bytes = int64_t{128} << 20};
  return in_place ? coarse : options;
}

absl::Status ClientCore::Retry(CallContext& call, absl::FunctionRef<absl::Status()> attempt) const {
  WARPLINE_RETURN_IF_ERROR(call.status());
  absl::Status status = attempt();
  const absl::Time give_up = Now() + options.retry_for;
  // A lost stream is replaced at once: another replica is probably there.
  absl::Duration backoff = IsBusy(status) ? kFirstBackoff : absl::ZeroDuration();
  while (IsBusy(status) || absl::IsUnavailable(status)) {
    if (!IsBusy(status)) status = Explain(options, status);
    if (!IsMarkedRetryable(status) && !transport->answered()) {
      return absl::UnavailableError(
          absl::StrCat("cannot reach a Warpline server at ", options.target,
                       options.tls ? " with TLS: " : " without TLS: ", status.message()));
    }
    if (Now() >= give_up) {
      return {status.code(),
              absl::StrCat("gave up on ", options.target, " after ",
                           absl::FormatDuration(options.retry_for), ": ", status.message())};
    }
    call.Sleep(Jitter(backoff));
    backoff = std::clamp(2 * backoff, kFirstBackoff, kMaxBackoff);
    const absl::Status previous = std::exchange(status, call.status());
    if (status.ok()) status = attempt();
    if (absl::IsDeadlineExceeded(status) && !IsBusy(status)) {
      return {status.code(), absl::StrCat(status.message(), ", after: ", previous.message())};
    }
  }
  return status;
}

absl::Status ClientCore::RetryOnStream(CallContext& call, Lacking& lacking,
                                       absl::FunctionRef<absl::Status(StreamPool::Lease&)> attempt,
                                       bool small) {
  std::optional<Bundler::SmallCall> counted;
  if (small) counted.emplace(bundler);
  const auto take = [&]() -> absl::StatusOr<StreamPool::Lease> {
    if (std::exchange(small, false)) return bundler.Take(call);
    if (lacking.answer().ok()) return streams.Take(call);
    WARPLINE_ASSIGN_OR_RETURN(
        std::optional<StreamPool::Lease> lease,
        streams.Search(call, [&](const std::string& replica) { return !lacking.Has(replica); }));
    if (lease) return *std::move(lease);
    return lacking.answer();
  };
  return Retry(call, [&]() -> absl::Status {
    for (;;) {
      WARPLINE_ASSIGN_OR_RETURN(StreamPool::Lease lease, take());
      absl::Status status = attempt(lease);
      if (absl::IsUnavailable(status)) {
        lease.set_idle(false);
        streams.Forget(lease.replica());
      }
      if (lease.is_seat() && absl::IsAborted(status)) continue;
      if (!absl::IsNotFound(status)) return status;
      lacking.Add(lease.replica(), std::move(status));
    }
  });
}

}  // namespace warpline::client
