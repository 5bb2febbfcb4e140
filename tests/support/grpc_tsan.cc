// Linked into the server when it is built with ThreadSanitizer for the tests.
//
// The packaged gRPC is not instrumented, so the sanitizer cannot see that starting an operation
// happens before its completion. These stand in front of gRPC's own functions and tell it just
// that, one tag at a time. Any other order between threads has to come from the server's own code.

#include <dlfcn.h>
#include <grpc/grpc.h>

#include <memory>
#include <utility>

// From <sanitizer/tsan_interface.h>, which clang-tidy's package lacks.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" void __tsan_acquire(void* address);
extern "C" void __tsan_release(void* address);
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace {

template <typename Function>
Function* Real(Function& /*ours*/, const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

grpc_event Completed(grpc_event event) {
  if (event.type == GRPC_OP_COMPLETE) __tsan_acquire(event.tag);
  return event;
}

}  // namespace

grpc_call_error grpc_call_start_batch(grpc_call* call, const grpc_op* ops, size_t count, void* tag,
                                      void* reserved) {
  static auto* const real = Real(grpc_call_start_batch, __func__);
  __tsan_release(tag);
  return real(call, ops, count, tag, reserved);
}

grpc_call_error grpc_server_request_call(grpc_server* server, grpc_call** call,
                                         grpc_call_details* details, grpc_metadata_array* metadata,
                                         grpc_completion_queue* call_queue,
                                         grpc_completion_queue* queue, void* tag) {
  static auto* const real = Real(grpc_server_request_call, __func__);
  __tsan_release(tag);
  return real(server, call, details, metadata, call_queue, queue, tag);
}

// How an alarm starts. gRPC has no header for it.
bool grpc_cq_begin_op(grpc_completion_queue* queue, void* tag) {
  static auto* const real =
      Real(grpc_cq_begin_op, "_Z16grpc_cq_begin_opP21grpc_completion_queuePv");
  __tsan_release(tag);
  return real(queue, tag);
}

grpc_event grpc_completion_queue_next(grpc_completion_queue* queue, gpr_timespec deadline,
                                      void* reserved) {
  static auto* const real = Real(grpc_completion_queue_next, __func__);
  return Completed(real(queue, deadline, reserved));
}

// gRPC frees a slice of ours on any of its threads.
grpc_slice grpc_slice_new_with_user_data(void* bytes, size_t size, void (*destroy)(void*),
                                         void* user_data) {
  using Release = std::pair<void (*)(void*), void*>;
  static auto* const real = Real(grpc_slice_new_with_user_data, __func__);
  auto* release = new Release(destroy, user_data);
  __tsan_release(release);
  const auto run = [](void* pointer) {
    __tsan_acquire(pointer);
    const std::unique_ptr<Release> owned(static_cast<Release*>(pointer));
    owned->first(owned->second);
  };
  return real(bytes, size, run, release);
}
