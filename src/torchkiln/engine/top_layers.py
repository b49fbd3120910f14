"""Copies the few layers that a build has changed out of the classic image store, without `docker save`.

`docker save` writes out every layer before it sends the first. `docker push` starts with the top ones. So the engine
pushes to a receiver on loopback, and the push is stopped once those have arrived. The engine compresses five layers at
a time, so the receiver pauses the uploads of layers that it has already.
"""

import hashlib
import json
import re
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import datetime, timezone
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from subprocess import DEVNULL
from typing import IO, Any
from urllib.parse import parse_qs, urlsplit

from zlib_ng import gzip_ng

from torchkiln.engine.archives import KnownLayers, Loader
from torchkiln.engine.client import Engine, engine_errors
from torchkiln.engine.images import remove_if_unnamed, remove_names
from torchkiln.files import as_file
from torchkiln.oci.manifest import DOCKER_MANIFEST
from torchkiln.oci.model import HISTORY_COMMENT, Image, Layer
from torchkiln.oci.store import ContentStore

# The engine compresses about this many times as slowly as it saves, so larger additions are left to `docker save`.
SAVE_IS_QUICKER = 10
MAKES_NO_LAYER = re.compile(
    r"(.*#\(nop\) +)?(ARG|CMD|ENTRYPOINT|ENV|EXPOSE|HEALTHCHECK|LABEL|MAINTAINER|ONBUILD|SHELL|STOPSIGNAL|USER|VOLUME)"
)
POLL_SECONDS = 0.02
START_BYTES = 1 << 16  # enough to get past the folders with which many layers start
TLS_GREETING = b"\x16"


def export_top_layers(
    engine: Engine, store: ContentStore, name: str, known: KnownLayers, label: str, note_name: Callable[[str], None]
) -> None:
    """Put the image of this name in the store, if that lacks only a small part of it. Otherwise do nothing.

    The engine gives a config only after all layers. So an equal one is written here, and the name moves to that image.
    `label` is one that the image has. `note_name` is told of a name that a killed run would leave on the engine.
    """
    if engine.has_containerd_store or engine.is_podman or not engine.is_local:
        return
    built, history = _describe(engine, name)
    diff_ids = built["RootFS"].get("Layers") or []
    positions = _steps_with_layers(history, len(diff_ids))
    if store.has_blob(built["Id"]) or len(positions) != len(diff_ids):
        return
    layers = {diff_id: known.get(diff_id) or store.find_layer(diff_id) for diff_id in diff_ids}
    missing = {diff_id: position for diff_id, position in zip(diff_ids, positions, strict=True) if not layers[diff_id]}
    if missing:
        # Every layer above the lowest missing one is pushed too.
        if SAVE_IS_QUICKER * sum(step["Size"] for step in history[min(missing.values()) :]) >= built["Size"]:
            return
        with _Receiver(store, layers) as receiver:
            _receive(engine, built["Id"], receiver, note_name)
        if not all(layers.values()):
            return

    stored = list(filter(None, map(layers.get, diff_ids)))
    image = Image.create(store, _config(built, history, positions), stored, DOCKER_MANIFEST)
    Loader(engine, store, label).load(image, name)
    rewritten, new_history = _describe(engine, name)
    if _essentials(rewritten, new_history) != _essentials(built, history):
        with engine_errors("name an image"):
            engine.client.api.tag(built["Id"], name)
    for each in (built, rewritten):
        remove_if_unnamed(engine, each["Id"])


def _describe(engine: Engine, name: str) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    with engine_errors(f"read the image {name}"):
        return engine.client.api.inspect_image(name), list(reversed(engine.client.api.history(name) or []))


def _essentials(image: dict[str, Any], history: Sequence[dict[str, Any]]) -> object:
    return image["Config"], image["RootFS"], [(step["CreatedBy"], step["Size"]) for step in history]


def _config(image: dict[str, Any], history: Sequence[dict[str, Any]], with_layers: Collection[int]) -> bytes:
    """Return the config of an image that the engine has described."""
    steps = [
        {
            "created": datetime.fromtimestamp(max(step["Created"], 0), timezone.utc).isoformat(),
            "created_by": step["CreatedBy"],
            "comment": step["Comment"],
            "empty_layer": position not in with_layers,
        }
        for position, step in enumerate(history)
    ]
    config = {
        key.lower(): image[key] for key in ("Architecture", "Variant", "Os", "Created", "Author") if image.get(key)
    }
    rootfs = {"type": "layers", "diff_ids": image["RootFS"].get("Layers") or []}
    return json.dumps({**config, "config": image["Config"], "history": steps, "rootfs": rootfs}).encode()


def _steps_with_layers(steps: Sequence[dict[str, Any]], count: int) -> list[int]:
    """Return the positions of the steps that made a layer. The engine does not say which made an empty one."""
    able = [n for n, step in enumerate(steps) if step["Size"] or not _only_sets(step)]
    return sorted(sorted(able, key=lambda n: not steps[n]["Size"])[:count])


def _only_sets(step: dict[str, Any]) -> bool:
    is_composed = step["Comment"] == HISTORY_COMMENT
    return bool(MAKES_NO_LAYER.match(step["CreatedBy"])) or (is_composed and step["CreatedBy"].startswith("WORKDIR "))


def _receive(engine: Engine, image_id: str, receiver: "_Receiver", note_name: Callable[[str], None]) -> None:
    """Push until the receiver has its layers. It gets none if the engine has another loopback, as in Docker Desktop."""
    note_name(name := f"127.0.0.1:{receiver.server_port}/torchkiln:layers")
    with engine_errors("name an image"):
        engine.client.api.tag(image_id, name)
    threading.Thread(target=receiver.serve_forever, args=[POLL_SECONDS], daemon=True).start()
    with subprocess.Popen(
        ["docker", "push", name], env=engine.cli_env, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL
    ) as push:
        try:
            while push.poll() is None and not all(receiver.layers.values()):
                time.sleep(POLL_SECONDS)
        finally:
            push.terminate()
            receiver.shutdown()
            remove_names(engine, [name])


class _Receiver(ThreadingHTTPServer):
    """Takes uploads as a registry does. A layer counts by the hash of what arrived, so no sender need be trusted."""

    def __init__(self, store: ContentStore, layers: dict[str, Layer | None]) -> None:
        super().__init__(("127.0.0.1", 0), _Request)
        self.store, self.layers = store, layers
        self.committed: set[str] = set()
        stored = [layer for layer in layers.values() if layer and store.has_blob(layer.digest)]
        self._stored_starts = {_start_of(store, layer) for layer in stored}
        self._new_uploads, self._changed = 0, threading.Condition()

    def handle_error(self, *_: object) -> None:
        """Ignore an upload that broke off. If it was needed, `docker save` takes over."""

    def receive(self, upload: Iterable[bytes]) -> None:
        """Store an upload if it is a missing layer. One that starts like a stored layer waits for all others."""
        with self.store.writing() as file:
            packed = hashlib.sha256()

            def saved() -> Iterator[bytes]:
                for chunk in upload:
                    file.write(chunk)
                    packed.update(chunk)
                    yield chunk

            diff_id, unpacked = self._read_tar(gzip_ng.open(as_file(saved())))  # type: ignore[no-untyped-call]
            if diff_id in self.layers and not self.layers[diff_id]:
                layer = Layer(diff_id, f"sha256:{packed.hexdigest()}", file.tell(), unpacked)
                self.store.keep(file, layer.digest)
                self.store.note_layer(layer)
                self.layers[diff_id] = layer

    def _read_tar(self, tar: IO[bytes]) -> tuple[str, int]:
        """Return the tar's diff id and size."""
        chunk, plain, size = tar.read(START_BYTES), hashlib.sha256(), 0
        looks_stored = chunk in self._stored_starts
        with nullcontext() if looks_stored else self._new_upload():
            while chunk:
                plain.update(chunk)
                size += len(chunk)
                with self._changed:
                    self._changed.wait_for(lambda: not (looks_stored and self._new_uploads))
                chunk = tar.read(START_BYTES)
        return f"sha256:{plain.hexdigest()}", size

    @contextmanager
    def _new_upload(self) -> Iterator[None]:
        with self._changed:
            self._new_uploads += 1
        try:
            yield
        finally:
            with self._changed:
                self._new_uploads -= 1
                self._changed.notify_all()


def _start_of(store: ContentStore, layer: Layer) -> bytes:
    """Return the first bytes of a stored layer's tar."""
    with gzip_ng.open(store.path(layer.digest)) as tar:  # type: ignore[no-untyped-call]
        return bytes(tar.read(START_BYTES))


class _Request(BaseHTTPRequestHandler):
    server: _Receiver

    def handle(self) -> None:
        if self.connection.recv(1, socket.MSG_PEEK) != TLS_GREETING:  # the engine tries TLS first
            super().handle()

    def log_message(self, *_: object) -> None:
        pass

    def do_GET(self) -> None:
        self._reply(200)

    def do_HEAD(self) -> None:
        self._reply(200 if self.path.rpartition("/")[2] in self.server.committed else 404)

    def do_POST(self) -> None:
        self._reply(202)

    def do_PATCH(self) -> None:
        self.server.receive(self._chunks())
        self._reply(202)

    def do_PUT(self) -> None:
        digests = parse_qs(urlsplit(self.path).query).get("digest", [])
        self.server.committed.update(digests)
        self._reply(201 if digests else 403)  # a manifest would give the engine's image a digest that is nowhere

    def _chunks(self) -> Iterator[bytes]:
        while size := int(self.rfile.readline(), 16):
            yield self.rfile.read(size)
            self.rfile.readline()
        self.rfile.readline()

    def _reply(self, status: int) -> None:
        self.send_response(status)
        upload = {"Location": "/v2/torchkiln/blobs/uploads/1", "Docker-Upload-UUID": "1", "Range": "0-0"}
        for name, value in {**upload, "Content-Length": "0"}.items():
            self.send_header(name, value)
        self.end_headers()
