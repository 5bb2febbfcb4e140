// The copies that take a launch's bytes to its device, and back.
#ifndef WARPLINE_SERVER_OPS_STAGER_H_
#define WARPLINE_SERVER_OPS_STAGER_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "server/backend/backend.h"
#include "server/ops/operand.h"

namespace warpline::server {

// For one of a lane's two buffers. Bytes travel through its host half, except for ranges of shared
// memory that the device reads or writes in place. Give those in the order of their offsets.
class Stager {
 public:
  explicit Stager(const Staging& buffer) : buffer_(buffer) {}

  // Whether a range of shared memory is worth a transfer of its own.
  static bool WorthBypassing(int64_t bytes) { return bytes >= int64_t{32} << 10; }

  // Puts rows of `operand` at `offset`, as Operand::CopyRows does, or arranges for the device to.
  absl::Status AddRows(const Operand& operand, int64_t first, int64_t count, DType as,
                       int64_t offset);

  // The bytes at `offset` travel from or to `shared`, and leave the host half untouched.
  void Bypass(int64_t offset, int64_t bytes, std::byte* shared) {
    bypasses_.push_back({offset, bytes, shared});
  }

  // Each covers the buffer's first `bytes`.
  void AddUploads(int64_t bytes, std::vector<Command>& commands) const;
  void AddDownloads(int64_t bytes, std::vector<Command>& commands) const;

 private:
  struct Range {
    int64_t offset;
    int64_t bytes;
    std::byte* host;
  };

  // The bypasses, and the host half between them.
  std::vector<Range> Ranges(int64_t bytes) const;

  const Staging buffer_;
  std::vector<Range> bypasses_;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_OPS_STAGER_H_
