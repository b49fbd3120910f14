"""Reads an image from its registry, with no engine."""

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from torchkiln.errors import RegistryError
from torchkiln.oci.image import ImageConfig
from torchkiln.oci.manifest import Manifest
from torchkiln.oci.registry import Repository
from torchkiln.retry import Transient, retrying
from torchkiln.target import ARCHITECTURES


@dataclass(frozen=True)
class Remote:
    """Represents an image or an index in one repository."""

    repository: Repository
    manifest: Manifest
    config: ImageConfig = field(repr=False)

    @property
    def reference(self) -> str:
        return self.config.reference


def remote_of(repository: Repository, manifest: Manifest) -> Remote:
    return Remote(repository, manifest, config_in_registry(repository, manifest))


def find_image(repositories: Iterable[Repository], digest: str) -> Remote | None:
    for repository in repositories:
        if manifest := repository.find_manifest(digest):
            return remote_of(repository, manifest)
    return None


def platform_image(repository: Repository, held: Manifest, platform: str) -> Remote | None:
    """Return what a tag with this manifest gives to a machine of that platform, or None if it has nothing for it."""
    if held.platforms:
        return find_image([repository], held.platforms[platform]) if platform in held.platforms else None
    image = remote_of(repository, held)
    return image if image.config.platform == platform or image.config.platform not in ARCHITECTURES else None


def config_in_registry(repository: Repository, manifest: Manifest) -> ImageConfig:
    stored = repository.config_of(manifest)
    platform = f"{stored.get('os')}/{stored.get('architecture')}"
    steps = (entry.get("created_by", "") for entry in stored.get("history") or ())
    diff_ids = (stored.get("rootfs") or {}).get("diff_ids") or ()
    return ImageConfig.of(f"{repository.name}@{manifest.digest}", platform, stored.get("config") or {}, steps, diff_ids)


def image_for_platform(repository: Repository, manifest: Manifest, platform: str) -> Manifest:
    """The manifest itself, or the one that this index names for the platform."""
    if digest := manifest.platforms.get(platform):
        manifest = repository.manifest(digest)
    if not manifest.blobs:
        raise RegistryError(f"{repository.name}@{manifest.digest} holds no image for {platform}.", "Check the name.")
    return manifest


def download_layout(repository: Repository, manifest: Manifest, folder: Path, advance: Callable[[int], None]) -> None:
    """Writes the image as an OCI layout. Each blob is held to its digest. `advance` hears of the bytes so far."""
    done = 0

    def download(digest: str) -> None:
        hasher, size = hashlib.new(digest.partition(":")[0]), 0
        with _blob_path(folder, digest).open("wb") as file:
            for chunk in repository.connection.stream(f"blobs/{digest}"):
                hasher.update(chunk)
                size += file.write(chunk)
                advance(done + size)
        if not digest.endswith(f":{hasher.hexdigest()}"):
            damaged = f"{repository.name} gave other bytes than {digest}."
            raise Transient(RegistryError(damaged, "Check its storage, and any proxy."))

    for blob in manifest.blobs:
        if not _blob_path(folder, blob["digest"]).exists():  # an image may hold one layer twice
            retrying(partial(download, blob["digest"]))
        done += blob["size"]
    _blob_path(folder, manifest.digest).write_bytes(manifest.body)
    entry = {"mediaType": manifest.media_type, "digest": manifest.digest, "size": len(manifest.body)}
    (folder / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [entry]}))
    (folder / "oci-layout").write_text(json.dumps({"imageLayoutVersion": "1.0.0"}))


def _blob_path(folder: Path, digest: str) -> Path:
    path = folder.joinpath("blobs", *digest.split(":"))
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
