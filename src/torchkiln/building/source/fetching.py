"""Brings a source package's files to a folder, exactly as the lock has them."""

from contextlib import closing
from pathlib import Path

from torchkiln.building.command import write_file
from torchkiln.building.source.spec import WheelSpec
from torchkiln.errors import MachineError
from torchkiln.layers.download import Downloader, Link, NotDownloaded
from torchkiln.lock.file import Pin
from torchkiln.lock.network import Network
from torchkiln.lock.source.folders import copy_folder
from torchkiln.lock.source.repositories import check_out


def fetch_source(wheel: WheelSpec, network: Network, target: Path, scratch: Path) -> None:
    """An archive stays packed, as `target`/archive."""
    package, source = wheel.package, wheel.source
    if package.kind == "folder":
        copy_folder(package, source.hash, target)
    elif package.kind == "git":
        check_out(package, source.hash, target, submodules=True)
    else:
        target.mkdir(parents=True)
        write_file(scratch / "ca.pem", network.ca_bundle)
        with closing(Downloader(network, scratch / "ca.pem")) as downloader:
            _download(wheel, downloader, target / "archive")


def _download(wheel: WheelSpec, downloader: Downloader, path: Path) -> None:
    pin = Pin(wheel.name, wheel.source.version, (wheel.source.hash,))
    try:
        link = Link(wheel.package.location) if wheel.package.kind == "archive" else downloader.find_sdist(pin)
        downloader.download(link, pin, path, lambda _: None)
    except NotDownloaded as error:
        advice = "Check the network and your index's settings. If the file is gone, run `torchkiln lock --upgrade`."
        raise MachineError(f"The source of {wheel.name} cannot be had: {error.message}.", advice) from None
