// Finding the k-th largest of some keys by counting them in ever narrower bins.
#ifndef WARPLINE_KERNELS_SAMPLING_CUDA_HISTOGRAM_CUH_
#define WARPLINE_KERNELS_SAMPLING_CUDA_HISTOGRAM_CUH_

#include "kernels/sampling/cuda_cluster.cuh"
#include "kernels/sampling/draw.h"

namespace warpline::kernels::sampling {

inline constexpr int kBinBits = 10;
inline constexpr uint32_t kBins = 1 << kBinBits;
inline constexpr int kBinsEach = kBins / kThreads;

// In shared memory.
struct Histogram {
  alignas(16) uint32_t bins[kBins + 1];  // Zero between uses. The last takes what is out of range.
  RulerScratch<uint32_t> ruler;
};

__device__ inline void ClearBins(Histogram& histogram) {
  for (int i = 0; i < kBinsEach; ++i) histogram.bins[Thread() * kBinsEach + i] = 0;
}

// One search, among the keys of a block or, with kWholeCluster, of all blocks.
template <bool kWholeCluster>
class Narrower {
 public:
  __device__ Narrower(Histogram& histogram, Team& team, uint32_t k, uint32_t slack)
      : histogram_(histogram), team_(team), k_(k), slack_(slack) {}

  // Returns a cut that keeps from k to k + slack keys, or one whose value is below `bottom`.
  // `bottom` and `top` are Ordered values, and no key is above `top`. `for_each(count)` calls
  // `count` with each of this thread's keys.
  template <typename ForEach>
  __device__ Key Cut(uint32_t bottom, uint32_t top, uint32_t last_position, ForEach for_each) {
    uint32_t end = 0;
    const auto by_value = [&](Key key) { return top - static_cast<uint32_t>(key >> 32); };
    const Outcome outcome = Narrow(top - bottom, by_value, for_each, end);
    if (outcome == Outcome::kTooFew) return 0;
    const uint32_t value = top - end;
    if (outcome == Outcome::kFound) return Key{value} << 32;
    const auto by_position = [&](Key key) { return key >> 32 == value ? PositionOf(key) : ~0U; };
    Narrow(last_position, by_position, for_each, end);
    return Key{value} << 32 | ~end;
  }

 private:
  enum class Outcome { kFound, kTied, kTooFew };

  // Counts keys by their distance from the front, up to `limit`. Sets `end` to the last distance in
  // the k-th key's bin, and leaves in k_ that key's place in the bin.
  template <typename Distance, typename ForEach>
  __device__ Outcome Narrow(uint32_t limit, Distance distance, ForEach for_each, uint32_t& end) {
    uint32_t start = 0;
    for (int shift = 32 - __clz(limit);;) {
      shift = max(0, shift - kBinBits);
      for_each([&](Key key) {
        atomicAdd(&histogram_.bins[min((distance(key) - start) >> shift, kBins)], 1);
      });
      __syncthreads();
      const Hit<uint32_t> hit = kWholeCluster && Team::size() > 1 ? FindInCluster() : FindInBlock();
      start += static_cast<uint32_t>(hit.index) << shift;
      end = start + (1U << shift) - 1;
      k_ = hit.offset + 1;
      if (hit.amount == 0 || start > limit) return Outcome::kTooFew;
      if (hit.amount - k_ <= slack_) return Outcome::kFound;
      if (shift == 0) return Outcome::kTied;
    }
  }

  // The bin of the k-th key, or an empty one if there are fewer.
  __device__ Hit<uint32_t> FindInBlock() {
    std::array<uint32_t, kBinsEach> own;
    for (int i = 0; i < kBinsEach; ++i) own[i] = histogram_.bins[Thread() * kBinsEach + i];
    ClearBins(histogram_);
    Ruler<uint32_t, kBinsEach> bins;
    bins.Lay(histogram_.ruler, own);
    const Hit<uint32_t> hit = bins.Find(histogram_.ruler, k_ - 1);
    return k_ <= bins.length() ? hit : Hit<uint32_t>{};
  }

  // Block 0 takes everyone's counts, and tells them the answer.
  __device__ Hit<uint32_t> FindInCluster() {
    if (Team::rank() > 0) {
      auto* sums = Team::Theirs(histogram_.bins, 0);
      for (int bin = Thread(); bin < kBins; bin += kThreads) {
        const uint32_t count = histogram_.bins[bin];
        histogram_.bins[bin] = 0;
        if (count != 0) atomicAdd(sums + bin, count);
      }
    }
    Team::Sync();
    if (Team::rank() == 0) {
      const Hit<uint32_t> hit = FindInBlock();
      if (Thread() < Team::size()) {
        team_.Send(Thread(), team_.inbox(), hit.index);
        team_.Send(Thread(), team_.inbox() + 1, uint64_t{hit.amount} << 32 | hit.offset);
      }
    }
    const uint64_t* words = team_.Receive(2);
    return {static_cast<int>(words[0]), static_cast<uint32_t>(words[1]),
            static_cast<uint32_t>(words[1] >> 32)};
  }

  Histogram& histogram_;
  Team& team_;
  uint32_t k_;
  uint32_t slack_;
};

}  // namespace warpline::kernels::sampling

#endif  // WARPLINE_KERNELS_SAMPLING_CUDA_HISTOGRAM_CUH_
