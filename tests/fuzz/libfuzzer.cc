#include <cstdint>
#include <filesystem>
#include <fstream>

#include "tests/fuzz/fuzz.h"

// When the last argument is a corpus folder, puts the seeds in it.
extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  const std::filesystem::path corpus = (*argv)[*argc - 1];
  if (!std::filesystem::is_directory(corpus)) return 0;
  int index = 0;
  for (const std::string& seed : warpline::fuzz::Seeds()) {
    std::ofstream(corpus / ("seed-" + std::to_string(index++))) << seed;
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  warpline::fuzz::Check(std::string(data, data + size));
  return 0;
}
