#ifndef WARPLINE_SERVER_STORE_COMPACTION_H_
#define WARPLINE_SERVER_STORE_COMPACTION_H_

#include <memory>

#include "server/engine/job.h"
#include "server/store/weights.h"

namespace warpline::server {

// A job that compacts `arena`, and moves the bytes of `memory` to match.
std::shared_ptr<Job> MakeCompactionJob(Arena& arena, const StoreMemory& memory);

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_STORE_COMPACTION_H_
