#include "warpline/client.h"

#include <type_traits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/calls/operations.h"
#include "client/runtime/async_calls.h"
#include "client/runtime/fork_guard.h"
#include "client/transport/target.h"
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

template <typename T>
Pending<T> Start(client::AsyncCalls& calls, const CallOptions& options,
                 typename Pending<T>::Callback done,
                 std::function<absl::StatusOr<T>(CallContext&)> body) {
  const auto call = std::make_shared<CallContext>(options);
  const auto promise = std::make_shared<std::promise<absl::StatusOr<T>>>();
  Pending<T> pending(promise->get_future(), [call] { call->Cancel(); });
  if (const absl::Status forked = ForkGuard::Check(); !forked.ok()) {
    if (done) done(forked);
    promise->set_value(forked);
    return pending;
  }
  calls.Start(call, [call, promise, done = std::move(done), body = std::move(body)] {
    absl::StatusOr<T> result = Complete(*call, body);
    if (done) done(result);
    promise->set_value(std::move(result));
  });
  return pending;
}

absl::StatusOr<Weights> PutContent(ClientCore& core, absl::StatusOr<WeightsContent> content,
                                   const CallOptions& options) {
  WARPLINE_RETURN_IF_ERROR(content.status());
  content->piece_bytes = core.options.piece_bytes;
  TensorInfo info;
  std::vector<size_t> fingerprints;
  client::Lacking lacking;
  WARPLINE_RETURN_IF_ERROR(Block(options, [&](CallContext& call) {
    return core.RetryOnStream(call, lacking, [&](client::StreamPool::Lease& lease) -> absl::Status {
      fingerprints.clear();
      WARPLINE_ASSIGN_OR_RETURN(info, PutWeights(call, lease, *content, &fingerprints));
      return absl::OkStatus();
    });
  }));
  content->fingerprints = std::make_shared<std::vector<size_t>>(std::move(fingerprints));
  return WeightsSource::Lasting(*std::move(content), std::move(info));
}

}  // namespace

absl::Status internal::CheckNotForked() { return ForkGuard::Check(); }

struct Client::Impl {
  explicit Impl(std::shared_ptr<ClientCore> shared)
      : core(std::move(shared)), async(core->options.max_async_calls) {}

  const std::shared_ptr<ClientCore> core;  // Temporaries and holds share it.
  client::AsyncCalls async;
};

absl::StatusOr<Client> Client::Create(ClientOptions options) {
  WARPLINE_RETURN_IF_ERROR(ForkGuard::Check());
  WARPLINE_RETURN_IF_ERROR(client::CheckTarget(options.target));
  WARPLINE_RETURN_IF_ERROR(CheckRange("connections", options.connections, 256));
  WARPLINE_RETURN_IF_ERROR(CheckRange("piece_bytes", options.piece_bytes, int64_t{1} << 30));
  WARPLINE_RETURN_IF_ERROR(CheckRange("max_async_calls", options.max_async_calls, 4096));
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
  return Block(options, [&](CallContext& call) { return client::Sample(impl_->core, call, args); });
}

absl::StatusOr<GemmResult> Client::Gemm(const GemmArgs& args, const CallOptions& options) const {
  return Block(options, [&](CallContext& call) { return client::Gemm(impl_->core, call, args); });
}

Pending<SampleResult> Client::SampleAsync(SampleArgs args, const CallOptions& options,
                                          Pending<SampleResult>::Callback done) const {
  return Start<SampleResult>(impl_->async, options, std::move(done),
                             [impl = impl_.get(), args = std::move(args)](CallContext& call) {
                               return client::Sample(impl->core, call, args);
                             });
}

Pending<GemmResult> Client::GemmAsync(GemmArgs args, const CallOptions& options,
                                      Pending<GemmResult>::Callback done) const {
  return Start<GemmResult>(impl_->async, options, std::move(done),
                           [impl = impl_.get(), args = std::move(args)](CallContext& call) {
                             return client::Gemm(impl->core, call, args);
                           });
}

absl::StatusOr<Weights> Client::Put(const MatrixView& matrix, DType f32_as,
                                    const CallOptions& options) const {
  return PutContent(*impl_->core, WeightsContent::From("put", matrix, f32_as), options);
}

absl::StatusOr<Weights> Client::Put(MatrixReader matrix, DType f32_as,
                                    const CallOptions& options) const {
  return PutContent(*impl_->core, WeightsContent::From("put", std::move(matrix), f32_as), options);
}

absl::StatusOr<Weights> Client::Temporary(const MatrixView& matrix, DType f32_as) const {
  WARPLINE_ASSIGN_OR_RETURN(WeightsContent content,
                            WeightsContent::From("temporary", matrix, f32_as));
  return WeightsSource::Temporary(std::move(content), impl_->core);
}

absl::StatusOr<Weights> Client::Temporary(MatrixReader matrix, DType f32_as) const {
  WARPLINE_ASSIGN_OR_RETURN(WeightsContent content,
                            WeightsContent::From("temporary", std::move(matrix), f32_as));
  return WeightsSource::Temporary(std::move(content), impl_->core);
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

absl::Status Client::Delete(const std::string& id, const CallOptions& options) const {
  return Block(options, [&](CallContext& call) { return client::Delete(*impl_->core, call, id); });
}

absl::StatusOr<ServerInfo> Client::Info(const CallOptions& options) const {
  return Block(options, [&](CallContext& call) { return client::Info(*impl_->core, call); });
}

}  // namespace warpline
