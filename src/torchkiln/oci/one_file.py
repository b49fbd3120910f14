"""Stores one small file in a registry as a plain image, because some registries refuse unknown media types."""

import gzip
import io
import json
import tarfile
import zlib
from typing import Any

from pydantic_core import from_json

from torchkiln.oci.manifest import OCI_MANIFEST, Manifest, digest_of
from torchkiln.oci.registry import Repository

MAX_BYTES = 10_000_000  # unpacked


def upload_file(repository: Repository, name: str, text: str) -> Manifest:
    """Upload the blobs, and return the manifest for the caller to put under a tag."""
    archive = _archive(name, text.encode())
    layer = repository.put_blob(gzip.compress(archive, mtime=0))
    config = {
        "architecture": "unknown",
        "os": "unknown",
        "rootfs": {"type": "layers", "diff_ids": [digest_of(archive)]},
    }
    described = repository.put_blob(json.dumps(config).encode())
    manifest = {
        "schemaVersion": 2,
        "mediaType": OCI_MANIFEST,
        "config": {"mediaType": "application/vnd.oci.image.config.v1+json", **described},
        "layers": [{"mediaType": "application/vnd.oci.image.layer.v1.tar+gzip", **layer}],
    }
    return Manifest(json.dumps(manifest).encode(), OCI_MANIFEST)


def download_json(repository: Repository, manifest: Manifest, name: str) -> Any:
    """Return the file's JSON, or None if the file is missing or damaged."""
    try:
        return from_json(download_file(repository, manifest, name))
    except (ValueError, RecursionError):
        return None


def download_file(repository: Repository, manifest: Manifest, name: str) -> bytes:
    """Return the file's bytes, which are empty if it is missing or damaged."""
    is_one_file = len(manifest.blobs) == 2 and manifest.size <= MAX_BYTES
    layer = repository.blob(manifest.blobs[1]["digest"]) if is_one_file else None
    try:
        unpacked = gzip.GzipFile(fileobj=io.BytesIO(layer or b"")).read(MAX_BYTES)
        with tarfile.open(fileobj=io.BytesIO(unpacked), mode="r:") as archive:
            return (archive.extractfile(name) or io.BytesIO()).read(MAX_BYTES)
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, KeyError, ValueError, EOFError, RecursionError):
        return b""


def _archive(name: str, content: bytes) -> bytes:
    data, member = io.BytesIO(), tarfile.TarInfo(name)
    member.size = len(content)
    with tarfile.open(fileobj=data, mode="w") as archive:
        archive.addfile(member, io.BytesIO(content))
    return data.getvalue()
