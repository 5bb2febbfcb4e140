// Runs the pieces of a call side by side, all with one version of its weights.
#ifndef WARPLINE_CLIENT_CALLS_RUN_PIECES_H_
#define WARPLINE_CLIENT_CALLS_RUN_PIECES_H_

#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/transport/client_core.h"
#include "client/transport/pieces.h"
#include "warpline/types.h"

namespace warpline::client {

// What the last reply to a piece says about it.
struct PieceReply {
  v1::Timing timing;
  std::string weights;
};

// One attempt at some of a call's rows.
struct Piece {
  RowRange rows;
  const std::string& weights_id;  // As the weights are known on the replica that it goes to.
  v1::Priority priority;
  Loan* loan = nullptr;
};

// Sends a piece on a stream, and takes its replies. It may run again for the same rows, and on
// several threads for different ones.
using PieceBody =
    absl::FunctionRef<absl::StatusOr<PieceReply>(StreamPool::Lease& lease, const Piece& piece)>;

struct PiecesResult {
  // Counts a piece of a call that uses `used`.
  void Add(PieceReply reply, double round_trip_us, const Weights& used);

  Timing timing;
  std::string weights;  // The id that answered, unless it was a temporary's.
};

// Runs `body` for every piece, with retries, on replicas that have `weights` or can be given them.
absl::StatusOr<PiecesResult> RunPieces(ClientCore& core, CallContext& call, Pieces& pieces,
                                       const Weights& weights, PieceBody body);

using WholeCall = absl::FunctionRef<absl::Status(const Weights&)>;

// Runs a whole call. With `hold`, weights that are only an id or a name are held for it, and `run`
// gets the held handle. If every replica with that version is lost, it starts again from the name.
absl::Status WithOneVersion(const std::shared_ptr<ClientCore>& core, CallContext& call,
                            const Weights& weights, bool hold, WholeCall run);

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_CALLS_RUN_PIECES_H_
