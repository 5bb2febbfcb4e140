// Cuts a matrix into pieces: ranges of rows that each travel in one request.
#ifndef WARPLINE_CLIENT_TRANSPORT_PIECES_H_
#define WARPLINE_CLIENT_TRANSPORT_PIECES_H_

#include <cstdint>
#include <mutex>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "client/transport/exchange.h"
#include "warpline/client.h"

namespace warpline::client {

inline constexpr int64_t kSmallBytes = int64_t{48} << 10;

// Runs a whole call with `run(in_place)`. A server that has just taken another's place may have no
// room for the regions, and then finds such large pieces too much for gRPC, so they are cut anew.
auto RunInPlaceIfAble(bool in_place, const auto& run) {
  auto result = run(in_place);
  if (in_place && absl::IsResourceExhausted(result.status())) return run(false);
  return result;
}

// Hands out the row ranges of a matrix in order, until one fails. Zero rows make one empty range.
// Thread-safe.
class Pieces {
 public:
  // `list_bytes` is empty, or what each row's token lists add to `row_bytes`. `reply_entries` is
  // how many tokens the reply may list for each row.
  Pieces(const ClientOptions& options, int64_t rows, int64_t row_bytes,
         std::vector<int64_t> list_bytes = {}, int64_t reply_entries = 0);

  // How many pieces to have under way: one for each connection. A second only queues behind it.
  int width() const { return width_; }

  bool several() const { return EndOfPiece(0) < rows_; }

  // Whether the call is one request that is small enough to travel in a bundle.
  bool small() const { return !several() && rows_ * row_bytes_ <= kSmallBytes; }

  // Runs `body` on ranges until there are none left.
  void Drain(absl::FunctionRef<absl::Status(RowRange)> body);

  // The failure of the earliest rows, which does not depend on timing. Read it after all Drains.
  const absl::Status& status() const { return status_; }

 private:
  int64_t EndOfPiece(int64_t first) const;

  const int64_t rows_;
  const int64_t row_bytes_;
  const int64_t piece_rows_;
  const int64_t room_with_lists_;
  const std::vector<int64_t> list_bytes_;
  int width_ = 1;
  std::mutex mutex_;
  int64_t next_ = 0;
  int64_t failed_ = 0;
  absl::Status status_;
};

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_TRANSPORT_PIECES_H_
