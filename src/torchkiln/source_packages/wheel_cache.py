"""Gets each source package's wheel: from the content store, from the registry, or else by compiling it.

In a registry, wheels are kept with the row's other records. Whoever can write there can publish anyway, which is not
true of `staging`. In the content store, a pull request's wheels have keys of their own, which no other run reads.
"""

import json
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from packaging.metadata import parse_email

from torchkiln.building.bases import Base
from torchkiln.building.builder import private_folder
from torchkiln.building.labels import is_pull_request
from torchkiln.building.local_images import LocalImages
from torchkiln.building.spec import BuildSpec
from torchkiln.errors import ConfigError, RegistryError
from torchkiln.files import remove_folder, state_dir
from torchkiln.layers.groups import CompiledWheel
from torchkiln.layers.wheel import ZIP_ERRORS
from torchkiln.matrix.requirements import name_of
from torchkiln.oci.connection import is_loopback
from torchkiln.oci.registry import Repository
from torchkiln.oci.store import ContentStore, file_digest, lease_owners, locked, locked_if_free, release
from torchkiln.progress import Progress
from torchkiln.records.kinds import WHEEL
from torchkiln.records.store import Records
from torchkiln.records.wheels import DamagedWheel, download_wheel, upload_wheel
from torchkiln.source_packages.compiling import Compiler, compiles_on_stand_in, open_compiler
from torchkiln.source_packages.entries import entry_line
from torchkiln.source_packages.reading import applying
from torchkiln.source_packages.wheel_spec import WheelSpec
from torchkiln.wording import listed, size_text

STAMP = "torchkiln.json"  # in a wheel's .dist-info, for the gate
LEASE_DAYS = 90  # a wheel can take hours to compile
OWNER = "compiled wheel "
TRUSTED, OF_PULL_REQUESTS = "kept", "pull-requests"


@dataclass(frozen=True)
class WheelSources:
    """Lists the places where a row's wheels can come from, and where they are shared."""

    local: LocalImages
    store: ContentStore  # the row's own view of it
    find_base: Callable[[str], Base]
    readable: Callable[[], list[Repository]]  # called only if this machine lacks a wheel
    records: Records  # where this run writes, if anywhere
    needs_registry: bool  # whether the run would fail later anyway if it cannot read these
    progress: Progress


@contextmanager
def compiled_wheels(spec: BuildSpec, sources: WheelSources) -> Iterator[list[CompiledWheel]]:
    """Yield the wheels of the row's source packages. Build the row inside the block, to reuse the compiler's layers."""
    progress, readable = sources.progress, cache(sources.readable)
    with ExitStack() as stack:

        @cache
        def compiler() -> Compiler:
            return stack.enter_context(open_compiler(spec, sources.local, sources.find_base, progress))

        def is_usable(path: Path, filename: str) -> bool:
            """Refuse a wheel from a stand-in base if the base of that name, and so of the same key, is real here."""
            if not _is_from_stand_in(path) or compiles_on_stand_in(sources.local.engine, spec.row, sources.find_base):
                return True
            progress.note(f"{filename} is not used, as it was compiled on the sandbox's stand-in base.")
            return False

        found = []
        for wheel in spec.wheels:
            waiting = partial(progress.note, f"Waiting for another run that compiles {wheel.name}.")
            with locked(OWNER + wheel.key, waiting), private_folder() as folder:
                stored, is_new = find_wheel(wheel), False
                if stored and is_usable(stored.path, stored.filename):
                    progress.note(f"This machine has the wheel of {wheel.name} already.")
                else:
                    path = _download(wheel, readable(), folder, is_usable, sources)
                    if path is None:
                        ready, is_new = compiler(), True
                        with progress.step("compile") as step:
                            path = ready.compile(wheel, folder, step)
                    stored = _keep(wheel, path, _own_trust())
                sources.store.lease_blob(stored.digest)  # so that `clean` leaves it until the row is built
            _share(wheel, stored, sources.records, progress, replace=is_new)  # at once, as the row may still fail
            check_requirements(spec, wheel, stored)
            found.append(stored)
        yield found


def share_wheels(spec: BuildSpec, records: Records, progress: Progress) -> None:
    """Upload the wheels of an image that an earlier run has built without a registry."""
    for wheel in spec.wheels:
        with locked(OWNER + wheel.key):
            if stored := find_wheel(wheel):
                _share(wheel, stored, records, progress, replace=False)


def find_wheel(wheel: WheelSpec) -> CompiledWheel | None:
    """Return the wheel from the content store, and extend its lease. A damaged one counts as missing."""
    store = ContentStore(OWNER + wheel.key)
    for trust in dict.fromkeys([_own_trust(), TRUSTED]):
        note = store.get_note([OWNER, trust, wheel.key])
        if note and store.has_blob(note["digest"]):
            store.extend_lease(LEASE_DAYS)
            return CompiledWheel(wheel.name, wheel.label, note["filename"], note["digest"], store.path(note["digest"]))
        folder = state_dir("wheels", trust) / wheel.key  # where earlier releases kept it
        for path in folder.glob("*.whl"):
            with suppress(FileNotFoundError):
                if (folder / "digest").read_bytes() == file_digest(path).encode():
                    stored = _keep(wheel, path, trust)
                    remove_folder(folder)
                    return stored
    return None


def remove_wheels() -> int:
    """Remove every compiled wheel that no run is compiling or downloading, and count them."""
    removed = len(list(state_dir("wheels").glob("*/*/*.whl")))
    remove_folder(state_dir("wheels"))
    for owner in lease_owners():
        if owner.startswith(OWNER):
            with locked_if_free(owner) as is_free:
                if is_free and release([owner]):
                    removed += 1
    return removed


def _own_trust() -> str:
    return OF_PULL_REQUESTS if is_pull_request() else TRUSTED


def _keep(wheel: WheelSpec, path: Path, trust: str) -> CompiledWheel:
    store = ContentStore(OWNER + wheel.key)
    with path.open("rb") as file:
        digest = store.put_file(file)
    store.put_note([OWNER, trust, wheel.key], {"filename": path.name, "digest": digest})
    store.extend_lease(LEASE_DAYS)
    return CompiledWheel(wheel.name, wheel.label, path.name, digest, store.path(digest))


def _download(
    wheel: WheelSpec,
    repositories: list[Repository],
    folder: Path,
    is_usable: Callable[[Path, str], bool],
    sources: WheelSources,
) -> Path | None:
    """Download the wheel from the first repository that has it. One that cannot be read is removed from the list."""
    progress = sources.progress
    for repository in list(repositories):
        try:
            if WHEEL.exists(repository, wheel.key):
                with progress.step("wheel") as step:
                    path = download_wheel(repository, wheel.key, folder, step)
                    if _stamp_of(path).get("key") != wheel.key or not _is_intact(path):
                        raise DamagedWheel
                    step.summary = f"{wheel.name}, {size_text(path.stat().st_size)} from {repository.name}"
                if is_usable(path, path.name):
                    return path
        except DamagedWheel:
            progress.warn(f"{repository.name}:{WHEEL.tag(wheel.key)} is damaged, or is not the wheel of {wheel.name}.")
        except RegistryError as error:
            if sources.needs_registry:
                raise
            progress.note(f"No wheel is taken from {repository.name}. {error.message}")
            repositories.remove(repository)
    return None


def _share(wheel: WheelSpec, stored: CompiledWheel, records: Records, progress: Progress, *, replace: bool) -> None:
    """Upload the wheel for other machines. A failure costs only their time."""
    if is_pull_request() or not records.homes:
        return
    repository = records.homes[0]
    if _is_from_stand_in(stored.path) and not is_loopback(repository.connection.host):
        return
    try:
        if replace or not WHEEL.exists(repository, wheel.key):
            records.check_privacy()
            with progress.step("wheel") as step:
                upload_wheel(repository, wheel.key, stored.filename, stored.path, step)
                step.summary = f"{wheel.name}, {size_text(stored.path.stat().st_size)} to {repository.name}"
    except RegistryError as error:
        progress.warn(f"Other machines will compile {wheel.name} again. {error.message}")


def _stamp_of(path: Path) -> dict[str, object]:
    """Return what the wheel says that it was compiled for. That is empty for a file that torchkiln did not compile."""
    with suppress(*ZIP_ERRORS, LookupError, TypeError):
        return dict(json.loads(_dist_info_file(path, STAMP)))
    return {}


def _is_from_stand_in(path: Path) -> bool:
    return bool(_stamp_of(path).get("stand_in"))


def _is_intact(path: Path) -> bool:
    with suppress(*ZIP_ERRORS), zipfile.ZipFile(path) as archive:
        return archive.testzip() is None
    return False


def check_requirements(spec: BuildSpec, wheel: WheelSpec, stored: CompiledWheel) -> None:
    """Raise if the wheel needs what the lock lacks. The lock was made from the source's files, before setup.py ran."""
    row, package = spec.row, wheel.package
    version = stored.filename.split("-")[1]
    limits = [line for line in row.dependencies.constraints if name_of(line) == wheel.name]
    for limit in applying(limits, row):
        if not limit.specifier.contains(version, prereleases=True):
            advice = "Name another revision of it, or change that limit."
            raise ConfigError(f"The source of {wheel.name} is version {version}, and the row asks for {limit}.", advice)
    if package.requires is not None:
        return
    metadata, _ = parse_email(_dist_info_file(stored.path, "METADATA"))
    needed = applying(metadata.get("requires_dist", []), row, package.extras)
    versions = {pin.name: pin.version for pin in spec.pins}
    settled = {"torch", *(each.name for each in spec.wheels), *map(name_of, row.dependencies.overrides)}
    unmet = []
    for each in needed:
        pinned = versions.get(each.name)
        is_met = pinned is not None and ("://" in pinned or each.specifier.contains(pinned, prereleases=True))
        if not is_met and each.name not in settled:
            unmet.append(str(each))
    if unmet:
        line = entry_line(package.requirement, requires=[str(each) for each in needed if each.name not in settled])
        raise ConfigError(
            f"The wheel of {wheel.name} needs {listed(unmet)}, which its source's files did not declare.",
            f"Add `requires` to its entry of source_packages. It is not compiled again.\n{line}",
        )


def _dist_info_file(path: Path, name: str) -> bytes:
    with zipfile.ZipFile(path) as archive:
        found = [each for each in archive.namelist() if re.fullmatch(rf"[^/]+\.dist-info/{re.escape(name)}", each)]
        return archive.read(found[0])
