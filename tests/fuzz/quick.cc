// Runs a fuzz target on seeded mutations, with any compiler.
#include <gtest/gtest.h>

#include <random>

#include "tests/fuzz/fuzz.h"

namespace warpline::fuzz {
namespace {

void Mutate(std::string& input, const std::string& other, std::mt19937& random) {
  constexpr char kTelling[] = "\x00\x01\x7f\x80\xff\x0b\x0c-0129,()[]{}\"'";
  const size_t at = random() % (input.size() + 1);
  const size_t length = 1 + random() % 12;
  switch (random() % 6) {
    case 0:
      input.replace(at, 1, 1, static_cast<char>(random()));
      break;
    case 1:
      input.replace(at, 1, 1, kTelling[random() % sizeof(kTelling)]);
      break;
    case 2:
      input.replace(at, length, length, kTelling[random() % sizeof(kTelling)]);
      break;
    case 3:
      input.erase(at, length);
      break;
    case 4:
      input.insert(at, other, random() % (other.size() + 1), length);
      break;
    default:
      input.resize(at);
  }
}

TEST(Fuzz, SeedsAreAccepted) {
  for (const std::string& seed : Seeds()) EXPECT_TRUE(Check(seed)) << testing::PrintToString(seed);
}

TEST(Fuzz, MutationsAreAcceptedOrRefusedSoundly) {
  constexpr int kRuns = 30'000;
  const std::vector<std::string> seeds = Seeds();
  std::mt19937 random(1);
  int accepted = 0;
  for (int run = 0; run < kRuns; ++run) {
    std::string input = seeds[random() % seeds.size()];
    do {
      Mutate(input, seeds[random() % seeds.size()], random);
    } while (random() % 2 == 0);
    accepted += Check(input) ? 1 : 0;
  }
  // Otherwise one side of the parser went untested.
  EXPECT_GT(accepted, kRuns / 50);
  EXPECT_LT(accepted, kRuns - kRuns / 50);
}

}  // namespace
}  // namespace warpline::fuzz
