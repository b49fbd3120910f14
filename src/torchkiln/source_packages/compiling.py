"""Compiles a row's source packages with buildx, on an image that has the row's torch, and explains any failure."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from torchkiln import compat
from torchkiln.building.bases import Base
from torchkiln.building.build import Build, build_image, open_builder, require_room
from torchkiln.building.builder import Builder, from_engine, write_file
from torchkiln.building.dockerfile import PYTHON
from torchkiln.building.local_images import LocalImages
from torchkiln.building.spec import BuildSpec, build_spec
from torchkiln.engine import buildx, images
from torchkiln.engine.client import Engine
from torchkiln.errors import ConfigError, ImageError, KilnError, MachineError, is_disk_full
from torchkiln.files import state_dir, write_atomically
from torchkiln.layers.download import Downloader, Link, NotDownloaded
from torchkiln.lock.file import Lock, Pin, toolkit_wheels
from torchkiln.lock.network import Network
from torchkiln.masking import mask
from torchkiln.matrix.requirements import plain_name
from torchkiln.oci.copy import STAND_IN
from torchkiln.oci.store import ContentStore, locked
from torchkiln.progress import Progress, Step
from torchkiln.row import Row, Startup
from torchkiln.source_packages.fetching import check_out, copy_folder
from torchkiln.source_packages.known_packages import needs_of
from torchkiln.source_packages.reading import check_name
from torchkiln.source_packages.wheel_spec import NVIDIA_DEVEL, WheelSpec, compile_base
from torchkiln.wording import count, printable, size_text

TOOLKIT_ADVICE = "Set `toolkit` to an image that has CUDA {cuda}'s nvcc in /usr/local/cuda."

# These stages follow the Dockerfile of the tools' image.
COMPILE_STAGE = "torchkiln-compile"
RESULT_STAGE = "torchkiln-compiled"
SCRIPT = """\
--mount=from=torchkiln-files,source=tools,target=/run/torchkiln \\
    --mount=from=torchkiln-files,source=compile/compile.py,target=/run/compile.py"""
RESULT = f"""
FROM scratch AS {RESULT_STAGE}
COPY --from={COMPILE_STAGE} /compiled/ /
"""
ASKING_FOR_NVCC = f"""
FROM torchkiln AS {COMPILE_STAGE}
RUN {SCRIPT} \\
    {json.dumps([*PYTHON, "/run/compile.py", "nvcc"])}
{RESULT}"""
# Only the first two steps get the logins of the host's index and mirror. The package's own code runs in the last.
COMPILING = """
FROM torchkiln AS torchkiln-build-requires
RUN --mount=from=torchkiln-files,source=tools,target=/run/torchkiln \\
    --mount=from=torchkiln-files,source=compile/packages,target=/run/packages \\
    --mount=type=secret,id=torchkiln-index --mount=type=secret,id=torchkiln-ca \\
    {install}

FROM torchkiln AS torchkiln-build-system
RUN --mount=from=torchkiln-files,source=tools/system.sh,target=/run/torchkiln/system.sh \\
    --mount=type=secret,id=torchkiln-apt --mount=type=secret,id=torchkiln-ca,mode=0444 \\
    {system}
COPY --from=torchkiln-build-requires /out/files/ /

FROM torchkiln-build-system AS {stage}
RUN {options} \\
    --mount=from=torchkiln-files,source=compile/compile.json,target=/run/compile.json \\
    --mount=from=torchkiln-files,source=compile/source,target=/src,rw \\
    {compile}
"""

COMPILER_ERROR = re.compile(
    r"\(\d+\): (catastrophic )?error\b|:\d+(:\d+)?: (fatal )?error\b|^(nvcc|ptxas|nvlink)\b.*\b(fatal|error) +:"
    r"|^(cc1plus|cc1|g\+\+|gcc|c\+\+): (fatal )?error|\bld(\.\w+)?: cannot find|undefined reference to|^CMake Error"
)
# Not pip's own, which only says that the build failed.
PYTHON_ERROR = re.compile(
    r"^([\w.]*(Error|Exception)\b|(error|ERROR): (?!subprocess-exit|metadata-gen|[Ff]ailed[ -](wheel|build|to)))"
)
END_OF_ERROR = re.compile(r"\[\d+/\d+\] |ninja: |FAILED: |Traceback")
LINES_SHOWN = 8
# The first whose pattern is in the error. {0} is the pattern's first group.
CAUSES = {
    r"No module named '(pkg_resources)'": 'It needs an older setuptools: build_requires = ["setuptools<81"]',
    r"No module named '(\w+)": 'Its build needs a package that it does not declare: build_requires = ["{0}"]',
    r"name resolution|Name or service not known|Network is unreachable|Could not resolve host|urlopen error": (
        "It downloads something, and a compile has no network. If it must, set network = true in its entry."
    ),
    r"No such file or directory: '(\w+)'|\b(\w+): (?:command )?not found": (
        'It runs a program that the build lacks. Add its package to the entry, as in apt = ["{0}"]'
    ),
    r"no NVIDIA driver|No CUDA GPUs|libcuda\.so\.1": (
        "Its setup.py asks for a GPU, and a build has none. Look there for a variable to set in the entry's `env`."
    ),
    r"Unsupported gpu architecture|Unknown CUDA arch|requires \.target": (
        "It, or this nvcc, does not support one of the GPUs. Check `target_gpus`, and any list in its setup.py."
    ),
    r"unsupported GNU version": "This nvcc does not take the base's g++. Choose an older `base`.",
    r"(?:ATen|c10|torch|THC)/\S+: No such file|\b(?:at|c10|torch)::|namespace \"(?:at|c10|torch)|\bC\+\+\d\d\b": (
        "The source was most likely written for another torch. Name a release of it that supports this one."
    ),
    r"(\S+\.(?:h|hpp|cuh)): No such file|cannot find -l(\w+)": (
        "It needs {0}. Add the package that has it to the entry's `apt` or `build_requires`."
    ),
}
USUAL_CAUSE = "If the source is yours, correct it. If not, try a release that supports this torch and CUDA."


def tools_spec(spec: BuildSpec) -> BuildSpec:
    """Return the spec of the image that every compile starts from. It shares what layers it can with the row's."""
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
    return STAND_IN in images.pulled_config(engine, find_base(compile_base(row)).reference, row.platform).labels


@dataclass(frozen=True)
class Compiler:
    """Compiles wheels for one row. `open_compiler` makes one."""

    row: Row
    tools: Build
    is_on_engine: bool  # whether the tools' image is there, or the builder has to install torch itself
    is_stand_in: bool
    toolkit: str | None = None  # the image that has nvcc, unless PyPI or the base provides it

    def compile(self, wheel: WheelSpec, folder: Path, step: Step) -> Path:
        """Compile a wheel, and move it into this folder."""
        row, package = self.row, wheel.package
        step.report(wheel.name)
        max_gcc = compat.max_gcc(row.cuda) if row.target.has_cuda else None
        with open_builder(self.tools, self.tools.spec, Counting(step, wheel.name)) as builder:
            workspace = builder.workspace
            write_file(workspace.files / "compile" / "compile.json", json.dumps(self._settings(wheel)))
            workspace.add_packages(
                [pin for pin in wheel.pins if pin not in workspace.spec.pins], {}, "compile/packages"
            )
            fetch_source(wheel, workspace.network, workspace.files / "compile" / "source", workspace.folder)
            output = self._export(builder, compile_stages(package.apt, max_gcc, self.toolkit, network=package.network))
            result = json.loads((output / "result.json").read_bytes())
            log, log_path = (
                (output / "log").read_text("utf-8", "replace"),
                state_dir("logs") / f"{row.id}-{wheel.name}.log",
            )
            write_atomically(log_path, mask(log))
            built = next(output.glob("*.whl"), None)
            if built is None:
                raise compile_failure(wheel.name, log, log_path, was_killed=result["was_killed"], jobs=result["jobs"])
            check_name(package, plain_name(built.name.partition("-")[0]))
            path = built.rename(folder / built.name)
        version, size = path.name.split("-")[1], size_text(path.stat().st_size)
        step.summary = f"{wheel.name} {version}, {size}, with {count(result['jobs'], 'job')}"
        return path

    def find_toolkit(self, find_base: Callable[[str], Base], step: Step) -> str | None:
        """Return the image to take nvcc from, or None if PyPI or the base provides it."""
        row = self.row
        if not row.target.has_cuda or toolkit_wheels(row):
            return None
        if row.toolkit or NVIDIA_DEVEL.fullmatch(str(row.base)):
            return find_base(row.toolkit or str(row.base)).reference
        with open_builder(self.tools, self.tools.spec, step) as builder:
            if (self._export(builder, ASKING_FOR_NVCC) / "nvcc").read_text() == row.cuda:
                return None
        advice = TOOLKIT_ADVICE.format(cuda=row.cuda)
        # The image with the oldest Ubuntu is taken, as its programs run on any base.
        name = next(iter(compat.devel_images(row.cuda).values()), None)
        if name is None:
            raise ConfigError(f"torchkiln knows no image with the nvcc of CUDA {row.cuda}.", advice)
        try:
            return find_base(name).reference
        except KilnError as error:
            raise type(error)(error.message, f"It has the nvcc for source_packages. {advice}") from None

    def _settings(self, wheel: WheelSpec) -> dict[str, object]:
        row, package = self.row, wheel.package
        stamp: dict[str, object] = {"key": wheel.key, "torch": row.torch, "cuda": row.cuda, "kernels": wheel.kernels}
        if self.is_stand_in:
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

    def _export(self, builder: Builder, stages: str) -> Path:
        """Build these stages on the tools' image, and return the folder of what they made."""
        workspace, spec = builder.workspace, self.tools.spec
        script = Path(__file__).with_name("compile_inside.py").read_text("utf-8")
        write_file(workspace.files / "compile" / "compile.py", script)
        # The builder's cache may have a failed compile, or one from a pull request's run.
        flags = [f"--no-cache-filter={COMPILE_STAGE}"]
        if self.is_on_engine:
            flags.append(from_engine(spec.local_name))
        else:
            workspace.add_packages(spec.pins, {})
        return builder.export(spec.dockerfile + stages, RESULT_STAGE, *flags)


@contextmanager
def open_compiler(
    spec: BuildSpec, local: LocalImages, find_base: Callable[[str], Base], progress: Progress
) -> Iterator[Compiler]:
    """Build the tools' image. It stays on the engine until the block ends, so that the row's build finds its layers."""
    engine, row, tools = local.engine, spec.row, tools_spec(spec)
    base = str(tools.row.base)
    with locked(tools.local_name):
        try:
            with progress.step("tools") as step:
                build = Build(tools, {base: find_base(base)}, local, ContentStore(tools.local_name))
                is_on_engine = buildx.bootstrap_builder(engine, row.builder) == "docker"
                if is_on_engine:
                    build_image(build, step)
                else:  # such a builder cannot start from an image on the engine
                    require_room(engine, tools, build.bases, composed=False)
                compiler = Compiler(row, build, is_on_engine, compiles_on_stand_in(engine, row, find_base))
                compiler = replace(compiler, toolkit=compiler.find_toolkit(find_base, step))
                step.summary = f"torch {row.torch}, g++" + (f" and nvcc {row.cuda}" if row.target.has_cuda else "")
            yield compiler
        finally:
            with suppress(KilnError):  # this must not hide why the build failed
                images.remove_names(engine, [tools.local_name])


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


def compile_stages(apt: Sequence[str], max_gcc: int | None, toolkit: str | None, *, network: bool) -> str:
    """Return the stages that compile a wheel. `toolkit` is an image whose /usr/local/cuda is mounted for that."""
    options = [SCRIPT, "--mount=type=secret,id=torchkiln-ca" if network else "--network=none"]
    if toolkit:
        options.append("--mount=from=torchkiln-toolkit,source=/usr/local/cuda,target=/run/toolkit")
    variables = [f"TORCHKILN_APT={' '.join(sorted(apt))}", f"TORCHKILN_MAX_GCC={max_gcc or ''}"]
    stages = COMPILING.format(
        install=json.dumps([*PYTHON, "/run/torchkiln/install.py"]),
        system=json.dumps(["env", *variables, "sh", "/run/torchkiln/system.sh", "packages"]),
        stage=COMPILE_STAGE,
        options=" \\\n    ".join(options),
        compile=json.dumps([*PYTHON, "/run/compile.py"]),
    )
    return (f"\nFROM {toolkit} AS torchkiln-toolkit\n" if toolkit else "") + stages + RESULT


def fetch_source(wheel: WheelSpec, network: Network, target: Path, scratch: Path) -> None:
    """Put a package's source in a folder, exactly as the lock has it. An archive stays packed, as `archive`."""
    package, source = wheel.package, wheel.source
    if package.kind == "folder":
        copy_folder(package, source.hash, target)
    elif package.kind == "git":
        check_out(package, source.hash, target, submodules=True)
    else:
        target.mkdir(parents=True)
        write_file(scratch / "ca.pem", network.ca_bundle)
        with closing(Downloader(network, scratch / "ca.pem")) as downloader:
            _download(wheel, downloader, target / "archive")


def _download(wheel: WheelSpec, downloader: Downloader, path: Path) -> None:
    pin = Pin(wheel.name, wheel.source.version, (wheel.source.hash,))
    try:
        link = Link(wheel.package.location) if wheel.package.kind == "archive" else downloader.find_sdist(pin)
        downloader.download(link, pin, path, lambda _: None)
    except NotDownloaded as error:
        advice = "Check the network and your index's settings. If the file is gone, run `torchkiln lock --upgrade`."
        raise MachineError(f"The source of {wheel.name} could not be downloaded: {error.message}.", advice) from None


def compile_failure(name: str, log: str, log_path: Path, *, was_killed: bool, jobs: int) -> KilnError:
    lines = [line.removeprefix("  ").rstrip() for line in log.splitlines()]
    where = f"The whole log is in {log_path}"
    if was_killed:
        fewer = ', or set env = { MAX_JOBS = "1" } in its entry' if jobs > 1 else ""
        advice = f"Give the builder more memory{fewer}.\n{where}"
        return MachineError(f"The compiler of {name} was killed, as when memory runs out.", advice)
    if is_disk_full(log):
        return MachineError("The engine's disk is full.", f"Run `torchkiln clean`, or use --prune.\n{where}")
    shown = _first_error(lines)
    if not shown:
        last = "\n".join(list(filter(None, lines))[-LINES_SHOWN:])
        return ImageError(f"{name} did not compile.", f"{USUAL_CAUSE}\n{where}", output=last)
    message = f"{name} did not compile: {printable(shown[0].strip()[:400])}"
    return ImageError(message, f"{_cause(shown[0])}\n{where}", output="\n".join(shown))


def _first_error(lines: list[str]) -> list[str]:
    """Return the first error with the lines that explain it. The compiler's counts before Python's."""
    for pattern in (COMPILER_ERROR, PYTHON_ERROR):
        for number, line in enumerate(lines):
            if pattern.search(line.strip()):
                following = lines[number + 1 : number + LINES_SHOWN]
                end = next((n for n, each in enumerate(following) if _ends_error(each)), len(following))
                return [line, *following[:end]]
    return []


def _ends_error(line: str) -> bool:
    return not line or bool(END_OF_ERROR.match(line.strip()) or PYTHON_ERROR.match(line) or "subprocess-exited" in line)


def _cause(error: str) -> str:
    for pattern, cause in CAUSES.items():
        if found := re.search(pattern, error):
            return cause.format(*filter(None, found.groups()))
    return USUAL_CAUSE
