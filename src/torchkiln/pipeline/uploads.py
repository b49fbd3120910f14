"""Gets a row's image from the engine to a registry, under its working tag."""

import json
import re
import shutil
import threading
from collections.abc import Mapping
from contextlib import closing
from functools import partial

from torchkiln.building.assemble import Listener
from torchkiln.building.bases import base_names
from torchkiln.building.image_locks import is_in_use
from torchkiln.building.labels import INPUTS
from torchkiln.building.spec import BuildSpec
from torchkiln.engine import images, transfer
from torchkiln.errors import RegistryError
from torchkiln.layers.cache import cache_folder, trim
from torchkiln.layers.export import NotExported, cached_image, export_image
from torchkiln.layers.image import LayeredImage
from torchkiln.layers.settings import engine_makes_layers, size_limit, uploads_at_once
from torchkiln.layers.tar import Layer
from torchkiln.layers.upload import Uploader, base_layers
from torchkiln.oci.connection import Refused, split_repository
from torchkiln.oci.image import ImageConfig
from torchkiln.oci.manifest import Manifest
from torchkiln.oci.registry import Repository
from torchkiln.oci.series import write_series
from torchkiln.pipeline.row_context import RowContext
from torchkiln.progress import Step
from torchkiln.records.kinds import WORKING, short
from torchkiln.retry import is_transient
from torchkiln.wording import size_text


class Uploads(Listener):
    """Follows the build, so that wheel layers can go to the staging repository meanwhile.

    Every other layer waits for the inspection, as it may hold a password that was left in.
    """

    def __init__(self, context: RowContext, spec: BuildSpec) -> None:
        self.context, self.spec = context, spec
        self._uploader: Uploader | None = None
        self._at_once = uploads_at_once()  # now, so that a mistake in it shows before the build
        self._lock = threading.Lock()

    @property
    def repository(self) -> Repository:
        return self.context.repositories.staging or self.context.repositories.records.homes[0]

    @property
    def uploader(self) -> Uploader:
        with self._lock:
            if self._uploader is None:
                others = [*self.context.repositories.records.sources, *self._base_repositories().values()]
                cache = self.context.services.store.layers(self.spec)
                self._uploader = Uploader(self.repository, cache, others, self._at_once)
            return self._uploader

    def note(self, text: str) -> None:
        self.context.progress.note(text)

    def layer_made(self, layer: Layer) -> None:
        if self.context.repositories.staging:
            self.uploader.start(layer.digest, layer.size)

    def base_layers(self) -> Mapping[str, Layer] | None:
        repositories = self.context.repositories
        if not (repositories.staging or repositories.records.published):
            return None
        return self._layers_of(self.context.base_digests() or {})

    def image_to_send(self, config: ImageConfig) -> LayeredImage:
        """NotExported says why the engine had better push it."""
        engine, cache = self.context.services.engine, self.uploader.cache
        if engine_makes_layers():
            raise NotExported("TORCHKILN_LAYERS says so")
        elsewhere = self._layers_of(json.loads(config.labels[INPUTS])["bases"])
        if image := cached_image(engine, cache, config.reference, elsewhere):
            return image
        if engine.has_containerd_store:
            raise NotExported("it holds the layers, and asks the registry first too")
        if not engine.is_local:
            raise NotExported("it holds the layers, on another machine")
        # The engine writes all of them out first, perhaps to this very disk.
        if shutil.disk_usage(cache_folder()).free < 1.5 * images.read_size(engine, config.reference):
            raise NotExported("this machine has no room for a copy of the layers")
        image = export_image(engine, cache, config.reference, elsewhere)
        trim(is_in_use, size_limit())
        return image

    def send_to_other_registries(self, manifest: Manifest, step: Step) -> None:
        """From this machine's cache, if this run has uploaded from it. Else each blob is copied from the first."""
        if self._uploader is None:
            return
        sources = self.context.repositories.records.sources
        for repository in sources:
            if repository.connection.host != self.repository.connection.host:
                others = [self.repository, *sources]
                with closing(Uploader(repository, self._uploader.cache, others, self._at_once)) as uploader:
                    uploader.finish(manifest, step)

    def close(self) -> None:
        if self._uploader:
            self._uploader.close()

    def _layers_of(self, digests: Mapping[str, str]) -> Mapping[str, Layer]:
        if self.context.services.engine.has_containerd_store:  # which has kept the base's own blobs
            return {}
        bases = [
            (repository, digests[name]) for name, repository in self._base_repositories().items() if name in digests
        ]
        return base_layers(bases, self.spec.row.target.architecture)

    def _base_repositories(self) -> dict[str, Repository]:
        """Those in the same registry, which can mount their layers."""
        found = {}
        for base in base_names(self.spec.row):
            name = re.sub(r"(:[\w.-]+)?(@.*)?$", "", base)
            if split_repository(name)[0] == self.repository.connection.host:
                found[base] = self.context.services.repository(name)
        return found


def push(uploads: Uploads, config: ImageConfig, step: Step) -> Manifest:
    """Either way, the manifest names the config of the image with this id, and so the content of each layer."""
    repository, tag = uploads.repository, WORKING.tag(short(uploads.spec.recipe))
    try:
        manifest = uploads.image_to_send(config).manifest
    except NotExported as reason:
        uploads.note(f"The engine pushes the image, as {reason.message}.")
        manifest = write_series(repository, tag, partial(_push_by_engine, uploads, config.reference, step))
        step.summary = f"{size_text(manifest.size)} in {repository.name}"
        return manifest
    assert config.reference in manifest.image_ids, "the cache gives an image by its id"
    uploads.uploader.finish(manifest, step)
    WORKING.write(repository, short(uploads.spec.recipe), manifest)
    step.summary = (
        f"{size_text(manifest.size)} in {repository.name}, {size_text(uploads.uploader.bytes_sent)} of it sent"
    )
    return repository.manifest(manifest.digest)  # as the registry serves it


def _push_by_engine(uploads: Uploads, image_id: str, step: Step, tag: str) -> Manifest:
    services, repository = uploads.context.services, uploads.repository
    services.store.note_name(uploads.spec, f"{repository.name}:{tag}")
    try:
        return transfer.push(services.engine, image_id, repository, tag, step)
    except RegistryError as error:
        if is_transient(error.message):  # the engine gives the registry's answer only as text
            raise
        raise Refused(error.message, error.hint) from error
