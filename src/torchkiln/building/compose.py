"""Composes a row's image: the system image from buildx, then a layer for each group of wheels, then the rest.

buildx runs only what needs the image's own programs: apt, the bytecode compiler, the installs from sdists and the
finishing scripts. It never sees a library of the wheels. Meanwhile the wheels download, and the engine unpacks them.
"""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, as_completed
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from functools import partial

from torchkiln import compat
from torchkiln.background import Background
from torchkiln.building.builder import Builder, copy_file, from_engine, make_folder, write_file
from torchkiln.building.dockerfile import layers_dockerfile, start_settings, workdir_settings
from torchkiln.building.labels import INPUTS, RECIPE
from torchkiln.building.phases import Phases
from torchkiln.building.spec import TEMPLATE
from torchkiln.building.system_layer import APT_STEP, find_system_layer
from torchkiln.engine.archives import Loader, NotExported, export_for_loading, export_image
from torchkiln.engine.images import platforms_in_registry, read_config
from torchkiln.errors import ConfigError, KilnError
from torchkiln.layers.download import Downloader, NotDownloaded
from torchkiln.layers.groups import (
    CompiledWheel,
    Group,
    find_overlaps,
    groups_of,
    in_install_order,
    without_lost_files,
)
from torchkiln.layers.python import Python
from torchkiln.layers.wheel import UnreadableWheel, site_packages
from torchkiln.layers.wheels import WheelLayer, WheelLayers, write_sdists
from torchkiln.lock.file import Pin
from torchkiln.lock.uv import GLIBCS
from torchkiln.oci.deflate import Gzip
from torchkiln.oci.model import Image, Layer
from torchkiln.oci.store import ContentStore
from torchkiln.progress import Progress
from torchkiln.row import Row
from torchkiln.settings import engine_makes_layers
from torchkiln.wording import count, quoted

WORKERS = 6
# These words start the entries of the image's history for the layers that torchkiln appends.
WHEELS, BYTECODE, SDISTS, FINISH = "WHEELS", "BYTECODE", "SDISTS", "FINISH"

NamedLayer = tuple[str, Layer]  # with its entry in the image's history


class CannotCompose(Exception):
    """Says why the builder has to install the wheels. The message completes "as ..."."""


@dataclass(frozen=True)
class Destination:
    """Tells a build about the upload that will follow it."""

    known_layers: Mapping[str, Layer]  # those that the registry has already, by their diff ids
    send_early: Callable[[Layer], object]  # called in any thread with each layer of wheels
    published: Iterable[Image] = ()  # those that may have the same system packages, the likeliest first


def compose(
    builder: Builder,
    store: ContentStore,
    compiled: Sequence[CompiledWheel],
    destination: Destination | None,
    for_other_pythons: Collection[Pin],
    progress: Progress,
) -> list[WheelLayer]:
    """Compose the row's image, put it on the engine under its local name, and return its layers of wheels."""
    row = builder.workspace.spec.row
    if engine_makes_layers():
        raise CannotCompose("TORCHKILN_LAYERS says so")
    if row.dockerfile and not builder.sees_engine_images:
        raise CannotCompose(f"a builder with the {builder.driver} driver cannot start from an image on the engine")
    if row.dockerfile and "--pull=true" in builder.workspace.flags:
        raise CannotCompose("a stage of the Dockerfile has the name of an image that it uses")
    try:
        with ExitStack() as stack:
            return _compose(builder, store, compiled, destination, for_other_pythons, progress, stack)
    except (NotDownloaded, NotExported, UnreadableWheel) as error:
        raise CannotCompose(error.message) from None


def _compose(
    builder: Builder,
    store: ContentStore,
    compiled: Sequence[CompiledWheel],
    destination: Destination | None,
    for_other_pythons: Collection[Pin],
    progress: Progress,
    stack: ExitStack,
) -> list[WheelLayer]:
    engine, workspace, spec = builder.engine, builder.workspace, builder.workspace.spec
    phases = Phases(builder.step, spec.pins)
    phases.enter("preparing Python")
    groups = groups_of(spec.pins, compiled)
    start_layer_for = _layer_starter(builder, store, groups, destination, for_other_pythons, phases, stack)
    python, python_build = _ask_python(builder)
    start_layer = partial(start_layer_for, python)
    making = list(map(start_layer, groups))

    phases.enter("installing system packages")
    if destination:
        builder = _with_published_packages(builder, store, destination)
    system_id = _build_stage(builder, "environment")
    if destination:  # it is far quicker to export these layers now than later, from the whole image
        system = export_image(engine, store, system_id, destination.known_layers)
    else:
        system = export_for_loading(engine, store, system_id)
    created = datetime.now(timezone.utc).isoformat()
    background = stack.enter_context(closing(Background(1)))
    loader = Loader(engine, store, RECIPE, background.raise_if_cancelled, is_built_on=bool(spec.row.dockerfile))
    loading = background.submit(partial(loader.load_growing, _growing(system, spec.local_name, making, created)))

    phases.enter("making layers")
    for future in as_completed(making):  # so that a failure does not wait for the larger wheels
        future.result()
    install_order = [*(pin.name for pin in in_install_order(spec.pins)), *(wheel.name for wheel in compiled)]
    wheels = _resolve_overlaps([future.result() for future in making], install_order, start_layer, progress)
    phases.enter("compiling bytecode")
    sdists = _install_sdists(builder, store, wheels, install_order)
    bytecode, finish = _compile_and_finish(builder, store, wheels, sdists, python_build)

    image = system
    for step, layer in [*map(_named, wheels), *bytecode, *sdists, finish]:
        image = image.append(step, created, layer)
    for step, fields in workdir_settings(spec.row.startup):
        image = image.append(step, created, **fields)
    phases.enter("waiting for the engine to unpack the layers")
    with suppress(KilnError):  # the last load sends whatever is missing, or fails in the same way
        loading.result()

    if spec.row.dockerfile:
        loader.load(image, name := f"{spec.local_name}-base")
        phases.enter(f"building {spec.row.dockerfile.path.name}")
        builder.run(workspace.image_command(from_engine(name)))
    else:
        for step, fields in start_settings(spec.row.startup):
            image = image.append(step, created, **fields)
        labels = {**image.config.labels, **workspace.labels}
        loader.load(image.append("LABEL", created, Labels=labels), spec.local_name)
    return wheels


def _ask_python(builder: Builder) -> tuple[Python, str]:
    """Return which wheels the base's Python accepts, and its full version. buildx pulls the base for this."""
    row = builder.workspace.spec.row
    facts = json.loads((builder.export(layers_dockerfile(row), "torchkiln-export-facts") / "facts.json").read_bytes())
    if facts["machine"] != row.target.architecture.uname:
        advice = "Set `base` to an image that has it. A template can tell the platforms apart with {arch}."
        raise ConfigError(f"The base {row.base} is for {facts['machine']}, and has no {row.platform}.", advice)
    if facts["implementation"] != "cpython" or not facts["glibc"].startswith("2."):
        raise CannotCompose("the base does not have both CPython and glibc")
    python = Python(facts["minor"], facts["abi_flags"], int(facts["glibc"].split(".")[1]), facts["machine"])
    if facts["folders"] != [f"/{site_packages(python.version)}"]:
        raise CannotCompose(f"the base's Python keeps its packages in {' and '.join(facts['folders'])}")
    return python, facts["version"]


def _likely_python(row: Row) -> Python:
    """Guess the base's Python. A wrong guess costs a download at most, as each file is chosen again from the facts."""
    minor = int(compat.major_minor(str(row.python)).partition(".")[2])
    _, default_base_glibc = GLIBCS
    return Python(minor, "", int(default_base_glibc.removeprefix("2_")), row.target.architecture.uname)


def _layer_starter(
    builder: Builder,
    store: ContentStore,
    groups: Sequence[Group],
    destination: Destination | None,
    for_other_pythons: Collection[Pin],
    phases: Phases,
    stack: ExitStack,
) -> Callable[[Python, Group], "Future[WheelLayer]"]:
    """Return a function that starts to make a group's layer in the background.

    The large wheels start at once, for the likely Python, so that they download while buildx pulls the base.
    """
    workspace, step = builder.workspace, builder.step
    write_file(workspace.folder / "ca.pem", workspace.network.ca_bundle)
    downloader = stack.enter_context(closing(Downloader(workspace.network, workspace.folder / "ca.pem")))
    early, background = (stack.enter_context(closing(Background(WORKERS))) for _ in range(2))

    def advance(pin: Pin, size: int) -> None:
        background.raise_if_cancelled()
        if size:
            phases.downloaded(pin, size)

    layers = WheelLayers(store, downloader, advance, for_other_pythons)
    likely_python = _likely_python(workspace.spec.row)
    for group in groups:
        if group.is_large and group.pins:
            early.submit(partial(layers.make, group, likely_python))

    def make(python: Python, group: Group) -> WheelLayer:
        made = layers.make(group, python)
        step.log(f"{' '.join(group.labels)}: {'cached' if made.was_cached else 'made'} {made.layer.digest}")
        if destination:
            destination.send_early(made.layer)
        return made

    return lambda python, group: background.submit(partial(make, python, group))


def _with_published_packages(builder: Builder, store: ContentStore, destination: Destination) -> Builder:
    """Return a builder that takes apt's packages from a published image, if one has them and its own cache does not."""
    engine, workspace, spec = builder.engine, builder.workspace, builder.workspace.spec
    runs_apt = spec.row.apt or spec.row.claims.compiler
    if not (runs_apt and builder.sees_engine_images) or any(APT_STEP in step for step in builder.cached_steps):
        return builder
    found = find_system_layer(spec.row, workspace.labels, destination.published)
    if found is None:
        return builder
    python = export_image(engine, store, _build_stage(builder, "python"), destination.known_layers)
    system = found.on(python, store)
    if system is None:
        return builder
    Loader(engine, store, RECIPE, is_built_on=True).load(system, name := f"{spec.local_name}-packages")
    builder.step.log(f"apt's packages: from {found.image.reference}")
    flags = (*workspace.flags, from_engine(name, "torchkiln-system"))
    return replace(builder, workspace=replace(workspace, flags=flags))


def _build_stage(builder: Builder, stage: str) -> str:
    """Build a stage of image.Dockerfile, such as `environment`, and return its id on the engine."""
    workspace = builder.workspace
    name = f"{workspace.spec.local_name}-{stage}"
    # The empty label lets every Loader find these layers, and claims no recipe.
    flags = [f"--target=torchkiln-{stage}", "--load", f"--tag={name}", f"--label={RECIPE}="]
    builder.run(workspace.command(layers_dockerfile(workspace.spec.row), *flags, name="system.Dockerfile"))
    return read_config(builder.engine, name).reference


def _growing(
    image: Image, name: str, making: Sequence["Future[WheelLayer]"], created: str
) -> Iterator[tuple[Image, str]]:
    """Yield the image, with a name, each time that it gains a layer. Unpacking takes longest, so it starts early."""
    for future in making:
        step, layer = _named(future.result())
        image = image.append(step, created, layer)
        yield image, f"{name}-{len(image.layers)}"


def _resolve_overlaps(
    wheels: Sequence[WheelLayer],
    install_order: Sequence[str],
    start_layer: Callable[[Group], "Future[WheelLayer]"],
    progress: Progress,
) -> list[WheelLayer]:
    """Tell the user where wheels have different files at one path, and remake any layer that hides a winner's file."""
    overlaps = find_overlaps({name: files for made in wheels for name, files in made.checksums.items()}, install_order)
    for overlap in overlaps:
        example = overlap.paths[0].split("/site-packages/", 1)[-1]
        progress.note(
            f"{overlap.winner} is installed after {overlap.loser}, and overwrites {count(len(overlap.paths), 'file')} "
            f"of it with different contents, such as {quoted(example)}."
        )
    groups = without_lost_files([made.group for made in wheels], overlaps)
    return [start_layer(group).result() if group.left_out else made for made, group in zip(wheels, groups, strict=True)]


def _install_sdists(
    builder: Builder, store: ContentStore, wheels: Sequence[WheelLayer], install_order: Sequence[str]
) -> list[NamedLayer]:
    """Return the layer of the packages that have no wheel, if there are any."""
    pins = [pin for made in wheels for pin in made.sdists]
    if not pins:
        return []
    builder.workspace.add_packages(pins, {})
    output = builder.export(layers_dockerfile(builder.workspace.spec.row), "torchkiln-export-sdists")
    checksums = {name: files for made in wheels for name, files in made.checksums.items()}
    layer = store.put_layer(partial(write_sdists, output / "sdists.tar", checksums, install_order))
    return [(" ".join([SDISTS, *(pin.name for pin in pins)]), layer)]


def _compile_and_finish(
    builder: Builder, store: ContentStore, wheels: Sequence[WheelLayer], sdists: Sequence[NamedLayer], python_build: str
) -> tuple[list[NamedLayer], NamedLayer]:
    """Return the layers of bytecode, and the layer of what the finishing scripts add. One build makes them all.

    The large wheels share one layer of bytecode, and each group of small wheels has its own.
    """
    files, spec = builder.workspace.files, builder.workspace.spec
    large = [made for made in wheels if made.group.is_large]
    batches = [batch for batch in [large, *([made] for made in wheels if not made.group.is_large)] if batch]
    compiler = [spec.parts[TEMPLATE], python_build, json.loads(builder.workspace.labels[INPUTS])["bases"]]
    keys = [[BYTECODE, compiler, [made.sources.diff_id for made in batch]] for batch in batches]
    labels = [[label for made in batch for label in made.group.labels] for batch in batches]
    cached = [store.find_layer(store.get_note(key, each), each) for key, each in zip(keys, labels, strict=True)]

    def add_tars(layers: Sequence[Layer], folder: str) -> None:
        for number, layer in enumerate(layers):
            copy_file(store.path(layer.digest), files / folder / f"{number:04}.tar.gz")

    make_folder(files / "sources")
    for number, batch in enumerate(batches):
        if not cached[number]:
            add_tars([made.sources for made in batch], f"sources/{number}")
    add_tars([*(made.listing for made in wheels), *(layer for _, layer in sdists)], "listings")
    flags = ["--build-arg=TORCHKILN_TOOL_STAGE=torchkiln-native-python"] if _can_avoid_emulation(builder) else []
    output = builder.export(layers_dockerfile(spec.row), "torchkiln-export-layers", *flags)

    def keep(name: str, labels: Sequence[str]) -> Layer:
        with (output / name).open("rb") as tar:
            return store.put_layer(partial(Gzip.compress_file, source=tar), labels)

    bytecode = []
    for number, key in enumerate(keys):
        layer = cached[number] or keep(f"{number}.tar", labels[number])
        store.put_note(key, layer.diff_id, labels[number])
        bytecode.append((BYTECODE, layer))
    return bytecode, (f"{FINISH} links, users and login files", keep("finish.tar", ()))


def _can_avoid_emulation(builder: Builder) -> bool:
    """Return whether the row is for another CPU than the engine's, and its base exists for the engine's too."""
    row, own = builder.workspace.spec.row, builder.engine.architecture
    if row.builder or own is None or own == row.target.architecture:
        return False
    return own.platform in platforms_in_registry(builder.engine, str(row.base))


def _named(made: WheelLayer) -> NamedLayer:
    return " ".join([WHEELS, *made.group.labels]), made.layer
