"""Runs buildx for a row: prepares the folder that it reads, writes its commands, and explains its failures."""

import json
import os
import re
import shutil
import tempfile
import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from torchkiln.building.bases import Base
from torchkiln.building.labels import labels_for
from torchkiln.building.snapshot import Snapshot, copy_snapshot
from torchkiln.building.spec import BuildSpec, period_of
from torchkiln.dockerfile.context import EVERYTHING, context_paths
from torchkiln.dockerfile.parser import instructions
from torchkiln.dockerfile.secrets import require_secrets, secret_values
from torchkiln.engine import buildx
from torchkiln.engine.client import Engine
from torchkiln.engine.emulation import how_to_run
from torchkiln.errors import ConfigError, ImageError, KilnError, MachineError, is_disk_full
from torchkiln.files import remove_folder, state_dir
from torchkiln.layers.groups import CompiledWheel, in_install_order
from torchkiln.lock.file import Pin
from torchkiln.lock.network import Network
from torchkiln.lock.uv import INDEX_ADVICE, UNREACHABLE, uv_for_images
from torchkiln.masking import add_secrets
from torchkiln.progress import Step
from torchkiln.retry import Transient, is_transient, retrying

NETWORK_ADVICE = 'Where containers have no route out, set network = "host".'
_STEP = re.compile(r"\[(?P<stage>[^\]]*?) *(?P<number>\d+)/(?P<total>\d+)\] (?P<text>.*)")
_JSON_FORM = re.compile(r"(COPY|ADD) +(--\S+ +)*\[")  # the log drops its quotes, so its paths cannot be read back


class NeedsWholeContext(Exception):
    """Says that a base's ONBUILD step has asked for files that the build was not given."""


@dataclass(frozen=True)
class Workspace:
    """Describes the folder that a row's builds read, and the flags that they all share."""

    spec: BuildSpec
    network: Network
    folder: Path
    context: Path
    flags: tuple[str, ...]
    labels: Mapping[str, str]

    @property
    def files(self) -> Path:
        """Return the folder of the build context `torchkiln-files`."""
        return self.folder / "files"

    def command(self, dockerfile: str, *flags: str, name: str = "Dockerfile") -> list[str]:
        """Write a Dockerfile under this name, and return the command that builds it. It runs in the row's root."""
        write_file(self.folder / name, dockerfile)
        # This file takes the place of a .dockerignore in the context.
        write_file(self.folder / f"{name}.dockerignore", "# The copy of the context has nothing to ignore.\n")
        return buildx.build_command([f"--file={self.folder / name}", *self.flags, *flags], self.context)

    def image_command(self, *flags: str) -> list[str]:
        """Return the command that builds the row's whole Dockerfile into its image on the engine."""
        labels = [f"--label={name}={value}" for name, value in self.labels.items()]
        return self.command(self.spec.dockerfile, "--load", f"--tag={self.spec.local_name}", *labels, *flags)

    def add_packages(
        self, pins: Iterable[Pin], compiled: Mapping[str, CompiledWheel | None], folder: str = "packages"
    ) -> None:
        """Write what install.py needs for these packages. A wheel of None makes it fail, not omit the package."""
        target = self.files / folder
        entries = [
            {"name": pin.name, "requirement": pin.with_hashes, "variant": pin.variant or "", "options": ""}
            for pin in in_install_order(pins)
        ]
        for name, wheel in compiled.items():
            requirement = f"{name}\n"
            if wheel:
                requirement = Pin(name, wheel.filename.split("-")[1], (wheel.digest.partition(":")[2],)).with_hashes
                copy_file(wheel.path, target / wheel.filename)
            options = "--no-index\n--find-links /run/packages\n"
            entries.append({"name": name, "requirement": requirement, "variant": "", "options": options})
        write_file(target / "pins.json", json.dumps(entries, indent=1))
        copy_file(uv_for_images(self.network, self.spec.row.target.architecture), target / "uv", mode=0o755)


def prepare(
    spec: BuildSpec, bases: Mapping[str, Base], network: Network, folder: Path, *, expired: bool = False
) -> Workspace:
    """Fill a folder with the row's scripts, context and secrets. Because of the secrets, it must be private."""
    row, own = spec.row, spec.row.dockerfile
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in spec.files.items():
        write_file(folder / "files" / name, text)
    context = copy_snapshot(spec.context or Snapshot(folder, (), {}, {}), folder)

    arguments = dict(spec.arguments)
    flags = [f"--platform={row.target.architecture.platform}"]
    if row.base:
        flags.append(f"--build-context=torchkiln-files={folder / 'files'}")
        arguments["TORCHKILN_BASE"] = bases[row.base].reference
        if row.max_age is not None:
            arguments["TORCHKILN_PERIOD"] = str(period_of(row, time.time()))
    elif expired:
        flags.append("--no-cache")
    for name in own.images if own else ():
        if _is_also_a_stage(name, spec.dockerfile):
            flags.append("--pull=true")  # a context of that name would replace the stage, steps and all
        elif bases[name].reference != name:
            flags.append(f"--build-context={name}=docker-image://{bases[name].reference}")
    flags += [f"--build-arg={name}={value}" for name, value in arguments.items()]
    # These go by name only: buildx takes the value from its environment, and keeps it out of the history.
    flags += [f"--build-arg={name}" for name in network.proxies]
    for name, text in _secrets(network).items():
        write_file(folder / "secrets" / name, text, mode=0o600)
        flags.append(f"--secret=id={name},src={folder / 'secrets' / name}")
    flags += [f"--secret={secret}" for secret in (own.secrets if own else ())]
    flags += [f"{flag}={value}" for flag, value in (("--network", row.network), ("--builder", row.builder)) if value]
    local_bases = [name for name, base in bases.items() if base.local_only]
    labels = labels_for(spec, {name: base.digest for name, base in bases.items()}, local_bases)
    return Workspace(spec, network, folder, context, tuple(flags), labels)


def from_engine(image: str, stage: str = "torchkiln") -> str:
    """Return the flag that makes a stage this image of the engine's, so that it is not built again."""
    return f"--build-context={stage}=docker-image://{image}"


@dataclass(frozen=True)
class Builder:
    """Runs the builds of one workspace, and collects the names of their steps."""

    engine: Engine
    driver: str
    workspace: Workspace
    step: Step
    cached_steps: Collection[str]  # the descriptions of what its cache held at the start
    steps_run: list[str] = field(default_factory=list)

    @property
    def sees_engine_images(self) -> bool:
        return self.driver == "docker"

    def run(self, command: list[str]) -> None:
        spec = self.workspace.spec
        require_secrets(spec.row)
        add_secrets(secret_values(spec.row))  # a token may have been renewed since the run started
        self.steps_run.extend(retrying(lambda: _run_once(self.engine, spec, command, self.step)))

    def export(self, dockerfile: str, stage: str, *flags: str) -> Path:
        """Build one stage, and return a folder on this machine that has its files."""
        output = self.workspace.folder / stage
        flags = (f"--target={stage}", f"--output={output}", *flags)
        self.run(self.workspace.command(dockerfile, *flags, name=f"{stage}.Dockerfile"))
        return output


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


def remove_dead_folders() -> None:
    """Remove the folders that killed builds have left, with the secrets in them."""
    for lock in state_dir("builds").glob("*.lock"):
        with suppress(Timeout), FileLock(lock, timeout=0):
            remove_folder(lock.with_suffix(""))
            lock.unlink(missing_ok=True)


def write_file(path: Path, text: str, mode: int = 0o644) -> None:
    make_folder(path.parent)
    path.write_text(text, encoding="utf-8", errors="surrogateescape", newline="\n")
    path.chmod(mode)


def copy_file(source: Path | str, target: Path, mode: int = 0o644) -> None:
    make_folder(target.parent)
    shutil.copyfile(source, target)
    target.chmod(mode)


def make_folder(path: Path) -> None:
    path.mkdir(parents=True, exist_ok=True)
    path.chmod(0o755)  # modes are part of the builder's cache key, so the umask must not decide them


def _run_once(engine: Engine, spec: BuildSpec, command: list[str], step: Step) -> list[str]:
    """Run a build, and return the names of its steps."""
    names: dict[str, str] = {}
    logs: dict[str, deque[str]] = {}
    failed = ""
    with buildx.building(engine, command, spec.row.root) as process:
        for raw in process.stdout or ():
            line = raw.rstrip()
            step.log(line)
            match = re.fullmatch(r"(#\d+) (.*)", line)
            number, text = (match[1], match[2]) if match else ("", line)
            names.setdefault(number, text)
            # buildx names a step again each time that it comes back to it from another.
            if not (number and text in (names[number], "...")):
                logs.setdefault(number, deque(maxlen=30)).append(re.sub(r"^\d+\.\d+( |$)", "", text))
            if text.startswith("ERROR") and "context canceled" not in text and "exit code: 137" not in text:
                failed = failed or number
    _require_context(spec, list(names.values()), failed=bool(process.returncode))
    if process.returncode:
        raise _failure(spec, names[failed] if failed else "", "\n".join(logs.get(failed, ())).strip())
    return [name for number, name in names.items() if number]


def _require_context(spec: BuildSpec, log_steps: Sequence[str], *, failed: bool) -> None:
    """Raise NeedsWholeContext if an ONBUILD step reads more than it was given. Only a build's log shows such steps."""
    if spec.context is None or EVERYTHING in spec.context.sources:
        return
    steps = [step for step in map(_STEP.fullmatch, log_steps) if step]
    suspects = _inherited(steps)
    if failed:  # a build that stops early does not show which of its steps are inherited
        suspects += [step for step in steps if not _JSON_FORM.match(step["text"])]
    for step in suspects:
        if set(context_paths(step["text"].removeprefix("ONBUILD "), {})) - set(spec.context.sources):
            raise NeedsWholeContext


def _inherited(steps: Sequence[re.Match[str]]) -> list[re.Match[str]]:
    """Return the steps that come from a stage's base: its FROM and any ONBUILD steps.

    Newer builders mark the ONBUILD steps, and older ones leave them out of the stage's total.
    """
    surplus: dict[str, int] = {}
    for step in steps:
        surplus[step["stage"]] = max(surplus.get(step["stage"], 0), int(step["number"]) - int(step["total"]))
    return [
        step
        for step in steps
        if step["text"].startswith("ONBUILD ") or int(step["number"]) <= 1 + surplus[step["stage"]]
    ]


def _is_also_a_stage(image: str, dockerfile: str) -> bool:
    stages = {
        step.arguments.split()[-1].lower()
        for step in instructions(dockerfile)
        if step.keyword == "FROM" and " as " in step.arguments.lower()
    }
    return image.removeprefix("docker.io/").removeprefix("library/").removesuffix(":latest") in stages


def _secrets(network: Network) -> dict[str, str]:
    secrets = {
        "torchkiln-index": json.dumps(
            {"env": network.uv_env, "sources": dict(network.sources), "torch_index": network.torch_index}
        ),
        "torchkiln-pip": network.pip_conf,
        "torchkiln-apt": network.apt_mirror,
        "torchkiln-ca": network.ca_bundle,
    }
    return {name: text for name, text in secrets.items() if text}


def _failure(spec: BuildSpec, step: str, output: str) -> KilnError | Transient:
    flat = " ".join(output.split())
    ours = step.startswith("[torchkiln-")
    if "error from receiver" in flat and "] RUN " not in step:  # buildx may drop the cause
        advice = f"Check the free space in {state_dir()} and on the engine. `torchkiln clean` frees some of both."
        return MachineError("buildx could not write the build's files. A disk may be full.", advice, output=output)
    if is_disk_full(flat):
        return MachineError("The engine's disk is full.", "Run `torchkiln clean`, or use --prune.", output=output)
    if (
        re.search(r"load metadata for|resolve image config|docker-image://|\] FROM ", step)
        and "no match for platform" not in flat
    ):
        advice = "Check that the builder reaches that image's registry, or a mirror of it."
        failure = MachineError("The builder could not download an image.", advice, output=output)
        return Transient(failure) if is_transient(flat) else failure
    if "network.host is not allowed" in flat:
        return ConfigError("The builder cannot take this build.", "Check `builder` and `network`.", output=output)
    if re.search(r"Cannot connect to the Docker daemon|error reading from server|code = Unavailable", flat):
        return MachineError("The builder stopped answering.", "Check the engine, and run again.", output=output)
    if re.search(r"exit code: 137|cannot allocate memory|Killed signal terminated", flat):
        advice = "Give the engine more memory, or compile with fewer jobs (MAX_JOBS)."
        return MachineError("A step of the build was killed, as when memory runs out.", advice, output=output)
    if "exec format error" in flat:
        advice = (
            f"If the step runs a file of your own, check what that is for. {how_to_run(spec.row.target.architecture)}"
        )
        return MachineError(
            f"The builder cannot run a program of this {spec.row.platform} build.", advice, output=output
        )
    if "no match for platform" in flat:
        advice = "Name one that has it. A template can tell the platforms apart with {arch}."
        return ConfigError(f"An image that this build starts from has no {spec.row.platform}.", advice, output=output)
    if refusal := re.search(r"(?m)^torchkiln-error: (.*)", output):
        return ConfigError(refusal[1])
    if re.search(r"torchkiln-network|Temporary failure (resolving|in name resolution)|E: Failed to fetch", flat):
        advice = f"Check the network, the proxy and `apt_mirror`. {NETWORK_ADVICE}"
        return MachineError("The build could not download what it needs.", advice, output=output)
    if ours and UNREACHABLE.search(flat):
        advice = f"{INDEX_ADVICE}\n{NETWORK_ADVICE}"
        return MachineError("The build reached no package index, or was refused by it.", advice, output=output)
    if ours and "Unable to locate package" in flat:
        return ConfigError("The base's distribution lacks a package in `apt`.", output=output)
    row = spec.row
    advice = f"--verbose shows the whole log, and `torchkiln show --only {row.id}` the Dockerfile and the command."
    if ours and re.search(r"Hash mismatch|no version of|not found in the package registry|\(404", flat):
        advice = f"The index no longer has a file of the lock. Try `torchkiln lock --upgrade --only {row.id}`."
    if "ResolutionImpossible" in flat and "(constraint)" in flat:
        advice = f"That package wants to replace torch {row.torch} or its partners. Choose a release that accepts them."
    where = re.sub(r"--mount=\S+\s*", "", step)
    return ImageError(f"The build failed at {where}" if step else "The build failed.", advice, output=output)
