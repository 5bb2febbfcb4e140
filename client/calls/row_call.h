// What Sample, Score and Top have in common: each takes a matrix, and answers for every row alone.
#ifndef WARPLINE_CLIENT_CALLS_ROW_CALL_H_
#define WARPLINE_CLIENT_CALLS_ROW_CALL_H_

#include <algorithm>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/calls/allowed_mask.h"
#include "client/calls/flight.h"
#include "client/calls/row_fields.h"
#include "client/calls/run_pieces.h"
#include "client/weights/weights_source.h"
#include "tensor/status_macros.h"

namespace warpline::client {

// Checks a call's arguments, cuts it into pieces, and joins their replies. `Operation` supplies
// what is particular to the call:
//
//   Args, Message, Result       its types, the second being the request's proto message
//   kName                       its name in errors
//   MessageIn(RunRequest&)      where that message goes
//   MakeResult(rows)            a result with room for every row
//   Write(rows, Message&)       sets its own fields for a piece
//   ResponseIn(RunResponse)     where the reply to that is
//   Read(response, rows, Result&)
//                               stores a piece's rows, and returns whether they were all there.
//                               It runs on several threads at once, for different rows.
template <typename Operation>
class RowCall {
 public:
  using Args = typename Operation::Args;
  using Message = typename Operation::Message;
  using Result = typename Operation::Result;

  static absl::StatusOr<Result> Run(const std::shared_ptr<ClientCore>& core, CallContext& call,
                                    const Operation& operation) {
    const Args& args = operation.args;
    const AllowedMask mask(args);
    WARPLINE_ASSIGN_OR_RETURN(const Input input, Check(args, mask));
    const auto run = [&](bool in_place) -> absl::StatusOr<Result> {
      const RowCall checked(*core, call, operation, input, in_place);
      const bool hold =
          checked.NeedsShape(mask) || (input.is_hidden() && checked.CutRows(mask).several());
      absl::StatusOr<Result> result;
      WARPLINE_RETURN_IF_ERROR(
          WithOneVersion(core, call, args.weights, hold, [&](const Weights& weights) {
            result = checked.RunWith(weights);
            return result.status();
          }));
      return result;
    };
    return RunInPlaceIfAble(core->shared.InPlace(call, input.matrix->data, input.bytes()), run);
  }

  // Null if the call has none. The operation's arguments must last until `done` has run.
  static std::shared_ptr<Shortcut> FindShortcut(ClientCore& core, CallContext& call,
                                                const Operation& operation,
                                                std::function<void(Result)> done) {
    AllowedMask mask(operation.args);
    const absl::StatusOr<Input> input = Check(operation.args, mask);
    if (!input.ok()) return nullptr;
    const RowCall checked(core, call, operation, *input, /*in_place=*/false);
    const Weights& weights = operation.args.weights;
    if (checked.NeedsShape(mask) || !checked.CutRows(mask).small() ||
        !checked.FitMask(weights, mask).ok()) {
      return nullptr;
    }
    const RowRange rows{0, input->matrix->rows};
    const auto make = [&](const std::string& id) {
      return checked.MakeRequest({rows, id, v1::PRIORITY_INTERACTIVE}, mask);
    };
    auto read = [operation, rows, done = std::move(done)](const Reply& reply,
                                                          double round_trip_us) {
      const auto& response = Operation::ResponseIn(reply.message);
      Result result = operation.MakeResult(rows.count);
      if (!operation.Read(response, rows, result)) return false;
      AddBadRows(response, result);
      PiecesResult whole;
      whole.Add({response.timing(), response.weights()}, round_trip_us, operation.args.weights);
      done(Conclude(std::move(result), std::move(whole)));
      return true;
    };
    return MakeFlight(core, call, weights, make, std::move(read));
  }

 private:
  struct Input {
    bool is_hidden() const { return tensor == &Message::mutable_hidden; }
    int64_t bytes() const { return matrix->rows * RowBytes(*matrix); }

    const char* field;
    const MatrixView* matrix;
    v1::Tensor* (Message::*tensor)();
  };

  RowCall(ClientCore& core, CallContext& call, const Operation& operation, Input input,
          bool in_place)
      : core_(core),
        call_(call),
        operation_(operation),
        args_(operation.args),
        input_(input),
        in_place_(in_place) {}

  static absl::StatusOr<Input> FindInput(const Args& args) {
    if constexpr (HasDistribution<Args>) {
      if (args.probs.has_value() + args.logits.has_value() + args.hidden.has_value() == 1) {
        if (args.probs) return Input{"probs", &*args.probs, &Message::mutable_probs};
        if (args.logits) return Input{"logits", &*args.logits, &Message::mutable_logits};
        if (args.hidden) return Input{"hidden", &*args.hidden, &Message::mutable_hidden};
      }
      return absl::InvalidArgumentError(
          absl::StrCat(Operation::kName, ": set exactly one of probs, logits and hidden"));
    } else {
      return Input{"hidden", &args.hidden, &Message::mutable_hidden};
    }
  }

  static absl::StatusOr<Input> Check(const Args& args, const AllowedMask& mask) {
    WARPLINE_ASSIGN_OR_RETURN(const Input input, FindInput(args));
    WARPLINE_RETURN_IF_ERROR(CheckMatrix(input.field, *input.matrix));
    WARPLINE_RETURN_IF_ERROR(CheckLengths(args, input.matrix->rows));
    WARPLINE_RETURN_IF_ERROR(mask.CheckForm(Operation::kName));
    return input;
  }

  static void AddBadRows(const auto& response, Result& result) {
    for (const v1::BadRow& bad : response.bad_rows()) {
      const bool repeats = bad.reason().empty() && !result.bad_rows.empty();
      result.bad_rows.push_back(
          {bad.row(), repeats ? result.bad_rows.back().reason : bad.reason()});
    }
  }

  static Result Conclude(Result result, PiecesResult pieces) {
    std::ranges::sort(result.bad_rows, {}, &BadRow::row);
    result.timing = pieces.timing;
    result.weights = std::move(pieces.weights);
    return result;
  }

  // Whether the server must first be asked for the shape of the weights.
  bool NeedsShape(const AllowedMask& mask) const {
    return input_.is_hidden() && mask.needs_vocabulary() && !WeightsSource::HasShape(args_.weights);
  }

  absl::Status FitMask(const Weights& weights, AllowedMask& mask) const {
    if (!input_.is_hidden()) return mask.SetVocabulary(input_.matrix->columns);
    return WeightsSource::HasShape(weights) ? mask.SetVocabulary(weights.info().rows)
                                            : absl::OkStatus();
  }

  Pieces CutRows(const AllowedMask& mask) const {
    const MatrixView& input = *input_.matrix;
    return {core_.Cutting(in_place_), input.rows, RowBytes(input) + mask.row_bytes(),
            ListBytes(args_), ReplyEntries(args_)};
  }

  absl::StatusOr<Request> MakeRequest(const Piece& piece, const AllowedMask& mask) const {
    Request request{piece.loan};
    request.message.set_priority(piece.priority);
    Message& message = Operation::MessageIn(request.message);
    request.Attach(call_, *input_.matrix, piece.rows, *(message.*input_.tensor)());
    message.set_weights(piece.weights_id);
    message.set_first_row(args_.first_row + piece.rows.first);
    message.set_skip_bad_rows(args_.skip_bad_rows);
    if (mask.given()) {
      WARPLINE_RETURN_IF_ERROR(
          mask.Attach(call_, piece.rows, request, *message.mutable_allowed_tokens()));
    }
    for (const AllowedIds& ids : Cut(args_.allowed_ids, piece.rows)) {
      v1::AllowedIds& added = *message.add_allowed_ids();
      AppendIds(ids.tokens, added.mutable_tokens());
      added.set_all(ids.all);
    }
    operation_.Write(piece.rows, message);
    return request;
  }

  // `weights` take the place of those in the arguments.
  absl::StatusOr<Result> RunWith(const Weights& weights) const {
    AllowedMask mask(args_);
    WARPLINE_RETURN_IF_ERROR(FitMask(weights, mask));
    Result result = operation_.MakeResult(input_.matrix->rows);
    std::mutex bad_rows_mutex;
    const auto run = [&](StreamPool::Lease& lease,
                         const Piece& piece) -> absl::StatusOr<PieceReply> {
      WARPLINE_ASSIGN_OR_RETURN(Request request, MakeRequest(piece, mask));
      WARPLINE_ASSIGN_OR_RETURN(const Reply reply, Exchange(call_, lease, std::move(request)));
      const auto& response = Operation::ResponseIn(reply.message);
      if (!operation_.Read(response, piece.rows, result)) {
        return absl::FailedPreconditionError(
            "the server did not return all that was asked for, so it is older than this client");
      }
      const std::lock_guard lock(bad_rows_mutex);
      AddBadRows(response, result);
      return PieceReply{response.timing(), response.weights()};
    };
    Pieces pieces = CutRows(mask);
    WARPLINE_ASSIGN_OR_RETURN(PiecesResult done, RunPieces(core_, call_, pieces, weights, run));
    return Conclude(std::move(result), std::move(done));
  }

  ClientCore& core_;
  CallContext& call_;
  const Operation& operation_;
  const Args& args_;
  const Input input_;
  const bool in_place_;  // Whether the server reads the input in shared memory.
};

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_CALLS_ROW_CALL_H_
