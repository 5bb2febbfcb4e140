#ifndef WARPLINE_SERVER_BASE_CLOCK_H_
#define WARPLINE_SERVER_BASE_CLOCK_H_

#include <chrono>

namespace warpline::server {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_BASE_CLOCK_H_
