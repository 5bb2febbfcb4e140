#include "client/shared/shared_memory.h"

#include <algorithm>
#include <bit>
#include <ranges>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/transport/target.h"
#include "tensor/status_macros.h"

namespace warpline::client {
namespace {

constexpr int64_t kLeastSpareBytes = int64_t{1} << 20;
constexpr int64_t kMaxPoolBytes = int64_t{256} << 20;
// Each holds a file descriptor.
constexpr int kMaxPoolBlocks = 64;

std::optional<sockaddr_un> SocketOf(const ClientOptions& options) {
  const std::string path = UnixPath(options.target);
  if (options.tls || path.empty() || path.front() == '\0') return std::nullopt;
  return RegionSocketAddress(path);
}

}  // namespace

void SharedMemory::AddKey(ClientOptions& options) {
  if (!SocketOf(options)) return;
  options.metadata[kRegionsKeyHeader] = absl::StrCat(absl::Hex(RandomBits(), absl::kZeroPad16),
                                                     absl::Hex(RandomBits(), absl::kZeroPad16));
}

SharedMemory::SharedMemory(const ClientOptions& options) {
  if (const std::optional<sockaddr_un> address = SocketOf(options)) {
    link_ = std::make_shared<RegionLink>(*address, options.metadata.at(kRegionsKeyHeader));
  }
}

absl::StatusOr<std::shared_ptr<Block>> SharedMemory::MakeUserBlock(int64_t bytes) {
  WARPLINE_ASSIGN_OR_RETURN(std::shared_ptr<Block> block, Block::Create(bytes, link_));
  const std::lock_guard lock(mutex_);
  // An entry for a block that is gone would hide the part of this one that comes after it.
  user_blocks_.erase(user_blocks_.lower_bound(block->start()),
                     user_blocks_.lower_bound(block->start() + bytes));
  if (user_blocks_.size() >= prune_at_) {
    std::erase_if(user_blocks_, [](const auto& entry) { return entry.second.expired(); });
    prune_at_ = 2 * user_blocks_.size();
  }
  user_blocks_[block->start()] = block;
  return block;
}

std::shared_ptr<Block> SharedMemory::FindUserBlock(const void* data, int64_t bytes) {
  const auto* const first = static_cast<const std::byte*>(data);
  std::shared_ptr<Block> block;
  {
    const std::lock_guard lock(mutex_);
    const auto after = user_blocks_.upper_bound(first);
    if (after != user_blocks_.begin()) block = std::prev(after)->second.lock();
  }
  return block && first - block->start() <= block->size() - bytes ? block : nullptr;
}

bool SharedMemory::InPlace(CallContext& call, const void* data, int64_t bytes, bool overwritten) {
  if (link_ == nullptr || bytes < kLeastBytes) return false;
  const std::shared_ptr<Block> block = FindUserBlock(data, bytes);
  if (block == nullptr) return false;
  if (overwritten && bytes == block->size()) block->Attach().IgnoreError();
  const std::shared_ptr<const Region> region = block->region();
  return region != nullptr && link_->Add(call, "", region->number, region->file.get());
}

std::unique_ptr<Block> SharedMemory::TakeSpare(int64_t bytes) {
  if (bytes > kMaxPoolBytes) return nullptr;
  const auto size =
      static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max(bytes, kLeastSpareBytes)));
  std::vector<std::unique_ptr<Block>> evicted;  // Outlives the lock.
  const std::lock_guard lock(mutex_);
  // The one used last is the likeliest to be in the cache.
  auto newest_first = std::views::reverse(spare_);
  if (const auto found = std::ranges::find(newest_first, size, &Block::size);
      found != newest_first.end()) {
    std::unique_ptr<Block> block = std::move(*found);
    spare_.erase(std::next(found).base());
    return block;
  }
  while (pool_bytes_ + size > kMaxPoolBytes || pool_blocks_ == kMaxPoolBlocks) {
    if (spare_.empty()) return nullptr;
    pool_bytes_ -= evicted.emplace_back(std::move(spare_.front()))->size();
    --pool_blocks_;
    spare_.erase(spare_.begin());
  }
  absl::StatusOr<std::unique_ptr<Block>> block = Block::Create(size, link_);
  if (!block.ok()) return nullptr;
  pool_bytes_ += size;
  ++pool_blocks_;
  return *std::move(block);
}

void SharedMemory::GiveBack(std::unique_ptr<Block> block, bool reusable) {
  const std::lock_guard lock(mutex_);
  if (reusable) return spare_.push_back(std::move(block));
  pool_bytes_ -= block->size();
  --pool_blocks_;
}

}  // namespace warpline::client
