#!/bin/bash
# Usage: collect-runtime.sh ROOT GRPC_PREFIX
#
# Gathers what the programs in ROOT/usr/local/bin need to run. It copies the libraries of CUDA and
# of GRPC_PREFIX into ROOT, since the packages that hold them hold much else. For the others it
# prints the apt packages, whose names differ from one release to the next.
set -euo pipefail
root=$1 grpc=$2
mkdir -p "$root/usr/local/lib" "$root$grpc/lib"
# Scanners for known faults read these lists.
cp --recursive "$grpc/conda-meta" "$root$grpc"
ldd "$root"/usr/local/bin/* | awk '$2 == "=>" { print $3 }' | sort -u | while read -r library; do
  case $library in
    # They stay apart, so that they do not replace the system's OpenSSL and libstdc++ for others.
    "$grpc"/*) cp --dereference "$library" "$root$grpc/lib" ;;
    # cuBLASLt loads NVRTC as it runs, which ldd does not show. NVRTC loads its built-ins likewise.
    */libcublasLt.so.*)
      cp --dereference "$library" "${library%/*}"/libnvrtc{.so.13,-builtins.so.13.?} "$root/usr/local/lib"
      ;;
    */cuda*/*) cp --dereference "$library" "$root/usr/local/lib" ;;
    # dpkg knows a file under either /lib or /usr/lib.
    *) dpkg-query --search "*${library#/usr}" | grep -v '^diversion' | cut -d: -f1 ;;
  esac
done | sort -u
