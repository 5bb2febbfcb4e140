#ifndef WARPLINE_SERVER_BACKEND_CPU_BACKEND_H_
#define WARPLINE_SERVER_BACKEND_CPU_BACKEND_H_

#include <memory>

#include "server/backend/backend.h"

namespace warpline::server {

// The cores that this process may run on.
int UsableCores();

// All `devices` are the same processor, each with memory of its own.
std::unique_ptr<Backend> CreateCpuBackend(int devices = 1);

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_BACKEND_CPU_BACKEND_H_
