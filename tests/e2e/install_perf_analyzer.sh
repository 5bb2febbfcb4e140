#!/bin/sh
# Usage: install_perf_analyzer.sh PREFIX
#
# NVIDIA's perf-analyzer wheel needs glibc 2.38, and Debian 12 has 2.36. This puts the wheel in the
# conda environment PREFIX, made from tests/conda.txt, to run on that environment's glibc.
set -eu
prefix=$(realpath "$1")
arch=$(uname -m)
glibc=$prefix/$arch-conda-linux-gnu/sysroot/lib64
"$(dirname "$0")/../../.venv-triton/bin/pip" install --quiet --upgrade --only-binary :all: \
  --platform "manylinux_2_38_$arch" --target "$prefix/share/perf_analyzer" 'perf-analyzer>=2.58'
cat >"$prefix/bin/perf_analyzer" <<EOF
#!/bin/sh
exec "$glibc"/ld-linux-*.so.? --library-path "$glibc:$prefix/lib:/usr/lib/$arch-linux-gnu" \\
  "$prefix/share/perf_analyzer/perf_analyzer/bin/perf_analyzer" "\$@"
EOF
chmod +x "$prefix/bin/perf_analyzer"
