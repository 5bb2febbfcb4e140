#include "server/ops/payload.h"

#include <cstring>

#include "server/base/errors.h"
#include "tensor/status_macros.h"

namespace warpline::server {

void Payload::CopyTo(int64_t offset, int64_t bytes, void* out) const {
  if (shared() != nullptr) {
    std::memcpy(out, shared() + offset, bytes);
  } else if (bytes == size()) {
    CopyBytes(slices_, out);
  } else {
    CopyBytes(slices_.Subcord(offset, bytes), out);
  }
}

absl::StatusOr<SharedRange> Payloads::Shared(absl::string_view field,
                                             const v1::SharedBytes& where) const {
  if (regions_ == nullptr) return Invalid(field, ": cannot be in shared memory; send it as data");
  absl::StatusOr<SharedRange> range =
      regions_->Find(*key_, where.region(), where.offset(), where.length());
  if (range.ok()) return range;
  return absl::Status(range.status().code(), absl::StrCat(field, ": ", range.status().message()));
}

absl::StatusOr<Payload> Payloads::Input(absl::string_view field, const std::string& data,
                                        const v1::SharedBytes* shared) const {
  if (shared == nullptr) return Payload(attachments_.Get(data));
  if (!data.empty()) return Invalid(field, ": has both data and shared; set one");
  WARPLINE_ASSIGN_OR_RETURN(SharedRange range, Shared(field, *shared));
  return Payload(std::move(range));
}

}  // namespace warpline::server
