// How the threads that share a row cooperate: sums over a warp or a block, and messages between the
// blocks of a cluster. Unless it says otherwise, a function is called by every thread of its scope.
#ifndef WARPLINE_KERNELS_SAMPLING_CUDA_TEAM_CUH_
#define WARPLINE_KERNELS_SAMPLING_CUDA_TEAM_CUH_

#include <array>
#include <cstdint>

namespace warpline::kernels::sampling {

inline constexpr int kThreads = 256;
inline constexpr int kWarps = kThreads / 32;
inline constexpr uint32_t kAllLanes = 0xffffffff;

__device__ inline int Thread() { return threadIdx.x; }
__device__ inline int Lane() { return threadIdx.x % 32; }
__device__ inline int Warp() { return threadIdx.x / 32; }

__device__ inline uint32_t WarpSum(uint32_t value) { return __reduce_add_sync(kAllLanes, value); }

// The instruction adds 32 bits, so the value goes in three parts that leave room for the carries.
__device__ inline uint64_t WarpSum(uint64_t value) {
  const auto part = [&](int shift) {
    return uint64_t{WarpSum(static_cast<uint32_t>(value >> shift) & 0xffffff)} << shift;
  };
  return part(0) + part(24) + part(48);
}

// The sum over each 2^`bits` neighbouring lanes, which are at most 8.
__device__ inline uint32_t SumOverNeighbours(uint32_t value, int bits) {
#pragma unroll
  for (int step = 0; step < 3; ++step) {
    const uint32_t theirs = __shfl_xor_sync(kAllLanes, value, 1 << step);
    if (step < bits) value += theirs;
  }
  return value;
}

// The sum over the lanes before this one.
template <typename T>
__device__ T WarpPrefix(T value) {
  T sum = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T other = __shfl_up_sync(kAllLanes, sum, distance);
    if (Lane() >= distance) sum += other;
  }
  return sum - value;
}

// `at(index)` for an index below kCount, a power of two. Registers cannot be indexed, so this
// chooses among all of them, a bit at a time. For any one thread.
template <int kCount, int kFirst = 0, typename At>
__device__ auto Choose(uint32_t index, At at) {
  if constexpr (kCount == 1) {
    return at(kFirst);
  } else {
    const auto low = Choose<kCount / 2, kFirst>(index, at);
    const auto high = Choose<kCount / 2, kFirst + kCount / 2>(index, at);
    return (index & kCount / 2) != 0 ? high : low;
  }
}

// Takes a slot of a list for each set bit of `bits`, and calls `write(slot, bit)`. `size` is in
// shared memory. For any one thread.
template <typename Write>
__device__ void Append(uint32_t bits, int& size, Write write) {
  if (bits == 0) return;
  // threadIdx.y is 0. If the compiler saw one address, it would first add across the warp, which
  // takes longer than the few lanes that come here do.
  for (int slot = atomicAdd(&size + threadIdx.y, __popc(bits)); bits != 0; ++slot) {
    const int bit = 31 - __clz(bits);
    bits ^= 1U << bit;
    write(slot, bit);
  }
}

// Where a point falls among amounts laid end to end.
template <typename T>
struct Hit {
  int index;
  T offset;  // Of the point within that amount.
  T amount;
};

template <typename T>
struct RulerScratch {
  T warp_sums[kWarps];
  Hit<T> hit;
};

// A block's amounts laid end to end, kEach to a thread. Making one and each Find cost a barrier,
// and a barrier must separate two that are made on the same scratch.
template <typename T, int kEach>
class Ruler {
 public:
  __device__ void Lay(RulerScratch<T>& scratch, const std::array<T, kEach>& amounts) {
    amounts_ = amounts;
    const T warp_sum = WarpSum(OwnSum());
    if (Lane() == 0) scratch.warp_sums[Warp()] = warp_sum;
    __syncthreads();
    const T theirs = Lane() < kWarps ? scratch.warp_sums[Lane()] : 0;
    length_ = WarpSum(theirs);
    warp_start_ = WarpSum(Lane() < Warp() ? theirs : 0);
    warp_length_ = warp_sum;
  }

  __device__ T length() const { return length_; }

  // `point` is below length().
  __device__ Hit<T> Find(RulerScratch<T>& scratch, T point) const {
    // Offsets wrap around when the point lies before the start, and so fail the tests.
    T offset = point - warp_start_;
    if (offset < warp_length_) {
      offset -= WarpPrefix(OwnSum());
      Hit<T> hit = {};
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        if (offset < amounts_[i]) hit = {Thread() * kEach + i, offset, amounts_[i]};
        offset -= amounts_[i];
      }
      if (hit.amount != 0) scratch.hit = hit;
    }
    __syncthreads();
    return scratch.hit;
  }

 private:
  __device__ T OwnSum() const {
    T sum = 0;
    for (const T amount : amounts_) sum += amount;
    return sum;
  }

  std::array<T, kEach> amounts_;
  T warp_start_;
  T warp_length_;
  T length_;
};

// The blocks of a cluster, which exchange 8-byte words in turns: each sends, then each receives.
// A word lands in the other block's shared memory and counts down a barrier there, which is
// several times quicker than a cluster-wide barrier with its memory fence.
//
// Turns alternate between two inboxes. Every block sends to every block in a turn, and passes a
// block barrier between reading an inbox and sending again. So no block gets two turns ahead.
class Team {
 public:
  // `barriers` holds two words and `inboxes` twice `inbox_words`, both in shared memory.
  __device__ Team(uint64_t* barriers, uint64_t* inboxes, int inbox_words)
      : barriers_(Address(barriers)), inboxes_(inboxes), inbox_words_(inbox_words) {
    if (size() == 1) return;
    if (Thread() == 0) {
      asm volatile(
          "mbarrier.init.shared::cta.b64 [%0], 1;"
          "mbarrier.init.shared::cta.b64 [%0 + 8], 1;"
          "fence.mbarrier_init.release.cluster;" ::"r"(barriers_)
          : "memory");
    }
    __cluster_barrier_arrive_relaxed();
  }

  __device__ static int size() { return __clusterSizeInBlocks(); }
  __device__ static int rank() { return __clusterRelativeBlockRank(); }
  __device__ static int Share(int whole) { return whole >> (31 - __clz(size())); }

  // Waits until every block can receive. Call it once, before the first Send.
  __device__ static void Meet() {
    if (size() > 1) __cluster_barrier_wait();
  }

  // A full barrier, after which blocks may read one another's shared memory.
  __device__ static void Sync() {
    __cluster_barrier_arrive();
    __cluster_barrier_wait();
  }

  __device__ uint64_t* inbox() const { return inboxes_ + turn_ % 2 * inbox_words_; }

  // Writes `word` to what is `*place` in block `to`. For any one thread.
  __device__ void Send(int to, uint64_t* place, uint64_t word) const {
    if (size() == 1) {
      *place = word;
      return;
    }
    asm volatile(
        "{ .reg .b32 place, barrier;"
        "mapa.shared::cluster.u32 place, %0, %2;"
        "mapa.shared::cluster.u32 barrier, %1, %2;"
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [place], %3, [barrier]; }" ::"r"(
            Address(place)),
        "r"(barrier()), "r"(to), "l"(word)
        : "memory");
  }

  // Waits for all the `words` sent to this block in this turn, and returns the turn's inbox.
  __device__ const uint64_t* Receive(int words) {
    if (size() == 1) {
      __syncthreads();
    } else {
      if (Thread() == 0) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier()),
                     "r"(8 * words)
                     : "memory");
      }
      for (uint32_t done = 0; done == 0;) {
        asm volatile(
            "{ .reg .pred done;"
            "mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2;"
            "selp.u32 %0, 1, 0, done; }"
            : "=r"(done)
            : "r"(barrier()), "r"(turn_ / 2 % 2)
            : "memory");
      }
    }
    const uint64_t* full = inbox();
    ++turn_;
    return full;
  }

 private:
  __device__ static uint32_t Address(void* shared) { return __cvta_generic_to_shared(shared); }
  __device__ uint32_t barrier() const { return barriers_ + turn_ % 2 * 8; }

  uint32_t barriers_;
  uint64_t* inboxes_;
  int inbox_words_;
  uint32_t turn_ = 0;
};

}  // namespace warpline::kernels::sampling

#endif  // WARPLINE_KERNELS_SAMPLING_CUDA_TEAM_CUH_
