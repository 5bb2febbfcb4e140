# From the top of the project:
#   docker build -f deploy/Dockerfile -t warpline .
#   docker build -f deploy/Dockerfile -t warpline-cpu --build-arg VARIANT=cpu .

ARG VARIANT=cuda
# Before toolkit 13.2, cuBLASLt has a fault that makes the server run a B200's GEMMs one at a time.
# A variant's two bases must be the same Debian or Ubuntu release.
ARG CUDA_BUILD_BASE=docker.io/nvidia/cuda:13.2.1-devel-ubuntu24.04
ARG CUDA_RUN_BASE=docker.io/nvidia/cuda:13.2.1-base-ubuntu24.04
ARG CPU_BASE=docker.io/library/debian:12-slim

FROM ${CUDA_BUILD_BASE} AS cuda-build
ENV WITH_CUDA=ON
FROM ${CUDA_RUN_BASE} AS cuda-run

FROM ${CPU_BASE} AS cpu-build
ENV WITH_CUDA=OFF
FROM ${CPU_BASE} AS cpu-run

FROM ${VARIANT}-build AS build
ARG DEBIAN_FRONTEND=noninteractive
WORKDIR /src
COPY deploy/packages/build.txt /tmp/
RUN apt-get update && xargs -a /tmp/build.txt apt-get install -y --no-install-recommends
COPY . .
RUN --mount=type=cache,target=/root/.cache/ccache \
    cmake -B build -G Ninja -DWARPLINE_CUDA=${WITH_CUDA} -DWARPLINE_TESTS=OFF \
      -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DCMAKE_CUDA_COMPILER_LAUNCHER=ccache \
    && cmake --build build \
    && cmake --install build --component programs --prefix /out --strip \
    && deploy/list-runtime.sh /out >/packages.txt

FROM ${VARIANT}-run
ARG DEBIAN_FRONTEND=noninteractive
COPY --from=build /packages.txt /tmp/
RUN apt-get update && xargs -a /tmp/packages.txt apt-get install -y --no-install-recommends \
    && apt-get clean && rm -r /var/lib/apt/lists/* /tmp/packages.txt
COPY --from=build /out /usr/local
RUN ldconfig && warpline-server --version && warpline --version
# A number, because Kubernetes cannot check that a name is not root.
USER 65532:65532
EXPOSE 50051 9090
ENTRYPOINT ["warpline-server"]
