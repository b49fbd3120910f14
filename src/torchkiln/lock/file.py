"""Reads and formats a lock: the exact packages of a row, in pip's requirements format, with no index in it."""

import errno
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from torchkiln import compat
from torchkiln.compat.torch_extra import requirements_on_linux
from torchkiln.errors import ConfigError
from torchkiln.fingerprint import digest
from torchkiln.lock.fitness import unfit_pins
from torchkiln.matrix.dependencies.declared import hashes_of, is_torch_index
from torchkiln.matrix.requirements import MAX_LENGTH, name_of
from torchkiln.matrix.suite import TEST_PINS_LINE
from torchkiln.row import Row, SourcePackage
from torchkiln.source_packages.fetching import content_hash
from torchkiln.target import AMD64, ARCHITECTURES, NO_CUDA, Architecture
from torchkiln.wording import quoted

FORMAT = 1
INDEXES = "indexes"  # a key of the header, which a lock that was written without it may lack
MAX_CHARACTERS = 10_000_000
FIRST_LINE = re.compile(r"# torchkiln lock, format (?P<format>\d{1,9})\b(?:, (?P<count>\d{1,9}) pins?\b)?.*\n")
SECOND_LINE = re.compile(r"# for (\{.*\})\n")
SOURCE_LINE = re.compile(r"# Compiled from source, with the pins below, which are not in the image: (\{.*\})(?:\n|\Z)")
ADVICE = "Restore it from git, or delete it and run `torchkiln lock`."
PIN_LINES = re.compile(
    r"\s*(?P<name>[a-z0-9][a-z0-9-]*)(?:==(?P<version>[\w.!+]+)| @ (?P<url>https?://\S+))"
    r"(?P<hashes>(?: \\\n +--hash=sha256:[0-9a-f]{64})+)"
    r"(?:\n +# (?P<size>[0-9]{1,30}) bytes(?:, from the torch index, (?P<variant>\w+))?)?(?:\n|\Z)"
)

# Markers that cannot be evaluated from the header, which lacks Python's patch number and uv's other assumptions.
_UNKNOWN_MARKER = re.compile(r"python_full_version|implementation_version|platform_release|platform_version|extra")
# Fields of `Dependencies`. A header has each only if it is not empty.
OTHER_LISTS = ("constraints", "overrides", "preferred", "test_packages", "test_preferred")
# In bytes. A torch wheel that bundles CUDA's libraries has over 2 GB, and one for the CPU about 100 MB.
_SMALLEST_WITH_CUDA = 1_000_000_000


@dataclass(frozen=True)
class Pin:
    """Fixes one package to an exact release, or a URL, and to the hashes of its files."""

    name: str
    version: str  # or the URL that the user gave
    hashes: tuple[str, ...]
    size: int = 0  # of the download; 0 if the index does not say
    variant: str | None = None  # the folder of the torch index that has it, such as "cu113"

    @property
    def requirement(self) -> str:
        return f"{self.name} @ {self.version}" if "://" in self.version else f"{self.name}=={self.version}"

    @property
    def with_hashes(self) -> str:
        return self.requirement + "".join(f" \\\n    --hash=sha256:{each}" for each in self.hashes) + "\n"

    def __str__(self) -> str:
        source = f", from the torch index, {self.variant}" if self.variant else ""
        return f"{self.with_hashes}    # {self.size} bytes{source}\n"


class Source(BaseModel, frozen=True):
    """Records a source package in a lock: the exact source, and the pins that it is compiled with."""

    name: str
    requirement: str  # what the row asked for
    version: str = Field("", pattern=r"^[\w.!+]*$")  # of an sdist from an index
    hash: str = Field(pattern=r"^([0-9a-f]{40}|[0-9a-f]{64})$")  # an archive's SHA-256, a commit, or a folder's content
    has_cuda_files: bool
    shaped_by: tuple[str, ...]  # the names of the pins whose release affects the compiled wheel
    image_pins: tuple[str, ...]  # the names of the image's pins that it is also compiled with
    own_pins: tuple[Pin, ...] = Field((), exclude=True)

    def __str__(self) -> str:
        line = f"# Compiled from source, with the pins below, which are not in the image: {self.model_dump_json()}\n"
        return line + "".join(map(str, self.own_pins))


@dataclass(frozen=True)
class Lock:
    """Contains a row's pins, and the request that they were resolved for. `str` gives the text of its file."""

    request: dict[str, Any]  # what the row asked for; the lock is current while that stays the same
    pins: tuple[Pin, ...]
    # The first line gives the number of pins, so that a truncated lock is detected. Early locks lack it.
    is_counted: bool = field(default=True, compare=False)
    test_pins: tuple[Pin, ...] = ()  # what `test_packages` need and the image lacks
    sources: tuple[Source, ...] = ()

    @property
    def pin_count(self) -> int:
        return len(self.pins) + len(self.test_pins) + sum(len(source.own_pins) for source in self.sources)

    @property
    def every_pin(self) -> list[Pin]:
        """Return the pins of the image, the tests and the builds, and one for each sdist that is compiled."""
        sdists = [Pin(source.name, source.version, (source.hash,)) for source in self.sources if source.version]
        return [*self.pins, *self.test_pins, *(pin for source in self.sources for pin in source.own_pins), *sdists]

    def build_pins(self, source: Source) -> tuple[Pin, ...]:
        return (*(pin for pin in self.pins if pin.name in source.image_pins), *source.own_pins)

    def __str__(self) -> str:
        count = f", {self.pin_count} pins" if self.is_counted else ""
        text = f"# torchkiln lock, format {FORMAT}{count}. Commit it; `torchkiln lock` writes it.\n"
        text += f"# for {json.dumps(self.request, sort_keys=True)}\n"
        text += "".join(map(str, [*self.pins, *self.sources]))
        if self.test_pins:
            text += TEST_PINS_LINE + "".join(map(str, self.test_pins))
        return text


@dataclass(frozen=True)
class Move:
    """Describes a change of one named value, such as a pin's version. None means that it is absent."""

    name: str
    old: str | None
    new: str | None


class Request(BaseModel):
    """Describes what a lock's header says that its row asked for, and checks that the lock's pins provide it."""

    model_config = ConfigDict(extra="allow", frozen=True)

    cuda: str = Field(pattern=r"^(cpu|[0-9]{1,2}\.[0-9]{1,3})$")
    torch: str = Field(pattern=r"^[0-9][0-9a-z.]{0,60}$")
    python: str = Field(pattern=r"^[0-9]\.[0-9]{1,3}$")
    flavor: str
    packages: list[Annotated[str, Field(max_length=MAX_LENGTH)]]
    overrides: list[Annotated[str, Field(max_length=MAX_LENGTH)]] = []
    source_packages: dict[str, dict[str, str | list[str]]] = {}
    platform: Literal["linux/amd64", "linux/arm64"] = "linux/amd64"

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.platform]

    def check_packages(self, versions: Mapping[str, str]) -> None:
        """Raise ConfigError unless each requested package has a matching pin.

        `versions` has each pin's version or URL.
        """
        wanted = requirements_on_linux(
            [f"torch=={self.torch}", *self.packages], self.python, architecture=self.architecture
        )
        urls = {(name_of(each), word) for each in self.packages for word in re.findall(r"https?://\S+", each)}
        overridden = set(map(name_of, self.overrides))
        if "torch" not in versions:
            raise ConfigError("is cut off, or has lost a pin: it has no torch.")
        for each in wanted:
            name = canonicalize_name(each.name)
            if name in overridden or _UNKNOWN_MARKER.search(str(each.marker)):
                continue
            if name not in versions:
                raise ConfigError(f"is cut off, or has lost a pin: it has no {name}.")
            if (name, versions[name]) not in urls and not _allows(each, versions[name]):
                raise ConfigError(f"has {name} {quoted(versions[name])}, and is for {quoted(str(each))}.")

    def check_build(self, version: str, variant: str | None) -> None:
        """Raise ConfigError if the pinned torch is for another CUDA.

        `variant` is its folder in the torch index, if any.
        """
        if "://" in version:
            return
        builds = {*re.findall(r"\+(cpu|cu[0-9]+)", version), *filter(None, [variant])}
        release = compat.release(self.torch, self.architecture)
        if not builds and release and release.pypi_cuda:
            builds = {compat.variant(release.pypi_cuda)}
        if others := builds - {compat.variant(self.cuda)}:
            raise ConfigError(f"has torch's build for {min(others)}, and is for {compat.variant(self.cuda)}.")

    def check_has_cuda(self, version: str, size: int, names: Collection[str]) -> None:
        """Raise ConfigError if a CUDA row on arm64 pins a CPU-only torch.

        PyTorch's index also lists the CPU's aarch64 wheels in its CUDA folders, under names that do not show it.
        """
        if self.architecture == AMD64 or self.cuda == NO_CUDA or "://" in version or "+cu" in version:
            return
        if size < _SMALLEST_WITH_CUDA and not any(name.startswith("nvidia-cudnn") for name in names):
            raise ConfigError(f"has torch's {self.architecture.uname} build for the CPU, and is for CUDA {self.cuda}.")


def lock_path(row: Row) -> Path:
    return row.lock_file


def has_toolkit_wheels(row: Row) -> bool:
    return row.flavor == "devel" and toolkit_wheels(row) is not None


def toolkit_wheels(row: Row) -> str | None:
    """Return the requirement that installs the row's nvcc, or None before CUDA 13, for which PyPI has none."""
    is_on_pypi = row.target.has_cuda and int(row.cuda.split(".")[0]) >= 13
    return f"cuda-toolkit[nvcc,cccl,crt,nvvm,curand,profiler]=={row.cuda}.*" if is_on_pypi else None


def request_of(row: Row) -> dict[str, Any]:
    """Return what the row asks for, in the form of a lock's header. A lock is out of date once this changes."""
    others = {key: getattr(row.dependencies, key) for key in OTHER_LISTS}
    sources = {package.name: _source_request(package) for package in row.source_packages}
    return {
        **({"source_packages": sources} if sources else {}),
        **{key: sorted(set(entries)) for key, entries in others.items() if entries},  # earlier locks have none
        **({INDEXES: indexes} if (indexes := indexes_digest(row)) else {}),
        **({} if row.target.architecture == AMD64 else {"platform": row.platform}),
        "cuda": row.cuda,
        "torch": row.torch,
        "python": ".".join(str(row.python).split(".")[:2]),
        "flavor": row.flavor,
        "packages": sorted(set(row.packages)),
    }


def indexes_digest(row: Row) -> str:
    """Return a hash of where the project's files say that packages come from. It is empty if they do not say."""
    asked = row.dependencies

    def place(url: str) -> str:
        return re.sub(r"(?<=://)[^/]*@|\?.*|/$", "", url)

    sources = {name: place(index.url) or index.name for name, index in asked.sources.items()}
    searched = [index for index in asked.project_indexes if not (index.explicit or is_torch_index(index.url))]
    order = [[place(index.url), index.default] for index in searched]
    unhashed = sorted(map(place, asked.indexes.keys() & asked.origins.values()))
    if not (sources or order or unhashed):
        return ""
    return digest([sources, order, unhashed, asked.index_strategy])[:16]


def _source_request(package: SourcePackage) -> dict[str, object]:
    request: dict[str, object] = {"package": package.requirement, "build_requires": sorted(package.build_requires)}
    if package.requires is not None:
        request["requires"] = sorted(package.requires)
    if package.kind == "folder":
        request["content"] = content_hash(package)
    return request


def read_lock(path: Path) -> Lock | None:
    """Return the lock in this file, or None if there is no file. Raise ConfigError if it is damaged or incomplete."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except FileNotFoundError:
        return None
    except OSError as error:
        if error.errno not in (errno.ELOOP, errno.ENOTDIR, errno.EISDIR):
            raise  # this machine's fault
        raise ConfigError(f"{path} cannot be read: {error.strerror}.", "`locks` must be a folder of files.") from None
    try:
        return parse_lock(text)
    except ConfigError as error:
        raise ConfigError(f"{path} {error.message}", error.hint or ADVICE) from None


def parse_lock(text: str) -> Lock:
    """Parse a lock, and check its pins against its header. An error's message continues after the file's name."""
    if len(text) > MAX_CHARACTERS:
        raise ConfigError("is larger than 10 MB.")
    text = "\n".join(line.rstrip() for line in text.split("\n"))
    first = FIRST_LINE.match(text)
    if first and int(first["format"]) > FORMAT:
        raise ConfigError(f"has format {first['format']}, from a newer torchkiln.", "Upgrade torchkiln.")
    second = SECOND_LINE.match(text, first.end()) if first else None
    if not first or not second:
        raise ConfigError("does not start as a torchkiln lock does.")
    try:
        request = Request.model_validate_json(second[1])
    except ValidationError:
        raise ConfigError("does not start as a torchkiln lock does.") from None

    pins, sources, test_pins = _sections(text, second.end())
    count, asked = first["count"], request.model_dump(exclude_unset=True)
    lock = Lock(asked, tuple(pins.values()), bool(count), tuple(test_pins.values()), sources)
    if count and lock.pin_count < int(count):
        raise ConfigError(f"is cut off, or has lost a pin: it has {lock.pin_count} of {count}.")
    if count and "#" not in text.rpartition("--hash=")[2]:
        raise ConfigError("is cut off in its last pin.")
    # Every row has these. Pins are sorted, so a truncated lock almost always lacks `wheel`.
    for name in ("numpy", "pip", "setuptools", "wheel"):
        if not count and name not in pins:
            raise ConfigError(f"is cut off, or has lost a pin: it has no {name}.")
    request.check_packages({name: pin.version for name, pin in pins.items()})
    request.check_build(pins["torch"].version, pins["torch"].variant)
    request.check_has_cuda(pins["torch"].version, pins["torch"].size, pins.keys())
    _check_sources(lock, request)
    return lock


def _check_sources(lock: Lock, request: Request) -> None:
    if sorted(source.name for source in lock.sources) != sorted(request.source_packages):
        raise ConfigError("is cut off, or does not have one line for each source package.")
    for source in lock.sources:
        asked, names = request.source_packages[source.name], [pin.name for pin in lock.build_pins(source)]
        if (asked.get("package"), asked.get("content", source.hash)) != (source.requirement, source.hash):
            raise ConfigError(f"has a different source of {source.name} than its header asks for.")
        if lost := {"torch", *source.image_pins, *source.shaped_by}.difference(names):
            raise ConfigError(f"has lost a pin: it has no {min(lost)} to compile {source.name} with.")


def _sections(text: str, position: int) -> tuple[dict[str, Pin], tuple[Source, ...], dict[str, Pin]]:
    """Parse the body of a lock into the image's pins, the source packages, and the tests' pins."""
    pins, position = _pins(text, position)
    sources = []
    while line := SOURCE_LINE.match(text, position):
        try:
            source = Source.model_validate_json(line[1])
        except ValidationError:
            break
        own_pins, position = _pins(text, line.end(), taken=source.image_pins)
        sources.append(source.model_copy(update={"own_pins": tuple(own_pins.values())}))
    test_pins: dict[str, Pin] = {}
    if text.startswith(TEST_PINS_LINE, position):
        test_pins, position = _pins(text, position + len(TEST_PINS_LINE), taken=pins)
    if text[position:].strip():
        number = text.count("\n", 0, position) + 1
        raise ConfigError(f"is damaged at line {number}.")
    return pins, tuple(sources), test_pins


def _pins(text: str, position: int, taken: Collection[str] = ()) -> tuple[dict[str, Pin], int]:
    """Parse consecutive pins from `position`. Return them by name, and the position after the last."""
    pins: dict[str, Pin] = {}
    while entry := PIN_LINES.match(text, position):
        name = canonicalize_name(entry["name"])
        if name in pins or name in taken:
            raise ConfigError(f"has two pins of {name}.")
        hashes = tuple(re.findall(r"[0-9a-f]{64}", entry["hashes"]))
        pins[name] = Pin(name, entry["version"] or entry["url"], hashes, int(entry["size"] or 0), entry["variant"])
        position = entry.end()
    return pins, position


def current_lock(row: Row) -> Lock | None:
    """Return the row's lock, or None if the row needs none or its lock is missing, out of date or wrong."""
    if not row.has_lock:
        return None
    lock = read_lock(lock_path(row))
    return lock if lock and _is_for(row, lock) and not lock_fault(row, lock) else None


def _is_for(row: Row, lock: Lock) -> bool:
    """Return whether the lock was made for what the row asks for now, wherever its packages came from."""
    return lock.request | {INDEXES: ""} == request_of(row) | {INDEXES: ""}


def lock_fault(row: Row, lock: Lock) -> str:
    """Return why a lock cannot be used although the row's request is unchanged, or an empty string.

    It works offline.
    """
    if not _is_for(row, lock):
        return ""
    if lock.request.get(INDEXES) not in (None, indexes_digest(row)):
        return "The project's indexes or sources have changed."
    for pin in lock.every_pin:
        hashes = None if pin.variant else hashes_of(row.dependencies.hashes, pin.requirement)
        if hashes and not hashes.issuperset(pin.hashes):
            return f"It has a file of {pin.requirement} that the project's lock does not have the hash of."
    unfit = next(unfit_pins(row, {pin.name: pin.version for pin in lock.pins + lock.test_pins}), None)
    return unfit.message if unfit else ""


def missing_lock(row: Row, fault: str = "") -> ConfigError:
    """Return the error for a row with no current lock. `fault` says what is wrong with its existing lock."""
    lock = read_lock(lock_path(row))
    state = f"is out of date. {fault or lock_fault(row, lock)}".strip() if lock else "is missing."
    return ConfigError(f"locks/{row.id}.txt {state}", f"Run `torchkiln lock --only {row.id}`, and commit it.")


def moves(old: Lock | None, new: Lock) -> list[Move]:
    before, after = _versions(old) if old else {}, _versions(new)
    names = sorted(before | after)
    return [Move(name, before.get(name), after.get(name)) for name in names if before.get(name) != after.get(name)]


def _versions(lock: Lock) -> dict[str, str]:
    versions = {pin.name: pin.version for source in lock.sources for pin in source.own_pins}
    versions |= {source.name: source.version or source.hash[:12] for source in lock.sources}
    return versions | {pin.name: pin.version for pin in lock.pins + lock.test_pins}


def _allows(requirement: Requirement, version: str) -> bool:
    try:
        return not requirement.url and requirement.specifier.contains(Version(version), prereleases=True)
    except ValueError:
        return False
