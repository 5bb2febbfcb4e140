find_package(hwy REQUIRED)

warpline_library(sampling_reference SOURCES batch.cc random_rows.cc reference.cc
  PUBLIC warpline_sampling_cpu $<TARGET_NAME_IF_EXISTS:warpline_sampling_cuda>)
warpline_test(sampling_test
  SOURCES cases_test.cc plan_test.cc property_test.cc report_test.cc scale_test.cc
          $<$<BOOL:${WARPLINE_CUDA}>:gpu_test.cc>
  LINK warpline_sampling_plan warpline_sampling_reference hwy::hwy
       $<TARGET_NAME_IF_EXISTS:warpline_gemm_cuda>)
