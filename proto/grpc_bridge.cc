#include "proto/grpc_bridge.h"

#include <grpcpp/support/slice.h>

#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace warpline {
namespace {

// Below this, copying is cheaper than counting references. It also covers the slices that keep
// their bytes inline, whose addresses do not survive a move.
constexpr size_t kCopyBelowBytes = 256;

}  // namespace

absl::Cord ToCord(const grpc::ByteBuffer& buffer) {
  std::vector<grpc::Slice> slices;
  absl::Cord bytes;
  if (!buffer.Dump(&slices).ok()) return bytes;
  for (grpc::Slice& slice : slices) {
    const absl::string_view view(reinterpret_cast<const char*>(slice.begin()), slice.size());
    if (view.size() < kCopyBelowBytes) {
      bytes.Append(view);
    } else {
      bytes.Append(absl::MakeCordFromExternal(view, [held = std::move(slice)] {}));
    }
  }
  return bytes;
}

grpc::ByteBuffer ToByteBuffer(absl::Cord bytes) {
  using Owner = std::shared_ptr<const absl::Cord>;
  const Owner owner = std::make_shared<const absl::Cord>(std::move(bytes));
  std::vector<grpc::Slice> slices;
  for (const absl::string_view chunk : owner->Chunks()) {
    if (chunk.size() < kCopyBelowBytes) {
      slices.emplace_back(chunk.data(), chunk.size());
    } else {
      slices.emplace_back(
          const_cast<char*>(chunk.data()), chunk.size(),
          [](void* held) { delete static_cast<Owner*>(held); }, new Owner(owner));
    }
  }
  return {slices.data(), slices.size()};
}

absl::Status FromGrpcStatus(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

grpc::Status ToGrpcStatus(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

}  // namespace warpline
