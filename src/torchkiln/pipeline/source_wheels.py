"""Gets each source package's wheel: from this machine, from the registry, or else by compiling it.

Wheels are kept with the row's other records. Whoever can write there can publish anyway, which is not so of `staging`.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path

from filelock import Timeout

from torchkiln.building.assemble import Listener
from torchkiln.building.build import private_folder
from torchkiln.building.source.cache import UNUSED_DAYS, find_wheel, forget_wheel, keep_wheel, remove_wheels, wheel_lock
from torchkiln.building.source.compiler import Compiler, compiles_on_stand_in
from torchkiln.building.source.spec import WheelSpec
from torchkiln.building.source.trust import is_pull_request
from torchkiln.building.source.wheel_file import check_requirements, is_from_stand_in
from torchkiln.building.spec import BuildSpec
from torchkiln.errors import MachineError, RegistryError
from torchkiln.oci.connection import is_loopback
from torchkiln.oci.registry import Repository
from torchkiln.pipeline.row_context import RowContext
from torchkiln.records.kinds import WHEEL
from torchkiln.records.wheels import DamagedWheel, download_wheel, upload_wheel
from torchkiln.wording import size_text


@contextmanager
def source_wheels(context: RowContext, spec: BuildSpec) -> Iterator[None]:
    """Within it, this machine's cache has them all, for the row's build."""
    with ExitStack() as stack:
        wheels = _Wheels(context, spec, stack)
        for wheel in spec.wheels:
            wheels.provide(wheel)
        if spec.wheels:
            remove_wheels(UNUSED_DAYS)
        yield


def share_wheels(context: RowContext, spec: BuildSpec) -> None:
    """For an image that an earlier run has built, with no registry in sight."""
    for wheel in spec.wheels:
        if path := find_wheel(wheel.key):
            _share(context, wheel, path, replace=False)


class _Wheels:
    def __init__(self, context: RowContext, spec: BuildSpec, stack: ExitStack) -> None:
        self.context, self.spec, self.stack, self.progress = context, spec, stack, context.progress

    def provide(self, wheel: WheelSpec) -> None:
        with self._turn(wheel):
            path = find_wheel(wheel.key)
            if path and self._is_unfit(path):
                forget_wheel(path)
                path = None
            if path:
                self.progress.note(f"This machine has the wheel of {wheel.name} already.")
            path = path or self._download(wheel)
            is_new = path is None
            path = path or self._compile(wheel)
        _share(self.context, wheel, path, replace=is_new)  # at once, as the row may yet fail
        check_requirements(self.spec, wheel, path)

    @contextmanager
    def _turn(self, wheel: WheelSpec) -> Iterator[None]:
        lock = wheel_lock(wheel.key)
        try:
            held = lock.acquire(timeout=1)
        except Timeout:
            self.progress.note(f"Waiting for another run that compiles {wheel.name}.")
            held = lock.acquire()
        with held:
            yield

    def _download(self, wheel: WheelSpec) -> Path | None:
        for repository in list(self._repositories):
            try:
                if WHEEL.exists(repository, wheel.key) and (path := self._download_from(repository, wheel)):
                    return path
            except DamagedWheel:
                self.progress.warn(
                    f"{repository.name}:{WHEEL.tag(wheel.key)} is damaged, or is not the wheel of {wheel.name}."
                )
            except RegistryError as error:
                if self.context.options.goal in ("stage", "publish"):  # it would fail anyway, after the compile
                    raise
                self.progress.note(f"No wheel is taken from {repository.name}. {error.message}")
                self._repositories.remove(repository)
        return None

    def _download_from(self, repository: Repository, wheel: WheelSpec) -> Path | None:
        with self.progress.step("wheel") as step, private_folder() as folder:
            path = download_wheel(repository, wheel.key, folder, step)
            step.summary = f"{wheel.name}, {size_text(path.stat().st_size)} from {repository.name}"
            return None if self._is_unfit(path) else keep_wheel(wheel.key, path)

    def _is_unfit(self, path: Path) -> bool:
        """Return True for a wheel from a stand-in base where the real base has the same name, and so the same key."""
        services = self.context.services
        if not is_from_stand_in(path) or compiles_on_stand_in(services.engine, self.spec.row, services.base):
            return False
        self.progress.note(f"{path.name} is not used, as it was compiled on the sandbox's stand-in base.")
        return True

    def _compile(self, wheel: WheelSpec) -> Path:
        compiler = self._compiler
        with self.progress.step("compile") as step:
            return compiler.compile(wheel, step)

    @cached_property
    def _compiler(self) -> Compiler:
        services = self.context.services
        compiler = self.stack.enter_context(closing(Compiler(services.store, self.spec, services.base)))
        with self.progress.step("tools") as step:
            compiler.prepare(step, Listener())
        return compiler

    @cached_property
    def _repositories(self) -> list[Repository]:
        """Even a run that publishes nothing reads them: that may save it hours."""
        context = self.context
        if context.repositories.records.published or context.row.embedded:
            return list(context.repositories.records.sources)
        with suppress(MachineError):
            context.services.require_reachable([*context.row.repositories, *context.row.records])
            return list(context.services.records(context.row).sources)
        return []


def _share(context: RowContext, wheel: WheelSpec, path: Path, *, replace: bool) -> None:
    """Upload the wheel for other machines. A failure costs only their time."""
    records = context.repositories.records
    if is_pull_request() or not records.homes:
        return
    repository = records.homes[0]
    if is_from_stand_in(path) and not is_loopback(repository.connection.host):
        return
    try:
        if replace or not WHEEL.exists(repository, wheel.key):
            records.check_privacy()
            with context.progress.step("wheel") as step, private_folder() as folder:
                upload_wheel(repository, wheel.key, path, folder, step)
                step.summary = f"{wheel.name}, {size_text(path.stat().st_size)} to {repository.name}"
    except RegistryError as error:
        context.progress.warn(f"Other machines will compile {wheel.name} again. {error.message}")
