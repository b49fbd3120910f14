"""Puts an image together from wheel layers that this machine makes, and the rest, which buildx builds."""

import json
import shutil
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, as_completed
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

from torchkiln.building import outline
from torchkiln.building.command import Built, add_uv, compiled_wheels, local_name, run_build, write_file
from torchkiln.building.labels import RECIPE
from torchkiln.building.spec import BuildSpec
from torchkiln.building.store import Store
from torchkiln.engine import buildx
from torchkiln.engine.archives import layer_stacks
from torchkiln.engine.images import platforms_in_registry, read_config
from torchkiln.errors import ConfigError, KilnError
from torchkiln.layers.background import Background
from torchkiln.layers.download import Downloader, NotDownloaded
from torchkiln.layers.export import NotExported, export_image
from torchkiln.layers.image import LayeredImage
from torchkiln.layers.load import Loader
from torchkiln.layers.overlaps import Overlap, find_overlaps
from torchkiln.layers.python import Python
from torchkiln.layers.settings import engine_makes_layers
from torchkiln.layers.tar import Layer
from torchkiln.layers.wheel import UnreadableWheel, site_packages
from torchkiln.layers.wheels import Group, WheelLayer, WheelLayers
from torchkiln.lock.file import Pin
from torchkiln.lock.network import Network
from torchkiln.oci.image import ImageConfig
from torchkiln.progress import Step
from torchkiln.retry import retrying
from torchkiln.wording import count, quoted

WORKERS = 6
INSIDE = Path(__file__).with_name("inside")


class CannotAssemble(Exception):
    """The builder must install the wheels. The message completes "as ..."."""


class Listener:
    """Hears of a build as it goes, and knows where its image goes next. This one: nowhere."""

    def note(self, text: str) -> None:
        """Something that the user should know."""

    def layer_made(self, layer: Layer) -> None:
        """A layer of wheels is in the cache. Called in any thread."""

    def base_layers(self) -> Mapping[str, Layer] | None:
        """Those that an upload can take from a registry, by their diff ids. None if no upload follows."""
        return None


def require_possible(spec: BuildSpec, driver: str, command: list[str]) -> None:
    """Raises CannotAssemble for what is known before any build."""
    if engine_makes_layers():
        raise CannotAssemble("TORCHKILN_LAYERS says so")
    if spec.row.dockerfile and driver != "docker":
        raise CannotAssemble(f"a builder with the {driver} driver cannot start from an image on the engine")
    if spec.row.dockerfile and "--pull=true" in command:
        raise CannotAssemble("a stage of the Dockerfile has the name of an image that it uses")


class Assembly:
    def __init__(
        self,
        store: Store,
        spec: BuildSpec,
        network: Network,
        folder: Path,
        command: list[str],
        step: Step,
        listener: Listener,
    ) -> None:
        """`folder` and `command` are as `prepare` has left them."""
        self.store, self.engine, self.cache = store, store.engine, store.layers(spec)
        self.spec, self.network, self.folder, self.command = spec, network, folder, command
        self.step, self.listener = step, listener
        self._build_steps: list[str] = []

    def run(self) -> Built:
        built = None
        try:
            with ExitStack() as stack:
                built = self._run(stack)
                return built
        except (NotDownloaded, NotExported, UnreadableWheel) as error:
            raise CannotAssemble(error.message) from None
        finally:
            with suppress(KilnError, OSError):  # must not hide why the build failed
                self.store.drop_parts(self.spec, may_still_load=built is None)

    def _run(self, stack: ExitStack) -> Built:
        for script in INSIDE.glob("*.py"):
            write_file(self.folder / "files" / "inside" / script.name, script.read_text("utf-8"))
        start_layer = self._layer_starter(stack, self._ask_python())
        groups = outline.groups_of(self.spec, compiled_wheels(self.spec, self.folder))
        making = {group: start_layer(group) for group in groups}
        system = self._build_system()

        background = stack.enter_context(closing(Background(1)))
        loader = Loader(self.engine, self.cache, layer_stacks(self.engine, RECIPE), background.check_in)
        loader.note_held(system)
        loading = background.submit(partial(self._load_ahead, loader, system, making))
        for future in as_completed(making.values()):  # so that a failure does not wait for the larger wheels
            future.result()
        wheels = {group: future.result() for group, future in making.items()}
        settled = self._settle_overlaps(wheels)
        wheels = {group: wheels.get(group) or start_layer(group).result() for group in settled}
        outlined = self._build_outline(wheels, system)
        with suppress(KilnError):  # the last load sends whatever is missing, or fails in the same way
            loading.result()

        image = outline.with_wheels(outlined, len(system), {group: wheels[group].layer for group in wheels})
        self.cache.put(image.config)
        if self.engine.has_containerd_store:  # where the manifest is the image's id
            self.cache.put(image.manifest.body)
        loader.note_held(outlined.layers)
        if self.spec.row.dockerfile:
            loader.load(image, name := self.store.name_part(self.spec, "base"))
            self._buildx(buildx.with_image(self.command, "torchkiln", name))
        else:
            loader.load(image, local_name(self.spec))
        cached = sum(group.is_large and not group.compiled and made.was_cached for group, made in wheels.items())
        return Built(tuple(self._build_steps), cached)

    def _ask_python(self) -> Python:
        options = {
            "--file": self._dockerfile("facts", outline.facts_dockerfile(self.spec)),
            "--target": "torchkiln-facts",
            "--output": str(self.folder / "facts"),
            **dict.fromkeys(["--load", "--tag", "--label"]),
        }
        self._buildx(buildx.with_options(self.command, options))
        facts = json.loads((self.folder / "facts" / "facts.json").read_bytes())
        row = self.spec.row
        if facts["machine"] != row.target.architecture.uname:
            advice = "Set `base` to an image that has it. A template can tell the platforms apart with {arch}."
            raise ConfigError(f"The base {row.base} is for {facts['machine']}, and has no {row.platform}.", advice)
        if facts["implementation"] != "cpython" or not facts["glibc"].startswith("2."):
            raise CannotAssemble("the base does not have both CPython and glibc")
        python = Python(facts["minor"], facts["abi_flags"], int(facts["glibc"].split(".")[1]), facts["machine"])
        if facts["folders"] != [f"/{site_packages(python.version)}"]:
            raise CannotAssemble(f"the base's Python keeps its packages in {' and '.join(facts['folders'])}")
        return python

    def _layer_starter(self, stack: ExitStack, python: Python) -> Callable[[Group], "Future[WheelLayer]"]:
        """Return a function that starts to make a group's layer in the background."""
        write_file(self.folder / "ca.pem", self.network.ca_bundle)
        downloader = stack.enter_context(closing(Downloader(self.network, self.folder / "ca.pem")))
        background = stack.enter_context(closing(Background(WORKERS)))
        here, counting = dict.fromkeys(self.spec.pins, 0), threading.Lock()
        total = sum(pin.size for pin in here)

        def advance(pin: Pin, size: int) -> None:
            background.check_in()
            if size:
                with counting:
                    here[pin] = min(size, pin.size)
                    self.step.advance(sum(here.values()), total)

        layers = WheelLayers(self.cache, downloader, python, advance)

        def make(group: Group) -> WheelLayer:
            made = layers.make(group)
            self.step.log(f"{' '.join(group.labels)}: {'cached' if made.was_cached else 'made'} {made.layer.digest}")
            self.listener.layer_made(made.layer)
            return made

        return lambda group: background.submit(partial(make, group))

    def _settle_overlaps(self, wheels: Mapping[Group, WheelLayer]) -> list[Group]:
        """Tell the user where wheels have different files at one path, and return groups that give the winners'."""
        checksums = {name: files for made in wheels.values() for name, files in made.checksums.items()}
        overlaps = find_overlaps(checksums, outline.install_order(self.spec))
        for overlap in overlaps:
            self.listener.note(_overlap_note(overlap))
        layer_of = {name: number for number, made in enumerate(wheels.values()) for name in made.checksums}
        return outline.without_lost_files(list(wheels), overlaps, layer_of)

    def _load_ahead(
        self, loader: Loader, system: Sequence[Layer], making: Mapping[Group, "Future[WheelLayer]"]
    ) -> None:
        """The engine unpacks one layer at a time, which takes longest of all. So it starts as soon as it can."""
        layers = list(system)
        for future in making.values():
            layers.append(future.result().layer)
            if loader.lacking(layers):
                loader.load(
                    outline.bare_image(self.spec, layers), self.store.name_part(self.spec, f"layer-{len(layers)}")
                )
                self.step.log(f"{layers[-1].digest}: loaded")

    def _build_system(self) -> Sequence[Layer]:
        """The layers under the wheels. A load onto the classic store needs only their diff ids."""
        built = self._build("system", self.spec.dockerfile, {"--target": "torchkiln-system", "--label": None})
        if self.engine.has_containerd_store:
            return export_image(self.engine, self.cache, built.reference, {}).layers
        return [Layer(diff_id, diff_id, 0) for diff_id in built.diff_ids]

    def _build_outline(self, wheels: Mapping[Group, WheelLayer], system: Sequence[Layer]) -> LayeredImage:
        built = self._build("outline", self._outline_dockerfile(wheels), {"--target": "torchkiln"})
        # Only an upload needs the lower layers. It is far quicker to take them now than out of the whole image.
        unneeded = self.listener.base_layers()
        if unneeded is None:
            unneeded = {layer.diff_id: layer for layer in system if layer.diff_id not in built.diff_ids[len(system) :]}
        return export_image(self.engine, self.cache, built.reference, unneeded)

    def _outline_dockerfile(self, wheels: Mapping[Group, WheelLayer]) -> str:
        files = self.folder / "files"
        sources = {group: f"inside/{made.sources.digest[7:]}.tar.gz" for group, made in wheels.items()}
        for group, path in sources.items():
            shutil.copyfile(self.cache.path(wheels[group].sources.digest), files / path)
            (files / path).chmod(0o644)
        sdists = "".join(pin.with_hashes for made in wheels.values() for pin in made.sdists)
        if sdists:
            write_file(files / "pins" / "sdists.txt", sdists)
            add_uv(self.spec, self.folder, self.network)
        pins = "pins/sdists.txt" if sdists else None
        return outline.outline_dockerfile(self.spec, sources, pins, on_builder=self._can_spare_the_emulator())

    def _can_spare_the_emulator(self) -> bool:
        row, own = self.spec.row, self.engine.architecture
        if row.builder or own is None or own == row.target.architecture:
            return False
        return own.platform in platforms_in_registry(self.engine, str(row.base))

    def _build(self, purpose: str, dockerfile: str, options: Mapping[str, str | None]) -> ImageConfig:
        name = self.store.name_part(self.spec, purpose)
        own = {"--file": self._dockerfile(purpose, dockerfile), "--tag": name}
        self._buildx(buildx.with_options(self.command, {**own, **options}))
        return read_config(self.engine, name)

    def _dockerfile(self, purpose: str, text: str) -> str:
        path = self.folder / f"{purpose}.Dockerfile"
        write_file(path, text)
        shutil.copyfile(self.folder / "Dockerfile.dockerignore", f"{path}.dockerignore")
        return str(path)

    def _buildx(self, command: list[str]) -> None:
        self._build_steps += retrying(lambda: run_build(self.engine, self.spec, command, self.step)).steps


def _overlap_note(overlap: Overlap) -> str:
    example = overlap.paths[0].split("/site-packages/", 1)[-1]
    return (
        f"{overlap.winner} is installed after {overlap.loser}, and overwrites {count(len(overlap.paths), 'file')} "
        f"of it with different contents, such as {quoted(example)}."
    )
