#include "warpline/client.h"

#include <cstdlib>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "client/calls/operations.h"
#include "client/runtime/async_calls.h"
#include "client/weights/weights_source.h"
#include "tensor/status_macros.h"

namespace warpline {
namespace {

using client::CallContext;
using client::ClientCore;
using client::WeightsContent;

absl::Status CheckRange(const char* field, int64_t value, int64_t most) {
  if (value >= 1 && value <= most) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(field, ": got ", value, ", expected 1 to ", most));
}

// gRPC would take a port's leading digits modulo 65,536, and connect to whatever is there.
absl::Status CheckTarget(absl::string_view target) {
  if (target.empty()) return absl::InvalidArgumentError("target: expected HOST:PORT");
  if (absl::StartsWith(target, "unix:") || absl::StartsWith(target, "unix-abstract:")) {
    return absl::OkStatus();
  }
  for (const absl::string_view address : absl::StrSplit(target, absl::ByAnyChar(",/"))) {
    const size_t colon = address.rfind(':');
    if (colon == address.npos || absl::EndsWith(address, "]")) continue;
    const std::string text(address.substr(colon + 1));
    char* end = nullptr;
    const int64_t port = std::strtoll(text.c_str(), &end, 10);
    if (end != text.c_str()) WARPLINE_RETURN_IF_ERROR(CheckRange("the target's port", port, 65535));
  }
  return absl::OkStatus();
}

// Every call that borrows goes through here.
auto Complete(CallContext& call, const auto& body) {
  auto result = body(call);
  call.AwaitBorrowed();
  return result;
}

auto Block(const CallOptions& options, const auto& body) {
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
  TensorInfo info;
  WARPLINE_RETURN_IF_ERROR(Block(options, [&](CallContext& call) {
    return core.RetryOnStream(call, [&](client::StreamPool::Lease& lease) -> absl::Status {
      WARPLINE_ASSIGN_OR_RETURN(info, PutWeights(core, call, lease, *content));
      return absl::OkStatus();
    });
  }));
  return WeightsSource::Lasting(*std::move(content), std::move(info));
}

}  // namespace

struct Client::Impl {
  explicit Impl(std::shared_ptr<ClientCore> shared)
      : core(std::move(shared)), async(core->options.max_async_calls) {}

  const std::shared_ptr<ClientCore> core;  // Temporaries share it.
  client::AsyncCalls async;
};

absl::StatusOr<Client> Client::Create(ClientOptions options) {
  WARPLINE_RETURN_IF_ERROR(CheckTarget(options.target));
  WARPLINE_RETURN_IF_ERROR(CheckRange("connections", options.connections, 256));
  WARPLINE_RETURN_IF_ERROR(CheckRange("piece_bytes", options.piece_bytes, int64_t{1} << 30));
  WARPLINE_RETURN_IF_ERROR(CheckRange("max_async_calls", options.max_async_calls, 4096));
  WARPLINE_ASSIGN_OR_RETURN(auto transport, client::Transport::Create(options));
  return Client(std::make_unique<Impl>(
      std::make_shared<ClientCore>(std::move(options), std::move(transport))));
}

Client::Client(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Client::Client(Client&&) noexcept = default;
Client& Client::operator=(Client&&) noexcept = default;
Client::~Client() = default;

absl::StatusOr<SampleResult> Client::Sample(const SampleArgs& args,
                                            const CallOptions& options) const {
  return Block(options,
               [&](CallContext& call) { return client::Sample(*impl_->core, call, args); });
}

absl::StatusOr<GemmResult> Client::Gemm(const GemmArgs& args, const CallOptions& options) const {
  return Block(options, [&](CallContext& call) { return client::Gemm(impl_->core, call, args); });
}

Pending<SampleResult> Client::SampleAsync(SampleArgs args, const CallOptions& options,
                                          Pending<SampleResult>::Callback done) const {
  return Start<SampleResult>(impl_->async, options, std::move(done),
                             [impl = impl_.get(), args = std::move(args)](CallContext& call) {
                               return client::Sample(*impl->core, call, args);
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

absl::StatusOr<std::vector<TensorInfo>> Client::List(const CallOptions& options) const {
  CallContext call(options);
  return client::List(*impl_->core, call);
}

absl::Status Client::Delete(const std::string& id, const CallOptions& options) const {
  CallContext call(options);
  return client::Delete(*impl_->core, call, id);
}

absl::StatusOr<ServerInfo> Client::Info(const CallOptions& options) const {
  CallContext call(options);
  return client::Info(*impl_->core, call);
}

}  // namespace warpline
