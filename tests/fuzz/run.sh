#!/usr/bin/env bash
# Builds the fuzz targets with clang, AddressSanitizer and UndefinedBehaviorSanitizer, and runs each
# for SECONDS (default 40). The corpus grows in build-fuzz/corpus, and a failing input lands in
# build-fuzz; pass it to the target in build-fuzz/bin to see the failure again.
#
# Usage: tests/fuzz/run.sh [SECONDS]
set -euo pipefail
cd "$(dirname "$0")/../.."

seconds=${1:-40}
build=build-fuzz
targets=(fuzz_checkpoint fuzz_codec fuzz_npy fuzz_safetensors fuzz_token_text)

CC=clang CXX=clang++ cmake -S . -B $build -G Ninja -DWARPLINE_CUDA=OFF \
  -DWARPLINE_SANITIZE=address,undefined,fuzzer-no-link >/dev/null
cmake --build $build --target "${targets[@]}"

for target in "${targets[@]}"; do
  mkdir -p "$build/corpus/$target"
  # Protobuf logs each invalid string, so the target's own standard error is closed.
  if ! UBSAN_OPTIONS=halt_on_error=1 "$build/bin/$target" -max_total_time="$seconds" -max_len=4096 \
    -timeout=10 -close_fd_mask=2 -artifact_prefix="$build/$target-" "$build/corpus/$target" \
    >"$build/$target.log" 2>&1; then
    tail -n 60 "$build/$target.log"
    exit 1
  fi
  echo "$target: $(tail -n 1 "$build/$target.log")"
done
