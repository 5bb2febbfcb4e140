#include "client/shared/block.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "client/runtime/fork_guard.h"
#include "tensor/status_macros.h"

namespace warpline::client {
namespace {

constexpr int kReadWrite = PROT_READ | PROT_WRITE;
constexpr int64_t kLeastPageBytes = 4096;

struct MappedRegion {
  std::shared_ptr<const Region> region;
  std::byte* start;
};

absl::StatusOr<MappedRegion> MapNewRegion(int64_t bytes, std::weak_ptr<RegionLink> link) {
  static std::atomic<uint64_t> last_number = 0;
  const auto region = std::make_shared<Region>();
  region->file = Descriptor(memfd_create("warpline", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  region->number = ++last_number;
  region->link = std::move(link);
  const int file = region->file.get();
  void* start = MAP_FAILED;
  if (file >= 0 && ftruncate(file, bytes) == 0 &&
      fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) == 0) {
    start = mmap(nullptr, bytes, kReadWrite, MAP_SHARED, file, 0);
  }
  if (start == MAP_FAILED) return absl::ErrnoToStatus(errno, "cannot make shared memory");
  return MappedRegion{region, static_cast<std::byte*>(start)};
}

}  // namespace

Region::~Region() {
  if (ForkGuard::Forked()) return;  // The link is the parent's.
  if (const std::shared_ptr<RegionLink> open = link.lock()) open->Remove(number);
}

absl::StatusOr<std::unique_ptr<Block>> Block::Create(int64_t bytes,
                                                     std::weak_ptr<RegionLink> link) {
  WARPLINE_ASSIGN_OR_RETURN(MappedRegion mapped, MapNewRegion(bytes, link));
  std::unique_ptr<Block> block(new Block(mapped.start, bytes, std::move(link)));
  block->region_ = std::move(mapped.region);
  return block;
}

Block::~Block() { munmap(start_, size_); }

std::shared_ptr<const Region> Block::region() const {
  const std::lock_guard lock(mutex_);
  return region_;
}

void Block::Detach(std::byte* first, int64_t bytes) {
  const std::lock_guard lock(mutex_);
  if (const std::shared_ptr<const Region> region = std::exchange(region_, nullptr)) {
    // To go on would let a stray write change the caller's data.
    if (mmap(start_, size_, kReadWrite, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, region->file.get(),
             0) == MAP_FAILED) {
      std::abort();
    }
  }
  // A private page follows the file until it is first written.
  volatile std::byte* const range = first;
  for (int64_t at = 0; at < bytes + kLeastPageBytes; at += kLeastPageBytes) {
    const int64_t inside = std::min(at, bytes - 1);
    const std::byte same = range[inside];
    range[inside] = same;
  }
}

absl::Status Block::Attach() {
  const std::lock_guard lock(mutex_);
  if (region_ != nullptr) return absl::OkStatus();
  WARPLINE_ASSIGN_OR_RETURN(MappedRegion mapped, MapNewRegion(size_, link_));
  std::memcpy(mapped.start, start_, size_);
  if (mremap(mapped.start, size_, size_, MREMAP_MAYMOVE | MREMAP_FIXED, start_) == MAP_FAILED) {
    std::abort();  // The old pages may be gone.
  }
  region_ = std::move(mapped.region);
  return absl::OkStatus();
}

}  // namespace warpline::client
