#ifndef WARPLINE_CLIENT_SHARED_LOAN_H_
#define WARPLINE_CLIENT_SHARED_LOAN_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "client/shared/shared_memory.h"
#include "client/transport/stream_pool.h"
#include "warpline/v1/warpline.pb.h"

namespace warpline::client {

// The shared memory that the server may use for one request on `lease`. For one thread.
class Loan {
 public:
  Loan(SharedMemory& memory, CallContext& call, const StreamPool::Lease& lease)
      : memory_(memory), call_(call), lease_(lease) {}
  Loan(const Loan&) = delete;
  // Unless the request had its last reply, the server may not be done with the memory. It is then
  // never reused, and the caller's result is put out of the server's reach.
  ~Loan();

  // Where the server can read these bytes, or write a result. Nothing if they must go through gRPC.
  std::optional<v1::SharedBytes> Input(const absl::Cord& bytes);
  std::optional<v1::SharedBytes> Output(void* data, int64_t bytes);

  // Takes how the request went, and returns how the piece did. On success, the result is then where
  // Output was told.
  absl::Status Settle(absl::Status status);

 private:
  // Bytes of a user's block, or a spare block that stands in for the caller's memory.
  struct Part {
    std::shared_ptr<Block> user;
    std::unique_ptr<Block> spare;
    std::shared_ptr<const Region> region;
    RegionLink::Epoch epoch = 0;
    std::byte* start = nullptr;
    int64_t bytes = 0;
    std::byte* result = nullptr;  // The caller's memory, if the server writes this part.

    v1::SharedBytes Where() const;
  };

  // `data` is null for bytes that are not in one place. Returns null if they cannot be shared.
  Part* Lend(const void* data, int64_t bytes);
  bool Register(const Block& block, Part& part);

  SharedMemory& memory_;
  CallContext& call_;
  const StreamPool::Lease& lease_;
  std::vector<Part> parts_;
};

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_SHARED_LOAN_H_
