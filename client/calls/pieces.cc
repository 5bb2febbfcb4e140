#include "client/calls/pieces.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "client/weights/weights_source.h"
#include "tensor/status_macros.h"

namespace warpline::client {
namespace {

// Keeps a piece of very short rows inside the server's limits on rows and on fields.
constexpr int64_t kMaxPieceRows = 16384;
// Half of what the server takes in one message, apart from tensors.
constexpr int64_t kMaxListBytes = int64_t{16} << 20;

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

Pieces::Pieces(const ClientCore& core, int64_t rows, int64_t row_bytes,
               std::vector<int64_t> list_bytes)
    : rows_(rows),
      row_bytes_(row_bytes),
      piece_rows_(PieceRows(core.options, rows, row_bytes)),
      room_with_lists_(std::min(core.options.piece_bytes, kMaxListBytes)),
      list_bytes_(std::move(list_bytes)) {
  for (int64_t end = EndOfPiece(0); end < rows && width_ < core.options.connections; ++width_) {
    end = EndOfPiece(end);
  }
}

int64_t Pieces::EndOfPiece(int64_t first) const {
  const int64_t end = first + std::min(piece_rows_, rows_ - first);
  if (list_bytes_.empty()) return end;
  for (int64_t row = first, bytes = 0; row < end; ++row) {
    bytes += row_bytes_ + list_bytes_[row];
    if (bytes > room_with_lists_) return std::max(row, first + 1);
  }
  return end;
}

void Pieces::Drain(absl::FunctionRef<absl::Status(RowRange)> body) {
  std::unique_lock lock(mutex_);
  while (next_ < std::max<int64_t>(rows_, 1) && status_.ok()) {
    const RowRange rows{next_, EndOfPiece(next_) - next_};
    next_ += std::max<int64_t>(rows.count, 1);
    lock.unlock();
    absl::Status status = body(rows);
    lock.lock();
    if (!status.ok() && (status_.ok() || rows.first < failed_)) {
      status_ = std::move(status);
      failed_ = rows.first;
    }
  }
}

absl::StatusOr<Timing> RunPieces(ClientCore& core, CallContext& call, Pieces& pieces,
                                 const Weights& weights, PieceBody body) {
  WeightsSource* source = WeightsSource::Of(weights);
  std::mutex mutex;
  Timing sum;
  const auto run = [&](RowRange rows) {
    return core.RetryOnStream(call, [&](StreamPool::Lease& lease) {
      const auto timed = [&](const std::string& weights_id) -> absl::Status {
        const auto start = std::chrono::steady_clock::now();
        WARPLINE_ASSIGN_OR_RETURN(const v1::Timing timing, body(lease, rows, weights_id));
        const std::chrono::duration<double, std::micro> round_trip =
            std::chrono::steady_clock::now() - start;
        const std::lock_guard lock(mutex);
        Add(timing, round_trip.count(), sum);
        return absl::OkStatus();
      };
      return source == nullptr ? timed(weights.id()) : source->Use(core, call, lease, timed);
    });
  };
  const auto drain = [&] { pieces.Drain(run); };
  core.helpers.Share(drain, pieces.width() - 1, drain);
  WARPLINE_RETURN_IF_ERROR(pieces.status());
  return sum;
}

}  // namespace warpline::client
