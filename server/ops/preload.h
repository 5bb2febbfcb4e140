#ifndef WARPLINE_SERVER_OPS_PRELOAD_H_
#define WARPLINE_SERVER_OPS_PRELOAD_H_

#include <string>

#include "server/engine/engine.h"
#include "server/store/weight_store.h"

namespace warpline::server {

// Makes the tensor in `file` (FILE or FILE:TENSOR) resident under `name`, a few megabytes at a
// time, and waits. Wider floats are rounded to f16.
absl::StatusOr<StoredWeights> Preload(const std::string& name, const std::string& file,
                                      WeightStore& store, Engine& engine);

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_OPS_PRELOAD_H_
