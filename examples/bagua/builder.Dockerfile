# Builds Bagua's wheels: one CUDA toolkit, a compiler that it accepts, Rust and MPI. It holds no torch.
ARG BASE
FROM ${BASE}

ARG CUDA
RUN rm -rf /usr/local/cuda && ln -s "cuda-${CUDA}" /usr/local/cuda

# CentOS 7 has left the mirrors for the vault.
RUN sed -i -E '/^mirrorlist=/d; s|^# ?baseurl=http://mirror\.|baseurl=http://vault.|' /etc/yum.repos.d/CentOS-*.repo \
 && yum install -y cmake3 devtoolset-8-gcc-c++ hwloc-devel openmpi3-devel openssl-devel perl-IPC-Cmd zlib-devel \
 && yum clean all \
 && ln -sf /usr/bin/cmake3 /usr/local/bin/cmake

ENV RUSTUP_HOME=/opt/rust CARGO_HOME=/opt/rust
RUN curl --fail --silent --show-error --output /tmp/rustup.sh https://sh.rustup.rs \
 && sh /tmp/rustup.sh -y --no-modify-path --profile minimal \
 && rm /tmp/rustup.sh

ENV PATH=/opt/rust/bin:/opt/rh/devtoolset-8/root/usr/bin:/usr/lib64/openmpi3/bin:/usr/local/cuda/bin:$PATH \
    LIBRARY_PATH=/usr/local/cuda/lib64/stubs
