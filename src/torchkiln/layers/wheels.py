"""From a group of pins to their layer: out of the cache, or else downloaded and made."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import BinaryIO

from torchkiln.layers.cache import Cache, file_digest
from torchkiln.layers.download import Downloader, Link, NotDownloaded, wheel_rank
from torchkiln.layers.overlaps import Checksums, checksums_of
from torchkiln.layers.python import Python
from torchkiln.layers.tar import File, Layer, write_layer
from torchkiln.layers.wheel import installed_files, package_of, site_packages
from torchkiln.lock.file import Pin

# What dockerfiles/finish.py looks for in site-packages. It needs only the names, but for one file that it runs.
FINISH_LISTS = re.compile(r"nvidia/.*|torch/lib/[^/]*")
FINISH_RUNS = "torch/version.py"
# dockerfiles/install.py reads these, to settle overlaps with the packages that the builder installs.
PACKAGE_FILES = re.compile(r"[^/]+\.dist-info/(METADATA|RECORD)")


def layer_label(label: str, python: str, machine: str) -> str:
    """Says that the cache has a wheel's layer. Each Python and each CPU has another."""
    return f"{label}@{python}-{machine}"


@dataclass(frozen=True)
class Group:
    """The pins that share a layer."""

    name: str
    pins: tuple[Pin, ...]  # in the order of installation
    labels: tuple[str, ...]  # one for each pin
    is_large: bool  # then it has one pin
    compiled: Path | None = None  # a wheel on this machine, in place of any pin
    left_out: tuple[str, ...] = ()  # paths for which a wheel in a lower layer has precedence


@dataclass(frozen=True)
class WheelLayer:
    layer: Layer
    sources: Layer  # for the builder: files/ to compile, and outline/ to stand in for the layer
    sdists: tuple[Pin, ...]  # not in the layer
    was_cached: bool
    checksums: Checksums


class WheelLayers:
    """`make` may run in several threads."""

    def __init__(
        self, cache: Cache, downloader: Downloader, python: Python, advance: Callable[[Pin, int], None]
    ) -> None:
        """`advance` gets the bytes of a pin that are here. It is called often, and may raise to stop the work."""
        self._cache, self._downloader, self._python, self._advance = cache, downloader, python, advance
        self._links: dict[Pin, Link] = {}

    def make(self, group: Group) -> WheelLayer:
        cache, labels = self._cache, group.labels
        filenames = {pin: self._filename(pin, labels[number]) for number, pin in enumerate(group.pins)}
        wheels = {pin: name for pin, name in filenames.items() if name.endswith(".whl")}
        key = [self._python.version, [[pin.with_hashes, name] for pin, name in wheels.items()]]
        if group.compiled:
            key.append(file_digest(group.compiled))
        if group.left_out:
            key.append(list(group.left_out))
        with cache.lock(key):
            layer, sources = (cache.find_layer([part, key], labels) for part in ("layer", "sources"))
            checksums = cache.recall(["checksums", key], labels)
            was_cached = bool(layer and sources and checksums is not None)
            if not (layer and sources and was_cached):
                layer, sources, checksums = self._write(group, wheels)
                cache.note_layer(["layer", key], layer, labels)
                cache.note_layer(["sources", key], sources, labels)
                cache.remember(["checksums", key], checksums, labels)
        cache.note_layer(layer.diff_id, layer, labels)
        cache.has(layer.digest, [layer_label(label, self._python.version, self._python.machine) for label in labels])
        for pin in group.pins:
            self._advance(pin, pin.size)
        sdists = tuple(pin for pin in group.pins if pin not in wheels)
        return WheelLayer(layer, sources, sdists, was_cached, checksums)

    def _filename(self, pin: Pin, label: str) -> str:
        """Noted apart from the layer, so that two bases which take the same file share it."""
        key = ["filename", pin.with_hashes, asdict(self._python)]
        if name := self._cache.recall(key, [label]):
            return str(name)
        name = self._link(pin).filename
        if name.endswith(".whl") and not wheel_rank(name, pin, self._python):
            raise NotDownloaded(f"the wheel at the URL of {pin.name} does not suit the base")
        self._cache.remember(key, name, [label])
        return name

    def _link(self, pin: Pin) -> Link:
        if pin not in self._links:
            self._links[pin] = self._downloader.find(pin, self._python)
        return self._links[pin]

    def _write(self, group: Group, wheels: dict[Pin, str]) -> tuple[Layer, Layer, Checksums]:
        """Return the group's layer, the layer of its sources, and the checksums of its wheels' files."""
        packages: dict[str, list[File]] = {}
        with ExitStack() as stack:
            for pin, filename in wheels.items():
                wheel = self._open(stack, group, pin, filename)
                url = pin.version if "://" in pin.version else None
                packages[pin.name] = installed_files(wheel, filename, self._python.version, url)
            if group.compiled:
                wheel, filename = stack.enter_context(group.compiled.open("rb")), group.compiled.name
                packages[package_of(filename)] = installed_files(wheel, filename, self._python.version)
            left_out = set(group.left_out)
            files = [file for each in packages.values() for file in each if file.path not in left_out]
            layer, sources = self._keep(files, group), self._keep(list(self._sources(files)), group)
        if group.is_large and wheels:  # it shares its layer with no other, so it is not needed again
            Path(wheel.name).unlink()
        return layer, sources, {name: checksums_of(each) for name, each in packages.items()}

    def _open(self, stack: ExitStack, group: Group, pin: Pin, filename: str) -> BinaryIO:
        cache, key, labels = self._cache, ["wheel", pin.with_hashes, filename], [group.labels[group.pins.index(pin)]]
        with ExitStack() as held:
            held.enter_context(cache.lock(key))  # another run may have this wheel in another group
            digest = cache.recall(key, labels)
            if not (digest and cache.has(digest, labels)):
                link, path = self._link(pin), cache.download_path(key, labels)
                if link.filename != filename:
                    cache.remember(["filename", pin.with_hashes, asdict(self._python)], None)
                    raise NotDownloaded(f"the index no longer has the file of {pin.name} that it had")
                digest = self._downloader.download(link, pin, path, lambda size: self._advance(pin, size))
                if group.is_large:
                    stack.enter_context(held.pop_all())  # until its file is gone again
                    return stack.enter_context(path.open("rb"))
                cache.keep(path.open("rb"), digest, labels)
                cache.remember(key, digest, labels)
        return stack.enter_context(cache.path(digest).open("rb"))

    def _keep(self, files: Sequence[File], group: Group) -> Layer:
        def check_in() -> None:
            for pin in group.pins[:1]:
                self._advance(pin, 0)

        with self._cache.writing() as file:
            layer = write_layer(files, file, check_in)
            self._cache.keep(file, layer.digest, group.labels)
        return layer

    def _sources(self, files: Sequence[File]) -> Iterator[File]:
        site = f"{site_packages(self._python.version)}/"
        for file in files:
            name = file.path.removeprefix(site)
            if name.endswith(".py") and file.path.startswith(site):
                yield replace(file, path=f"files/{file.path}")
            if name == FINISH_RUNS or PACKAGE_FILES.fullmatch(name):
                yield replace(file, path=f"outline/{file.path}")
            elif FINISH_LISTS.fullmatch(name):
                yield File(f"outline/{file.path}", None if file.content is None else b"")
