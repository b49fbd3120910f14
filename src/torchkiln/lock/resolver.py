"""Chooses a row's releases and their files through uv.

It also keeps a package from a project's own index from being mistaken for a public one of the same name.
"""

from collections.abc import Iterable, Mapping, Sequence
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
from torchkiln.lock.file import Lock, Pin, toolkit_wheels
from torchkiln.lock.fitness import TORCH_WAIVER, fitting_releases, unfit_pins
from torchkiln.lock.index import Index, NotDownloaded
from torchkiln.lock.network import Network, is_valid_url, place_of
from torchkiln.lock.uv import LEAVE_OUT_ADVICE, Conflict, PipCompile, newest_patch, package_name
from torchkiln.masking import add_index_secrets
from torchkiln.matrix.dependencies.declared import NEVER, hashes_of
from torchkiln.matrix.dependencies.merging import as_constraints
from torchkiln.matrix.dependencies.torch_pins import goes_with_torch
from torchkiln.matrix.requirements import name_of
from torchkiln.parallel import parallel_map
from torchkiln.row import Dependencies, Row
from torchkiln.source_packages.reading import refuse_extensions
from torchkiln.wording import quoted

# These have a separate build for each CUDA version, so a row must take them all from the same index.
TORCH_FAMILY = ("torch", "torchvision", "torchaudio")

_INDEX_HINT = "Set UV_INDEX to that index, or name it under [[index]] in a uv.toml beside versions.toml."


def _variant(row: Row) -> str | None:
    """Return the folder of the torch index to take torch from, or None to take it from the default index."""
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
    """Return the releases of torchvision and torchaudio that match the row's torch, unless the user excludes them.

    Without these pins, uv downloads release after release to find them, or picks a torchaudio that declares no torch.
    """
    partners = compat.partners(str(row.torch), row.cuda)
    for requirement in map(Requirement, [*row.packages, *row.dependencies.constraints]):
        name = canonicalize_name(requirement.name)
        if name in partners and (requirement.url or partners[name] not in requirement.specifier):
            del partners[name]
    return partners


class Resolver:
    """Chooses the pins of one row: those of its image, its tests and its source builds."""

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
        self.pip_compile = PipCompile(row, network, folder, {**network.sources, **sources})
        self.constraints = list(compat.limits(str(row.torch)).values())
        self.constraints += [f"{name}=={version}" for name, version in partners.items()]
        self.torch_limits = list(self.constraints)
        self.constraints += asked.constraints
        # Source packages are compiled into the image, so uv must not pin them as another package's dependency.
        compiled = {package.name for package in row.source_packages}
        self.overrides = [line for line in asked.overrides if name_of(line) not in compiled]
        self.overrides += [f"{name} ; {NEVER}" for name in sorted(compiled)]
        # uv keeps these versions where it can.
        self.preferred = _by_name(_releases_in(earlier)) if earlier else {}
        self.preferred |= _by_name(asked.preferred)
        self.floors: dict[str, tuple[str, str] | None] = {}  # by each wheel's URL, so that it is read once

    def pins(self, for_sources: Sequence[str]) -> tuple[Pin, ...]:
        """Return the pins of the image. `for_sources` lists the run-time requirements of the source packages."""
        self._note_urls(for_sources)
        self._refuse_named_extensions()
        while True:
            wanted = self._wanted([*_requirements(self.row), *for_sources])
            resolved = self._fitting_versions(wanted)
            self._refuse_name_clashes(resolved)
            packages = self.pip_compile.files(resolved)
            refuse_extensions(self.row, self.index, packages)
            pins = tuple(parallel_map(self._pin, packages))
            floors = parallel_map(lambda pair: self._unmet_floor(*pair), zip(packages, pins, strict=True))
            too_new = [(pin, *floor) for pin, floor in zip(pins, floors, strict=True) if floor]
            if not too_new or TORCH_WAIVER in self.row.claims.waive:
                return pins
            self._downgrade(*too_new[0], wanted)

    def test_pins(self, pins: tuple[Pin, ...]) -> tuple[Pin, ...]:
        """Return the extra pins that the tests need. The image's pins stay fixed, so tests never change the image."""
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
                "`test_packages` conflict with the image's packages.", advice, output=error.output
            ) from None
        for pin in pins:
            resolved.pop(pin.name, None)
        if family := resolved.keys() & TORCH_FAMILY:
            raise ConfigError(
                f"`test_packages` need {min(family)}, which is built with torch.", "Add it to `packages`."
            )
        self._refuse_name_clashes(resolved.values())
        return tuple(map(self._pin, self.pip_compile.files(list(resolved.values())))) if resolved else ()

    def build_pins(self, wanted: Sequence[str], image: Sequence[Pin], preferred: Iterable[Pin]) -> tuple[Pin, ...]:
        """Return the pins to compile a source package with. They include the image's torch, but not its constraints."""
        self.constraints, self.overrides = self.torch_limits, []
        self.preferred |= {pin.name: pin.requirement for pin in preferred}
        self.urls = {name: url for name, url in self.urls.items() if name in TORCH_FAMILY}
        self._note_urls(wanted)
        known = {pin.name: pin for pin in image}
        resolved = _by_name(self._versions(self._wanted([known["torch"].requirement, *wanted])))
        pins = [known[name] for name, line in resolved.items() if name in known and known[name].requirement == line]
        others = [line for name, line in resolved.items() if known.get(name) not in pins]
        self._refuse_name_clashes(others)
        pins += map(self._pin, self.pip_compile.files(others) if others else ())
        return tuple(sorted(pins, key=lambda pin: pin.name))

    def releases(self, requirements: list[str], *options: str) -> list[dict[str, Any]]:
        """Return these packages' releases in pylock.toml form, without dependencies, so that uv builds nothing."""
        pinned = self.pip_compile.alone(requirements, self.constraints, list(self.preferred.values()), *options)
        return self.pip_compile.files(pinned, *options) if pinned else []

    def missing_packages(self, lock: Lock) -> list[str]:
        """Return the names of the packages that the lock's pins need, and that it has no pin of."""
        missing: list[str] = []
        for pins in dict.fromkeys([lock.pins, lock.pins + lock.test_pins]):
            wanted = [*(pin.requirement for pin in pins), *self.row.packages]
            if pins != lock.pins:
                wanted += self.row.dependencies.test_packages
                self._allow_test_packages(wanted)
            self.constraints += [pin.requirement for pin in pins]  # constraints apply even where there is an override
            missing += sorted(_by_name(self._versions(wanted)).keys() - {pin.name for pin in pins})
        return list(dict.fromkeys(missing))

    def _allow_test_packages(self, wanted: Sequence[str]) -> None:
        """Let the tests use packages that the image leaves out, and keep overrides from replacing their limits."""
        named = set(map(name_of, self.row.dependencies.test_packages))
        self.overrides = [line for line in self.overrides if not (name_of(line) in named and NEVER in line)]
        overridden = set(map(name_of, self.overrides))
        self.constraints += as_constraints(line for line in wanted if name_of(line) in overridden)

    def _refuse_name_clashes(self, resolved: Iterable[str]) -> None:
        """Refuse a package that may only share its name with the one in the project's lock.

        A different release is accepted only if its index also has the files that the project locked.
        """
        hashes = self.row.dependencies.hashes
        locked = {name_of(pin): pin for pin in hashes if "://" not in pin}
        others = [package_name(line) for line in resolved if "://" not in line and not hashes_of(hashes, line)]
        others = [name for name in others if name in locked and not goes_with_torch(name)]
        for name in (name for name in others if name not in self.network.sources):
            version = locked[name].partition("==")[2]
            if not self.index.index_with(name, version, hashes[locked[name]]):
                self.pip_compile.files([locked[name]])  # this raises a clearer error if the index lacks that release
                raise wrong_files_error(Pin(name, version, ()))

    def _refuse_named_extensions(self) -> None:
        """Refuse torch extensions in `packages` early, or uv would download another torch to read their metadata."""
        named = [line for line in self.row.packages if name_of(line) not in (*TORCH_FAMILY, *self.urls)]
        releases = []
        with suppress(ConfigError):  # resolving the whole row gives a better error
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
        """Return these requirements, plus the undeclared dependencies that their packages need with this torch."""
        needed_with = compat.needed_with(str(self.row.torch))
        if not needed_with:
            return wanted
        resolved = _by_name(self._versions(wanted))
        return wanted + [needed for name, needed in needed_with.items() if name in resolved]

    def _downgrade(self, pin: Pin, extra: str, floor: str, wanted: list[str]) -> None:
        """Limit a package to older releases that support the row's torch.

        Requesting its torch extra makes uv find such a release. The extra's other packages stay out of the lock.
        """
        self.constraints.append(f"{pin.name}<{pin.version}")
        try:
            older = _by_name(self._fitting_versions([*wanted, f"{pin.name}[{extra}]"]))[pin.name]
        except ConfigError as error:
            raise ConfigError(
                f"{pin.requirement} needs {floor}, as its `{extra}` extra says, "
                f"and no older release works with both torch {self.row.torch} and this row's packages.",
                f"Allow an older {pin.name} in `packages`, or use a newer torch. "
                'If it works anyway, set waive = ["torch-too-old"].',
                output=error.output,
            ) from None
        self.constraints.append(older.replace("==", "<="))

    def _unmet_floor(self, package: dict[str, Any], pin: Pin) -> tuple[str, str] | None:
        """Return the extra and the minimum torch that this release declares, if the row's torch is too old for it."""
        # A package given by URL has no other release to choose, so the gate checks it instead.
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
        """Resolve with only the releases that can work in the row. Raise ConfigError if a package has none."""
        limits = fitting_releases(self.row)
        while True:
            try:
                resolved = self._versions(wanted, *limits.values())
                break
            except ConfigError as error:
                # Resolve again without the limits that uv names, to find out which release the row requires.
                others = {name: limit for name, limit in limits.items() if name not in error.output}
                if others == limits:
                    raise
                limits = others
        for unfit in unfit_pins(self.row, _versions_in(resolved)):
            raise unfit
        return resolved

    def _versions(self, wanted: list[str], *limits: str) -> list[str]:
        preferred = list(self.preferred.values())
        return self.pip_compile.versions(wanted, [*self.constraints, *limits], self.overrides, preferred)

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
        raise wrong_files_error(pin)


def _releases_in(lock: Lock) -> list[str]:
    """Return every release in a lock as a requirement. If a name occurs twice, the image's pin comes last."""
    lines = [pin.requirement for source in lock.sources for pin in source.own_pins]
    lines += [f"{source.name}=={source.version}" for source in lock.sources if source.version]
    return lines + [pin.requirement for pin in lock.pins + lock.test_pins]


def _by_name(requirements: Iterable[str]) -> dict[str, str]:
    return {package_name(line): line for line in requirements}


def _versions_in(pins: Iterable[str]) -> Mapping[str, str]:
    return {name: Requirement(line).url or line.partition("==")[2] for name, line in _by_name(pins).items()}


def check_indexes(asked: Dependencies, network: Network) -> None:
    """Refuse a row that needs an index which neither this machine's settings nor the project's declare."""
    known = [network.index or "", *network.extra_indexes, *network.sources.values()]
    known += [index.url for index in [*asked.project_indexes, *asked.sources.values()] if not index.is_flat]
    flat = {index.url for index in asked.project_indexes if index.is_flat}
    for url, why in asked.indexes.items():
        add_index_secrets(url)
        if not is_valid_url(url):
            raise ConfigError(f"The index {quoted(url)} is not an http or https URL, and {why}.", LEAVE_OUT_ADVICE)
        if url in flat:
            raise ConfigError(f"The index {quoted(url)} is a flat list of files, and {why}.", LEAVE_OUT_ADVICE)
        if place_of(url) not in map(place_of, known):
            raise ConfigError(f"The index {quoted(url)} is not in this machine's settings, and {why}.", _INDEX_HINT)


def with_located_pins(asked: Dependencies, network: Network, index: Index) -> Network:
    """Bind each package of a project's lock to the first of this machine's indexes that has one of its files."""
    pins = {**(asked.hashes if network.extra_indexes else {}), **asked.other_hashes}
    unbound = [pin for pin in pins if "://" not in pin and pin.partition("==")[0] not in network.sources]

    def locate(pin: str) -> tuple[str, str | None]:
        name, _, version = pin.partition("==")
        for url in index.indexes_for(name):
            with suppress(NotDownloaded):  # uv reports an index that is down, if the row needs it
                if index.has_file(index.links(url, name), version, pins[pin]):
                    return name, url
        return name, None

    located = {name: url for name, url in parallel_map(locate, unbound) if url}
    return replace(network, sources={**located, **network.sources})


def allowed_files(asked: Dependencies, network: Network, pin: Pin, sizes: Mapping[str, int]) -> dict[str, int]:
    """Return the sizes, by hash, of a pin's files that the project's lock allows.

    With no such lock, all are allowed.
    """
    hashes = None if pin.variant else hashes_of(asked.hashes, pin.requirement)
    if hashes is None and hashes_of(asked.other_hashes, pin.requirement) and pin.name not in network.sources:
        return {}
    return {digest: size for digest, size in sizes.items() if hashes is None or digest in hashes}


def wrong_files_error(pin: Pin) -> ConfigError:
    """Return the error for a pin whose files on the index are not the ones in the project's lock."""
    message = f"This machine's index has other files for {pin.requirement} than the project's lock does."
    advice = f"It may be another package of that name. Find the index that the lock used. {_INDEX_HINT}"
    return ConfigError(message, advice)
