"""Turns a spec into a folder and a buildx command, and runs it."""

import json
import re
import shutil
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from torchkiln.building.bases import Base
from torchkiln.building.labels import labels_for
from torchkiln.building.onbuild import check_steps
from torchkiln.building.snapshot import Snapshot, copy_snapshot
from torchkiln.building.spec import BuildSpec, large_pins
from torchkiln.dockerfile.parser import instructions
from torchkiln.dockerfile.secrets import require_secrets, secret_values
from torchkiln.engine import buildx
from torchkiln.engine.client import Engine
from torchkiln.engine.emulation import how_to_run
from torchkiln.errors import ConfigError, ImageError, KilnError, MachineError, is_disk_full
from torchkiln.layers.cache import file_digest
from torchkiln.lock.file import Pin
from torchkiln.lock.network import Network
from torchkiln.lock.uv import INDEX_ADVICE, UNREACHABLE, uv_for_images
from torchkiln.masking import add_secrets
from torchkiln.progress import Step
from torchkiln.retry import Transient, is_transient

LOCAL_REPOSITORY = "torchkiln.local/image"
NETWORK_ADVICE = 'Where containers have no route out, set network = "host".'


@dataclass(frozen=True)
class Built:
    """What a finished build did."""

    steps: tuple[str, ...]  # as buildx names them
    cached_wheels: int


def local_name(spec: BuildSpec) -> str:
    return f"{LOCAL_REPOSITORY}:{spec.recipe[:16]}"


def prepare(
    spec: BuildSpec,
    bases: Mapping[str, Base],
    network: Network,
    folder: Path,
    *,
    expired: bool = False,
    with_uv: bool = True,
) -> list[str]:
    """Fills `folder`, which must be private as it gets the secrets, and gives the command to run in the row's root."""
    row, own = spec.row, spec.row.dockerfile
    write_file(folder / "Dockerfile", spec.dockerfile)
    # It takes the place of a .dockerignore in the context.
    write_file(folder / "Dockerfile.dockerignore", "# The copy of the context holds nothing to ignore.\n")
    for name, text in spec.files.items():
        write_file(folder / "files" / name, text)
    if row.has_lock and with_uv:
        add_uv(spec, folder, network)
    context = copy_snapshot(spec.context or Snapshot(folder, (), {}, {}), folder)

    arguments = dict(spec.arguments)
    platform = spec.row.target.architecture.platform
    options = [("--file", str(folder / "Dockerfile")), ("--tag", local_name(spec)), ("--platform", platform)]
    if row.base:
        options.append(("--build-context", f"torchkiln-files={folder / 'files'}"))
        arguments["TORCHKILN_BASE"] = bases[row.base].reference
        if row.max_age is not None:
            arguments["TORCHKILN_PERIOD"] = str(int(time.time() // max(row.max_age * 86400, 1)))
    if own:
        for name in own.images:
            if _is_also_a_stage(name, spec.dockerfile):
                options.append(("--pull", "true"))  # a context of that name would replace the stage, steps and all
            elif bases[name].reference != name:
                options.append(("--build-context", f"{name}=docker-image://{bases[name].reference}"))
    options += [("--build-arg", f"{name}={value}") for name, value in arguments.items()]
    # By name only: buildx takes the value from its environment, and keeps these out of the history.
    options += [("--build-arg", name) for name in network.proxies]
    local_bases = [name for name, base in bases.items() if base.local_only]
    labels = labels_for(spec, {name: base.digest for name, base in bases.items()}, local_bases)
    options += [("--label", f"{name}={value}") for name, value in labels.items()]
    for name, text in _secrets(network).items():
        write_file(folder / "secrets" / name, text, mode=0o600)
        options.append(("--secret", f"id={name},src={folder / 'secrets' / name}"))
    if own:
        options += [("--secret", secret) for secret in own.secrets]
    options += [(flag, value) for flag, value in (("--network", row.network), ("--builder", row.builder)) if value]
    return buildx.build_command(options, context, no_cache=expired and not row.base)


def add_uv(spec: BuildSpec, folder: Path, network: Network) -> None:
    shutil.copyfile(uv_for_images(network, spec.row.target.architecture), folder / "files" / "tools" / "uv")
    (folder / "files" / "tools" / "uv").chmod(0o755)


def add_wheels(folder: Path, wheels: Mapping[str, Path]) -> None:
    """The compiled wheel of each source package, by its name."""
    for name, wheel in wheels.items():
        target = folder / "files" / "compiled" / name
        pin = Pin(name, wheel.name.split("-")[1], (file_digest(wheel).partition(":")[2],))
        write_file(target / "pins.txt", f"--no-index\n--find-links /run/wheel\n{pin.with_hashes}")
        shutil.copyfile(wheel, target / wheel.name)


def compiled_wheels(spec: BuildSpec, folder: Path) -> dict[str, Path]:
    """As `add_wheels` has left them."""
    return {each.name: next((folder / "files" / "compiled" / each.name).glob("*.whl")) for each in spec.wheels}


def run_build(engine: Engine, spec: BuildSpec, command: list[str], step: Step) -> Built:
    sizes = {f"torchkiln-wheel-{pin.name}": pin.size for pin in large_pins(spec.pins)}
    require_secrets(spec.row)
    add_secrets(secret_values(spec.row))  # a token may have been renewed since the run started
    names: dict[str, str] = {}
    finished: dict[str, bool] = {}  # wheel stages, and whether the cache had them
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
            stage = names[number].lstrip("[").split(" ")[0]
            if stage in sizes and text.startswith(("DONE", "CACHED")):
                finished[stage] = text == "CACHED"
                step.advance(sum(sizes[stage] for stage in finished), sum(sizes.values()))
            if text.startswith("ERROR") and "context canceled" not in text and "exit code: 137" not in text:
                failed = failed or number
    check_steps(spec, list(names.values()), failed=bool(process.returncode))
    if process.returncode:
        raise _failure(spec, names[failed] if failed else "", "\n".join(logs.get(failed, ())).strip())
    return Built(tuple(name for number, name in names.items() if number), sum(finished.values()))


def _is_also_a_stage(image: str, dockerfile: str) -> bool:
    stages = {
        step.arguments.split()[-1].lower()
        for step in instructions(dockerfile)
        if step.keyword == "FROM" and " as " in step.arguments.lower()
    }
    return image.removeprefix("docker.io/").removeprefix("library/").removesuffix(":latest") in stages


def write_file(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.parent.chmod(0o755)  # modes are part of the builder's cache key, so the umask must not decide them
    path.write_text(text, encoding="utf-8", errors="surrogateescape", newline="\n")
    path.chmod(mode)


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
