// Where the bytes of a request are: in its message, or in the caller's shared memory.
#ifndef WARPLINE_SERVER_OPS_PAYLOAD_H_
#define WARPLINE_SERVER_OPS_PAYLOAD_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "proto/codec.h"
#include "server/shared/regions.h"
#include "warpline/v1/warpline.pb.h"

namespace warpline::server {

// Bytes in gRPC's slices, or in a region. Those in a region can differ from one read to the next,
// so check the copy, and never the payload.
class Payload {
 public:
  Payload() = default;
  explicit Payload(absl::Cord slices) : slices_(std::move(slices)) {}
  explicit Payload(SharedRange shared) : shared_(std::move(shared)) {}

  int64_t size() const { return shared() ? shared_.size : static_cast<int64_t>(slices_.size()); }

  void CopyTo(int64_t offset, int64_t bytes, void* out) const;

  // Pinned memory, which a device can read for itself. Null for slices.
  std::byte* shared() const { return shared_.start.get(); }

 private:
  absl::Cord slices_;
  SharedRange shared_;
};

// Finds the payloads of one request. Errors start with `field`.
class Payloads {
 public:
  // `key` is the one that the request's call gave, if any.
  Payloads(const Attachments& attachments, const Regions& regions, const std::string& key)
      : attachments_(attachments), regions_(&regions), key_(&key) {}
  // For tensors that must be in the message.
  explicit Payloads(const Attachments& attachments) : attachments_(attachments) {}

  const Attachments& attachments() const { return attachments_; }

  // For a message with the fields `data` and `shared`.
  template <typename Message>
  absl::StatusOr<Payload> Input(absl::string_view field, const Message& message) const {
    return Input(field, message.data(), message.has_shared() ? &message.shared() : nullptr);
  }

  absl::StatusOr<SharedRange> Shared(absl::string_view field, const v1::SharedBytes& where) const;

 private:
  absl::StatusOr<Payload> Input(absl::string_view field, const std::string& data,
                                const v1::SharedBytes* shared) const;

  const Attachments& attachments_;
  const Regions* regions_ = nullptr;
  const std::string* key_ = nullptr;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_OPS_PAYLOAD_H_
