"""Whether a build fits on the engine's disk, and its layers on this machine's."""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress

from torchkiln import compat
from torchkiln.building.spec import BuildSpec, large_pins, stage_label
from torchkiln.engine import disk
from torchkiln.engine.client import Engine
from torchkiln.errors import MachineError
from torchkiln.layers.cache import cache_folder, claimed_labels
from torchkiln.layers.wheels import layer_label

GB = 1e9
UNPACKED = 2.0  # measured on the rows from PyPI: wheels unpack to twice their size
SYSTEM_BYTES = 1 * GB
FREE_SOME = "`torchkiln clean` frees what torchkiln made. With --prune, each row is freed once it is published."


def require_room(engine: Engine, spec: BuildSpec, cache: Mapping[str, str], base: str | None, *, on_host: bool) -> None:
    """`cache` is the builder's. `on_host` says that this machine makes the wheels' layers."""
    here = host_bytes(spec) if on_host else 0
    there = engine_bytes(engine, spec, cache, on_host=on_host) + here * _shares_disk(engine)
    _require(there, disk.free_bytes(engine, base, spec.row.platform), "the engine", FREE_SOME)
    folder = cache_folder()
    _require(here, shutil.disk_usage(folder).free, str(folder), f"{FREE_SOME} TORCHKILN_STATE moves that folder.")


def host_bytes(spec: BuildSpec) -> int:
    """A layer is the size of its wheel, and the wheel stays until the layer is whole."""
    cached = _with_layers(spec)
    new = sorted(pin.size for pin in spec.pins if pin.name not in cached)
    return sum(new) + sum(new[-3:])


def engine_bytes(engine: Engine, spec: BuildSpec, cache: Mapping[str, str], *, on_host: bool) -> float:
    cached = {word for description in cache.values() for word in description.split()}
    known = {pin.name for pin in large_pins(spec.pins) if stage_label(pin) in cached}
    if on_host:  # the builder's cache does not say for which Python
        known &= _with_layers(spec)
    new = [pin.size for pin in spec.pins if pin.name not in known]
    # The builder keeps a copy of each wheel's files. A load needs one only of the layer that it is at.
    copies = max(new, default=0) if on_host else sum(new)
    # The containerd store keeps each layer compressed as well.
    return SYSTEM_BYTES + sum(new) * (UNPACKED + engine.has_containerd_store) + copies * UNPACKED


def _with_layers(spec: BuildSpec) -> set[str]:
    """The names of the pins whose layers this machine has."""
    python, machine = compat.major_minor(str(spec.row.python)), spec.row.target.architecture.uname
    cached = claimed_labels()
    return {pin.name for pin in spec.pins if layer_label(stage_label(pin), python, machine) in cached}


def _shares_disk(engine: Engine) -> bool:
    with suppress(OSError):
        return engine.is_local and os.stat(engine.layers_folder).st_dev == cache_folder().stat().st_dev
    return False


def _require(needed: float, free: int | None, where: str, advice: str) -> None:
    if free is not None and free < needed:
        raise MachineError(
            f"This build needs about {needed / GB:.1f} GB, and {where} has {free / GB:.1f} GB free.", advice
        )
