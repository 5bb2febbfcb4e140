#include "server/backend/gpu_presence.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>

namespace warpline::server {
namespace {

TEST(GpuPresence, SeesAnNvidiaGpuEvenWithoutADriver) {
  const std::filesystem::path root = ::testing::TempDir() + "machine-" + std::to_string(getpid());
  const auto add = [&](const char* slot, const char* vendor, const char* kind) {
    const std::filesystem::path device = root / "sys/bus/pci/devices" / slot;
    create_directories(device);
    std::ofstream(device / "vendor") << vendor << "\n";
    std::ofstream(device / "class") << kind << "\n";
  };
  EXPECT_FALSE(HasNvidiaGpu(root));
  add("0000:00:01.0", "0x8086", "0x030000");  // Another maker's graphics.
  add("0000:00:02.0", "0x10de", "0x060400");  // An NVIDIA bridge.
  EXPECT_FALSE(HasNvidiaGpu(root));
  add("0000:00:03.0", "0x10de", "0x030200");
  EXPECT_TRUE(HasNvidiaGpu(root));
  remove_all(root);
}

}  // namespace
}  // namespace warpline::server
