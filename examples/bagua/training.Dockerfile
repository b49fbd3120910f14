# Bagua, compiled against the torch of PyTorch's own devel image.
ARG BASE
FROM ${BASE}

# The older bases list NVIDIA's apt repositories under a key that has since been withdrawn.
RUN rm -f /etc/apt/sources.list.d/cuda*.list /etc/apt/sources.list.d/nvidia-ml.list \
 && apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      ca-certificates curl git libhwloc-dev libopenmpi-dev libssl-dev openmpi-bin pkg-config redis-server \
 && rm -rf /var/lib/apt/lists/*

ENV RUSTUP_HOME=/opt/rust CARGO_HOME=/opt/rust PATH=/opt/rust/bin:$PATH
RUN curl --fail --silent --show-error --output /tmp/rustup.sh https://sh.rustup.rs \
 && sh /tmp/rustup.sh -y --no-modify-path --profile minimal \
 && rm /tmp/rustup.sh

RUN pip install --no-cache-dir 'cmake<4' colorama redis setuptools-rust setuptools_scm tqdm wheel
RUN --mount=target=/src,rw pip install --no-cache-dir --no-build-isolation /src
