"""Chooses a row's releases and their files, through uv."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from packaging.metadata import parse_email
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchkiln import compat
from torchkiln.compat.torch_extra import unmet_floor
from torchkiln.errors import ConfigError
from torchkiln.lock.compiling import Compiler, name_in, newest_patch
from torchkiln.lock.file import Lock, Pin, toolkit_wheels
from torchkiln.lock.fitness import TORCH_WAIVER, fitting_releases, unfit_pins
from torchkiln.lock.index import Index
from torchkiln.lock.network import Network
from torchkiln.lock.source.near_misses import refuse_extensions
from torchkiln.lock.sources import allowed_files, other_files
from torchkiln.lock.uv import Conflict
from torchkiln.matrix.dependencies.declared import NEVER
from torchkiln.matrix.dependencies.hashes import hashes_of
from torchkiln.matrix.dependencies.overrides import as_constraints
from torchkiln.matrix.dependencies.torch_pins import goes_with_torch
from torchkiln.matrix.requirements import name_of
from torchkiln.row import Row

# Each is built once for each CUDA version, and all of a row's must come from the same place.
TORCH_FAMILY = ("torch", "torchvision", "torchaudio")


def _variant(row: Row) -> str | None:
    """The folder of the torch index to take torch from; None for the user's usual index."""
    release = compat.release(str(row.torch), row.target.architecture)
    if release and release.pypi_cuda == row.cuda and not row.torch_index:
        return None
    return compat.variant(row.cuda)


def _requirements(row: Row) -> list[str]:
    wanted = [f"torch=={row.torch}", "numpy", "pip", "setuptools", "wheel", *row.packages]
    if row.flavor == "devel":
        wanted.append("ninja")
        wanted += filter(None, [toolkit_wheels(row)])
    return wanted


def _partners(row: Row) -> dict[str, str]:
    """torchvision and torchaudio for this torch, unless the user rules those releases out.

    Left to itself, uv downloads release after release to find them, or takes a torchaudio that names no torch.
    """
    partners = compat.partners(str(row.torch), row.cuda)
    for requirement in map(Requirement, [*row.packages, *row.dependencies.constraints]):
        name = canonicalize_name(requirement.name)
        if name in partners and (requirement.url or partners[name] not in requirement.specifier):
            del partners[name]
    return partners


class Resolver:
    def __init__(self, row: Row, earlier: Lock | None, network: Network, index: Index, folder: Path) -> None:
        self.row, self.network, self.index = row, network, index
        self.variant = _variant(row)
        asked = row.dependencies
        named = map(Requirement, [*asked.constraints, *asked.test_packages, *row.packages, *asked.overrides])
        self.urls = {str(canonicalize_name(each.name)): each.url for each in named if each.url}
        partners = _partners(row)
        self.from_torch_index = [name for name in TORCH_FAMILY if self.variant and name not in self.urls]
        if compat.torchaudio_from_pypi(row.cuda) and "torchaudio" in partners:
            self.from_torch_index = [name for name in self.from_torch_index if name != "torchaudio"]
        sources = dict.fromkeys(self.from_torch_index, f"{network.torch_index}/{self.variant}")
        self.compiler = Compiler(row, network, folder, {**network.sources, **sources})
        self.constraints = list(compat.limits(str(row.torch)).values())
        self.constraints += [f"{name}=={version}" for name, version in partners.items()]
        self.torch_limits = list(self.constraints)
        self.constraints += asked.constraints
        # The image has the source packages, whatever else depends on them.
        compiled = {package.name for package in row.source_packages}
        self.overrides = [line for line in asked.overrides if name_of(line) not in compiled]
        self.overrides += [f"{name} ; {NEVER}" for name in sorted(compiled)]
        # Where it can, uv keeps these.
        self.preferred = _by_name(_releases_in(earlier)) if earlier else {}
        self.preferred |= _by_name(asked.preferred)
        self.floors: dict[str, tuple[str, str] | None] = {}  # by each wheel's URL, so that it is read once

    def pins(self, for_sources: Sequence[str]) -> tuple[Pin, ...]:
        """Those of the image. `for_sources` is what the source packages need in it."""
        self._note_urls(for_sources)
        self._refuse_named_extensions()
        while True:
            wanted = self._wanted([*_requirements(self.row), *for_sources])
            resolved = self._fitting_versions(wanted)
            self._refuse_namesakes(resolved)
            packages = self.compiler.files(resolved)
            refuse_extensions(self.row, self.index, packages)
            with ThreadPoolExecutor(8) as pool:
                pins = tuple(pool.map(self._pin, packages))
                floors = list(pool.map(self._unmet_floor, packages, pins))
            too_new = [(pin, *floor) for pin, floor in zip(pins, floors, strict=True) if floor]
            if not too_new or TORCH_WAIVER in self.row.claims.waive:
                return pins
            self._hold_back(*too_new[0], wanted)

    def test_pins(self, pins: tuple[Pin, ...]) -> tuple[Pin, ...]:
        """Resolved after the image's pins and against them, so that a test's package never changes the image."""
        asked = self.row.dependencies
        if not asked.test_packages:
            return ()
        self.preferred |= _by_name(asked.test_preferred)
        wanted = [*(pin.requirement for pin in pins), *asked.test_packages]
        self._allow_test_packages(wanted)
        try:
            resolved = _by_name(self._fitting_versions(wanted))
        except Conflict as error:
            advice = "Allow other releases in `test_packages`, or pin what they need in `constraints`."
            raise ConfigError(
                "`test_packages` do not suit the image's packages.", advice, output=error.output
            ) from None
        for pin in pins:
            resolved.pop(pin.name, None)
        if family := resolved.keys() & TORCH_FAMILY:
            raise ConfigError(
                f"`test_packages` need {min(family)}, which is built with torch.", "Add it to `packages`."
            )
        self._refuse_namesakes(resolved.values())
        return tuple(map(self._pin, self.compiler.files(list(resolved.values())))) if resolved else ()

    def build_pins(self, wanted: Sequence[str], image: Sequence[Pin], preferred: Iterable[Pin]) -> tuple[Pin, ...]:
        """With the image's torch. What limits the image's other packages does not limit a compile."""
        self.constraints, self.overrides = self.torch_limits, []
        self.preferred |= {pin.name: pin.requirement for pin in preferred}
        self.urls = {name: url for name, url in self.urls.items() if name in TORCH_FAMILY}
        self._note_urls(wanted)
        known = {pin.name: pin for pin in image}
        resolved = _by_name(self._versions(self._wanted([known["torch"].requirement, *wanted])))
        pins = [known[name] for name, line in resolved.items() if name in known and known[name].requirement == line]
        others = [line for name, line in resolved.items() if known.get(name) not in pins]
        self._refuse_namesakes(others)
        pins += map(self._pin, self.compiler.files(others) if others else ())
        return tuple(sorted(pins, key=lambda pin: pin.name))

    def releases(self, requirements: list[str], *options: str) -> list[dict[str, Any]]:
        """Of these alone, as a pylock.toml has them. uv reads no metadata for that, and so builds nothing."""
        pinned = self.compiler.alone(requirements, self.constraints, list(self.preferred.values()), *options)
        return self.compiler.files(pinned, *options) if pinned else []

    def lacking(self, lock: Lock) -> list[str]:
        """Return the names of the packages that the lock's pins need, and that it has no pin of."""
        lacking: list[str] = []
        for pins in dict.fromkeys([lock.pins, lock.pins + lock.test_pins]):
            wanted = [*(pin.requirement for pin in pins), *self.row.packages]
            if pins != lock.pins:
                wanted += self.row.dependencies.test_packages
                self._allow_test_packages(wanted)
            self.constraints += [pin.requirement for pin in pins]  # so that they hold against an override
            lacking += sorted(_by_name(self._versions(wanted)).keys() - {pin.name for pin in pins})
        return list(dict.fromkeys(lacking))

    def _allow_test_packages(self, wanted: Sequence[str]) -> None:
        """Let the tests have what is left out of the image, and keep overrides from replacing their limits."""
        named = set(map(name_of, self.row.dependencies.test_packages))
        self.overrides = [line for line in self.overrides if not (name_of(line) in named and NEVER in line)]
        overridden = set(map(name_of, self.overrides))
        self.constraints += as_constraints(line for line in wanted if name_of(line) in overridden)

    def _refuse_namesakes(self, resolved: Iterable[str]) -> None:
        """Refuse another release than the project's lock has, unless its index has the project's own release too."""
        hashes = self.row.dependencies.hashes
        locked = {name_of(pin): pin for pin in hashes if "://" not in pin}
        others = [name_in(line) for line in resolved if "://" not in line and not hashes_of(hashes, line)]
        others = [name for name in others if name in locked and not goes_with_torch(name)]
        for name in (name for name in others if name not in self.network.sources):
            version = locked[name].partition("==")[2]
            if not self.index.index_with(name, version, hashes[locked[name]]):
                self.compiler.files([locked[name]])  # which says so if the index lacks that release altogether
                raise other_files(Pin(name, version, ()))

    def _refuse_named_extensions(self) -> None:
        """Before uv asks one for its metadata, for which it would download another torch."""
        named = [line for line in self.row.packages if name_of(line) not in (*TORCH_FAMILY, *self.urls)]
        releases = []
        with suppress(ConfigError):  # resolving the whole row says it better
            releases = self.releases(named) if named else []
        # The row may yet resolve to an older release that has a wheel.
        releases = [each for each in releases if not (each.get("wheels") or self._has_any_wheel(each["name"], named))]
        for each in map(Requirement, self.row.packages):
            if each.url and not each.marker:
                releases.append({"name": each.name, "archive": {"url": each.url}})
        refuse_extensions(self.row, self.index, releases)

    def _has_any_wheel(self, name: str, named: Sequence[str]) -> bool:
        with suppress(ConfigError):
            return bool(self.releases([line for line in named if name_of(line) == name], "--only-binary", name))
        return False

    def _note_urls(self, requirements: Iterable[str]) -> None:
        self.urls |= {each.name: each.url for each in map(Requirement, requirements) if each.url}

    def _wanted(self, wanted: list[str]) -> list[str]:
        """These requirements, and those that follow from what they bring with them."""
        needed_with = compat.needed_with(str(self.row.torch))
        if not needed_with:
            return wanted
        resolved = _by_name(self._versions(wanted))
        return wanted + [needed for name, needed in needed_with.items() if name in resolved]

    def _hold_back(self, pin: Pin, extra: str, floor: str, wanted: list[str]) -> None:
        """Asking for the extra makes uv find a release that suits. The extra's other packages stay out of the lock."""
        self.constraints.append(f"{pin.name}<{pin.version}")
        try:
            older = _by_name(self._fitting_versions([*wanted, f"{pin.name}[{extra}]"]))[pin.name]
        except ConfigError as error:
            raise ConfigError(
                f"{pin.requirement} needs {floor}, as its `{extra}` extra says, "
                f"and no older release suits both torch {self.row.torch} and this row's packages.",
                f"Allow an older {pin.name} in `packages`, or use a newer torch. "
                'If it works all the same, set waive = ["torch-too-old"].',
                output=error.output,
            ) from None
        self.constraints.append(older.replace("==", "<="))

    def _unmet_floor(self, package: dict[str, Any], pin: Pin) -> tuple[str, str] | None:
        # A URL leaves no release to choose, so the gate judges that one.
        if not package.get("wheels") or pin.name in (*TORCH_FAMILY, *self.urls) or pin.name.startswith("nvidia-"):
            return None
        url = package["wheels"][0]["url"]
        if url not in self.floors:
            metadata, _ = parse_email(self.index.metadata(url, pin.size))
            requires = metadata.get("requires_dist", [])
            self.floors[url] = unmet_floor(
                requires, str(self.row.torch), newest_patch(self.row), self.row.target.architecture
            )
        return self.floors[url]

    def _fitting_versions(self, wanted: list[str]) -> list[str]:
        """Resolve with only the releases that can work in the row, or say which package has none."""
        limits = fitting_releases(self.row)
        while True:
            try:
                resolved = self._versions(wanted, *limits.values())
                break
            except ConfigError as error:
                # Without the limits that uv names, the result shows which release the row insists on.
                others = {name: limit for name, limit in limits.items() if name not in error.output}
                if others == limits:
                    raise
                limits = others
        for unfit in unfit_pins(self.row, _versions_in(resolved)):
            raise unfit
        return resolved

    def _versions(self, wanted: list[str], *limits: str) -> list[str]:
        preferred = list(self.preferred.values())
        return self.compiler.versions(wanted, [*self.constraints, *limits], self.overrides, preferred)

    def _pin(self, package: dict[str, Any]) -> Pin:
        """Return the pin with its wheels, or else its sdist. A project's lock limits which files count."""
        name = package["name"]
        others = [[package[kind]] for kind in ("archive", "sdist") if kind in package]
        choices = list(filter(None, [package.get("wheels"), *others]))
        if not choices:
            raise ConfigError(
                f"{name} comes from a source that has no hash to lock.",
                "Name a release or a wheel's URL, or put it in source_packages.",
            )
        variant = self.variant if name in self.from_torch_index else None
        pin = Pin(name, self.urls.get(name) or package["version"], (), variant=variant)
        for files in choices:
            sizes = dict(map(self.index.hash_and_size, files))
            if sizes := allowed_files(self.row.dependencies, self.network, pin, sizes):
                return replace(pin, hashes=tuple(sorted(sizes)), size=max(sizes.values()))
        raise other_files(pin)


def _releases_in(lock: Lock) -> list[str]:
    """Of two with one name, the image's comes last."""
    lines = [pin.requirement for source in lock.sources for pin in source.own_pins]
    lines += [f"{source.name}=={source.version}" for source in lock.sources if source.version]
    return lines + [pin.requirement for pin in lock.pins + lock.test_pins]


def _by_name(requirements: Iterable[str]) -> dict[str, str]:
    return {name_in(line): line for line in requirements}


def _versions_in(pins: Iterable[str]) -> Mapping[str, str]:
    return {name: Requirement(line).url or line.partition("==")[2] for name, line in _by_name(pins).items()}
