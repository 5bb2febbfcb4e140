#!/usr/bin/env bash
# Usage: tests/gpu/run.sh [kernels] [sanitizer] [server] [library] [soak]
#
# The tests that matter on a GPU, from a checkout or a bundle; with no argument, all but the soak.
# They fail if no GPU answers. `server` and `soak` need Python with tests/requirements.txt, and
# `library` with tests/requirements-library.txt.
set -euo pipefail
cd "$(dirname "$0")/../.."
export WARPLINE_REQUIRE_GPU=1

kernels() {
  build/bin/gemm_test --gtest_brief=1
  build/bin/head_test --gtest_brief=1
  build/bin/sampling_test --gtest_brief=1
  build/bin/screen_test --gtest_brief=1
}

sanitizer() {
  for tool in memcheck racecheck; do
    check=(compute-sanitizer --tool "$tool" --error-exitcode 1)
    "${check[@]}" build/bin/gemm_test --gtest_brief=1 --gtest_filter='*EveryTilingGives*:*EdgesOfTiles/CudaOwn*:*Empty*/CudaOwn*'
    "${check[@]}" build/bin/head_test --gtest_brief=1 --gtest_filter='*Writes*/Cuda'
    "${check[@]}" build/bin/sampling_test --gtest_brief=1 --gtest_filter='*EveryPath*'
    "${check[@]}" build/bin/screen_test --gtest_brief=1 --gtest_filter='*EveryBatchSize*/Cuda:*FallsBack*/Cuda'
  done
}

server() {
  python3 -m pytest -q tests/e2e/test_{api*,draw_spec,faults,heads,names,overload,real_rows}.py \
    tests/e2e/test_{rounding,run_stream,score,screen,store,top}.py
}

library() {
  python3 -m pytest -q -k cuda tests/library
  # Without PyTorch's cache, each tensor is an allocation of its own, whose edges can be checked.
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 WARPLINE_CUBLAS=0 compute-sanitizer --error-exitcode 1 \
    python3 -m pytest -q -k cuda tests/library/test_memory.py
}

soak() { python3 -m pytest -q -s tests/e2e/test_soak.py; }

(($#)) || set -- kernels sanitizer server library
for part; do "$part"; done
