"""Compiles a row's source packages with buildx, on an image that has its torch."""

import json
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from torchkiln import compat
from torchkiln.building.assemble import INSIDE, Listener
from torchkiln.building.bases import Base
from torchkiln.building.build import Build, private_folder
from torchkiln.building.command import local_name, prepare, run_build, write_file
from torchkiln.building.image_locks import turn
from torchkiln.building.labels import STAND_IN
from torchkiln.building.source import stages
from torchkiln.building.source.cache import keep_wheel
from torchkiln.building.source.failures import compile_failure
from torchkiln.building.source.fetching import fetch_source
from torchkiln.building.source.spec import NVIDIA_DEVEL, WheelSpec, compile_base
from torchkiln.building.spec import BuildSpec, build_spec
from torchkiln.building.store import Store
from torchkiln.compat.source_packages import needs_of
from torchkiln.engine import buildx
from torchkiln.engine.client import Engine
from torchkiln.engine.emulation import require_builder_runs
from torchkiln.engine.images import pulled_config
from torchkiln.errors import ConfigError, KilnError
from torchkiln.files import state_dir, write_atomically
from torchkiln.layers.settings import engine_makes_layers
from torchkiln.lock.file import Lock, toolkit_wheels
from torchkiln.lock.network import host_network
from torchkiln.lock.source.reading import check_name
from torchkiln.masking import mask
from torchkiln.matrix.requirements import plain_name
from torchkiln.progress import Step
from torchkiln.retry import retrying
from torchkiln.row import Row, Startup
from torchkiln.wording import count, size_text

TOOLKIT_ADVICE = "Set `toolkit` to an image that has CUDA {cuda}'s nvcc in /usr/local/cuda."


def tools_spec(spec: BuildSpec) -> BuildSpec:
    """The image that every compile starts from. Where it can, it shares its layers with the row's own."""
    row, base = spec.row, compile_base(spec.row)
    bare = replace(
        row,
        base=base,
        flavor=row.flavor if base == row.base else "runtime",
        claims=replace(row.claims, compiler=True),
        dockerfile=None,
        apt=(),
        env={},
        labels={},
        startup=Startup(),
        source_packages=(),
    )
    shared = {pin for pin in spec.pins if all(pin in wheel.pins for wheel in spec.wheels)}
    shared |= {pin for wheel in spec.wheels for pin in wheel.pins if pin.variant}  # only a layer can take these
    tools = build_spec(bare, Lock({}, tuple(sorted(shared, key=lambda pin: pin.name))))
    return replace(tools, parts={**tools.parts, "compiles for": spec.recipe})  # so that it is no row's image


def compiles_on_stand_in(engine: Engine, row: Row, find_base: Callable[[str], Base]) -> bool:
    """Return whether the row's wheels would be compiled on one of the sandbox's stand-in bases. This pulls the base."""
    return STAND_IN in pulled_config(engine, find_base(compile_base(row)).reference, row.platform).labels


class Compiler:
    """`prepare` comes first. The image of the tools stays until `close`, so that the row's build finds its layers."""

    def __init__(self, store: Store, spec: BuildSpec, find_base: Callable[[str], Base]) -> None:
        self._store, self._engine, self._row, self._find_base = store, store.engine, spec.row, find_base
        self._tools, self._network = tools_spec(spec), host_network(spec.row)
        self._held = ExitStack()
        self._is_on_engine = False
        self._toolkit: str | None = None

    def prepare(self, step: Step, listener: Listener) -> None:
        engine, row, tools = self._engine, self._row, self._tools
        driver = buildx.bootstrap_builder(engine, row.builder)
        require_builder_runs(engine, row.builder, row.target.architecture)
        cache = buildx.list_cache(engine, row.builder)
        self._held.enter_context(turn(local_name(tools)))
        self._held.callback(self._clear, cache)
        self._store.note_name(tools, local_name(tools))  # now, in case the run is killed
        build = Build(self._store, self._bases(), self._network, driver, cache, step, listener, expired=False)
        build.require_room(tools, on_host=driver == "docker" and not engine_makes_layers())
        if driver == "docker":  # any other cannot start from an image on the engine, and installs torch itself
            build.run(tools)
            self._is_on_engine = True
        self._toolkit = self._find_toolkit(step)
        step.summary = f"torch {row.torch}, g++" + f" and nvcc {row.cuda}" * row.target.has_cuda

    def compile(self, wheel: WheelSpec, step: Step) -> Path:
        """Gives the wheel in this machine's cache. The caller holds its lock."""
        row, package = self._row, wheel.package
        step.report(wheel.name)
        max_gcc = compat.max_gcc(row.cuda) if row.target.has_cuda else None
        text = stages.compile_stages(package.apt, max_gcc, self._toolkit, network=package.network)
        with private_folder() as folder:
            inputs = folder / "files" / "compile"
            write_file(inputs / "compile.json", json.dumps(self._settings(wheel)))
            pins = (pin.with_hashes for pin in wheel.pins if pin not in self._tools.pins)
            write_file(inputs / "pins.txt", "".join(pins))
            fetch_source(wheel, self._network, inputs / "source", folder)
            output = self._run(text, folder, Counting(step, wheel.name))
            result = json.loads((output / "result.json").read_bytes())
            log, log_path = (output / "log").read_text("utf-8", "replace"), self._log_path(wheel)
            write_atomically(log_path, mask(log))
            built = next(output.glob("*.whl"), None)
            if built is None:
                raise compile_failure(wheel.name, log, log_path, was_killed=result["was_killed"], jobs=result["jobs"])
            check_name(package, plain_name(built.name.partition("-")[0]))
            kept = keep_wheel(wheel.key, built)
        version, size = kept.name.split("-")[1], size_text(kept.stat().st_size)
        step.summary = f"{wheel.name} {version}, {size}, with {count(result['jobs'], 'job')}"
        return kept

    def close(self) -> None:
        self._held.close()

    def _bases(self) -> dict[str, Base]:
        base = str(self._tools.row.base)
        return {base: self._find_base(base)}

    def _find_toolkit(self, step: Step) -> str | None:
        """None where nvcc comes from PyPI or from the base."""
        row = self._row
        if not row.target.has_cuda or toolkit_wheels(row):
            return None
        if row.toolkit or NVIDIA_DEVEL.fullmatch(str(row.base)):
            return self._find_base(row.toolkit or str(row.base)).reference
        with private_folder() as folder:
            if (self._run(stages.ASKING_FOR_NVCC, folder, step) / "nvcc").read_text() == row.cuda:
                return None
        advice = TOOLKIT_ADVICE.format(cuda=row.cuda)
        # On the oldest Ubuntu, as its programs then run on any base.
        name = next(iter(compat.devel_images(row.cuda).values()), None)
        if name is None:
            raise ConfigError(f"torchkiln knows no image with the nvcc of CUDA {row.cuda}.", advice)
        try:
            return self._find_base(name).reference
        except KilnError as error:
            raise type(error)(error.message, f"It has the nvcc for source_packages. {advice}") from None

    def _settings(self, wheel: WheelSpec) -> dict[str, object]:
        row, package = self._row, wheel.package
        stamp: dict[str, object] = {"key": wheel.key, "torch": row.torch, "cuda": row.cuda, "kernels": wheel.kernels}
        if compiles_on_stand_in(self._engine, row, self._find_base):
            stamp["stand_in"] = True
        return {
            "cuda": row.target.cuda,
            "env": wheel.env,
            "config_settings": package.config_settings,
            "gb_per_job": needs_of(wheel.name).gb_per_job,
            "is_archive": package.kind in ("index", "archive"),
            "subdirectory": package.subdirectory,
            "stamp": stamp,
        }

    def _run(self, text: str, folder: Path, step: Step) -> Path:
        """Builds these stages after the tools', and gives the folder of what they made."""
        spec = replace(self._tools, dockerfile=self._tools.dockerfile + text)
        write_file(folder / "files" / "compile" / "compile.py", (INSIDE / "compile.py").read_text("utf-8"))
        options = {
            "--target": stages.RESULT_STAGE,
            "--output": str(folder / "compiled"),
            # The builder's cache may hold a failure, or what a pull request's run compiled.
            "--no-cache-filter": stages.COMPILE_STAGE,
            **dict.fromkeys(["--load", "--tag", "--label"]),
        }
        command = buildx.with_options(prepare(spec, self._bases(), self._network, folder), options)
        if self._is_on_engine:
            command = buildx.with_image(command, "torchkiln", local_name(spec))
        retrying(lambda: run_build(self._engine, spec, command, step))
        return folder / "compiled"

    def _log_path(self, wheel: WheelSpec) -> Path:
        return state_dir("logs") / f"{self._row.id}-{wheel.name}.log"

    def _clear(self, cache_before: dict[str, str]) -> None:
        with suppress(KilnError):  # must not hide why the build failed
            self._store.note_build(self._tools, cache_before, None)
            self._store.remove_names([local_name(self._tools)])


@dataclass
class Counting(Step):
    """Shows ninja's count, as the build prints it."""

    step: Step
    name: str

    def log(self, line: str) -> None:
        if found := re.fullmatch(r"#\d+ [\d.]+ torchkiln-count (\d+)/(\d+)", line):
            self.step.report(f"{self.name} [{found[1]}/{found[2]}]", int(found[1]) / max(int(found[2]), 1))
        elif found := re.fullmatch(r"#\d+ [\d.]+ torchkiln-count (\d+)", line):
            self.step.report(f"{self.name}, file {found[1]}")
        else:
            self.step.log(line)
