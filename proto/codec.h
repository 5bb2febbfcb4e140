// Reads and writes protobuf messages without copying their `bytes` fields.
//
// In a message that passes through here, each `bytes` field holds a short handle, and its content
// is a Cord in an Attachments table. The wire format is ordinary protobuf.
#ifndef WARPLINE_PROTO_CODEC_H_
#define WARPLINE_PROTO_CODEC_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"

namespace google::protobuf {
class Message;
}

namespace warpline {

// Limits on what is neither `bytes` nor packed floats, since parsing expands it many times over.
inline constexpr size_t kMaxPlainBytes = size_t{32} << 20;
inline constexpr size_t kMaxFields = size_t{1} << 20;

class Attachments {
 public:
  // Returns the handle to put in a `bytes` field.
  std::string Add(absl::Cord content);

  // The content for a handle from Add or Decode. An unset field gives an empty Cord.
  absl::Cord Get(const std::string& handle) const;

  bool empty() const { return contents_.empty(); }

 private:
  friend absl::StatusOr<Attachments> Decode(const absl::Cord&, google::protobuf::Message&);

  std::vector<absl::Cord> contents_;
  bool verbatim_ = false;  // For a message so short that each handle is its own content.
};

// Parses `wire` into `message`. The attachments share `wire`'s memory. INVALID_ARGUMENT where
// protobuf's own parser would fail, and past the limits above.
absl::StatusOr<Attachments> Decode(const absl::Cord& wire, google::protobuf::Message& message);

// Serialises `message`. The result shares the attachments' memory.
absl::Cord Encode(const google::protobuf::Message& message, const Attachments& attachments = {});

// A bundle is a RunRequest or RunResponse that only carries others. Its members are decoded one by
// one, so that each meets the same limits as if it had come alone.
inline constexpr size_t kMaxBundled = 4096;
bool IsBundle(const absl::Cord& wire);
absl::StatusOr<std::vector<absl::Cord>> SplitBundle(const absl::Cord& wire);
// The error for `bundle` beside another field, or inside a bundle.
absl::Status NotAPlainBundle();
// A bundle is its members one after another, each behind its prefix.
std::string BundlePrefix(const absl::Cord& member);

// The first two fields of a RunResponse as the server writes it, read without decoding the rest.
struct ReplyHeading {
  uint64_t tag = 0;
  bool done = false;
};
ReplyHeading ReadHeading(const absl::Cord& reply);

// Copies all of `bytes` to `out`.
void CopyBytes(const absl::Cord& bytes, void* out);

}  // namespace warpline

#endif  // WARPLINE_PROTO_CODEC_H_
