"""Stores a compiled wheel in a registry as a plain one-file image, as some registries refuse other media types."""

import json
import re
import shutil
import tarfile
import zlib
from datetime import datetime, timezone
from functools import partial
from pathlib import Path

from torchkiln.errors import RegistryError
from torchkiln.layers.tar import END, FIXED_TIME, header, padding
from torchkiln.oci.copy import blob_path, copy_image, write_layout
from torchkiln.oci.deflate import CHUNK, Gzip
from torchkiln.oci.manifest import OCI_MANIFEST
from torchkiln.oci.model import Image
from torchkiln.oci.registry import Repository
from torchkiln.oci.store import ContentStore, locked, release
from torchkiln.progress import Step
from torchkiln.records.kinds import WHEEL

WHEEL_NAME = re.compile(r"\w[\w.+!]*(-[\w.+!]+){4,5}\.whl", re.ASCII)


class DamagedWheel(Exception):
    """The tag points to something else, or the registry has lost or damaged a part of the wheel."""


def download_wheel(repository: Repository, key: str, folder: Path, step: Step) -> Path:
    try:
        return _download(repository, key, folder, step)
    except RegistryError as error:
        WHEEL.exists(repository, key)  # which raises if the registry is at fault, and not this one wheel
        raise DamagedWheel from error


def _download(repository: Repository, key: str, folder: Path, step: Step) -> Path:
    versions = WHEEL.read(repository, key)
    if not versions:
        raise DamagedWheel
    manifest = versions[-1]
    if len(manifest.blobs) != 2:
        raise DamagedWheel
    write_layout(repository, manifest, folder, lambda done: step.advance(done, manifest.size))
    try:
        with tarfile.open(folder / blob_path(manifest.blobs[1]["digest"]), "r|gz") as archive:
            entry = archive.next()
            content = archive.extractfile(entry) if entry and entry.isfile() else None
            if not (entry and content and WHEEL_NAME.fullmatch(entry.name)):
                raise DamagedWheel
            with (folder / entry.name).open("wb") as file:
                shutil.copyfileobj(content, file)
    except (tarfile.TarError, zlib.error, EOFError):
        raise DamagedWheel from None
    return folder / entry.name


def upload_wheel(repository: Repository, key: str, filename: str, wheel: Path, step: Step) -> None:
    owner = f"upload of {key}"
    with locked(owner):
        store = ContentStore(owner)
        try:
            layer = store.put_layer(partial(_write_tar, filename, wheel))
            config = {
                "architecture": "unknown",
                "os": "unknown",
                "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),  # `gc` spares a recent one
                "rootfs": {"type": "layers", "diff_ids": [layer.diff_id]},
            }
            image = Image.create(store, json.dumps(config).encode(), [layer], OCI_MANIFEST)
            store.put_blob(image.config_blob)
            copy_image(image, repository, step)
        finally:
            release([owner])
    WHEEL.write(repository, key, image.manifest)


def _write_tar(filename: str, wheel: Path, gzip: Gzip) -> None:
    entry = tarfile.TarInfo(filename)
    entry.size, entry.mtime = wheel.stat().st_size, FIXED_TIME
    gzip.store(header(entry))
    with wheel.open("rb") as source:
        while chunk := source.read(CHUNK):  # a wheel is compressed already
            gzip.store(chunk)
    gzip.store(padding(entry.size) + END)
