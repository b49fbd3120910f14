# The stages that make layers for an image which torchkiln composes. They follow image.Dockerfile and two stages of the
# row's own: torchkiln-listed, which has the names of the wheels' files, and torchkiln-finished, which has run finish.py.
# No image is made of them. Each torchkiln-export-* stage is written to a folder on the host.

FROM torchkiln-python AS torchkiln-facts
RUN --mount=from=torchkiln-files,source=tools,target=/run/torchkiln \
    ["/opt/torchkiln/bin/python", "-IB", "/run/torchkiln/layers.py", "facts"]

FROM scratch AS torchkiln-export-facts
COPY --from=torchkiln-facts /layers/ /

FROM torchkiln-packages AS torchkiln-sdists
RUN --mount=from=torchkiln-files,source=tools,target=/run/torchkiln \
    ["/opt/torchkiln/bin/python", "-IB", "/run/torchkiln/layers.py", "pack"]

FROM scratch AS torchkiln-export-sdists
COPY --from=torchkiln-sdists /layers/ /

# Bytecode and tar files are the same on every CPU, so the builder's own platform can make them without an emulator.
FROM --platform=$BUILDPLATFORM ${TORCHKILN_BASE} AS torchkiln-native-python
USER root
ARG TORCHKILN_PYTHON
RUN --mount=from=torchkiln-files,source=tools/system.sh,target=/run/torchkiln/system.sh \
    --mount=type=secret,id=torchkiln-apt --mount=type=secret,id=torchkiln-ca,mode=0444 \
    ["sh", "/run/torchkiln/system.sh", "python"]

FROM ${TORCHKILN_TOOL_STAGE} AS torchkiln-bytecode
RUN --mount=from=torchkiln-files,source=tools,target=/run/torchkiln \
    --mount=from=torchkiln-files,source=sources,target=/run/sources \
    ["/opt/torchkiln/bin/python", "-IB", "/run/torchkiln/layers.py", "bytecode"]

FROM ${TORCHKILN_TOOL_STAGE} AS torchkiln-diff
RUN --mount=from=torchkiln-files,source=tools,target=/run/torchkiln \
    --mount=from=torchkiln-listed,target=/run/before --mount=from=torchkiln-finished,target=/run/after \
    ["/opt/torchkiln/bin/python", "-IB", "/run/torchkiln/layers.py", "diff"]

FROM scratch AS torchkiln-export-layers
COPY --from=torchkiln-bytecode /layers/ /
COPY --from=torchkiln-diff /layers/ /
