// Linked into every program that gets mimalloc.

#include <mimalloc.h>

namespace {

// By default mimalloc returns free pages to the system after 25 ms, so that a steady flow of large
// messages has about half of its pages faulted in and cleared anew.
[[gnu::constructor]] void KeepFreePagesLonger() {
#if MI_MALLOC_VERSION >= 210
  mi_option_set_default(mi_option_purge_delay, 2000);
#else
  mi_option_set_default(mi_option_decommit_delay, 2000);
#endif
}

}  // namespace
