#ifndef WARPLINE_CLIENT_SHARED_BLOCK_H_
#define WARPLINE_CLIENT_SHARED_BLOCK_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>

#include "absl/status/statusor.h"
#include "client/shared/region_link.h"

namespace warpline::client {

// A sealed memfd. The server's region for it, if it has one, is removed when this goes.
struct Region {
  ~Region();

  Descriptor file;
  uint64_t number = 0;
  std::weak_ptr<RegionLink> link;
};

// Memory at a fixed address, which is a view of a region until it is detached. Thread-safe.
class Block {
 public:
  // `bytes` is above 0. The memory starts as zeros.
  static absl::StatusOr<std::unique_ptr<Block>> Create(int64_t bytes,
                                                       std::weak_ptr<RegionLink> link);
  Block(const Block&) = delete;
  ~Block();

  std::byte* start() const { return start_; }
  int64_t size() const { return size_; }

  // Null while it is detached.
  std::shared_ptr<const Region> region() const;

  // Makes the block ordinary memory with the same content, so that what a server goes on to write
  // to these bytes of the region cannot be seen here. Other threads may use the rest meanwhile.
  void Detach(std::byte* first, int64_t bytes);

  // Gives a detached block a new region. Nobody may write to it meanwhile.
  absl::Status Attach();

 private:
  Block(std::byte* start, int64_t size, std::weak_ptr<RegionLink> link)
      : start_(start), size_(size), link_(std::move(link)) {}

  std::byte* const start_;
  const int64_t size_;
  const std::weak_ptr<RegionLink> link_;
  mutable std::mutex mutex_;
  std::shared_ptr<const Region> region_;
};

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_SHARED_BLOCK_H_
