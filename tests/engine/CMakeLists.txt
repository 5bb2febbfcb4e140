warpline_test(engine_test SOURCES batch_queue_test.cc engine_test.cc memory_test.cc
  LINK warpline_store)
warpline_test(backend_test SOURCES gpu_presence_test.cc LINK warpline_backend)
