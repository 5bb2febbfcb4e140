#!/usr/bin/env bash
# Usage: tests/gpu/pack.sh BUILD [BUILD_80]
#
# Packs BUILD/warpline-bundle.tar.xz: programs, tests and benchmarks with their libraries. The host
# supplies glibc, libstdc++, the driver and CUDA. BUILD_80 has programs for the architecture 80@90.
set -euo pipefail
build=$(realpath "$1")
build_80=${2:+$(realpath "$2")}
cd "$(dirname "$0")/../.."
bundle=$build/warpline-bundle
rm -rf "$bundle"
mkdir -p "$bundle/build/lib"

# pack_programs FOLDER NAME_IN_BUNDLE
pack_programs() {
  mkdir -p "$bundle/$2/bin"
  for program in "$1"/bin/*; do
    local packed=$bundle/$2/bin/${program##*/}
    strip -o "$packed" "$program"
    # The old kind of path, because libraries inherit it.
    # shellcheck disable=SC2016
    patchelf --force-rpath --set-rpath '$ORIGIN/../../build/lib:/usr/local/cuda/lib64' "$packed"
  done
}

pack_programs "$build" build
[[ -z $build_80 ]] || pack_programs "$build_80" build-80
ldd "$build"/bin/* | awk '$2 == "=>" && $3 ~ /^\// { print $3 }' | sort -u |
  grep -Ev '/(ld-linux[^/]*|lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc\+\+|cuda|cudart|cublas|cublasLt))\.so' |
  xargs cp --dereference --target-directory "$bundle/build/lib"
tar --create --exclude __pycache__ README.md pyproject.toml docs client/python client/examples \
  deploy/make-certificates.sh proto/warpline tests/{bench,e2e,gpu,library,requirements*.txt} \
  tests/kernels/*/*.inc |
  tar --extract --directory "$bundle"
cmake --install "$build" --component python --strip --prefix "$bundle/build/python" >/dev/null
cp kernels/python/warpline_kernels/*.py "$bundle/build/python/warpline_kernels"
# Several programs hold the same kernels. A dictionary that spans them all stores those once.
tar --create --directory "$build" warpline-bundle |
  xz --threads=1 --lzma2=preset=2,dict=192MiB >"$bundle.tar.xz"
echo "Packed $bundle.tar.xz. On the GPU host, unpack it and run warpline-bundle/tests/gpu/run.sh"
