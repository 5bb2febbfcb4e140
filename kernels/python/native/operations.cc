#include "kernels/python/native/operations.h"

#include <algorithm>

#include "kernels/gemm/arithmetic.h"
#include "kernels/screen/forecast.h"
#include "tensor/status_macros.h"

namespace warpline::library {
namespace {

using kernels::DivideUp;
using kernels::RoundUp;

// The most that a launch takes in scratch, or writes as a GEMM's result. The planner cannot check a
// cuBLASLt algorithm on a larger result.
constexpr int64_t kLaunchBytes = int64_t{192} << 20;
constexpr int64_t kMaxLaunchRows = 32768;

// Launches are of about equal size, and where possible of whole tiles of a GEMM.
int64_t RowsPerLaunch(int64_t rows, int64_t row_bytes) {
  constexpr int64_t kTileRows = 128;
  const int64_t most = std::clamp<int64_t>(kLaunchBytes / row_bytes, 1, kMaxLaunchRows);
  if (rows <= most || most < kTileRows) return std::min(rows, most);
  const int64_t launches = DivideUp(rows, most / kTileRows * kTileRows);
  return RoundUp(DivideUp(rows, launches), kTileRows);
}

const std::byte* RowOf(const Array& matrix, int64_t row) {
  return static_cast<const std::byte*>(matrix.data) +
         row * matrix.row_stride * ElementBytes(matrix.dtype);
}

int64_t SumsStride(const Head& head) { return RoundUp(head.weights.tokens, 64); }

// The GEMM of `count` rows of `a`, into f32 sums.
kernels::GemmArgs Sums(const Array& a, int64_t first, int64_t count, const Head& head, void* sums) {
  return {.operand = head.weights.dtype,
          .result = DType::kF32,
          .a = RowOf(a, first),
          .b = head.weights.weights,
          .c = sums,
          .m = count,
          .n = head.weights.tokens,
          .k = head.weights.width,
          .c_stride = SumsStride(head),
          .row_capacity = count};
}

// A call's scratch, which is one allocation.
class Scratch {
 public:
  Scratch(const RowsCall& call, Allocate allocate) {
    const kernels::RowsShape shape = call.shape();
    const ListOptions& lists = call.lists;
    const int64_t listed =
        lists.bias_values.columns + lists.prompt_tokens.columns + lists.output_tokens.columns;
    launch.vocabulary = shape.vocabulary;
    // On a GPU, token 0 always has an edit.
    launch.edit_places = listed == 0 ? 0 : std::min(listed + 1, shape.vocabulary);
    launch.mask_words = lists.restricts() ? shape.mask_words() : 0;
    launch.list_places = call.outputs.list.places;

    const auto for_each_array = [&](auto visit) {
      visit(launch.params, 1);
      visit(launch.edits, launch.edit_places);
      visit(launch.masks, launch.mask_words);
      visit(launch.results, 1);
      visit(launch.top, call.outputs.top.places);
      visit(launch.lists, launch.list_places);
      visit(reports, call.head ? 1 : 0);
      visit(sums, call.head ? SumsStride(*call.head) : 0);
    };
    int64_t row_bytes = 0;
    for_each_array([&](auto* array, int64_t each) { row_bytes += each * sizeof(*array); });
    rows = RowsPerLaunch(shape.rows, row_bytes);
    const auto bytes_of = [&](auto* array, int64_t each) {
      return RoundUp(rows * each * sizeof(*array), 256);
    };
    int64_t bytes = 0;
    for_each_array([&](auto* array, int64_t each) { bytes += bytes_of(array, each); });
    std::byte* next = allocate(bytes);
    for_each_array([&]<typename T>(T*& array, int64_t each) {
      array = reinterpret_cast<T*>(next);
      next += bytes_of(array, each);
    });
  }

  int64_t rows = 0;  // That it has room for.
  Launch launch;
  kernels::ScreenReport* reports = nullptr;
  float* sums = nullptr;
};

// Makes the rows of `args` from the launch's hidden states, and samples them.
absl::Status RunHead(const RowsCall& call, const Scratch& scratch, Device& device,
                     kernels::SampleArgs& args) {
  const Head& head = *call.head;
  const kernels::GemmArgs sums =
      Sums(call.input, scratch.launch.first, args.rows, head, scratch.sums);
  args.dtype = sums.result;
  args.input = sums.c;
  args.row_stride = sums.c_stride;
  args.head = head.transform;
  const auto rows = device.host_params();
  const bool screens = head.weights.screen != nullptr &&
                       (head.always_screen ? kernels::screen::LikelyToScreen(head.weights, rows)
                                           : device.ScreenPays(head.weights, rows));
  if (screens) return device.Screen({head.weights, sums.a, args, scratch.reports});
  WARPLINE_RETURN_IF_ERROR(device.Gemm(sums));
  return device.Sample(args);
}

absl::Status RunLaunch(const RowsCall& call, const Scratch& scratch, Device& device) {
  const Launch& launch = scratch.launch;
  WARPLINE_RETURN_IF_ERROR(device.Prepare(call, launch));
  kernels::SampleArgs args = {.kind = call.kind,
                              .dtype = call.input.dtype,
                              .input = RowOf(call.input, launch.first),
                              .rows = launch.rows,
                              .vocabulary = launch.vocabulary,
                              .row_stride = call.input.row_stride,
                              .params = launch.params,
                              .host_params = device.host_params().data(),
                              .edits = launch.edits,
                              .masks = launch.masks,
                              .results = launch.results,
                              .top = launch.top,
                              .top_stride = call.outputs.top.places,
                              .lists = launch.lists};
  WARPLINE_RETURN_IF_ERROR(call.head ? RunHead(call, scratch, device, args) : device.Sample(args));
  return device.Finish(call, launch);
}

}  // namespace

absl::Status RunRows(RowsCall& call, Device& device, Allocate allocate) {
  const HostOptions options(call);
  WARPLINE_RETURN_IF_ERROR(kernels::CheckOptions(options.get(), call.shape()).status());
  if (call.input.rows == 0) return absl::OkStatus();
  WARPLINE_ASSIGN_OR_RETURN(const bool served, device.TryShortcut(options, call));
  if (served) return absl::OkStatus();
  WARPLINE_RETURN_IF_ERROR(device.TakeOptions(options, call));
  Scratch scratch(call, allocate);
  for (Launch& launch = scratch.launch; launch.first < call.input.rows;
       launch.first += scratch.rows) {
    launch.rows = std::min(scratch.rows, call.input.rows - launch.first);
    WARPLINE_RETURN_IF_ERROR(RunLaunch(call, scratch, device));
  }
  return absl::OkStatus();
}

absl::Status RunGemm(const GemmCall& call, Device& device, Allocate allocate) {
  const int64_t columns = call.b.weights.tokens;
  if (call.a.rows == 0 || columns == 0) return absl::OkStatus();
  const bool plain = !call.b.transform.changes_sums();
  const int64_t result_bytes = columns * ElementBytes(call.result);
  const int64_t sums_bytes = plain ? 0 : SumsStride(call.b) * sizeof(float);
  const int64_t step = RowsPerLaunch(call.a.rows, std::max(result_bytes, sums_bytes));
  auto* const sums = plain ? nullptr : reinterpret_cast<float*>(allocate(step * sums_bytes));
  for (int64_t first = 0; first < call.a.rows; first += step) {
    kernels::GemmArgs args = Sums(call.a, first, std::min(step, call.a.rows - first), call.b, sums);
    std::byte* const c = static_cast<std::byte*>(call.c) + first * result_bytes;
    if (plain) {
      args.result = call.result;
      args.c = c;
      args.c_stride = columns;
    }
    WARPLINE_RETURN_IF_ERROR(device.Gemm(args));
    if (plain) continue;
    WARPLINE_RETURN_IF_ERROR(device.Logits({.head = call.b.transform,
                                            .sums = sums,
                                            .sums_stride = args.c_stride,
                                            .result = call.result,
                                            .logits = c,
                                            .logits_stride = columns,
                                            .rows = args.m,
                                            .columns = columns}));
  }
  return absl::OkStatus();
}

}  // namespace warpline::library
