#include "server/ops/stager.h"

namespace warpline::server {

absl::Status Stager::AddRows(const Operand& operand, int64_t first, int64_t count, DType as,
                             int64_t offset) {
  const int64_t bytes = count * operand.row_bytes();
  std::byte* const shared = operand.data.shared();
  if (shared == nullptr || as != operand.dtype || !WorthBypassing(bytes)) {
    return operand.CopyRows(first, count, as, buffer_.host + offset);
  }
  Bypass(offset, bytes, shared + first * operand.row_bytes());
  return absl::OkStatus();
}

void Stager::AddUploads(int64_t bytes, std::vector<Command>& commands) const {
  for (const Range& range : Ranges(bytes)) {
    commands.emplace_back(Copy{range.host, buffer_.device + range.offset, range.bytes});
  }
}

void Stager::AddDownloads(int64_t bytes, std::vector<Command>& commands) const {
  for (const Range& range : Ranges(bytes)) {
    commands.emplace_back(Copy{buffer_.device + range.offset, range.host, range.bytes});
  }
}

std::vector<Stager::Range> Stager::Ranges(int64_t bytes) const {
  std::vector<Range> ranges;
  int64_t done = 0;
  const auto stage_up_to = [&](int64_t end) {
    if (end > done) ranges.push_back({done, end - done, buffer_.host + done});
  };
  for (const Range& bypass : bypasses_) {
    stage_up_to(bypass.offset);
    ranges.push_back(bypass);
    done = bypass.offset + bypass.bytes;
  }
  stage_up_to(bytes);
  return ranges;
}

}  // namespace warpline::server
