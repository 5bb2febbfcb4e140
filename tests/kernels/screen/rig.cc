#include "tests/kernels/screen/rig.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "kernels/screen/forecast.h"
#include "tensor/half.h"
#include "tests/kernels/screen/device.h"

namespace warpline::kernels::screen {
namespace {

constexpr float kUnwritten = -77;

// All that the sampler writes for a row.
struct Answer {
  RowResult result;
  std::vector<TokenLogprob> places;

  bool SameBits(const Answer& other) const {
    return std::ranges::equal(std::as_bytes(std::span(&result, 1)),
                              std::as_bytes(std::span(&other.result, 1))) &&
           std::ranges::equal(std::as_bytes(std::span(places)),
                              std::as_bytes(std::span(other.places)));
  }
};

std::vector<uint16_t> Round(DType dtype, const Matrix& matrix) {
  std::vector<uint16_t> bits(matrix.values.size());
  std::ranges::transform(matrix.values, bits.begin(),
                         [&](float value) { return FloatToHalf(dtype, value); });
  return bits;
}

// Has `run` sample at a step. `args` has its inputs.
std::vector<Answer> Answers(Device& device, SampleArgs args, std::vector<RowParams> params,
                            int step, const std::function<void(const SampleArgs&)>& run) {
  // A row's top log-probabilities and its list are neighbours.
  int places = kMaxTopLogprobs;
  for (const RowParams& row : params) places = std::max(places, kMaxTopLogprobs + row.list_size);
  for (int row = 0; row < args.rows; ++row) {
    params[row].step += step;
    params[row].first_listed = row * places + kMaxTopLogprobs;
  }
  const auto on_device = device.Upload(params);
  const auto results = device.Upload(std::vector<RowResult>(args.rows, {-2, RowStatus::kNegative}));
  const auto lists = device.Upload(std::vector<TokenLogprob>(args.rows * places));
  args.params = on_device.get();
  args.host_params = params.data();
  args.results = results.get();
  args.top = args.lists = lists.get();
  args.top_stride = places;
  run(args);

  const std::vector<TokenLogprob> all_places = device.Download(lists.get(), args.rows * places);
  std::vector<Answer> answers;
  for (const RowResult& result : device.Download(results.get(), args.rows)) {
    const auto first = all_places.begin() + std::ssize(answers) * places;
    answers.push_back({result, {first, first + places}});
  }
  return answers;
}

}  // namespace

Launch::Launch(Matrix hidden, const RowParams& options)
    : hidden(std::move(hidden)), params(this->hidden.rows, options) {
  for (size_t row = 0; row < params.size(); ++row) params[row].row_key = row;
}

void Launch::Edit(int row, const std::vector<TokenEdit>& row_edits) {
  params[row].first_edit = std::ssize(edits);
  params[row].edit_count = std::ssize(row_edits);
  edits.insert(edits.end(), row_edits.begin(), row_edits.end());
}

void Launch::Allow(int row, int vocabulary, const std::vector<int>& tokens) {
  const int first = params[row].first_mask_word = std::ssize(masks);
  masks.resize(first + DivideUp(vocabulary, 32));
  for (const int token : tokens) masks[first + token / 32] |= 1U << token % 32;
}

bool Comparison::fell_back() const {
  return std::ranges::any_of(reports, &ScreenReport::fell_back);
}

int Comparison::most_candidates() const {
  return std::ranges::max(reports, {}, &ScreenReport::candidates).candidates;
}

Rig::Rig(Backend backend, DType dtype, const Matrix& weights, int part_tokens)
    : backend_(backend),
      device_(backend == Backend::kCpu ? Device::Cpu() : Device::Cuda()),
      weights_(std::reinterpret_pointer_cast<std::byte>(device_->Upload(Round(dtype, weights)))),
      screen_(device_->Upload(
          std::vector<std::byte>(ScreenBytes(weights.rows, weights.width), std::byte{0xff}))),
      head_{dtype, weights_.get(), weights.rows, weights.width, screen_.get()} {
  const int parts = DivideUp(weights.rows, part_tokens);
  for (int i = 0; i < parts; ++i) {
    const int first = (parts - i) % parts * part_tokens;
    device_->Run(BuildScreenArgs{head_, first, std::min(first + part_tokens, weights.rows)});
  }
}

Rig::~Rig() = default;

Comparison Rig::Compare(const Launch& launch) {
  const int rows = launch.hidden.rows;
  const int64_t written = RoundUp(head_.tokens, 4);
  const int64_t stride = written + 4;
  const auto hidden = device_->Upload(Round(head_.dtype, launch.hidden));
  const auto edits = device_->Upload(launch.edits);
  const auto masks = device_->Upload(launch.masks);
  const auto bias = device_->Upload(launch.bias);
  const auto reports = device_->Upload(std::vector<ScreenReport>(rows, {-1, -1}));
  const auto screened_sums = device_->Upload(std::vector<float>(rows * stride, kUnwritten));
  const auto dense_sums = device_->Upload(std::vector<float>(rows * stride, kUnwritten));
  ScreenArgs screened = {.head = head_,
                         .hidden = hidden.get(),
                         .sample = {.kind = InputKind::kLogits,
                                    .input = screened_sums.get(),
                                    .rows = rows,
                                    .vocabulary = static_cast<int32_t>(head_.tokens),
                                    .row_stride = stride,
                                    .edits = edits.get(),
                                    .masks = masks.get(),
                                    .head = {bias.get(), launch.scale, launch.cap}},
                         .reports = reports.get(),
                         .bits = launch.bits};
  ScreenArgs dense = screened;
  dense.sample.input = dense_sums.get();
  device_->Run(dense.dense());

  Comparison comparison;
  const auto sample = [&](const SampleArgs& args) { device_->Run(args); };
  const auto screen = [&](const SampleArgs& args) {
    screened.sample = args;
    device_->Run(screened);
  };
  for (int step = 0; step < launch.steps; ++step) {
    // A CPU's screen always ends with the sampler, so repeating only that saves time.
    const bool repeats = backend_ == Backend::kCpu && step > 0;
    const std::vector<Answer> ours =
        repeats ? Answers(*device_, screened.sample, launch.params, step, sample)
                : Answers(*device_, screened.sample, launch.params, step, screen);
    const std::vector<Answer> theirs = Answers(*device_, dense.sample, launch.params, step, sample);
    comparison.results.clear();
    for (int row = 0; row < rows; ++row) {
      if (!ours[row].SameBits(theirs[row])) ++comparison.wrong_answers;
      comparison.results.push_back(ours[row].result);
    }
  }

  comparison.reports = device_->Download(reports.get(), rows);
  const std::vector<float> got = device_->Download(screened_sums.get(), rows * stride);
  const std::vector<float> wanted = device_->Download(dense_sums.get(), rows * stride);
  // Otherwise the screen leaves each token's bound, or its sum.
  const bool short_bounds = backend_ == Backend::kCuda && WantsShortBounds(head_, launch.params);
  for (int row = 0; row < rows; ++row) {
    EXPECT_GE(comparison.reports[row].candidates, 0);
    for (int64_t i = row * stride; i < row * stride + head_.tokens && !short_bounds; ++i) {
      const bool same = std::bit_cast<uint32_t>(got[i]) == std::bit_cast<uint32_t>(wanted[i]);
      if (!same && !(got[i] > wanted[i] && std::isfinite(got[i]))) ++comparison.broken_bounds;
    }
    EXPECT_EQ(got[row * stride + written], kUnwritten);
  }
  return comparison;
}

Comparison Rig::ExpectSame(const Launch& launch) {
  Comparison comparison = Compare(launch);
  EXPECT_EQ(comparison.wrong_answers, 0);
  EXPECT_EQ(comparison.broken_bounds, 0);
  return comparison;
}

std::vector<std::byte> Rig::ScreenContents() {
  return device_->Download(screen_.get(), head_.format().bytes());
}

void Rig::ChangeNorms(const std::function<void(TokenNorms&)>& change) {
  for (const int bits : kEachBits) {
    TokenNorms* on_device = head_.format().norms(head_.screen, bits);
    std::vector<TokenNorms> norms = device_->Download(on_device, head_.tokens);
    std::ranges::for_each(norms, change);
    device_->Copy(on_device, norms.data(), head_.tokens * sizeof(TokenNorms));
  }
}

}  // namespace warpline::kernels::screen
