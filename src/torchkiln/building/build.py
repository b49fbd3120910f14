"""Builds a row's image on the engine: composed where that is possible, and otherwise by the builder alone."""

import shutil
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from torchkiln import compat
from torchkiln.building.bases import Base
from torchkiln.building.builder import Builder, NeedsWholeContext, prepare, private_folder
from torchkiln.building.compose import BYTECODE, FINISH, SDISTS, WHEELS, CannotCompose, Destination, compose
from torchkiln.building.labels import RECIPE
from torchkiln.building.local_images import LocalImages
from torchkiln.building.spec import BuildSpec, with_whole_context
from torchkiln.building.system_layer import APT_STEP
from torchkiln.dockerfile.parser import instructions
from torchkiln.engine import buildx, disk, images
from torchkiln.engine.archives import layer_stacks
from torchkiln.engine.client import Engine
from torchkiln.engine.emulation import require_builder_runs
from torchkiln.engine.top_layers import export_top_layers
from torchkiln.errors import KilnError, MachineError
from torchkiln.layers.groups import CompiledWheel
from torchkiln.layers.wheels import last_layer_of
from torchkiln.lock.file import Pin
from torchkiln.lock.network import host_network
from torchkiln.oci.image import ImageConfig
from torchkiln.oci.store import ContentStore, evict, store_folder
from torchkiln.progress import Progress, Step
from torchkiln.settings import engine_makes_layers, size_limit
from torchkiln.wording import count, size_text

GB = 1e9
UNPACKED = 2.0  # measured on the rows from PyPI: wheels unpack to twice their size; assumed for bases
SYSTEM_BYTES = 1 * GB  # for apt's packages and the bytecode
FREE_SOME = "`torchkiln clean` frees what torchkiln made. With --prune, each row is freed once it is published."
SMALLEST_SHOWN = 1e6


@dataclass(frozen=True)
class Build:
    """Lists what one build needs. Its caller holds the lock of the spec's local name."""

    spec: BuildSpec
    bases: Mapping[str, Base]
    local: LocalImages
    store: ContentStore
    compiled: Sequence[CompiledWheel] = ()  # the wheels of the spec's source packages
    destination: Destination | None = None
    expired: bool = False  # the build is due to max_age, so the builder's cache will not do
    progress: Progress = field(default_factory=Progress)
    for_other_pythons: Collection[Pin] = ()  # the pins that later rows install for another Python


def build_image(build: Build, step: Step) -> ImageConfig:
    """Build the image, and return it as the engine now has it under the spec's local name."""
    engine, spec, name = build.local.engine, build.spec, build.spec.local_name
    limit, replaced = size_limit(), images.find_id(engine, name)
    require_room(engine, spec, build.bases, composed=spec.row.has_lock and not engine_makes_layers())
    try:
        cache_summary = _build(build, spec, step)
    except NeedsWholeContext:
        if images.find_id(engine, name) != replaced:  # this image lacks files
            images.remove_names(engine, [name])
        cache_summary = _build(build, with_whole_context(spec), step)
    finally:
        with suppress(OSError):
            evict(limit)
    if build.destination and not engine_makes_layers():
        known = build.destination.known_layers
        export_top_layers(engine, build.store, name, known, RECIPE, lambda other: build.local.note(spec, [other]))
    image = images.read_config(engine, name)
    if image.labels.get(RECIPE) != spec.recipe:
        raise MachineError(f"Something else took the name {name} during the build.", "Run again.")
    if replaced and replaced != image.reference:
        images.remove_if_unnamed(engine, replaced)
    size = size_text(images.read_size(engine, image.reference))
    step.summary = f"{size} in {count(len(image.diff_ids), 'layer')}{cache_summary}"
    return image


@contextmanager
def open_builder(build: Build, spec: BuildSpec, step: Step) -> Iterator[Builder]:
    """Yield a builder with a new workspace. Afterwards, note its cache and remove its partial images."""
    engine, row = build.local.engine, spec.row
    driver = buildx.bootstrap_builder(engine, row.builder)
    if _runs_steps(spec):
        require_builder_runs(engine, row.builder, row.target.architecture)
    cache_before = buildx.list_cache(engine, row.builder)
    build.local.note(spec)  # now, so that the images are found again if the run is killed
    with private_folder() as folder:
        workspace = prepare(spec, build.bases, host_network(row), folder, expired=build.expired)
        builder = Builder(engine, driver, workspace, step, cache_before.values())
        try:
            yield builder
        finally:
            with suppress(KilnError, OSError):  # this must not hide why the build failed
                build.local.remove_temporary_names(spec)
                build.local.note_new_cache(spec, cache_before, builder.steps_run)


def _build(build: Build, spec: BuildSpec, step: Step) -> str:
    """Build the image, and return the words of the step's summary that say how many large wheels were cached."""
    with open_builder(build, spec, step) as builder:
        if spec.row.has_lock:
            try:
                wheels = compose(
                    builder, build.store, build.compiled, build.destination, build.for_other_pythons, build.progress
                )
            except CannotCompose as reason:
                build.progress.note(f"The builder installs the wheels, which is slower, as {reason}.")
            else:
                large = [made.was_cached for made in wheels if made.group.is_large and not made.group.compiled]
                return f", {sum(large)} of {len(large)} wheels cached" if large else ""
            require_room(builder.engine, spec, build.bases, composed=False)
            builder.workspace.add_packages(spec.pins, {wheel.name: wheel for wheel in build.compiled})
        builder.run(builder.workspace.image_command())
    return ""


def _runs_steps(spec: BuildSpec) -> bool:
    """Return whether a step runs on the row's platform. A file that names platforms may run all on the builder's."""
    steps = instructions(spec.dockerfile)
    names_platform = any(step.keyword == "FROM" and "--platform" in step.arguments for step in steps)
    return bool(spec.row.base) or (any(step.keyword == "RUN" for step in steps) and not names_platform)


def require_room(engine: Engine, spec: BuildSpec, bases: Mapping[str, Base], *, composed: bool) -> None:
    """Raise if the build is not expected to fit on the engine's disk, or its layers on this machine's."""
    here, new = 0, [pin.size for pin in spec.pins]
    loaded = {diff_id for stack in layer_stacks(engine, RECIPE) for diff_id in stack}
    if composed:
        here = host_bytes(spec)
        new = [pin.size for pin in spec.pins if _stored_layer(spec, pin) not in loaded]
    # The builder keeps a copy of each wheel's files. Loads need copies only of the two layers under way.
    copies = sum(sorted(new)[-2:]) if composed else sum(new)
    download = sum(new) + _bytes_of_bases(engine, spec.row.platform, bases, loaded)
    there = SYSTEM_BYTES + disk.bytes_to_store(engine, download, download * UNPACKED) + copies * UNPACKED
    folder = store_folder()
    if disk.shares_disk(engine, folder):
        there += here
    base = next((base.reference for base in bases.values()), None)
    _require(there, disk.free_bytes(engine, base, spec.row.platform), "the engine", FREE_SOME)
    _require(here, shutil.disk_usage(folder).free, str(folder), f"{FREE_SOME} TORCHKILN_STATE moves that folder.")


def _bytes_of_bases(engine: Engine, platform: str, bases: Mapping[str, Base], loaded: Collection[str]) -> int:
    """Return the compressed size of the bases' layers that the engine lacks."""
    absent = [base.reference for base in bases.values() if not images.find_id(engine, base.reference)]
    found = filter(None, (images.image_in_registry(engine, reference, platform) for reference in absent))
    layers = {layer for image in found for layer in image.layers}
    return sum(layer.size for layer in layers if layer.diff_id not in loaded)


def host_bytes(spec: BuildSpec) -> int:
    """Estimate the store's growth. A layer has its wheel's size, and the wheel stays until the layer is written."""
    new = sorted(pin.size for pin in spec.pins if not _stored_layer(spec, pin))
    return sum(new) + sum(new[-3:])


def _stored_layer(spec: BuildSpec, pin: Pin) -> str | None:
    return last_layer_of(pin, compat.major_minor(str(spec.row.python)), spec.row.target.architecture.uname)


def _require(needed: float, free: int | None, where: str, advice: str) -> None:
    if free is not None and free < needed:
        message = f"This build needs about {needed / GB:.1f} GB, and {where} has {free / GB:.1f} GB free."
        raise MachineError(message, advice)


def size_report(steps: Sequence[tuple[str, int]]) -> str:
    """Say where an image's bytes are, the largest part first. `steps` are the text and size of each history entry."""
    # The last such step counts, because the base may be one of torchkiln's images too.
    system = max((n for n, (text, _) in enumerate(steps) if APT_STEP in text), default=None)
    if system is None:
        return ""
    sizes = Counter({"the base": sum(size for _, size in steps[:system]), "apt's packages": steps[system][1]})
    is_ours = True
    for text, size in steps[system + 1 :]:
        sizes[_part_of(text) if is_ours else "your Dockerfile"] += size
        if text.startswith(FINISH) or "/run/torchkiln/login.py" in text:
            is_ours = False
    return ", ".join(f"{part} {size_text(size)}" for part, size in sizes.most_common() if size >= SMALLEST_SHOWN)


def _part_of(step: str) -> str:
    keyword, *words = step.split() or [""]
    if keyword == WHEELS:
        name = words[0].partition("==")[0] if len(words) == 1 else ""
        if name.startswith("nvidia-"):
            return "NVIDIA's libraries"
        return name if name in ("torch", "triton") else "other packages"
    if keyword == BYTECODE:
        return "bytecode"
    return "packages that the builder installed" if step.startswith((SDISTS, "COPY /out/")) else "the rest"
