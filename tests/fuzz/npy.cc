#include "tests/fuzz/fuzz.h"
#include "tests/tensor/memory_file.h"

namespace warpline::fuzz {

std::vector<std::string> Seeds() {
  const std::string data(96, '\x3c');
  std::vector<std::string> seeds;
  for (const char* descr : {"<f2", ">f4", "<f8", "<V2", ">i4", "<u8", ">i2"}) {
    for (const char* shape : {"()", "(5,)", "(3, 4)", "(2L, 3L)", "(0, 9007199254740993)"}) {
      const char version = 1 + seeds.size() % 3;
      seeds.push_back(NpyBytes(NpyDict(descr, shape, seeds.size() % 2 == 0), data, version));
    }
  }
  return seeds;
}

}  // namespace warpline::fuzz
