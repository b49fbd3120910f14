# The one Dockerfile for every row. `torchkiln show --only ROW` prints it with that row's wheel stages,
# and the command that builds it. The context `torchkiln-files` holds tools/ (the scripts beside this file,
# and uv) and pins/ (the row's lock). Every secret is optional, and none is written to a layer.
ARG TORCHKILN_BASE=python:3.10-slim-bookworm
ARG TORCHKILN_KIND=runtime

FROM ${TORCHKILN_BASE} AS torchkiln-python
USER root
ARG TORCHKILN_PYTHON
RUN --mount=from=torchkiln-files,source=tools/system.sh,target=/run/torchkiln/system.sh \
    --mount=type=secret,id=torchkiln-apt --mount=type=secret,id=torchkiln-ca,mode=0444 \
    ["sh", "/run/torchkiln/system.sh", "python"]

FROM torchkiln-python AS torchkiln-system
# TORCHKILN_PERIOD changes every `max_age` days, so that the cache cannot hold back system packages' fixes.
ARG TORCHKILN_APT TORCHKILN_COMPILER TORCHKILN_MAX_GCC TORCHKILN_PERIOD
RUN --mount=from=torchkiln-files,source=tools/system.sh,target=/run/torchkiln/system.sh \
    --mount=type=secret,id=torchkiln-apt --mount=type=secret,id=torchkiln-ca,mode=0444 \
    ["sh", "/run/torchkiln/system.sh", "packages"]

FROM torchkiln-system AS torchkiln-small
RUN --mount=from=torchkiln-files,source=tools,target=/run/torchkiln \
    --mount=from=torchkiln-files,source=pins/small.txt,target=/run/pins.txt \
    --mount=type=secret,id=torchkiln-index --mount=type=secret,id=torchkiln-ca \
    ["/opt/torchkiln/bin/python", "-IB", "/run/torchkiln/install.py", "small"]

# Before this next line go the stages that install each large wheel, and after it a layer for each.
FROM torchkiln-system AS torchkiln-large

# The small wheels' layer lies on top, so it drops each file for which a large wheel has precedence.
FROM torchkiln-large AS torchkiln-owners
RUN --mount=from=torchkiln-files,source=tools/install.py,target=/run/torchkiln/install.py \
    ["/opt/torchkiln/bin/python", "-IB", "/run/torchkiln/install.py", "list-owners"]

FROM torchkiln-small AS torchkiln-small-kept
RUN --mount=from=torchkiln-files,source=tools/install.py,target=/run/torchkiln/install.py \
    --mount=from=torchkiln-owners,source=/owners.json,target=/run/owners.json \
    ["/opt/torchkiln/bin/python", "-IB", "/run/torchkiln/install.py", "drop-lost-files"]

FROM torchkiln-large AS torchkiln-cpu
COPY --link --from=torchkiln-small-kept /out/files/ /
RUN --mount=from=torchkiln-files,source=tools/finish.py,target=/run/torchkiln/finish.py \
    --mount=from=torchkiln-files,source=tools/startup.py,target=/run/torchkiln/startup.py \
    --mount=from=torchkiln-files,source=pins/constraints.txt,target=/run/pins.txt \
    ["/opt/torchkiln/bin/python", "-IB", "/run/torchkiln/finish.py"]
# The constraints keep a later install from replacing torch.
ENV PATH=/opt/torchkiln/bin:$PATH \
    VIRTUAL_ENV=/opt/torchkiln \
    PIP_CONSTRAINT=/opt/torchkiln/constraints.txt \
    UV_CONSTRAINT=/opt/torchkiln/constraints.txt

FROM torchkiln-cpu AS torchkiln-runtime
# GKE mounts the driver at /usr/local/nvidia. lib/cuda puts the wheels' libraries before any that the base has.
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=${NVIDIA_DRIVER_CAPABILITIES:-compute,utility} \
    PATH=$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64:/opt/torchkiln/lib/cuda${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} \
    LIBRARY_PATH=${LIBRARY_PATH:+$LIBRARY_PATH:}/usr/local/nvidia/lib64

FROM torchkiln-runtime AS torchkiln-devel
ARG TORCHKILN_CUDA_HOME TORCHKILN_ARCH_LIST
ENV CUDA_HOME=${TORCHKILN_CUDA_HOME:-${CUDA_HOME:-/usr/local/cuda}} \
    TORCH_CUDA_ARCH_LIST=$TORCHKILN_ARCH_LIST
ENV PATH=/opt/torchkiln/bin:$CUDA_HOME/bin:$PATH

FROM torchkiln-system AS torchkiln-manylinux

FROM torchkiln-${TORCHKILN_KIND} AS torchkiln
