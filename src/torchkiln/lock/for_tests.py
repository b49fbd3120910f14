"""Downloads a row's `test_packages` on this machine, because the gate's containers have no network."""

import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from torchkiln.errors import ConfigError
from torchkiln.lock.file import Pin, current_lock, missing_lock
from torchkiln.lock.index import open_index
from torchkiln.lock.network import Network, host_network
from torchkiln.lock.uv import GLIBCS, run_uv, target_options
from torchkiln.row import Row, SuiteFile

# Matches the first lines of a script that uv installs: this machine's Python, or an sh wrapper for a long path.
_SHEBANG = re.compile(rb"\A#!(/bin/sh\n'''exec' .*\n' '''|.*python.*)\n")


def fetch_test_packages(row: Row) -> list[SuiteFile]:
    """Return the files of the test packages, installed for the image's Python, with their programs in bin/."""
    lock = current_lock(row)
    if lock is None:
        raise missing_lock(row)
    if not lock.test_pins:  # the image has them all
        return []
    with tempfile.TemporaryDirectory(prefix="torchkiln-") as name:
        folder = Path(name)
        for network, pins in _by_index(row, lock.test_pins, folder):
            (folder / "pins.txt").write_text("".join(pin.with_hashes for pin in pins), encoding="utf-8")
            _install(row, network, folder)
        target = folder / "packages"
        return [_read(path, path.relative_to(target)) for path in sorted(target.rglob("*")) if path.is_file()]


def _by_index(row: Row, pins: Sequence[Pin], folder: Path) -> Iterator[tuple[Network, list[Pin]]]:
    """Group the pins by the index that has their files. Yield each group with settings that search that index first."""
    network = host_network(row)
    groups: dict[str | None, list[Pin]] = {}
    with open_index(network, folder) as index:
        for pin in pins:
            url = None
            if "://" not in pin.version and (network.extra_indexes or pin.name in network.sources):
                url = index.index_with(pin.name, pin.version, pin.hashes)
                if url is None:
                    raise _not_fetched(row, f"No index that {pin.requirement} may come from has its file.")
            groups.setdefault(url, []).append(pin)
    for url, group in groups.items():
        if url:
            yield replace(network, extra_indexes=(url, *network.extra_indexes)), group
        else:
            yield network, group


def _install(row: Row, network: Network, folder: Path) -> None:
    command = ["pip", "install", "--target", "packages", "--no-deps", "--require-hashes", "-r", "pins.txt"]
    command += ["--index-strategy", "first-index", "--link-mode", "copy"]
    output = ""
    for glibc in GLIBCS:
        try:
            run_uv([*command, *target_options(row, glibc)], network, folder)
            return
        except ConfigError as error:
            output = error.output
    raise _not_fetched(row, output)


def _not_fetched(row: Row, output: str) -> ConfigError:
    return ConfigError(
        "This row's `test_packages` cannot be fetched as the lock has them.",
        f"Try `torchkiln lock --upgrade --only {row.id}`. One that must be compiled goes in `packages`.",
        output=output,
    )


def _read(path: Path, place: Path) -> SuiteFile:
    content = path.read_bytes()
    if place.parts[0] == "bin":
        content = _SHEBANG.sub(b"#!/usr/bin/env python\n", content)
    return SuiteFile(place.as_posix(), content, bool(os.stat(path).st_mode & 0o100))
