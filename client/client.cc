#include "warpline/client.h"

#include <algorithm>
#include <type_traits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/calls/operations.h"
#include "client/runtime/async_calls.h"
#include "client/runtime/fork_guard.h"
#include "client/transport/target.h"
#include "client/weights/head_file.h"
#include "client/weights/weights_source.h"
#include "tensor/status_macros.h"

namespace warpline {
namespace {

using client::CallContext;
using client::ClientCore;
using client::ForkGuard;
using client::WeightsContent;

absl::Status CheckRange(const char* field, int64_t value, int64_t most) {
  if (value >= 1 && value <= most) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(field, ": got ", value, ", expected 1 to ", most));
}

// Runs `body`, and waits until gRPC has let go of the caller's memory.
auto Complete(CallContext& call, const auto& body) {
  auto result = body(call);
  call.AwaitBorrowed();
  return result;
}

// Every blocking call goes through here.
template <typename Body>
std::invoke_result_t<Body, CallContext&> Block(const CallOptions& options, const Body& body) {
  WARPLINE_RETURN_IF_ERROR(ForkGuard::Check());
  CallContext call(options);
  return Complete(call, body);
}

// An asynchronous call, until it has told its caller how it went.
template <typename Result, typename Args>
struct AsyncCall {
  void Conclude(absl::StatusOr<Result> result) {
    if (done) done(result);
    promise.set_value(std::move(result));
  }

  const Args args;
  const std::shared_ptr<CallContext> context;
  const typename Pending<Result>::Callback done;
  std::promise<absl::StatusOr<Result>> promise;
};

absl::StatusOr<Weights> PutContent(ClientCore& core, absl::StatusOr<WeightsContent> content,
                                   const CallOptions& options) {
  WARPLINE_RETURN_IF_ERROR(content.status());
  return Block(options,
               [&](CallContext& call) { return client::Put(core, call, *std::move(content)); });
}

absl::StatusOr<Weights> TemporaryOf(const std::shared_ptr<ClientCore>& core,
                                    absl::StatusOr<WeightsContent> content) {
  WARPLINE_RETURN_IF_ERROR(content.status());
  if (!content->put.name.empty()) {
    return absl::InvalidArgumentError("name: a temporary cannot have one; use Put");
  }
  return WeightsSource::Temporary(*std::move(content), core);
}

}  // namespace

absl::Status internal::CheckNotForked() { return ForkGuard::Check(); }

struct Client::Impl {
  explicit Impl(std::shared_ptr<ClientCore> shared)
      : core(std::move(shared)), async(core->options.max_async_calls) {}

  template <typename Result, typename Args>
  using Operation = absl::StatusOr<Result> (*)(const std::shared_ptr<ClientCore>&, CallContext&,
                                               const Args&);

  template <typename Result, typename Args>
  absl::StatusOr<Result> Run(Operation<Result, Args> operation, const Args& args,
                             const CallOptions& options) const {
    return Block(options, [&](CallContext& call) { return operation(core, call, args); });
  }

  template <typename Result, typename Args>
  Pending<Result> RunAsync(Operation<Result, Args> operation, Args args, const CallOptions& options,
                           typename Pending<Result>::Callback done) {
    const auto context = std::make_shared<CallContext>(options);
    const auto call =
        std::make_shared<AsyncCall<Result, Args>>(std::move(args), context, std::move(done));
    Pending<Result> pending(call->promise.get_future(), [context] { context->Cancel(); });
    if (const absl::Status forked = ForkGuard::Check(); !forked.ok()) {
      call->Conclude(forked);
      return pending;
    }
    client::AsyncCalls::FindShortcut find;
    if constexpr (!std::is_same_v<Args, GemmArgs>) {
      // The call outlasts this function and its shortcut, since `body` holds it.
      find = [this, &call = *call]() -> std::shared_ptr<client::Shortcut> {
        if (!core->bundler.crowded()) return nullptr;
        return FindShortcut(*core, *call.context, call.args,
                            [&call](Result result) { call.Conclude(std::move(result)); });
      };
    }
    const auto body = [this, operation, call] {
      call->Conclude(Complete(*call->context,
                              [&](CallContext& own) { return operation(core, own, call->args); }));
    };
    async.Start(context, body, std::move(find));
    return pending;
  }

  const std::shared_ptr<ClientCore> core;  // Temporaries and holds share it.
  client::AsyncCalls async;
};

absl::StatusOr<Client> Client::Create(ClientOptions options) {
  WARPLINE_RETURN_IF_ERROR(ForkGuard::Check());
  WARPLINE_RETURN_IF_ERROR(client::CheckTarget(options.target));
  // gRPC encrypts and decrypts each connection on one core at a time.
  if (options.connections == 0) options.connections = options.tls ? 16 : 8;
  WARPLINE_RETURN_IF_ERROR(CheckRange("connections", options.connections, 256));
  WARPLINE_RETURN_IF_ERROR(CheckRange("piece_bytes", options.piece_bytes, int64_t{1} << 30));
  WARPLINE_RETURN_IF_ERROR(CheckRange("max_async_calls", options.max_async_calls, 4096));
  client::SharedMemory::AddKey(options);
  WARPLINE_ASSIGN_OR_RETURN(auto transport, client::Transport::Create(options));
  return Client(std::make_unique<Impl>(
      std::make_shared<ClientCore>(std::move(options), std::move(transport))));
}

void Client::Deleter::operator()(Impl* impl) const {
  if (!ForkGuard::Forked()) delete impl;  // Its threads and sockets are the parent's.
}

Client::Client(std::unique_ptr<Impl> impl) : impl_(impl.release()) {}
Client::Client(Client&&) noexcept = default;
Client& Client::operator=(Client&&) noexcept = default;
Client::~Client() = default;

absl::StatusOr<SampleResult> Client::Sample(const SampleArgs& args,
                                            const CallOptions& options) const {
  return impl_->Run(client::Sample, args, options);
}

absl::StatusOr<ScoreResult> Client::Score(const ScoreArgs& args, const CallOptions& options) const {
  return impl_->Run(client::Score, args, options);
}

absl::StatusOr<TopResult> Client::Top(const TopArgs& args, const CallOptions& options) const {
  return impl_->Run(client::Top, args, options);
}

absl::StatusOr<GemmResult> Client::Gemm(const GemmArgs& args, const CallOptions& options) const {
  return impl_->Run(client::Gemm, args, options);
}

Pending<SampleResult> Client::SampleAsync(SampleArgs args, const CallOptions& options,
                                          Pending<SampleResult>::Callback done) const {
  return impl_->RunAsync(client::Sample, std::move(args), options, std::move(done));
}

Pending<ScoreResult> Client::ScoreAsync(ScoreArgs args, const CallOptions& options,
                                        Pending<ScoreResult>::Callback done) const {
  return impl_->RunAsync(client::Score, std::move(args), options, std::move(done));
}

Pending<TopResult> Client::TopAsync(TopArgs args, const CallOptions& options,
                                    Pending<TopResult>::Callback done) const {
  return impl_->RunAsync(client::Top, std::move(args), options, std::move(done));
}

Pending<GemmResult> Client::GemmAsync(GemmArgs args, const CallOptions& options,
                                      Pending<GemmResult>::Callback done) const {
  return impl_->RunAsync(client::Gemm, std::move(args), options, std::move(done));
}

absl::StatusOr<SharedMatrix> Client::MakeShared(DType dtype, int64_t rows, int64_t columns) const {
  WARPLINE_RETURN_IF_ERROR(ForkGuard::Check());
  WARPLINE_RETURN_IF_ERROR(client::CheckShape("shared matrix", dtype, rows, columns));
  const int64_t bytes = std::max<int64_t>(rows * columns * ElementBytes(dtype), 1);
  WARPLINE_ASSIGN_OR_RETURN(const auto block, impl_->core->shared.MakeUserBlock(bytes));
  return SharedMatrix({dtype, rows, columns, block->start()}, block);
}

absl::StatusOr<Weights> Client::Put(const MatrixView& matrix, PutOptions put,
                                    const CallOptions& options) const {
  return PutContent(*impl_->core, WeightsContent::From("put", matrix, std::move(put)), options);
}

absl::StatusOr<Weights> Client::Put(MatrixReader matrix, PutOptions put,
                                    const CallOptions& options) const {
  return PutContent(*impl_->core, WeightsContent::From("put", std::move(matrix), std::move(put)),
                    options);
}

absl::StatusOr<Weights> Client::PutFile(const std::string& path, PutOptions put,
                                        const CallOptions& options) const {
  WARPLINE_ASSIGN_OR_RETURN(client::HeadFile head, client::HeadFile::Open(path, std::move(put)));
  const DType dtype = IsHalf(head.matrix->dtype()) ? head.matrix->dtype() : head.put.f32_as;
  WARPLINE_RETURN_IF_ERROR(client::CheckRoundsTo(dtype));
  WARPLINE_RETURN_IF_ERROR(head.matrix->CheckSurvivesRounding(dtype));
  return Put(client::ReaderOf(head.matrix, dtype), std::move(head.put), options);
}

absl::StatusOr<Weights> Client::Temporary(const MatrixView& matrix, PutOptions put) const {
  return TemporaryOf(impl_->core, WeightsContent::From("temporary", matrix, std::move(put)));
}

absl::StatusOr<Weights> Client::Temporary(MatrixReader matrix, PutOptions put) const {
  return TemporaryOf(impl_->core,
                     WeightsContent::From("temporary", std::move(matrix), std::move(put)));
}

absl::StatusOr<Weights> Client::Hold(const std::string& id_or_name,
                                     const CallOptions& options) const {
  return Block(options, [&](CallContext& call) {
    return WeightsSource::Hold(impl_->core, call, id_or_name);
  });
}

absl::StatusOr<std::vector<TensorInfo>> Client::List(const CallOptions& options) const {
  return Block(options, [&](CallContext& call) { return client::List(*impl_->core, call); });
}

absl::Status Client::Delete(const std::string& id_or_name, const CallOptions& options) const {
  return Block(options,
               [&](CallContext& call) { return client::Delete(*impl_->core, call, id_or_name); });
}

absl::StatusOr<ServerInfo> Client::Info(const CallOptions& options) const {
  return Block(options, [&](CallContext& call) { return client::Info(*impl_->core, call); });
}

}  // namespace warpline
