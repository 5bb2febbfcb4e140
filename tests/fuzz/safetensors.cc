#include "tests/fuzz/fuzz.h"
#include "tests/tensor/memory_file.h"

namespace warpline::fuzz {

std::vector<std::string> Seeds() {
  std::vector<std::string> seeds;
  for (
      const char* header : {
          R"({"w":{"dtype":"F16","shape":[3,4],"data_offsets":[0,24]}})",
          R"({"w":{"dtype":"U32","shape":[],"data_offsets":[4,8]}}    )",
          R"({"w":{"shape":[0,9007199254740993],"dtype":"F64","data_offsets":[0,0],"x":[1.5,null]}})",
          R"({"__metadata__":{"format":"pt","shape":"\u001b"},)"
          R"("head":{"dtype":"BF16","shape":[2,8],"data_offsets":[32,64]},)"
          R"("mask":{"dtype":"BOOL","shape":[1,1,4,8],"data_offsets":[0,32]}})",
      }) {
    seeds.push_back(SafetensorsBytes(header, std::string(96, '\x3c')));
  }
  return seeds;
}

}  // namespace warpline::fuzz
