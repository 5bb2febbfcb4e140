#include "client/transport/pieces.h"

#include <algorithm>
#include <utility>

namespace warpline::client {
namespace {

// Keeps a piece of very short rows inside the server's limits on rows and on fields.
constexpr int64_t kMaxPieceRows = 16384;
// Half of what the server takes in one message, apart from tensors.
constexpr int64_t kMaxListBytes = int64_t{16} << 20;
// What the server counts against its memory for each token that a reply lists.
constexpr int64_t kEntryBytes = 32;
// On the wire one takes up to 7 bytes, so this many keep a reply under gRPC's usual 4 MiB.
constexpr int64_t kMaxReplyEntries = 500'000;

// A call too small to give every connection a whole piece is cut finer, to a point.
int64_t PieceRows(const ClientOptions& options, int64_t rows, int64_t row_bytes,
                  int64_t reply_entries) {
  const int64_t by_bytes = options.piece_bytes / std::max<int64_t>(row_bytes, 1);
  const int64_t by_reply = kMaxReplyEntries / std::max<int64_t>(reply_entries, 1);
  const int64_t most = std::clamp<int64_t>(std::min(by_bytes, by_reply), 1, kMaxPieceRows);
  return std::clamp((rows - 1) / options.connections + 1, (most + 3) / 4, most);
}

}  // namespace

Pieces::Pieces(const ClientOptions& options, int64_t rows, int64_t row_bytes,
               std::vector<int64_t> list_bytes, int64_t reply_entries)
    : rows_(rows),
      row_bytes_(row_bytes + kEntryBytes * reply_entries),
      piece_rows_(PieceRows(options, rows, row_bytes_, reply_entries)),
      room_with_lists_(std::min(options.piece_bytes, kMaxListBytes)),
      list_bytes_(std::move(list_bytes)) {
  for (int64_t end = EndOfPiece(0); end < rows && width_ < options.connections; ++width_) {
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

}  // namespace warpline::client
