#ifndef WARPLINE_CLIENT_SHARED_SHARED_MEMORY_H_
#define WARPLINE_CLIENT_SHARED_SHARED_MEMORY_H_

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/shared/block.h"
#include "client/shared/region_link.h"
#include "warpline/client.h"

namespace warpline::client {

// One client's shared memory: the blocks that it has handed to its user, and a pool of spare ones
// that ordinary memory is copied through. Thread-safe.
class SharedMemory {
 public:
  // A smaller payload goes through gRPC.
  static constexpr int64_t kLeastBytes = int64_t{64} << 10;

  // Adds a new key to the metadata in `options`, if its target can have shared memory.
  static void AddKey(ClientOptions& options);

  // `options` have been through AddKey.
  explicit SharedMemory(const ClientOptions& options);

  // Null if the target cannot.
  RegionLink* link() const { return link_.get(); }

  absl::StatusOr<std::shared_ptr<Block>> MakeUserBlock(int64_t bytes);
  // The one that has all of these bytes, or null.
  std::shared_ptr<Block> FindUserBlock(const void* data, int64_t bytes);

  // Whether the server can use these bytes where they are. A call's result is `overwritten`, which
  // is the chance to attach a block that was detached.
  bool InPlace(CallContext& call, const void* data, int64_t bytes, bool overwritten = false);

  // A block of at least `bytes`, or null if the pool is used up. Give it back whether or not it is
  // `reusable`.
  std::unique_ptr<Block> TakeSpare(int64_t bytes);
  void GiveBack(std::unique_ptr<Block> block, bool reusable);

 private:
  std::shared_ptr<RegionLink> link_;
  std::mutex mutex_;
  std::map<const std::byte*, std::weak_ptr<Block>> user_blocks_;  // By start.
  size_t prune_at_ = 0;
  std::vector<std::unique_ptr<Block>> spare_;
  int64_t pool_bytes_ = 0;  // These two include what has been taken.
  int pool_blocks_ = 0;
};

}  // namespace warpline::client

#endif  // WARPLINE_CLIENT_SHARED_SHARED_MEMORY_H_
