"""A compiled wheel in a registry: a plain image of one file, as some registries refuse other media types."""

import json
import re
import shutil
import tarfile
import zlib
from datetime import datetime, timezone
from functools import partial
from pathlib import Path

from torchkiln.building.source.wheel_file import is_whole, stamp_of
from torchkiln.errors import RegistryError
from torchkiln.layers.deflate import CHUNK, Gzip
from torchkiln.layers.image import LayeredImage
from torchkiln.layers.tar import END, FIXED_TIME, Layer, header, padding
from torchkiln.oci.manifest import OCI_MANIFEST
from torchkiln.oci.pulling import download_layout
from torchkiln.oci.registry import Repository
from torchkiln.oci.upload import Upload
from torchkiln.progress import Step
from torchkiln.records.kinds import WHEEL
from torchkiln.retry import retrying

WHEEL_NAME = re.compile(r"\w[\w.+!]*(-[\w.+!]+){4,5}\.whl", re.ASCII)


class DamagedWheel(Exception):
    """The tag holds something else, or the registry has lost or damaged a part of the wheel."""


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
    download_layout(repository, manifest, folder, lambda done: step.advance(done, manifest.size))
    try:
        with tarfile.open(folder.joinpath("blobs", *manifest.blobs[1]["digest"].split(":")), "r|gz") as archive:
            entry = archive.next()
            content = archive.extractfile(entry) if entry and entry.isfile() else None
            if not (entry and content and WHEEL_NAME.fullmatch(entry.name)):
                raise DamagedWheel
            with (folder / entry.name).open("wb") as file:
                shutil.copyfileobj(content, file)
    except (tarfile.TarError, zlib.error, EOFError):
        raise DamagedWheel from None
    if stamp_of(folder / entry.name).get("key") != key or not is_whole(folder / entry.name):
        raise DamagedWheel
    return folder / entry.name


def upload_wheel(repository: Repository, key: str, wheel: Path, folder: Path, step: Step) -> None:
    layer = _write_layer(wheel, path := folder / "layer")
    upload = Upload(repository, path, layer.digest, lambda sent: step.advance(sent, layer.size))
    retrying(partial(upload.attempt, lambda: None if repository.has_blob(layer.digest) else repository.start_upload()))
    config = {
        "architecture": "unknown",
        "os": "unknown",
        "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),  # `gc` spares a recent one
        "rootfs": {"type": "layers", "diff_ids": [layer.diff_id]},
    }
    image = LayeredImage.of(json.dumps(config).encode(), [layer], OCI_MANIFEST)
    repository.put_blob(image.config)
    WHEEL.write(repository, key, image.manifest)


def _write_layer(wheel: Path, path: Path) -> Layer:
    entry = tarfile.TarInfo(wheel.name)
    entry.size, entry.mtime = wheel.stat().st_size, FIXED_TIME
    with wheel.open("rb") as source, path.open("wb") as target:
        gzip = Gzip(target)
        gzip.store(header(entry))
        while chunk := source.read(CHUNK):  # a wheel is compressed already
            gzip.store(chunk)
        gzip.store(padding(entry.size) + END)
        gzip.close()
    return Layer.of(gzip)
