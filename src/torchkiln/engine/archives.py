"""Moves images between the engine and the local content store, as `docker load` and `docker save` do.

The classic image store names an image by its config's digest, and keeps each layer as a plain tar on top of the layers
below it. The containerd store names an image by its manifest's digest, and keeps each blob as it came.
"""

import json
import posixpath
import shutil
import tarfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import IO, Any

from docker.errors import NotFound
from zlib_ng import gzip_ng

from torchkiln.background import Background, Cancelled
from torchkiln.engine.client import Engine, engine_errors, error_in_event
from torchkiln.engine.disk import free_bytes
from torchkiln.engine.images import find_id, read_config, read_size, remove_names
from torchkiln.errors import MachineError, is_disk_full
from torchkiln.files import as_file
from torchkiln.oci.copy import blob_path, layout_documents
from torchkiln.oci.deflate import CHUNK, Gzip
from torchkiln.oci.manifest import DOCKER_MANIFEST, OCI_MANIFEST, digest_of
from torchkiln.oci.model import TAR_TYPES, Image, Layer, diff_ids_in, find_image
from torchkiln.oci.references import LOCAL_REPOSITORY
from torchkiln.oci.store import ContentStore, peek_manifest, peek_note, store_folder

ROOM_FOR_TARS = 30e9  # free bytes, below which the containerd store is sent gzip
KnownLayers = Mapping[str, Layer]  # layers that need not be in the store, by their diff ids


class NotExported(MachineError):
    """Says why an image stays on the engine. The message completes "as ..."."""


def layer_stacks(engine: Engine, label: str) -> list[tuple[str, ...]]:
    """Return the diff ids of each image that has this label."""
    return list(map(_stack_of, _labelled_images(engine, label)))


def _labelled_images(engine: Engine, label: str) -> list[dict[str, Any]]:
    api, images = engine.client.api, []
    with engine_errors("list its images"):
        for image_id in api.images(quiet=True, filters={"label": label}):
            with suppress(NotFound):
                images.append(api.inspect_image(image_id))
    return images


def _stack_of(image: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(image["RootFS"].get("Layers") or ())


def _sent_plain(engine: Engine, diff_id: str) -> object:
    return ["sent as a plain tar", engine.id, diff_id]


class Loader:
    """Loads images from the store, in the form that the engine unpacks fastest, and sends only what it lacks."""

    def __init__(
        self,
        engine: Engine,
        store: ContentStore,
        label: str,
        raise_if_cancelled: Callable[[], None] = lambda: None,
        *,
        is_built_on: bool = False,
    ) -> None:
        """Look up the engine's layers. Only images with this label are counted, because others may be thousands."""
        self._engine, self._store, self._raise_if_cancelled = engine, store, raise_if_cancelled
        images = _labelled_images(engine, label)
        self._stacks = [_stack_of(image) for image in images]
        self._blobs: set[str] = set()  # for the containerd store: digests, and the diff ids of gzip layers
        for image in images if engine.has_containerd_store else ():
            if manifest := peek_manifest(image["Id"]):
                self._blobs.update(blob["digest"] for blob in manifest.blobs)
            elif any(name.startswith(LOCAL_REPOSITORY) for name in image["RepoTags"] or ()):  # so it was not pulled
                self._blobs.update(f"gzip of {diff_id}" for diff_id in _stack_of(image))
        # An engine inflates far more slowly than zlib-ng does. But the containerd store keeps the plain tars too, and
        # would push them as they are with an image that is built on them.
        self._inflates = engine.is_local
        if engine.has_containerd_store:
            self._inflates = not is_built_on and (free_bytes(engine, None) or 0) > ROOM_FOR_TARS

    def missing_layers(self, image: Image) -> Sequence[Layer]:
        if self._engine.has_containerd_store:
            return [layer for layer in image.layers if not self._has_blob(self._as_sent(layer))]
        return image.layers[max((_common_prefix(image.layers, stack) for stack in self._stacks), default=0) :]

    def load(self, image: Image, name: str) -> None:
        """Give the engine the image under this name. `export_image` can then answer from the store."""
        self._load(image, name, self.missing_layers(image))

    def load_growing(self, images: Iterable[tuple[Image, str]]) -> None:
        """Load named images, each of which extends the one before. Those that the engine has already are skipped.

        An engine stores a whole archive before it unpacks any of it. So each archive is sent while the one before is
        unpacked, and only its end is held back until then.
        """
        below: Future[None] | None = None
        height = 0  # the number of layers that the engine has once `below` is done
        with closing(Background(2)) as senders:
            for image, name in images:
                missing = self.missing_layers(image)
                if added := [layer for layer in image.layers[height:] if layer in missing]:
                    sending = senders.submit(partial(self._load, image, name, added, below))
                    if below:
                        below.result()
                    below, height = sending, len(image.layers)
            if below:
                below.result()

    def _load(self, image: Image, name: str, missing: Sequence[Layer], below: "Future[None] | None" = None) -> None:
        layers = list(map(self._as_sent, image.layers))
        sent = image
        if layers != list(image.layers):
            tar = TAR_TYPES[image.manifest.media_type]
            layers = [replace(layer, media_type=tar) if layer.compression == "none" else layer for layer in layers]
            sent = Image.create(self._store, image.config_blob, layers, image.manifest.media_type)
        self._store.put_blob(sent.config_blob)
        self._store.put_blob(sent.manifest.body)
        try:
            _load_archive(self._engine, self._archive(sent, name, missing, below))
        except MachineError:
            if len(missing) == len(image.layers):
                raise
            # Another run may have removed the image that had the other layers.
            stored = [layer for layer in image.layers if self._store.has_blob(layer.digest)]
            _load_archive(self._engine, self._archive(sent, name, stored, below))
        if find_id(self._engine, name) not in sent.manifest.image_ids:
            raise MachineError(f"The engine has another image under {name} than it was given.", "Run again.")
        self._stacks.append(tuple(layer.diff_id for layer in layers))
        self._blobs.update(layer.digest for layer in layers)
        for layer in layers if self._engine.has_containerd_store else ():
            if layer.compression == "none":
                self._store.put_note(_sent_plain(self._engine, layer.diff_id), True)

    def _as_sent(self, layer: Layer) -> Layer:
        if self._inflates and layer.unpacked:
            return Layer(layer.diff_id, layer.diff_id, layer.unpacked, media_type=TAR_TYPES[OCI_MANIFEST])
        return layer

    def _has_blob(self, layer: Layer) -> bool:
        return layer.digest in self._blobs or f"{layer.compression} of {layer.diff_id}" in self._blobs

    def _archive(
        self, image: Image, name: str, layers: Sequence[Layer], below: "Future[None] | None"
    ) -> Iterator[bytes]:
        members = []
        for layer in {layer.digest: layer for layer in layers}.values():
            sent = self._as_sent(layer)
            members.append(_tar_member(blob_path(sent.digest), sent.size, self._read(layer, inflate=sent != layer)))
        return _archive(image, name, [*members, _wait_for(below)])

    def _read(self, layer: Layer, *, inflate: bool) -> Iterator[bytes]:
        path = self._store.path(layer.digest)
        with gzip_ng.open(path) if inflate else path.open("rb") as file:  # type: ignore[no-untyped-call]
            while chunk := file.read(CHUNK):
                self._raise_if_cancelled()
                yield chunk


def _wait_for(load: "Future[None] | None") -> Iterator[bytes]:
    """Pause an archive until another load is done, and break it off if that one failed."""
    if load and load.exception():
        raise Cancelled
    yield from ()


def export_image(engine: Engine, store: ContentStore, image_id: str, known: KnownLayers) -> Image:
    """Return the engine's image of this id, after copying from the engine whatever the store lacks."""
    if image := _stored_image(engine, store, image_id, known):
        return image
    try:
        if engine.has_containerd_store:
            _save_blobs(engine, store, image_id)
        else:
            _save_tars(engine, store, image_id, known)
    except MachineError as error:
        if is_disk_full(str(error)):
            raise
        raise NotExported(f"the engine did not export its layers ({error.message.rstrip('.')})") from None
    if image := _stored_image(engine, store, image_id, known):
        return image
    raise NotExported("the engine did not export every layer")


def export_for_loading(engine: Engine, store: ContentStore, image_id: str) -> Image:
    """Return an image that can be extended and loaded again, without compressing layers that only an upload needs."""
    on_engine = {diff_id: Layer(diff_id, diff_id, 0) for diff_id in read_config(engine, image_id).diff_ids}
    return export_image(engine, store, image_id, on_engine)


def export_for_upload(
    engine: Engine, store: ContentStore, image_id: str, known: KnownLayers, *, to_recompress: bool, has_other_base: bool
) -> Image:
    """Return the image with its layers in the store, or raise NotExported if the engine had better push it itself.

    `has_other_base` says that it may be built on another row's image, whose plain tars the engine would push as such.
    """
    if image := _stored_image(engine, store, image_id, known):
        return image
    if engine.has_containerd_store and not to_recompress:
        diff_ids = read_config(engine, image_id).diff_ids if has_other_base else ()
        if not any(peek_note(_sent_plain(engine, diff_id)) for diff_id in diff_ids):
            raise NotExported("it has the layers, and asks the registry first too")
    if not engine.is_local:
        raise NotExported("it has the layers, on another machine")
    # The engine writes all the layers out first, perhaps to this very disk.
    if shutil.disk_usage(store_folder()).free < 1.5 * read_size(engine, image_id):
        raise NotExported("this machine has no room for a copy of the layers")
    return export_image(engine, store, image_id, known)


def _stored_image(engine: Engine, store: ContentStore, image_id: str, known: KnownLayers) -> Image | None:
    if engine.has_containerd_store:
        image = find_image([store], image_id)
        if not (image and image.layers):
            return None
        stored = [_stored_layer(store, layer) for layer in image.layers]
        if not all(stored):
            return None
        if stored == list(image.layers):
            return image
        return Image.create(store, image.config_blob, list(filter(None, stored)), image.manifest.media_type)
    config = store.blob(image_id)
    if config is None:
        return None
    layers = [known.get(diff_id) or store.find_layer(diff_id) for diff_id in diff_ids_in(config)]
    return Image.create(store, config, list(filter(None, layers)), DOCKER_MANIFEST) if all(layers) else None


def _stored_layer(store: ContentStore, layer: Layer) -> Layer | None:
    if layer.compression == "none":
        return store.find_layer(layer.diff_id)
    return layer if store.has_blob(layer.digest) else None


def _save_blobs(engine: Engine, store: ContentStore, image_id: str) -> None:
    diff_ids = read_config(engine, image_id).diff_ids
    with _saved_files(engine, image_id) as files:
        for name, file in files:
            if _digest_in(name) in diff_ids:  # a plain tar
                if not store.find_layer(_digest_in(name)):
                    store.put_layer(partial(Gzip.compress_file, source=file))
            elif name.startswith("blobs/sha256/") and not store.has_blob(_digest_in(name)):
                store.put_file(file)


def _save_tars(engine: Engine, store: ContentStore, image_id: str, known: KnownLayers) -> None:
    diff_ids = read_config(engine, image_id).diff_ids
    missing = {diff_id for diff_id in diff_ids if diff_id not in known and not store.find_layer(diff_id)}
    with _part_to_save(engine, store, image_id, missing) as part, _saved_files(engine, part) as files:
        for name, file in files:
            if _digest_in(name) == image_id:
                store.put_file(file)
            # Before Docker 25, a layer's name does not say which layer it is.
            elif _digest_in(name) in missing or (missing and name.endswith("/layer.tar")):
                store.put_layer(partial(Gzip.compress_file, source=file))


@contextmanager
def _part_to_save(engine: Engine, store: ContentStore, image_id: str, missing: Collection[str]) -> Iterator[str]:
    """Yield an image that ends with the last missing layer. A composed image lacks only its base and system layers."""
    config = store.blob(image_id)
    if config is None:
        yield image_id
        return
    diff_ids = diff_ids_in(config)
    lower = diff_ids[: max(map(diff_ids.index, missing), default=0) + 1]
    document = json.loads(config) | {"config": {}, "history": None, "rootfs": {"type": "layers", "diff_ids": lower}}
    layers = [Layer(diff_id, diff_id, 0) for diff_id in lower]
    part = Image.create(store, json.dumps(document).encode(), layers, DOCKER_MANIFEST)
    name = f"{LOCAL_REPOSITORY}:{image_id[-16:]}-lower"
    try:
        _load_archive(engine, _archive(part, name))
        yield name
    finally:
        remove_names(engine, [name])


def _digest_in(name: str) -> str:
    return f"sha256:{posixpath.basename(name).removesuffix('.json')}"


def _common_prefix(layers: Sequence[Layer], stack: Sequence[str]) -> int:
    return len(list(takewhile(lambda pair: pair[0].diff_id == pair[1], zip(layers, stack, strict=False))))


def _archive(image: Image, name: str, layers: Iterable[Iterator[bytes]] = ()) -> Iterator[bytes]:
    """Yield a tar for both stores: containerd's reads the OCI layout, and the classic one reads manifest.json."""
    config_path = blob_path(digest_of(image.config_blob))
    paths = [blob_path(layer.digest) for layer in image.layers]
    summary = json.dumps([{"Config": config_path, "RepoTags": [name], "Layers": paths}]).encode()
    documents = layout_documents(image.manifest, name) | {"manifest.json": summary, config_path: image.config_blob}
    for path, data in documents.items():
        yield from _tar_member(path, len(data), [data])
    for member in layers:
        yield from member
    yield bytes(2 * tarfile.BLOCKSIZE)


def _tar_member(path: str, size: int, chunks: Iterable[bytes]) -> Iterator[bytes]:
    entry = tarfile.TarInfo(path)
    entry.size = size
    yield entry.tobuf(tarfile.PAX_FORMAT)
    yield from chunks
    if padding := -size % tarfile.BLOCKSIZE:  # an empty chunk would end the request
        yield bytes(padding)


def _load_archive(engine: Engine, chunks: Iterable[bytes]) -> None:
    with engine_errors("load an image"):
        events = list(engine.client.api.load_image(chunks, quiet=True))
    for event in events:
        said = error_in_event(event)
        if "Error unpacking" in event.get("stream", ""):  # the containerd store does not count this as a failure
            said = event["stream"].strip()
        if is_disk_full(said):
            raise MachineError("The engine's disk is full.", "Run `torchkiln clean`, or use --prune.", output=said)
        if said:
            raise MachineError(f"Docker could not load an image: {said}", "Check the engine, and run again.")


@contextmanager
def _saved_files(engine: Engine, image_id: str) -> Iterator[Iterator[tuple[str, IO[bytes]]]]:
    """Yield the name and content of each file of `docker save`. A file is readable until the next one is requested."""
    try:
        with engine_errors("export an image"):
            stream = as_file(engine.client.api.get_image(image_id, CHUNK))
            with tarfile.open(fileobj=stream, mode="r|", bufsize=CHUNK) as archive:
                yield (
                    (entry.name, file) for entry in archive if entry.isfile() and (file := archive.extractfile(entry))
                )
    except tarfile.TarError as error:  # the engine can report a failure only by ending the stream
        raise MachineError("Docker stopped while it exported an image.", "Check its disk, and run again.") from error
