#include "client/pieces.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "client/weights_source.h"
#include "tensor/status_macros.h"

namespace warpline::client {
namespace {

// Keeps a piece of very short rows inside the server's limits on rows and on fields.
constexpr int64_t kMaxPieceRows = 16384;

// A call too small to give every connection a whole piece is cut finer, to a point.
int64_t PieceRows(const ClientOptions& options, int64_t rows, int64_t row_bytes) {
  const int64_t most =
      std::clamp<int64_t>(options.piece_bytes / std::max<int64_t>(row_bytes, 1), 1, kMaxPieceRows);
  return std::clamp((rows - 1) / options.connections + 1, (most + 3) / 4, most);
}

void Add(const v1::Timing& piece, double round_trip_us, Timing& sum) {
  sum.queue_us += piece.queue_us();
  sum.copy_us += piece.copy_us();
  sum.kernel_us += piece.kernel_us();
  sum.total_us += piece.total_us();
  sum.wire_us += round_trip_us - piece.total_us();
  sum.launch_rows = std::max(sum.launch_rows, piece.launch_rows());
  ++sum.pieces;
}

}  // namespace

Pieces::Pieces(const Session& session, int64_t rows, int64_t row_bytes)
    : rows_(rows),
      piece_rows_(PieceRows(session.options, rows, row_bytes)),
      count_(std::max<int64_t>(rows - 1, 0) / piece_rows_ + 1),
      width_(static_cast<int>(std::min<int64_t>(count_, session.options.connections))) {}

void Pieces::Drain(absl::FunctionRef<absl::Status(RowRange)> body) {
  std::unique_lock lock(mutex_);
  while (next_ < count_ && status_.ok()) {
    const int64_t index = next_++;
    lock.unlock();
    const int64_t first = index * piece_rows_;
    absl::Status status = body({first, std::min(piece_rows_, rows_ - first)});
    lock.lock();
    if (!status.ok() && (status_.ok() || index < failed_)) {
      status_ = std::move(status);
      failed_ = index;
    }
  }
}

absl::StatusOr<Timing> RunPieces(Session& session, Call& call, Pieces& pieces,
                                 const Weights& weights, PieceBody body) {
  WeightsSource* source = WeightsSource::Of(weights);
  std::mutex mutex;
  Timing sum;
  const auto run = [&](RowRange rows) {
    return session.RetryOnStream(call, [&](StreamPool::Lease& lease) {
      const auto timed = [&](const std::string& weights_id) -> absl::Status {
        const auto start = std::chrono::steady_clock::now();
        WARPLINE_ASSIGN_OR_RETURN(const v1::Timing timing, body(lease, rows, weights_id));
        const std::chrono::duration<double, std::micro> round_trip =
            std::chrono::steady_clock::now() - start;
        const std::lock_guard lock(mutex);
        Add(timing, round_trip.count(), sum);
        return absl::OkStatus();
      };
      return source == nullptr ? timed(weights.id()) : source->Use(session, call, lease, timed);
    });
  };
  const auto drain = [&] { pieces.Drain(run); };
  session.helpers.Share(drain, pieces.width() - 1, drain);
  WARPLINE_RETURN_IF_ERROR(pieces.status());
  return sum;
}

}  // namespace warpline::client
