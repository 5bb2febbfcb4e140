#!/bin/sh
# Writes the stubs in warpline/v1 (or under the folder given) from the proto. They are committed so
# that installing needs no compiler. Use protoc 3.21, as in Debian 12 and Ubuntu 24.04: its output
# loads in every protobuf from 3.20 on, while a newer protoc's needs a runtime as new as itself.
set -eu
here=$(dirname "$0")
out=${1:-$here}
protoc -I "$here/../../proto" --python_out="$out" --pyi_out="$out" --grpc_python_out="$out" \
  --plugin=protoc-gen-grpc_python="$(command -v grpc_python_plugin)" warpline/v1/warpline.proto
