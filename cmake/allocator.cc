// Linked into every program that gets mimalloc.
//
// By default mimalloc returns free pages to the system after 25 ms, so that a steady flow of large
// messages has about half of its pages faulted in and cleared anew. With a long delay alone, a busy
// thread never returns any, and the process creeps towards the sum of every thread's peak. So the
// delay is long, except for a moment now and then.

#include <mimalloc.h>

#include <chrono>

namespace {

#if MI_MALLOC_VERSION >= 210
constexpr mi_option_t kDelayOption = mi_option_purge_delay;
#else
constexpr mi_option_t kDelayOption = mi_option_decommit_delay;
#endif

constexpr std::chrono::seconds kPeriod(16);
constexpr std::chrono::milliseconds kMoment(100);

// mimalloc calls this on its slow path, on any thread.
void ChooseDelay(bool /*force*/, unsigned long long /*heartbeat*/, void* /*context*/) {
  const bool brief = std::chrono::steady_clock::now().time_since_epoch() % kPeriod < kMoment;
  const long milliseconds = brief ? 1 : 2000;
  if (mi_option_get(kDelayOption) != milliseconds) mi_option_set(kDelayOption, milliseconds);
}

[[gnu::constructor]] void KeepFreePagesLonger() { mi_register_deferred_free(ChooseDelay, nullptr); }

}  // namespace
