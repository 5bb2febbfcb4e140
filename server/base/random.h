#ifndef WARPLINE_SERVER_BASE_RANDOM_H_
#define WARPLINE_SERVER_BASE_RANDOM_H_

#include <openssl/rand.h>

#include <cstdint>
#include <cstdlib>
#include <string>

#include "absl/strings/str_format.h"

namespace warpline::server {

// Unguessable, even for a caller who has seen many earlier values.
inline uint64_t RandomWord() {
  uint64_t word = 0;
  if (RAND_bytes(reinterpret_cast<unsigned char*>(&word), sizeof(word)) != 1) std::abort();
  return word;
}

inline std::string RandomId() { return absl::StrFormat("%016x%016x", RandomWord(), RandomWord()); }

}  // namespace warpline::server

#endif  // WARPLINE_SERVER_BASE_RANDOM_H_
