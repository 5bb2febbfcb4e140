// How the blocks that share a row cooperate. This file has every instruction that needs compute
// capability 9.0. Before that there are no clusters, so a team is always one block.
#ifndef WARPLINE_KERNELS_SAMPLING_CUDA_CLUSTER_CUH_
#define WARPLINE_KERNELS_SAMPLING_CUDA_CLUSTER_CUH_

#include <cstdint>

#include "kernels/sampling/cuda_block.cuh"

namespace warpline::kernels::sampling {

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900

inline constexpr bool kHasClusters = true;

// A kernel may start before the one ahead of it in the stream has ended. This waits for that one,
// and comes before any use of global memory.
__device__ inline void AwaitEarlierKernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// The blocks among which a row's tiles are dealt. Here they are a cluster.
struct Deal {
  __device__ static int64_t row() { return Share(blockIdx.x); }
  __device__ static int size() { return __clusterSizeInBlocks(); }
  __device__ static int rank() { return __clusterRelativeBlockRank(); }
  __device__ static int Share(int whole) { return whole >> (31 - __clz(size())); }
};

// The blocks of a cluster, which exchange 8-byte words in turns: each sends, then each receives.
// A word lands in the other block's shared memory and counts down a barrier there, which is
// several times quicker than a cluster-wide barrier with its memory fence.
//
// Turns alternate between two inboxes. Every block sends to every block in a turn, and passes a
// block barrier between reading an inbox and sending again. So no block gets two turns ahead.
class Team : public Deal {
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

  // Waits until every block can receive. Call it once, before the first Send.
  __device__ static void Meet() {
    if (size() > 1) __cluster_barrier_wait();
  }

  // A full barrier, after which blocks may use one another's shared memory through Theirs.
  __device__ static void Sync() {
    __cluster_barrier_arrive();
    __cluster_barrier_wait();
  }

  // What is `*own` in block `rank`. For any one thread.
  template <typename T>
  __device__ static T* Theirs(T* own, int rank) {
    return static_cast<T*>(__cluster_map_shared_rank(own, rank));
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

#else

inline constexpr bool kHasClusters = false;

__device__ inline void AwaitEarlierKernel() {}

// Here they are the scouts of a relay, or one block.
struct Deal {
  __device__ static int64_t row() { return blockIdx.x; }
  __device__ static int size() { return gridDim.y; }
  __device__ static int rank() { return blockIdx.y; }
  __device__ static int Share(int whole) { return whole >> (31 - __clz(size())); }
};

// As above, for one block. A scout keeps what it sends.
class Team {
 public:
  __device__ Team(uint64_t* /*barriers*/, uint64_t* inboxes, int inbox_words)
      : inboxes_(inboxes), inbox_words_(inbox_words) {}

  __device__ static int size() { return 1; }
  __device__ static int rank() { return 0; }
  __device__ static int Share(int whole) { return whole; }
  __device__ static void Meet() {}
  __device__ static void Sync() { __syncthreads(); }

  template <typename T>
  __device__ static T* Theirs(T* own, int /*rank*/) {
    return own;
  }

  __device__ uint64_t* inbox() const { return inboxes_ + turn_ % 2 * inbox_words_; }
  __device__ void Send(int /*to*/, uint64_t* place, uint64_t word) const { *place = word; }

  __device__ const uint64_t* Receive(int /*words*/) {
    __syncthreads();
    return inboxes_ + turn_++ % 2 * inbox_words_;
  }

 private:
  uint64_t* inboxes_;
  int inbox_words_;
  uint32_t turn_ = 0;
};

#endif

}  // namespace warpline::kernels::sampling

#endif  // WARPLINE_KERNELS_SAMPLING_CUDA_CLUSTER_CUH_
