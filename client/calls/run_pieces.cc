#include "client/calls/run_pieces.h"

#include <algorithm>
#include <chrono>
#include <mutex>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/weights/weights_source.h"
#include "tensor/status_macros.h"

namespace warpline::client {
namespace {

// A call that loses its version this often is not going to finish.
constexpr int kMaxStarts = 8;

absl::Status RunHeld(const std::shared_ptr<ClientCore>& core, CallContext& call,
                     const Weights& weights, WholeCall run) {
  for (int start = 0; start < kMaxStarts; ++start) {
    WARPLINE_ASSIGN_OR_RETURN(const Weights held, WeightsSource::Hold(core, call, weights.id()));
    absl::Status status = run(held);
    WeightsSource::Of(held)->Release(call);
    if (!absl::IsNotFound(status)) return status;
  }
  return absl::UnavailableError(absl::StrCat("weights: the replicas that held ", weights.id(),
                                             " were lost ", kMaxStarts, " times during the call"));
}

}  // namespace

void PiecesResult::Add(PieceReply reply, double round_trip_us, const Weights& used) {
  const v1::Timing& piece = reply.timing;
  timing.queue_us += piece.queue_us();
  timing.copy_us += piece.copy_us();
  timing.kernel_us += piece.kernel_us();
  timing.total_us += piece.total_us();
  timing.wire_us += round_trip_us - piece.total_us();
  timing.launch_rows = std::max(timing.launch_rows, piece.launch_rows());
  ++timing.pieces;
  const WeightsSource* source = WeightsSource::Of(used);
  if (source == nullptr || !source->is_temporary()) weights = std::move(reply.weights);
}

absl::StatusOr<PiecesResult> RunPieces(ClientCore& core, CallContext& call, Pieces& pieces,
                                       const Weights& weights, PieceBody body) {
  WeightsSource* source = WeightsSource::Of(weights);
  const v1::Priority priority =
      pieces.several() ? v1::PRIORITY_BACKGROUND : v1::PRIORITY_INTERACTIVE;
  Lacking lacking;
  std::mutex mutex;
  PiecesResult result;
  const auto run = [&](RowRange rows) {
    const auto attempt = [&](StreamPool::Lease& lease) {
      const auto timed = [&](const std::string& weights_id) -> absl::Status {
        const auto start = std::chrono::steady_clock::now();
        Loan loan(core.shared, call, lease);
        absl::StatusOr<PieceReply> reply = body(lease, {rows, weights_id, priority, &loan});
        WARPLINE_RETURN_IF_ERROR(loan.Settle(reply.status()));
        const std::chrono::duration<double, std::micro> round_trip =
            std::chrono::steady_clock::now() - start;
        const std::lock_guard lock(mutex);
        result.Add(*std::move(reply), round_trip.count(), weights);
        return absl::OkStatus();
      };
      return source == nullptr ? timed(weights.id()) : source->Use(core, call, lease, timed);
    };
    return core.RetryOnStream(call, lacking, attempt, pieces.small());
  };
  const auto drain = [&] { pieces.Drain(run); };
  core.helpers.Share(drain, pieces.width() - 1, drain);
  WARPLINE_RETURN_IF_ERROR(pieces.status());
  return result;
}

absl::Status WithOneVersion(const std::shared_ptr<ClientCore>& core, CallContext& call,
                            const Weights& weights, bool hold, WholeCall run) {
  if (WeightsSource::Of(weights) != nullptr || weights.id().empty()) return run(weights);
  absl::Status status = hold ? RunHeld(core, call, weights, run) : run(weights);
  if (!absl::IsNotFound(status) || weights.info().names.empty()) return status;
  return absl::NotFoundError(absl::StrCat(
      "weights: no replica has ", weights.id(), " any more. It was put as '",
      weights.info().names.front(),
      "', and since then the name has moved on or been deleted, or the replicas have restarted. "
      "Use the name for its latest version, or Hold to keep one"));
}

}  // namespace warpline::client
