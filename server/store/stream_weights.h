#ifndef WARPLINE_SERVER_STORE_STREAM_WEIGHTS_H_
#define WARPLINE_SERVER_STORE_STREAM_WEIGHTS_H_

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "server/store/temporary.h"
#include "server/store/weight_store.h"

namespace warpline::server {

// What one Run stream keeps in the store until it ends, by id. For the stream's tasks alone.
struct StreamWeights {
  struct Holds {
    WeightStore::Hold hold;
    int64_t count = 0;
  };

  std::map<std::string, std::shared_ptr<Temporary>> temporaries;
  std::map<std::string, Holds> held;
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_STORE_STREAM_WEIGHTS_H_
