// The rows of a call that go through the sampler together, and the steps around the sampler that
// are the same on both back ends.
#ifndef WARPLINE_KERNELS_PYTHON_NATIVE_LAUNCH_H_
#define WARPLINE_KERNELS_PYTHON_NATIVE_LAUNCH_H_

#include <cmath>
#include <cstdint>

#include "kernels/python/native/call.h"
#include "kernels/sampling/args.h"
#include "kernels/shared.h"

namespace warpline::library {

// The pointers are to scratch, where each row has a share of a fixed size. `i` counts rows from the
// launch's first.
struct Launch {
  WARPLINE_SHARED void SetOffsets(int32_t i, kernels::RowParams& row) const {
    row.first_edit = i * edit_places;
    row.first_mask_word = mask_words > 0 ? i * mask_words : -1;
    row.first_listed = i * list_places;
  }

  int64_t first = 0;  // Among the call's rows.
  int32_t rows = 0;
  int32_t vocabulary = 0;
  int32_t edit_places = 0;  // These three are for one row, and 0 if no row needs any.
  int32_t mask_words = 0;
  int32_t list_places = 0;
  kernels::RowParams* params = nullptr;
  kernels::TokenEdit* edits = nullptr;
  uint32_t* masks = nullptr;
  kernels::RowResult* results = nullptr;
  kernels::TokenLogprob* top = nullptr;
  kernels::TokenLogprob* lists = nullptr;
};

// A word of a row's mask, as the sampler takes it.
WARPLINE_SHARED uint32_t MaskWord(const Array& mask, int64_t row, int32_t word) {
  if (mask.dtype == DType::kI32) return mask.At<uint32_t>(row, word);
  if (mask.dtype == DType::kI64) return mask.At<uint64_t>(row, word / 2) >> word % 2 * 32;
  uint32_t bits = 0;
  for (int bit = 0; bit < 32; ++bit) {
    const int64_t token = 32 * word + bit;
    if (token < mask.columns && mask.At<uint8_t>(row, token) != 0) bits |= uint32_t{1} << bit;
  }
  return bits;
}

// Writes the outputs of one row. `lanes` callers share its lists, and lane 0 writes its numbers.
// `bad_option` is whether its status was kBadOption.
WARPLINE_SHARED void FinishRow(const Launch& launch, const Array& scored, const RowOutputs& out,
                               int32_t i, bool bad_option, int lane, int lanes) {
  const int64_t row = launch.first + i;
  const kernels::RowResult& result = launch.results[i];
  const bool good = !bad_option && result.status == kernels::RowStatus::kOk;
  const auto write = [&](const kernels::TokenLogprob* from, const ListOutputs& to) {
    for (int place = lane; place < to.places; place += lanes) {
      const kernels::TokenLogprob* entry = from + i * to.places + place;
      to.ids[row * to.places + place] = good ? entry->token : -1;
      to.values[row * to.places + place] = good ? entry->logprob : -INFINITY;
    }
  };
  write(launch.top, out.top);
  write(launch.lists, out.list);
  if (lane != 0) return;
  if (!bad_option) out.status[row] = static_cast<int32_t>(result.status);
  if (out.tokens != nullptr) out.tokens[row] = good ? result.token : -1;
  if (out.kept_counts != nullptr) out.kept_counts[row] = good ? result.kept_count : 0;
  if (out.logprobs == nullptr) return;
  const bool padding = scored.given() && scored.Integer(row) < 0;
  out.logprobs[row] = !good ? NAN : padding ? 0 : result.logprob;
  out.entropy[row] = good ? result.entropy : NAN;
}

}  // namespace warpline::library

#endif  // WARPLINE_KERNELS_PYTHON_NATIVE_LAUNCH_H_
