"""Makes the layer of a group of wheels, unless the content store has it already."""

import csv
import posixpath
import re
import tarfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path
from typing import BinaryIO

from packaging.utils import canonicalize_name

from torchkiln.fingerprint import digest, fingerprint
from torchkiln.layers.download import Downloader, Link, NotDownloaded
from torchkiln.layers.groups import Checksums, Group, checksums_of, label_of
from torchkiln.layers.python import Python, wheel_rank
from torchkiln.layers.tar import END, File, header, padding, write_tar
from torchkiln.layers.wheel import installed_files, site_packages
from torchkiln.lock.file import Pin
from torchkiln.oci.deflate import Gzip
from torchkiln.oci.model import Layer
from torchkiln.oci.store import ContentStore, locked, peek_note

# What dockerfiles/finish.py looks for in site-packages. It needs only the names, except of the files that it reads.
FINISH_LISTS = re.compile(r"nvidia/.*|torch/lib/[^/]*")
FINISH_READS = re.compile(r"torch/version\.py")
# The code that decides what a wheel's layer contains. Downloading does not: the lock's hash fixes the wheel.
LAYER_CODE = ("groups.py", "python.py", "tar.py", "wheel.py", "wheels.py")


@cache
def code_id(folder: Path = Path(__file__).parent) -> str:
    """Hash the code that makes layers. This is in each recipe and each layer's key, so that a fix takes effect."""
    return digest([fingerprint(name, (folder / name).read_bytes()) for name in LAYER_CODE])


@dataclass(frozen=True)
class WheelLayer:
    group: Group
    layer: Layer
    sources: Layer  # the Python files, for the builder to compile
    listing: Layer  # the files that finish.py looks for, mostly empty
    checksums: Checksums
    sdists: tuple[Pin, ...]  # the group's pins that have no wheel, and so are not in the layer
    was_cached: bool


class WheelLayers:
    """Makes layers for one build. `make` may run in several threads at once."""

    def __init__(
        self,
        store: ContentStore,
        downloader: Downloader,
        advance: Callable[[Pin, int], None],
        for_other_pythons: Collection[Pin] = (),
    ) -> None:
        """Set up the work. `advance` gets a pin's downloaded bytes. It is called often, and may raise to cancel.

        A large wheel is removed once it is a layer, unless it is one of `for_other_pythons` and suits any Python.
        """
        self._for_other_pythons = {pin.requirement for pin in for_other_pythons}
        self._store, self._downloader, self._advance = store, downloader, advance
        self._links: dict[tuple[Pin, Python], Link] = {}
        self._written: set[str] = set()  # the diff ids of the layers that this build did not find in the store

    def make(self, group: Group, python: Python) -> WheelLayer:
        store, labels = self._store, group.labels
        filenames = {pin: self._filename(pin, python) for pin in group.pins}
        wheels = {pin: name for pin, name in filenames.items() if name.endswith(".whl")}
        contents = [[pin.with_hashes, name] for pin, name in wheels.items()]
        key = [code_id(), python.version, contents, group.compiled and group.compiled.digest, group.left_out]
        with locked(key):
            note = store.get_note(key, labels) or {"layers": [None]}
            layers = [store.find_layer(diff_id, labels) for diff_id in note["layers"]]
            if not all(layers):
                made, checksums = self._write(group, wheels, python)
                self._written.add(made[0].diff_id)
                layers, note = [*made], {"layers": [layer.diff_id for layer in made], "checksums": checksums}
                store.put_note(key, note, labels)
        layer, sources, listing = filter(None, layers)
        for pin in group.pins:
            store.put_note(_last_layer_key(pin, python.version, python.machine), layer.diff_id, labels)
            self._advance(pin, pin.size)
        sdists = tuple(pin for pin in group.pins if pin not in wheels)
        return WheelLayer(group, layer, sources, listing, note["checksums"], sdists, layer.diff_id not in self._written)

    def _filename(self, pin: Pin, python: Python) -> str:
        """Return the name of the pin's best file. It is noted apart, so that bases with one file share its layer."""
        if name := self._store.get_note(_filename_key(pin, python), [label_of(pin)]):
            return str(name)
        name = self._link(pin, python).filename
        if name.endswith(".whl") and not wheel_rank(name, pin, python):
            raise NotDownloaded(f"the wheel at the URL of {pin.name} does not suit the base")
        self._store.put_note(_filename_key(pin, python), name, [label_of(pin)])
        return name

    def _link(self, pin: Pin, python: Python) -> Link:
        if (pin, python) not in self._links:
            self._links[pin, python] = self._downloader.find(pin, python)
        return self._links[pin, python]

    def _write(self, group: Group, wheels: dict[Pin, str], python: Python) -> tuple[list[Layer], Checksums]:
        """Return the group's layer, sources and listing, and the checksums of its wheels' files."""

        def raise_if_cancelled() -> None:
            for pin in group.pins[:1]:
                self._advance(pin, 0)

        packages: dict[str, list[File]] = {}
        left_out = set(group.left_out)
        with ExitStack() as stack:
            for pin, filename in wheels.items():
                is_needed_again = pin.requirement in self._for_other_pythons and "py3-none-" in filename
                wheel = self._open(stack, pin, filename, python, keep=is_needed_again or not group.is_large)
                url = pin.version if "://" in pin.version else None
                packages[pin.name] = installed_files(wheel, filename, python.version, url)
            if group.compiled:
                wheel = stack.enter_context(group.compiled.path.open("rb"))
                packages[group.compiled.name] = installed_files(wheel, group.compiled.filename, python.version)
            files = [file for each in packages.values() for file in each if file.path not in left_out]
            site = f"{site_packages(python.version)}/"
            sources = [file for file in files if file.path.startswith(site) and file.path.endswith(".py")]
            layers = [
                self._store.put_layer(partial(write_tar, each, raise_if_cancelled=raise_if_cancelled), group.labels)
                for each in (files, sources, list(_listing(files, site)))
            ]
            if group.is_large and wheels and not self._store.is_blob(Path(wheel.name)):
                Path(wheel.name).unlink()
        return layers, {name: checksums_of(each) for name, each in packages.items()}

    def _open(self, stack: ExitStack, pin: Pin, filename: str, python: Python, *, keep: bool) -> BinaryIO:
        """Open a wheel, after downloading it if the store lacks it. With `keep`, it becomes a blob of the store."""
        store, key, labels = self._store, ["wheel", pin.with_hashes, filename], [label_of(pin)]
        with ExitStack() as lock:
            lock.enter_context(locked(key))  # another run may have this wheel in another group
            stored = store.get_note(key, labels)
            if not (stored and store.has_blob(stored, labels)):
                link, path = self._link(pin, python), store.download_path(key, labels)
                if link.filename != filename:
                    store.put_note(_filename_key(pin, python), None)
                    raise NotDownloaded(f"the index no longer has the file of {pin.name} that it had")
                stored = self._downloader.download(link, pin, path, partial(self._advance, pin))
                if not keep:
                    stack.enter_context(lock.pop_all())  # until the file is removed
                    return stack.enter_context(path.open("rb"))
                store.keep(path.open("rb"), stored, labels)
                store.put_note(key, stored, labels)
        return stack.enter_context(store.path(stored).open("rb"))


def last_layer_of(pin: Pin, python: str, machine: str) -> str | None:
    """Return the diff id of the stored layer that this wheel was last put in, for an estimate of disk space."""
    diff_id = peek_note(_last_layer_key(pin, python, machine))
    return str(diff_id) if diff_id and peek_note(diff_id) else None


def write_sdists(installed: Path, wheels: Checksums, install_order: Sequence[str], gzip: Gzip) -> None:
    """Copy the tar of the sdists that the builder has installed, without each file that a later wheel has too."""
    rank = {name: number for number, name in enumerate(install_order)}
    wheel_ranks = {path: rank[name] for name in install_order for path in wheels.get(name, ())}
    with tarfile.open(installed) as archive:
        sdist_ranks: dict[str, int] = {}
        for name, path in _recorded_files(archive):
            sdist_ranks[path] = max(sdist_ranks.get(path, -1), rank.get(name, -1))
        lost = {path for path, own in sdist_ranks.items() if wheel_ranks.get(path, -1) > own}
        for entry in archive:
            source = re.sub(r"__pycache__/([^/]+)\.[^./]+\.pyc$", r"\1.py", entry.name)
            if entry.name not in lost and source not in lost:
                gzip.store(header(entry))
                if entry.isfile() and (content := archive.extractfile(entry)):
                    gzip.compress_file(content)
                    gzip.store(padding(entry.size))
    gzip.store(END)


def _recorded_files(archive: tarfile.TarFile) -> Iterator[tuple[str, str]]:
    """Yield the package and the path of each file that a RECORD in the archive lists."""
    for entry in archive.getmembers():
        found = re.fullmatch(r"(.*/site-packages)/([^/]+)-[^/-]+\.dist-info/RECORD", entry.name)
        if found and (record := archive.extractfile(entry)):
            for row in filter(None, csv.reader(record.read().decode().splitlines())):
                yield canonicalize_name(found[2]), posixpath.normpath(f"{found[1]}/{row[0]}")


def _listing(files: Sequence[File], site: str) -> Iterator[File]:
    for file in files:
        name = file.path.removeprefix(site)
        if FINISH_READS.fullmatch(name):
            yield file
        elif FINISH_LISTS.fullmatch(name):
            yield File(file.path, None if file.content is None else b"")


def _filename_key(pin: Pin, python: Python) -> object:
    return ["filename", code_id(), pin.with_hashes, asdict(python)]


def _last_layer_key(pin: Pin, python: str, machine: str) -> object:
    return ["last layer", code_id(), label_of(pin), python, machine]
