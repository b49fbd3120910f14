"""Finds the file of a pin in the host's indexes, and downloads it."""

from collections.abc import Callable, Iterator
from pathlib import Path

from torchkiln.layers.python import Python, wheel_rank
from torchkiln.lock.file import Pin
from torchkiln.lock.index import Index, Link, NotDownloaded, Transfer
from torchkiln.lock.network import Network

__all__ = ["Downloader", "Link", "NotDownloaded"]


class Downloader:
    def __init__(self, network: Network, ca: Path) -> None:
        self._network, self._index = network, Index(network, ca)

    def close(self) -> None:
        self._index.close()

    def find(self, pin: Pin, python: Python) -> Link:
        """Return the best wheel that the lock has a hash of, or else the sdist."""
        if "://" in pin.version:
            return Link(pin.version)
        for links in self._candidates(pin):
            ranked = [(rank, link) for link in links if (rank := wheel_rank(link.filename, pin, python))]
            if ranked:
                return max(ranked, key=lambda pair: pair[0])[1]
            for link in links:
                if link.filename.endswith((f"-{pin.version}.tar.gz", f"-{pin.version}.zip")) and not pin.variant:
                    return link
        raise NotDownloaded(f"no index gave this machine a file of {pin.name} that suits the base")

    def find_sdist(self, pin: Pin) -> Link:
        for link in (link for links in self._candidates(pin) for link in links):
            if link.sha256 or link.filename.endswith((f"-{pin.version}.tar.gz", f"-{pin.version}.zip")):
                return link
        raise NotDownloaded(f"no index gave this machine the sdist of {pin.requirement} that the lock has")

    def _candidates(self, pin: Pin) -> Iterator[list[Link]]:
        """Yield the files that may be the lock's, for each index that the package may come from."""
        indexes = [f"{self._network.torch_index}/{pin.variant}"] if pin.variant else self._index.indexes_for(pin.name)
        unhashed = []
        for index in indexes:
            links = [link for link in self._index.links(index, pin.name) if link.sha256 in ("", *pin.hashes)]
            if any(link.sha256 for link in links):
                yield links
            elif any(link.is_of_release(pin.version) for link in links) or len(indexes) == 1:
                unhashed.append(links)
        # A file listed with no hash may be another package of the same name. The last is checked by its download.
        for links in unhashed:
            if links is unhashed[-1] or self._index.has_file(links, pin.version, pin.hashes):
                yield links

    def download(self, link: Link, pin: Pin, path: Path, advance: Callable[[int], None]) -> str:
        """Download what `path` still lacks, and return the file's digest, which is one of the pin's."""
        for may_resume in (path.exists(), False):
            with path.open("a+b") as file:
                transfer = Transfer(file, advance)
                if transfer.sha256 not in pin.hashes:
                    self._index.fetch(link.url, transfer)
            if transfer.sha256 in pin.hashes:
                return f"sha256:{transfer.sha256}"
            path.unlink()
            if not may_resume:
                break
        raise NotDownloaded(f"the file of {pin.name} that this machine got does not have the lock's hash")
