#include "server/backend/gpu_presence.h"

#include <fstream>
#include <string>

namespace warpline::server {
namespace {

std::string FirstWord(const std::filesystem::path& path) {
  std::string word;
  std::ifstream(path) >> word;
  return word;
}

}  // namespace

bool HasNvidiaGpu(const std::filesystem::path& root) {
  std::error_code ignored;
  // Sandboxes and WSL show the driver, but no PCI device.
  if (exists(root / "dev/nvidiactl", ignored) ||
      exists(root / "usr/lib/wsl/lib/libcuda.so", ignored)) {
    return true;
  }
  for (const auto& device :
       std::filesystem::directory_iterator(root / "sys/bus/pci/devices", ignored)) {
    if (FirstWord(device.path() / "vendor") == "0x10de" &&
        FirstWord(device.path() / "class").starts_with("0x03")) {
      return true;
    }
  }
  return false;
}

}  // namespace warpline::server
