#include "server/shared/regions.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <algorithm>
#include <utility>

#include "server/base/errors.h"
#include "tensor/status_macros.h"

namespace warpline::server {
namespace {

// Touching a page that the file no longer has would kill the server. Seals keep the size, and only
// ordinary pages can always be had again: a hole in a file of huge pages may never be refilled.
absl::StatusOr<int64_t> SealedSize(int descriptor) {
  constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW;
  const int seals = fcntl(descriptor, F_GET_SEALS);
  struct statfs system = {};
  struct stat file = {};
  if (seals < 0 || (seals & kSeals) != kSeals || fstatfs(descriptor, &system) != 0 ||
      system.f_type != TMPFS_MAGIC || fstat(descriptor, &file) != 0) {
    return Invalid(
        "add: the descriptor must be a memfd of ordinary pages, with F_SEAL_SHRINK and "
        "F_SEAL_GROW");
  }
  if (file.st_size == 0) return Invalid("add: the memfd is empty");
  return file.st_size;
}

absl::Status NoSuchRegion(uint64_t number) {
  return absl::FailedPreconditionError(
      absl::StrCat("there is no region ", number, " under this caller's key"));
}

}  // namespace

// Members go in reverse: it is unpinned, then unmapped, and only then stops counting.
struct Regions::Region {
  Budget::Lease lease;
  std::shared_ptr<std::byte> mapping;
  int64_t size = 0;
  Claim<Backend> pin;
};

Regions::Regions(Backend& backend, int64_t max_bytes)
    : backend_(backend), budget_(max_bytes, "--max-shared-bytes", "bytes of shared memory") {}

Regions::~Regions() = default;

absl::Status Regions::Add(const std::string& key, uint64_t number, int descriptor) {
  if (Find(key, number, 0, 0).ok()) return Invalid("add: region ", number, " already exists");
  WARPLINE_ASSIGN_OR_RETURN(const int64_t size, SealedSize(descriptor));
  auto region = std::make_shared<Region>();
  region->size = size;
  WARPLINE_ASSIGN_OR_RETURN(region->lease, budget_.Take(key, std::max(size, kLeastBytes)));
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (start == MAP_FAILED) {
    return absl::ErrnoToStatus(errno, "add: cannot map the memfd for reading and writing");
  }
  region->mapping.reset(static_cast<std::byte*>(start),
                        [size](std::byte* mapped) { munmap(mapped, size); });
  WARPLINE_ASSIGN_OR_RETURN(region->pin, backend_.Pin(region->mapping.get(), size));
  const Lock lock(mutex_);
  regions_[{key, number}] = std::move(region);
  return absl::OkStatus();
}

absl::Status Regions::Remove(const std::string& key, uint64_t number) {
  const Lock lock(mutex_);
  auto entry = regions_.extract({key, number});
  if (!entry) return NoSuchRegion(number);
  removed_.push_back(std::move(entry.mapped()));
  return absl::OkStatus();
}

void Regions::RemoveAll(const std::string& key) {
  const Lock lock(mutex_);
  const auto first = regions_.lower_bound({key, 0});
  const auto end = regions_.upper_bound({key, UINT64_MAX});
  for (auto it = first; it != end; ++it) removed_.push_back(std::move(it->second));
  regions_.erase(first, end);
}

bool Regions::FreeUnused() {
  std::vector<std::shared_ptr<Region>> unused;  // Outlives the lock.
  const Lock lock(mutex_);
  for (std::shared_ptr<Region>& region : removed_) {
    if (region.use_count() == 1) unused.push_back(std::move(region));
  }
  std::erase(removed_, nullptr);
  return !removed_.empty();
}

absl::StatusOr<SharedRange> Regions::Find(const std::string& key, uint64_t number, int64_t offset,
                                          int64_t length) const {
  const Lock lock(mutex_);
  const auto found = regions_.find({key, number});
  if (found == regions_.end()) return NoSuchRegion(number);
  const std::shared_ptr<Region>& region = found->second;
  if (offset < 0 || length < 0 || length > region->size - offset) {
    return Invalid(length, " bytes at offset ", offset, " are not inside region ", number,
                   ", which has ", region->size);
  }
  return SharedRange{{region, region->mapping.get() + offset}, length};
}

int64_t Regions::count() const {
  const Lock lock(mutex_);
  return std::ssize(regions_) + std::ssize(removed_);
}

}  // namespace warpline::server
