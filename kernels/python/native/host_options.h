#ifndef WARPLINE_KERNELS_PYTHON_NATIVE_HOST_OPTIONS_H_
#define WARPLINE_KERNELS_PYTHON_NATIVE_HOST_OPTIONS_H_

#include <cstdint>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "kernels/python/native/call.h"
#include "kernels/sampling/options.h"

namespace warpline::library {

// A call's options as the server would have them, for the same checks. The host cannot read an
// option that is on a GPU, so typical values stand in for it: as many as it has, or empty lists.
class HostOptions {
 public:
  explicit HostOptions(const RowsCall& call);
  HostOptions(const HostOptions&) = delete;

  // Views of this object.
  const kernels::SamplingOptions& get() const { return options_; }

 private:
  template <typename T>
  using Numbers = absl::InlinedVector<T, 2>;

  void ReadNumbers(const NumberOptions& numbers);
  void ReadAllowed(const ListOptions& lists);
  void ReadBias(const ListOptions& lists);
  kernels::SamplingOptions::Tokens ReadIds(const Array& ids, int64_t row);

  kernels::SamplingOptions options_;
  Numbers<int64_t> top_k_;
  Numbers<float> floats_[kFloatOptionCount];
  Numbers<uint64_t> row_seeds_;
  Numbers<uint64_t> step_;
  Numbers<int64_t> tokens_;
  std::vector<std::vector<int32_t>> ids_;
  std::vector<std::vector<float>> biases_;
};

}  // namespace warpline::library

#endif  // WARPLINE_KERNELS_PYTHON_NATIVE_HOST_OPTIONS_H_
