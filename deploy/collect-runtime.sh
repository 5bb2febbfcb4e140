#!/bin/bash
# Usage: list-runtime.sh PREFIX
#
# Prints the apt packages that the programs in PREFIX/bin need to run; their names differ from one
# release to the next. CUDA's libraries are copied to PREFIX/lib instead, since the packages that
# hold them hold much else.
set -euo pipefail
prefix=$1
mkdir -p "$prefix/lib"
ldd "$prefix"/bin/* | awk '$2 == "=>" { print $3 }' | sort -u | while read -r library; do
  case $library in
    */cuda*/*) cp --dereference "$library" "$prefix/lib" ;;
    # dpkg knows a file under either /lib or /usr/lib.
    *) dpkg-query --search "*${library#/usr}" | grep -v '^diversion' | cut -d: -f1 ;;
  esac
done | sort -u
