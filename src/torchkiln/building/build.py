"""From a spec to an image on the engine."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from torchkiln.building.assemble import Assembly, CannotAssemble, Listener, require_possible
from torchkiln.building.bases import Base
from torchkiln.building.command import Built, add_uv, add_wheels, local_name, prepare, run_build
from torchkiln.building.image_locks import is_in_use
from torchkiln.building.labels import RECIPE
from torchkiln.building.onbuild import NeedsWholeContext
from torchkiln.building.room import require_room
from torchkiln.building.source.cache import find_wheels
from torchkiln.building.spec import BuildSpec, large_pins, with_whole_context
from torchkiln.building.store import Store
from torchkiln.dockerfile.parser import instructions
from torchkiln.engine import buildx, images
from torchkiln.engine.emulation import require_builder_runs
from torchkiln.errors import KilnError, MachineError
from torchkiln.files import remove_folder, state_dir
from torchkiln.layers.cache import trim
from torchkiln.layers.settings import engine_makes_layers, size_limit
from torchkiln.lock.network import Network, host_network
from torchkiln.oci.image import ImageConfig
from torchkiln.progress import Step
from torchkiln.retry import retrying
from torchkiln.wording import count, size_text


def build_image(
    store: Store, spec: BuildSpec, bases: Mapping[str, Base], step: Step, *, expired: bool, to: Listener | None = None
) -> ImageConfig:
    engine, row, name = store.engine, spec.row, local_name(spec)
    limit = size_limit()
    driver = buildx.bootstrap_builder(engine, row.builder)
    if _runs_steps(spec):
        require_builder_runs(engine, row.builder, row.target.architecture)
    cache = buildx.list_cache(engine, row.builder)
    build = Build(store, bases, host_network(row), driver, cache, step, to or Listener(), expired)
    build.require_room(spec, on_host=row.has_lock and not engine_makes_layers())
    replaced, built = store.find_id(name), None
    try:
        built = build.run(spec)
    except NeedsWholeContext:
        if store.find_id(name) != replaced:  # an image that lacks files
            store.remove_names([name])
        built = build.run(with_whole_context(spec))
    finally:
        with suppress(KilnError):  # must not hide why the build failed
            store.note_build(spec, cache, built)
        with suppress(OSError):
            trim(is_in_use, limit)
    image = images.read_config(engine, name)
    if image.labels.get(RECIPE) != spec.recipe:
        raise MachineError(f"Something else took the name {name} during the build.", "Run again.")
    if replaced and replaced != image.reference:
        images.remove_if_unnamed(engine, replaced)
    store.drop_superseded(spec)
    step.summary = f"{size_text(images.read_size(engine, image.reference))} in {count(len(image.diff_ids), 'layer')}"
    if wheels := len(large_pins(spec.pins)):
        step.summary += f", {built.cached_wheels} of {wheels} wheels cached"
    return image


def _runs_steps(spec: BuildSpec) -> bool:
    """On the row's own platform. A Dockerfile that names platforms may run all its steps on the builder's."""
    steps = instructions(spec.dockerfile)
    names_platform = any(step.keyword == "FROM" and "--platform" in step.arguments for step in steps)
    return bool(spec.row.base) or (any(step.keyword == "RUN" for step in steps) and not names_platform)


def remove_dead_folders() -> None:
    """A killed build leaves its folder, with the secrets in it."""
    for lock in state_dir("builds").glob("*.lock"):
        with suppress(Timeout), FileLock(lock, timeout=0):
            remove_folder(lock.with_suffix(""))
            lock.unlink(missing_ok=True)


@dataclass(frozen=True)
class Build:
    store: Store
    bases: Mapping[str, Base]
    network: Network
    driver: str
    build_cache: dict[str, str]
    step: Step
    listener: Listener
    expired: bool

    def require_room(self, spec: BuildSpec, *, on_host: bool) -> None:
        base = next((base.reference for base in self.bases.values()), None)
        require_room(self.store.engine, spec, self.build_cache, base, on_host=on_host)

    def run(self, spec: BuildSpec) -> Built:
        with private_folder() as folder:
            command = prepare(spec, self.bases, self.network, folder, expired=self.expired, with_uv=False)
            add_wheels(folder, find_wheels(spec.wheels))
            if spec.row.has_lock:
                try:
                    require_possible(spec, self.driver, command)
                    return Assembly(self.store, spec, self.network, folder, command, self.step, self.listener).run()
                except CannotAssemble as reason:
                    self.listener.note(f"The builder installs the wheels, which is slower, as {reason}.")
                self.require_room(spec, on_host=False)
                add_uv(spec, folder, self.network)
            return retrying(lambda: run_build(self.store.engine, spec, command, self.step))


@contextmanager
def private_folder() -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix=f"{os.getpid()}-", dir=state_dir("builds")))
    try:
        with FileLock(folder.with_suffix(".lock")):
            (folder / "build").mkdir()
            yield folder / "build"
    finally:
        remove_folder(folder)
        folder.with_suffix(".lock").unlink(missing_ok=True)
