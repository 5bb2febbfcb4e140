#ifndef WARPLINE_CLIENT_CLI_TOKEN_TEXT_H_
#define WARPLINE_CLIENT_CLI_TOKEN_TEXT_H_

#include <cstdint>
#include <istream>
#include <vector>

#include "absl/status/statusor.h"

namespace warpline::cli {

// Reads exactly `rows` token ids from text, in the forms that programs and people write them: one a
// line, or separated by spaces, commas or semicolons, with or without brackets and quotes. An id
// may be written as a whole float, as numpy.savetxt does. Comments after '#' and a heading without
// digits are skipped. Every negative id becomes -1. Errors name the line, and not the file.
absl::StatusOr<std::vector<int32_t>> ParseTokenText(std::istream& text, int64_t rows);

}  // namespace warpline::cli

#endif  // WARPLINE_CLIENT_CLI_TOKEN_TEXT_H_
