#ifndef WARPLINE_SERVER_STORE_STREAM_WEIGHTS_H_
#define WARPLINE_SERVER_STORE_STREAM_WEIGHTS_H_

#include <algorithm>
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
    WeightStore::Held held;
    int64_t count = 0;
  };

  std::map<std::string, std::shared_ptr<Temporary>> temporaries;
  std::map<std::string, Holds> held;

  // Whether a request on any stream has used some of them since `time`.
  bool UsedSince(Clock::time_point time) const {
    return std::ranges::any_of(
               temporaries,
               [time](const auto& one) { return one.second->weights()->last_used() >= time; }) ||
           std::ranges::any_of(held, [time](const auto& one) {
             return one.second.held.stored.weights->last_used() >= time;
           });
  }
};

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_STORE_STREAM_WEIGHTS_H_
