#ifndef WARPLINE_SERVER_OPS_PRELOAD_H_
#define WARPLINE_SERVER_OPS_PRELOAD_H_

#include <string>

#include "server/engine/engine.h"
#include "server/store/weight_store.h"
#include "tensor/file/checkpoint.h"

namespace warpline::server {

// Opens and checks what --preload names: PATH[:TENSOR].
absl::StatusOr<HeadFiles> OpenPreload(const std::string& spec);

// Makes it resident under `name`, a few megabytes at a time, and waits. A matrix of wider floats is
// rounded to f16.
absl::StatusOr<StoredWeights> Preload(const std::string& name, const HeadFiles& head,
                                      WeightStore& store, Engine& engine);

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_OPS_PRELOAD_H_
