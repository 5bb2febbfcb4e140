// Results as the commands print them: a line for each row, with tabs between the fields. Floats
// have nine digits, which is enough to read back the same f32.
#ifndef WARPLINE_CLIENT_CLI_LINES_H_
#define WARPLINE_CLIENT_CLI_LINES_H_

#include <cstdint>
#include <string>
#include <vector>

#include "warpline/types.h"

namespace warpline::cli {

struct Lines {
  std::string text;
  std::vector<BadRow> bad_rows;
};

// The most memory that one listed token takes, in a result and in its line.
inline constexpr int64_t kBytesPerEntry = 32;

Lines LinesOf(const SampleResult& result);
Lines LinesOf(const ScoreResult& result);
Lines LinesOf(const TopResult& result, int32_t n);

}  // namespace warpline::cli

#endif  // WARPLINE_CLIENT_CLI_LINES_H_
