// Language models' own heads and hidden states. WARPLINE_REAL_HEADS names files from
// tests/bench/screen/real_head.py, separated by commas.
#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <map>
#include <string>

#include "absl/strings/str_split.h"
#include "tensor/file/tensor_file.h"
#include "tests/kernels/screen/rig.h"

namespace warpline::kernels::screen {
namespace {

constexpr int kBatch = 16;
constexpr int kSteps = 5;

Matrix Read(const TensorFile& file, int64_t first, int64_t rows) {
  Matrix matrix(rows, file.columns());
  EXPECT_TRUE(file.ReadRows(first, rows, DType::kF32, matrix.values.data()).ok());
  return matrix;
}

using RealHeads = OnEachBackend;

TEST_P(RealHeads, EveryDrawIsTheDensePaths) {
  const char* paths = std::getenv("WARPLINE_REAL_HEADS");
  if (paths == nullptr) GTEST_SKIP() << "needs WARPLINE_REAL_HEADS";
  const std::pair<const char*, RowParams> settings[] = {
      {"greedy", {.temperature = 0}},
      {"k = 20, T = 0.7", {.top_k = 20, .temperature = 0.7F}},
      {"k = 50, p = 0.9", {.top_k = 50, .top_p = 0.9F}},
      {"min-p 0.05", {.min_p = 0.05F}},
      {"k = 50, processed", {.top_k = 50, .top_logprobs = 20, .mode = LogprobsMode::kProcessed}}};
  for (const absl::string_view path : absl::StrSplit(paths, ',')) {
    const auto head = TensorFile::Open(std::string(path) + ":head").value();
    const auto hidden = TensorFile::Open(std::string(path) + ":hidden").value();
    Rig rig(GetParam(), DType::kBF16, Read(*head, 0, head->rows()));
    for (const auto& [name, options] : settings) {
      // Batches take turns at each number of bits.
      std::map<int, int64_t> rows;
      std::map<int, int64_t> candidates;
      std::map<int, int64_t> fell_back;
      for (int64_t first = 0; first < hidden->rows(); first += kBatch) {
        Launch launch(Read(*hidden, first, kBatch), options);
        for (RowParams& row : launch.params) row.seed = first;
        launch.steps = kSteps;
        launch.bits = kEachBits[first / kBatch % kBitChoices];
        rows[launch.bits] += kBatch;
        for (const ScreenReport& report : rig.ExpectSame(launch).reports) {
          candidates[launch.bits] += report.candidates;
          fell_back[launch.bits] += report.fell_back;
        }
      }
      std::cout << path << ", " << name << ": " << hidden->rows() * kSteps << " draws\n";
      for (const auto& [bits, count] : rows) {
        std::cout << "  " << bits << " bits: " << candidates[bits] / count << " candidates a row; "
                  << fell_back[bits] << " of " << count << " rows fell back\n";
      }
      EXPECT_LE(fell_back[kCodeBits], rows[kCodeBits] / 50);
    }
  }
}

WARPLINE_ON_EACH_BACKEND(RealHeads);

}  // namespace
}  // namespace warpline::kernels::screen
