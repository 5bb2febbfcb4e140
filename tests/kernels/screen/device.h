// The kernels that the screen's tests need, on either back end.
#ifndef WARPLINE_TESTS_KERNELS_SCREEN_DEVICE_H_
#define WARPLINE_TESTS_KERNELS_SCREEN_DEVICE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "kernels/screen/args.h"

namespace warpline::kernels::screen {

// Work runs in order, and Copy waits for it.
class Device {
 public:
  static std::unique_ptr<Device> Cpu();
  static std::unique_ptr<Device> Cuda();  // Needs a GPU.

  virtual ~Device() = default;

  // No more than `bytes` rounded up to 16, so that a memory checker sees any overrun.
  virtual std::shared_ptr<std::byte> Allocate(int64_t bytes) = 0;
  virtual void Copy(void* to, const void* from, int64_t bytes) = 0;

  virtual void Run(const BuildScreenArgs& args) = 0;
  virtual void Run(const ScreenArgs& args) = 0;
  virtual void Run(const GemmArgs& args) = 0;
  virtual void Run(const SampleArgs& args) = 0;

  template <typename T>
  std::shared_ptr<T> Upload(const std::vector<T>& values) {
    if (values.empty()) return nullptr;
    const std::shared_ptr<std::byte> memory = Allocate(values.size() * sizeof(T));
    Copy(memory.get(), values.data(), values.size() * sizeof(T));
    return std::reinterpret_pointer_cast<T>(memory);
  }

  template <typename T>
  std::vector<T> Download(const T* from, int64_t count) {
    std::vector<T> values(count);
    Copy(values.data(), from, count * sizeof(T));
    return values;
  }
};

}  // namespace warpline::kernels::screen

#endif  // WARPLINE_TESTS_KERNELS_SCREEN_DEVICE_H_
