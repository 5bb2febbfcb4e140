#ifndef WARPLINE_SERVER_BACKEND_GPU_PRESENCE_H_
#define WARPLINE_SERVER_BACKEND_GPU_PRESENCE_H_

#include <filesystem>

namespace warpline::server {

// Whether the machine has an NVIDIA GPU, usable or not: CUDA cannot tell a missing GPU from a
// missing driver. `root` is where /dev and /sys are.
bool HasNvidiaGpu(const std::filesystem::path& root = "/");

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_BACKEND_GPU_PRESENCE_H_
