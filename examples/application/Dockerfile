FROM torchkiln
# Without isolation, the build sees this image's torch. With a mount, no source or object file stays in a layer.
RUN --mount=target=/src,rw cd /src && pip install --no-cache-dir --no-build-isolation .
USER 1000
WORKDIR /tmp
