#!/usr/bin/env bash
# Usage: tests/gpu/run.sh [kernels] [sanitizer] [smaller] [smaller-sanitizer] [server] [library] [soak]
#
# The tests that matter on a GPU, from a checkout or a bundle; with no argument, all but the soak.
# They fail if no GPU answers. `server` and `soak` need Python with tests/requirements.txt, and
# `library` with tests/requirements-library.txt.
#
# The two `smaller` parts repeat the first two with the limits of smaller cards. They need a Hopper
# GPU, and the programs that `./dev bundle` builds in build-80/.
#
# WARPLINE_JOBS says how many kernel tests run side by side. The default is 1.
set -euo pipefail
cd "$(dirname "$0")/../.."
export WARPLINE_REQUIRE_GPU=1

# These two print commands for run_all. Their arguments are a build folder, and what comes before
# each command.
list_kernels() {
  for kernel in gemm head sampling screen; do echo "${*:2} $1/bin/${kernel}_test --gtest_brief=1"; done
}

list_sanitizer() {
  for tool in memcheck racecheck; do
    local check="${*:2} compute-sanitizer --tool $tool --error-exitcode 1 $1/bin"
    echo "$check/gemm_test --gtest_brief=1 --gtest_filter='*EveryTilingGives*:*EdgesOfTiles/CudaOwn*:*Empty*/CudaOwn*'"
    [[ $tool == racecheck ]] || echo "$check/gemm_test --gtest_brief=1 --gtest_filter='*EveryTilingCarries*'"
    echo "$check/head_test --gtest_brief=1 --gtest_filter='*Writes*/Cuda'"
    echo "$check/sampling_test --gtest_brief=1 --gtest_filter='*EveryPath*'"
    echo "$check/screen_test --gtest_brief=1 --gtest_filter='*EveryBatchSize*/Cuda:*FallsBack*/Cuda:*.Draws*/Cuda'"
  done
}

# Runs each line of its input, and prints the line and its output together.
run_all() {
  # shellcheck disable=SC2016
  xargs -d '\n' -n 1 -P "${WARPLINE_JOBS:-1}" bash -c \
    'output=$(eval "$0" 2>&1); code=$?; printf "+ %s\n%s\n" "$0" "$output"; exit $((code != 0))'
}

# on_smaller_cards LIST
on_smaller_cards() {
  if [[ $(nvidia-smi --query-gpu=compute_cap --format=csv,noheader) != 9.0* ]]; then
    echo "Skipped: only a Hopper GPU can stand in for smaller cards"
    return
  fi
  local pretend="LD_PRELOAD=build/bin/libsmaller_gpu.so WARPLINE_PRETEND_GPU"
  {
    for card in a100 l4 mig-1g.10gb; do "$1" build-80 "$pretend=$card"; done
    "$1" build "$pretend=rtx5090"
  } | run_all
}

kernels() { list_kernels build | run_all; }
sanitizer() { list_sanitizer build | run_all; }
smaller() { on_smaller_cards list_kernels; }
smaller-sanitizer() { on_smaller_cards list_sanitizer; }

server() {
  python3 -m pytest -q tests/e2e/test_{api*,bundles,draw_spec,faults,gpus,heads,names,overload,real_rows}.py \
    tests/e2e/test_{rounding,run_stream,score,screen,shared_memory,store,top}.py
}

library() {
  python3 -m pytest -q -k cuda tests/library
  # Without PyTorch's cache, each tensor is an allocation of its own, whose edges can be checked.
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 WARPLINE_CUBLAS=0 compute-sanitizer --error-exitcode 1 \
    python3 -m pytest -q -k cuda tests/library/test_{direct,memory}.py
}

soak() { python3 -m pytest -q -s tests/e2e/test_soak.py; }

(($#)) || set -- kernels sanitizer smaller smaller-sanitizer server library
for part; do "$part"; done
