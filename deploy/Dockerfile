# From the top of the project:
#   docker build -f deploy/Dockerfile -t warpline .
#   docker build -f deploy/Dockerfile -t warpline-cpu --build-arg VARIANT=cpu .

ARG VARIANT=cuda
# Before toolkit 13.2, the server must do without one of cuBLASLt's algorithms on a B200.
# A variant's two bases must be the same Debian or Ubuntu release.
ARG CUDA_BUILD_BASE=docker.io/nvidia/cuda:13.2.1-devel-ubuntu24.04
ARG CUDA_RUN_BASE=docker.io/nvidia/cuda:13.2.1-base-ubuntu24.04
ARG CPU_BASE=docker.io/library/debian:12-slim
ARG MICROMAMBA_BASE=docker.io/mambaorg/micromamba:2.3.2

FROM ${MICROMAMBA_BASE} AS micromamba

FROM ${CUDA_BUILD_BASE} AS cuda-build
ENV WITH_CUDA=ON
FROM ${CUDA_RUN_BASE} AS cuda-run

FROM ${CPU_BASE} AS cpu-build
ENV WITH_CUDA=OFF
FROM ${CPU_BASE} AS cpu-run

FROM ${VARIANT}-build AS build
ARG DEBIAN_FRONTEND=noninteractive
WORKDIR /src
COPY deploy/packages/ /tmp/
RUN apt-get update && xargs -a /tmp/build.txt apt-get install -y --no-install-recommends
# The distribution's gRPC is from 2022, and has known faults.
COPY --from=micromamba /bin/micromamba /usr/local/bin/
RUN micromamba create -y -p /opt/grpc --override-channels -c conda-forge -f /tmp/grpc.txt
COPY . .
RUN --mount=type=cache,target=/root/.cache/ccache \
    cmake -B build -G Ninja -DWARPLINE_CUDA=${WITH_CUDA} -DWARPLINE_TESTS=OFF -DCMAKE_PREFIX_PATH=/opt/grpc \
      -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DCMAKE_CUDA_COMPILER_LAUNCHER=ccache \
    && cmake --build build \
    && cmake --install build --component programs --prefix /out/usr/local --strip \
    && deploy/collect-runtime.sh /out /opt/grpc >/packages.txt

FROM ${VARIANT}-run
ARG DEBIAN_FRONTEND=noninteractive
COPY --from=build /packages.txt /tmp/
RUN apt-get update && xargs -a /tmp/packages.txt apt-get install -y --no-install-recommends \
    && apt-get clean && rm -r /var/lib/apt/lists/* /tmp/packages.txt
COPY --from=build /out /
RUN ldconfig && warpline-server --version && warpline --version
# A number, because Kubernetes cannot check that a name is not root.
USER 65532:65532
EXPOSE 50051 9090
ENTRYPOINT ["warpline-server"]
