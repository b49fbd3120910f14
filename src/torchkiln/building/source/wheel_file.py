"""What a compiled wheel says of itself, and whether the row's lock has what it needs."""

import json
import re
import zipfile
from contextlib import suppress
from pathlib import Path

from packaging.metadata import parse_email

from torchkiln.building.source.spec import WheelSpec
from torchkiln.building.spec import BuildSpec
from torchkiln.errors import ConfigError
from torchkiln.layers.members import ZIP_ERRORS
from torchkiln.lock.source.reading import applying
from torchkiln.matrix.requirements import name_of
from torchkiln.matrix.source.entries import entry_line
from torchkiln.wording import listed

STAMP = "torchkiln.json"  # in its .dist-info, for the gate


def stamp_of(path: Path) -> dict[str, object]:
    """Return what the wheel says that it was compiled for. That is empty for a file that torchkiln did not compile."""
    with suppress(*ZIP_ERRORS, LookupError, TypeError):
        return dict(json.loads(_dist_info_file(path, STAMP)))
    return {}


def is_from_stand_in(path: Path) -> bool:
    return bool(stamp_of(path).get("stand_in"))


def is_whole(path: Path) -> bool:
    with suppress(*ZIP_ERRORS), zipfile.ZipFile(path) as archive:
        return archive.testzip() is None
    return False


def check_requirements(spec: BuildSpec, wheel: WheelSpec, path: Path) -> None:
    """The lock went by the source's files, and setup.py has had its say only now."""
    row, package = spec.row, wheel.package
    version = path.name.split("-")[1]
    limits = [line for line in row.dependencies.constraints if name_of(line) == wheel.name]
    for limit in applying(limits, row):
        if not limit.specifier.contains(version, prereleases=True):
            advice = "Name another revision of it, or change that limit."
            raise ConfigError(f"The source of {wheel.name} is version {version}, and the row asks for {limit}.", advice)
    if package.requires is not None:
        return
    metadata, _ = parse_email(_dist_info_file(path, "METADATA"))
    needed = applying(metadata.get("requires_dist", []), row, package.extras)
    versions = {pin.name: pin.version for pin in spec.pins}
    settled = {"torch", *(each.name for each in spec.wheels), *map(name_of, row.dependencies.overrides)}
    unmet = []
    for each in needed:
        held = versions.get(each.name)
        is_met = held is not None and ("://" in held or each.specifier.contains(held, prereleases=True))
        if not is_met and each.name not in settled:
            unmet.append(str(each))
    if unmet:
        line = entry_line(package.requirement, requires=[str(each) for each in needed if each.name not in settled])
        raise ConfigError(
            f"The wheel of {wheel.name} needs {listed(unmet)}, which its source's files did not tell.",
            f"Add `requires` to its entry of source_packages. It is not compiled again.\n{line}",
        )


def _dist_info_file(path: Path, name: str) -> bytes:
    with zipfile.ZipFile(path) as archive:
        found = [each for each in archive.namelist() if re.fullmatch(rf"[^/]+\.dist-info/{re.escape(name)}", each)]
        return archive.read(found[0])
