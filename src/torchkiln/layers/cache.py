"""Layers and small wheels on this machine, shared by all rows and runs.

blobs/      by their hash, which is checked before each use
notes/      which blobs came of which input, by a hash of that input
downloads/  wheels that have not wholly arrived, or are not a layer yet
work/       what is being written, in a folder for each image
claims/     for each image, the files above that it uses. While a run works on the image, they stay.
"""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote, unquote

from filelock import FileLock

from torchkiln.files import remove_folder, state_dir
from torchkiln.fingerprint import digest as hash_of
from torchkiln.layers.deflate import CHUNK
from torchkiln.layers.tar import Layer
from torchkiln.oci.manifest import digest_of

FORMAT = 2  # part of every key. Raise it when a wheel is to give other files.
KEPT = ("blobs", "notes", "downloads")


def cache_folder() -> Path:
    return state_dir("layers")


def file_digest(path: Path) -> str:
    hasher = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(CHUNK):
            hasher.update(chunk)
    return f"sha256:{hasher.hexdigest()}"


class Cache:
    """One image's use of the cache. The caller holds that image's lock.

    `labels` name the wheels that a file is for, so that a prune can keep it for a later row.
    """

    def __init__(self, image: str) -> None:
        self._root = cache_folder()
        self._name = quote(image, safe="")
        self._checked: set[str] = set()
        for folder in (*KEPT, "claims", "locks"):
            (self._root / folder).mkdir(exist_ok=True)

    def path(self, digest: str) -> Path:
        return self._root / "blobs" / digest.replace(":", "-")

    def has(self, digest: str, labels: Sequence[str] = ()) -> bool:
        """A damaged blob counts as missing."""
        path = self._claim(self.path(digest), labels)
        with suppress(FileNotFoundError):
            if (digest in self._checked and path.exists()) or file_digest(path) == digest:
                self._checked.add(digest)
                return True
        return False

    def read(self, digest: str) -> bytes | None:
        return self.path(digest).read_bytes() if self.has(digest) else None

    def put(self, data: bytes) -> None:
        with self.writing() as file:
            file.write(data)
            self.keep(file, digest_of(data))

    @contextmanager
    def writing(self) -> Iterator[BinaryIO]:
        """A new file, which goes again unless it is given to `keep`."""
        handle, name = tempfile.mkstemp(dir=state_dir("layers", "work", self._name))
        os.close(handle)
        try:
            with open(name, "wb", buffering=CHUNK) as file:
                yield file
        finally:
            Path(name).unlink(missing_ok=True)

    def keep(self, file: BinaryIO, digest: str, labels: Sequence[str] = ()) -> None:
        """Makes a blob of a file whose hash the caller knows. No fsync: what a crash damages fails its check."""
        file.close()
        os.replace(file.name, self._claim(self.path(digest), labels))
        self._checked.add(digest)

    def download_path(self, key: object, labels: Sequence[str]) -> Path:
        return self._claim(self._keyed("downloads", key), labels)

    def lock(self, key: object) -> FileLock:
        """So that two runs do not do one piece of work."""
        return FileLock(self._keyed("locks", key))

    def recall(self, key: object, labels: Sequence[str] = ()) -> Any:
        """None if there is no note, or a damaged one."""
        path = self._claim(self._keyed("notes", key), labels)
        with suppress(FileNotFoundError, ValueError):
            check, _, text = path.read_text("utf-8").partition("\n")
            if check == hash_of([path.name, text]):
                return json.loads(text)
        return None

    def remember(self, key: object, value: object, labels: Sequence[str] = ()) -> None:
        path, text = self._claim(self._keyed("notes", key), labels), json.dumps(value)
        with self.writing() as file:
            file.write(f"{hash_of([path.name, text])}\n{text}".encode())
            file.close()
            os.replace(file.name, path)

    def find_layer(self, key: object, labels: Sequence[str] = ()) -> Layer | None:
        fields = self.recall(key, labels)
        return Layer(**fields) if fields and self.has(fields["digest"], labels) else None

    def note_layer(self, key: object, layer: Layer, labels: Sequence[str] = ()) -> None:
        self.remember(key, asdict(layer), labels)

    def _keyed(self, folder: str, key: object) -> Path:
        return self._root / folder / hash_of([FORMAT, key])

    def _claim(self, path: Path, labels: Sequence[str]) -> Path:
        """Before any look at the file, so that no other run removes it between that look and its use."""
        with _whole_cache(), (self._root / "claims" / self._name).open("a", encoding="utf-8") as claims:
            claims.write(" ".join([f"\n{path.parent.name}/{path.name}", *labels]))
            with suppress(FileNotFoundError):
                os.utime(path)
        return path


def claimed_labels() -> set[str]:
    """The wheels that have a blob."""
    with _whole_cache():
        claims = [claim for each in _claims().values() for claim in each.items()]
    found = [labels for name, labels in claims if name.startswith("blobs/") and (cache_folder() / name).exists()]
    return set().union(*found)


def trim(is_in_use: Callable[[str], bool], limit: float) -> int:
    """Removes what has gone unused for longest, down to `limit` bytes or to what live runs use. Counts the bytes."""
    root = cache_folder()
    with _whole_cache():
        claims = _claims()
        live = {image for image in claims if is_in_use(image)}
        kept = {root / name for image in live for name in claims[image]}
        files = [(status, path) for folder in KEPT for path in root.glob(f"{folder}/*") if (status := _status(path))]
        total = left = sum(status.st_size for status, _ in files)
        for status, path in sorted(files, key=lambda pair: pair[0].st_mtime_ns):
            if path not in kept and (left > limit or not limit):
                path.unlink(missing_ok=True)
                left -= status.st_size
        for image in claims.keys() - live:
            remove_folder(root / "work" / quote(image, safe=""))
            _save_claims(image, {name: labels for name, labels in claims[image].items() if (root / name).exists()})
    return total - left


def release(images: Collection[str], keep: Collection[str] = ()) -> int:
    """Removes the files that only these images use, but not those of the wheels in `keep`. Counts the bytes."""
    root, freed = cache_folder(), 0
    with _whole_cache():
        claims = _claims()
        before = {name for each in claims.values() for name in each}
        for image in claims.keys() & set(images):
            claims[image] = {name: labels for name, labels in claims[image].items() if labels & set(keep)}
            _save_claims(image, claims[image])
            remove_folder(root / "work" / quote(image, safe=""))
        for name in before.difference(*claims.values()):
            if status := _status(root / name):
                (root / name).unlink(missing_ok=True)
                freed += status.st_size
    return freed


def _whole_cache() -> FileLock:
    return FileLock(cache_folder() / "lock", poll_interval=0.002)


def _status(path: Path) -> os.stat_result | None:
    with suppress(FileNotFoundError):  # a live run's download may become a blob at any time
        return path.stat()
    return None


def _claims() -> dict[str, dict[str, set[str]]]:
    """For each image, its files with their labels. A line that names no file of the cache is damage."""
    claims: dict[str, dict[str, set[str]]] = {}
    for path in cache_folder().glob("claims/*"):
        files = claims[unquote(path.name)] = {}
        for name, *labels in filter(None, map(str.split, path.read_text("utf-8", "replace").splitlines())):
            folder, _, file = name.partition("/")
            if folder in KEPT and len(file) < 200 and file.replace("-", "").isalnum():
                files.setdefault(name, set()).update(labels)
    return claims


def _save_claims(image: str, files: dict[str, set[str]]) -> None:
    """It only ever shortens the file, so it works on a full disk."""
    path = cache_folder() / "claims" / quote(image, safe="")
    if not files:
        path.unlink()
        return
    with path.open("r+", encoding="utf-8") as file:
        file.write("\n".join(" ".join([name, *sorted(labels)]) for name, labels in files.items()))
        file.truncate()
