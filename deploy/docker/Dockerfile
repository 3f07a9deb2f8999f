# From the top of the checkout:
#   docker build -f deploy/docker/Dockerfile -t tensorferry .
#   docker build -f deploy/docker/Dockerfile -t tensorferry-gpu --build-arg VARIANT=gpu .
ARG VARIANT=cpu

# Debian's UCX has no CUDA support. Only the gpu variant uses this stage.
FROM mambaorg/micromamba:2 AS conda
USER root
RUN micromamba create --yes --prefix /opt/cuda --override-channels --channel conda-forge \
      cuda-nvcc-impl cuda-version=13.0
# The prefix's other libraries, such as libstdc++, must not replace the system's.
RUN micromamba create --yes --prefix /opt/ucx --override-channels --channel conda-forge \
      ucx=1.22 cuda-cudart cuda-version=13.0 && \
    mkdir /opt/ucx/chosen && \
    ln -s /opt/ucx/lib/libuc[mpst].so.* /opt/ucx/lib/ucx /opt/ucx/lib/libcudart.so.* /opt/ucx/chosen/

FROM debian:12-slim AS build-cpu

FROM build-cpu AS build-gpu
COPY --from=conda /opt/cuda /opt/cuda
ENV CUDA_HOME=/opt/cuda

FROM build-${VARIANT} AS build
WORKDIR /src
COPY . .
RUN scripts/package

FROM debian:12-slim AS runtime-cpu

FROM runtime-cpu AS runtime-gpu
COPY --from=conda /opt/ucx /opt/ucx
# UCX needs the driver's management library too.
ENV LD_LIBRARY_PATH=/opt/ucx/chosen NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM runtime-${VARIANT}
RUN --mount=type=bind,from=build,source=/src/build/packages,target=/packages \
    apt-get update && \
    DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
      /packages/tensorferry_*.deb ibverbs-providers && \
    rm -rf /var/lib/apt/lists/* && \
    install --directory --owner=7420 --group=7420 /var/lib/tensorferry
USER 7420:7420
WORKDIR /var/lib/tensorferry
ENTRYPOINT ["/usr/bin/tensorferry"]
CMD ["--help"]
