// What a fuzz target defines. It is linked with quick.cc for ctest, or with libfuzzer.cc.
#ifndef WARPLINE_TESTS_FUZZ_FUZZ_H_
#define WARPLINE_TESTS_FUZZ_FUZZ_H_

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

namespace warpline::fuzz {

// Valid inputs, for mutations to start from.
std::vector<std::string> Seeds();

// Returns whether the parser accepted `input`, and aborts if it misbehaved.
bool Check(const std::string& input);

inline void Require(bool holds, const char* property) {
  if (holds) return;
  std::printf("violated: %s\n", property);
  std::fflush(stdout);
  std::abort();
}

}  // namespace warpline::fuzz

#endif  // WARPLINE_TESTS_FUZZ_FUZZ_H_
