#include "server/store/compaction.h"

#include <algorithm>

namespace warpline::server {
namespace {

class CompactionJob : public Job {
 public:
  CompactionJob(Arena& arena, const StoreMemory& memory)
      : Job({.operation = "compact"}, /*rows=*/1, {}, Priority::kExclusive),
        arena_(arena),
        memory_(memory) {}

  std::vector<Command> Stage(Batch& /*batch*/, const Buffers& buffers) override {
    std::vector<Command> copies;
    for (const Arena::Move& move : arena_.Compact()) {
      for (const auto& block : memory_) {
        AddCopies(block.get() + move.from, block.get() + move.to, move.bytes, buffers, copies);
      }
    }
    return copies;
  }

  void Collect(Batch& /*batch*/, const Buffers& /*buffers*/) override {}

 private:
  // A copy may not overlap itself, so a short move goes through scratch.
  static void AddCopies(const std::byte* from, std::byte* to, int64_t bytes, const Buffers& buffers,
                        std::vector<Command>& copies) {
    for (int64_t done = 0; done < bytes; done += Buffers::kScratchBytes) {
      const int64_t size = std::min(Buffers::kScratchBytes, bytes - done);
      if (from - to >= size) {
        copies.emplace_back(Copy{from + done, to + done, size});
      } else {
        copies.emplace_back(Copy{from + done, buffers.scratch, size});
        copies.emplace_back(Copy{buffers.scratch, to + done, size});
      }
    }
  }

  Arena& arena_;
  const StoreMemory& memory_;
};

}  // namespace

std::shared_ptr<Job> MakeCompactionJob(Arena& arena, const StoreMemory& memory) {
  return std::make_shared<CompactionJob>(arena, memory);
}

}  // namespace warpline::server
