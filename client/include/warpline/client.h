// The C++ client of Warpline.
//
//   auto client = warpline::Client::Create({.target = "localhost:50051"}).value();
//   auto result = client.Sample({.probs = {{warpline::DType::kF32, rows, vocabulary, data}},
//                                .top_k = {50}});
//
// Inputs are sent from the caller's memory, which is never touched after the call has completed.
// Large calls are cut into row ranges that travel over several connections, many small calls
// travel together, and failures that may pass are retried. None of that changes a bit of the
// result.
#ifndef WARPLINE_CLIENT_H_
#define WARPLINE_CLIENT_H_

#include <chrono>
#include <cstdint>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "warpline/types.h"

namespace warpline {

// Paths of PEM files. New connections pick up changes to them.
struct TlsOptions {
  std::string ca;    // Who may have signed the server's certificate. Empty: the system's roots.
  std::string cert;  // With `key`, for mutual TLS.
  std::string key;
  std::string server_name;  // The name to expect in the certificate, if not the target's.
};

struct ClientOptions {
  // HOST:PORT, unix:PATH, or several replicas: dns:///NAME:PORT or ipv4:ADDR:PORT,ADDR:PORT.
  std::string target = "127.0.0.1:50051";
  std::optional<TlsOptions> tls;
  // The most connections to each replica. They open as they are needed. 0 is 8, or 16 with TLS.
  int connections = 0;
  // The size of the row ranges that a large call is cut into.
  int64_t piece_bytes = int64_t{2} << 20;
  // How long to keep retrying a busy or lost server. One that never answered is not retried.
  absl::Duration retry_for = absl::Seconds(10);
  // Streams are replaced at this age, which is how a new replica comes to get traffic.
  absl::Duration max_stream_age = absl::Seconds(5);
  // Asynchronous calls beyond this many wait their turn.
  int max_async_calls = 128;
  // Sent with every stream. The server logs `traceparent` and `x-request-id`.
  std::map<std::string, std::string> metadata;
};

// The earlier of the two applies, to the whole call with its retries.
struct CallOptions {
  absl::Duration timeout = absl::InfiniteDuration();
  absl::Time deadline = absl::InfiniteFuture();
};

namespace internal {
// Fails in a process that was forked while a client existed.
absl::Status CheckNotForked();
}  // namespace internal

// An asynchronous call. Destroying it cancels the call and waits, unless it was detached.
template <typename T>
class [[nodiscard]] Pending {
 public:
  // Runs once, on one of the client's threads, before Wait returns. It may start other calls, but
  // must not wait for one, nor destroy this call's Pending or the client. Other calls' results may
  // wait for it to return.
  using Callback = std::function<void(const absl::StatusOr<T>&)>;

  Pending(std::future<absl::StatusOr<T>> result, std::function<void()> cancel)
      : result_(std::move(result)), cancel_(std::move(cancel)) {}
  Pending(Pending&&) noexcept = default;
  Pending& operator=(Pending other) noexcept {
    std::swap(result_, other.result_);
    std::swap(cancel_, other.cancel_);
    return *this;
  }
  ~Pending() {
    if (!result_.valid() || !internal::CheckNotForked().ok()) return;
    Cancel();
    result_.wait();
  }

  // Ends the call with CANCELLED unless it finishes first. Any thread may call it, during Wait too.
  void Cancel() const {
    if (internal::CheckNotForked().ok()) cancel_();
  }

  // None of these three may follow Wait or Detach.
  bool ready() const {
    return !internal::CheckNotForked().ok() ||
           result_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }
  absl::StatusOr<T> Wait() {
    if (absl::Status forked = internal::CheckNotForked(); !forked.ok()) return forked;
    return result_.get();
  }
  // Lets the call run on. Its buffers must last until its callback.
  void Detach() { result_ = {}; }

 private:
  std::future<absl::StatusOr<T>> result_;
  std::function<void()> cancel_;
};

// Thread-safe; share one. Destroying it cancels its asynchronous calls and waits for them. In a
// process that was forked while any client existed, every call fails with FAILED_PRECONDITION.
class Client {
 public:
  // Checks the options. The first call connects.
  static absl::StatusOr<Client> Create(ClientOptions options);

  Client(Client&&) noexcept;
  Client& operator=(Client&&) noexcept;
  ~Client();

  absl::StatusOr<SampleResult> Sample(const SampleArgs& args,
                                      const CallOptions& options = {}) const;
  absl::StatusOr<ScoreResult> Score(const ScoreArgs& args, const CallOptions& options = {}) const;
  absl::StatusOr<TopResult> Top(const TopArgs& args, const CallOptions& options = {}) const;
  absl::StatusOr<GemmResult> Gemm(const GemmArgs& args, const CallOptions& options = {}) const;

  Pending<SampleResult> SampleAsync(SampleArgs args, const CallOptions& options = {},
                                    Pending<SampleResult>::Callback done = {}) const;
  Pending<ScoreResult> ScoreAsync(ScoreArgs args, const CallOptions& options = {},
                                  Pending<ScoreResult>::Callback done = {}) const;
  Pending<TopResult> TopAsync(TopArgs args, const CallOptions& options = {},
                              Pending<TopResult>::Callback done = {}) const;
  Pending<GemmResult> GemmAsync(GemmArgs args, const CallOptions& options = {},
                                Pending<GemmResult>::Callback done = {}) const;

  // A matrix of zeros. With a unix: target, this client's calls use it, or any run of its rows, as
  // an input or a result without a copy on the host. With another target it is ordinary memory.
  // Making one is slow, and so is its first call: keep it.
  absl::StatusOr<SharedMatrix> MakeShared(DType dtype, int64_t rows, int64_t columns) const;

  // Makes [N, K] weights resident.
  //
  // Without a name, they go to one replica. The handle uploads them again to any replica that lacks
  // them, so `matrix` must stay readable while calls use it. Weights(handle.id()) has no such need.
  //
  // With a name, they go to every replica that answers. The handle refers to this version by id and
  // never uploads it again, so it gives NOT_FOUND once the name has moved on and the version is
  // freed. After a failure the name may have moved on some replicas; repeat the call.
  absl::StatusOr<Weights> Put(const MatrixView& matrix, PutOptions put = {},
                              const CallOptions& options = {}) const;
  absl::StatusOr<Weights> Put(MatrixReader matrix, PutOptions put = {},
                              const CallOptions& options = {}) const;

  // The same, from a .npy file, a .safetensors file as FILE[:TENSOR], or a Hugging Face checkpoint.
  // A checkpoint's folder or index gives the model's head with its own bias, scale and soft cap,
  // and it is an error for `put` to set one that the head has. With :TENSOR it gives that matrix
  // alone.
  absl::StatusOr<Weights> PutFile(const std::string& path, PutOptions put = {},
                                  const CallOptions& options = {}) const;

  // A one-off operand for several calls of this client. It is sent when a replica first needs it,
  // and dropped with the last copy of the handle, or when this process dies. It cannot have a name.
  absl::StatusOr<Weights> Temporary(const MatrixView& matrix, PutOptions put = {}) const;
  absl::StatusOr<Weights> Temporary(MatrixReader matrix, PutOptions put = {}) const;

  // Short forms, for when PutOptions would set only `f32_as`.
  absl::StatusOr<Weights> Put(const MatrixView& matrix, DType f32_as,
                              const CallOptions& options = {}) const {
    return Put(matrix, Rounding(f32_as), options);
  }
  absl::StatusOr<Weights> Put(MatrixReader matrix, DType f32_as,
                              const CallOptions& options = {}) const {
    return Put(std::move(matrix), Rounding(f32_as), options);
  }
  absl::StatusOr<Weights> Temporary(const MatrixView& matrix, DType f32_as) const {
    return Temporary(matrix, Rounding(f32_as));
  }
  absl::StatusOr<Weights> Temporary(MatrixReader matrix, DType f32_as) const {
    return Temporary(std::move(matrix), Rounding(f32_as));
  }

  // Keeps the version that `id_or_name` has now, for several calls of this client, even if the name
  // moves. The handle's info() has its id and shape. Calls use only replicas that have this
  // version, and give NOT_FOUND once all of those are lost. A single call needs no Hold: it never
  // mixes versions.
  absl::StatusOr<Weights> Hold(const std::string& id_or_name,
                               const CallOptions& options = {}) const;

  // These two cover every replica that answers. Deleting an id removes the weights with all their
  // names. Deleting a name removes the weights too, unless they have another name or were also put
  // without one.
  absl::StatusOr<std::vector<TensorInfo>> List(const CallOptions& options = {}) const;
  absl::Status Delete(const std::string& id_or_name, const CallOptions& options = {}) const;

  // Describes one replica.
  absl::StatusOr<ServerInfo> Info(const CallOptions& options = {}) const;

 private:
  struct Impl;
  struct Deleter {
    void operator()(Impl* impl) const;
  };
  explicit Client(std::unique_ptr<Impl> impl);

  // A designated initialiser here would give programs that use -Wextra a warning.
  static PutOptions Rounding(DType f32_as) {
    PutOptions put;
    put.f32_as = f32_as;
    return put;
  }

  std::unique_ptr<Impl, Deleter> impl_;
};

}  // namespace warpline

#endif  // WARPLINE_CLIENT_H_
