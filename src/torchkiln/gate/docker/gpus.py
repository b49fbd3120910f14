"""Whether a Docker engine hands out GPUs, by which route, and which cards arrive."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from docker.errors import ImageNotFound
from docker.types import DeviceRequest

from torchkiln.engine import Engine, engine_errors
from torchkiln.errors import MachineError
from torchkiln.gate.devices import Card, read_cards, smi_queries
from torchkiln.gate.docker.containers import Access, NotStarted, archive, run_container, uninterrupted
from torchkiln.gate.docker.leftovers import owning
from torchkiln.gate.host_faults import nothing_arrived
from torchkiln.gate.runner import Job, NoGpu, Subject

Route = Literal["hook", "cdi", "runtime"]  # --gpus, --device nvidia.com/gpu=..., --runtime=nvidia

ASKING_SECONDS = 120
INSTALL_TOOLKIT = (
    "Install NVIDIA's driver and Container Toolkit on the engine's host, run "
    "`sudo nvidia-ctk runtime configure --runtime=docker`, and restart Docker."
)
NO_SUCH_ROUTE = re.compile(
    "could not select device driver|failed to discover GPU vendor|unresolvable CDI devices"
    "|unknown or invalid runtime name"
    "|no adapters were found"  # Docker Desktop on a PC without a card
    '|nvidia-container-runtime"?: (executable file not found|no such file)'  # removed, but still in daemon.json
)
TOOLKIT_HINTS = {
    "unsatisfied condition": "Update the host's NVIDIA driver, or gate this row on a machine with a newer one.",
    "version mismatch": "The host's NVIDIA driver was updated while it was loaded. Reboot the host.",
    "libnvidia-ml.so.1: cannot open|driver not loaded": (
        "The toolkit is installed but NVIDIA's driver is not. Install it, so that `nvidia-smi` works on the host. "
        "On a host without a card, remove the toolkit and restart Docker."
    ),
    "file exists": "This host's toolkit refuses an image that holds driver files. Update it, or remove them.",
    "CDI": "Write the CDI specification again: `sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`.",
}


@dataclass(frozen=True)
class Inventory:
    route: Route
    cards: tuple[Card, ...]


def take_inventory(engine: Engine, helper_image: str) -> Inventory | NoGpu:
    if is_emulating(engine):
        return NoGpu(
            f"The engine runs on {engine.info['Architecture']}, and an emulated amd64 image cannot use a GPU.",
            "Use an x86_64 machine with an NVIDIA GPU.",
        )
    # An empty image answers the first question with no download, which is all that most machines need.
    with _empty_image(engine) as empty:
        accepted = [route for route in _routes(engine) if _accepts(engine, route, empty)]
    if not accepted:
        if engine.is_local and host_has_nvidia_card():
            return NoGpu("This host has an NVIDIA card, but Docker cannot hand it out.", INSTALL_TOOLKIT, stranded=True)
        return NoGpu("The Docker engine has no GPU runtime.")

    helper = _pulled(engine, helper_image)
    failures = []
    for route in accepted:
        try:
            return Inventory(route, _ask_cards(engine, route, helper))
        except MachineError as error:
            failures.append(error)
    raise failures[0]


def access_to(engine: Engine, route: Route, cards: Sequence[Card] | None = None) -> Access:
    """The way to ask for these cards, or for all."""
    uuids = [card.uuid for card in cards] if cards else ["all"]
    if route == "runtime":
        return Access(runtime="nvidia", env={"NVIDIA_VISIBLE_DEVICES": ",".join(uuids)})
    if route == "cdi":
        # By index, since older specifications name no UUIDs.
        names = [f"nvidia.com/gpu={card.index}" for card in cards] if cards else ["nvidia.com/gpu=all"]
        return Access(DeviceRequest(driver="cdi", device_ids=names), no_access(engine).runtime)
    if cards:
        return Access(DeviceRequest(driver="nvidia", device_ids=uuids, capabilities=[["gpu"]]))
    return Access(DeviceRequest(driver="nvidia", count=-1, capabilities=[["gpu"]]))


def no_access(engine: Engine) -> Access:
    """NVIDIA's runtime obeys the image's NVIDIA_VISIBLE_DEVICES. Going round it leaves that for the probe to see."""
    default = engine.info.get("DefaultRuntime", "")
    program = (engine.info.get("Runtimes") or {}).get(default, {}).get("path", "")
    return Access(runtime="runc" if "nvidia" in default + program else None)


def is_emulating(engine: Engine) -> bool:
    return engine.info.get("Architecture", "x86_64") not in ("x86_64", "amd64")


def toolkit_error(said: str) -> MachineError:
    hints = (hint for pattern, hint in TOOLKIT_HINTS.items() if re.search(pattern, said))
    # The engine wraps the toolkit's one useful line in five layers of its own.
    cause = re.search(r"nvidia-container-cli[^:\s]*: .*", said)
    return MachineError(
        f"Docker could not start a container with a GPU: {cause[0].removesuffix(': unknown') if cause else said}",
        next(hints, INSTALL_TOOLKIT),
    )


def host_has_nvidia_card(root: Path = Path("/")) -> bool:
    for device in (root / "sys/bus/pci/devices").glob("*"):
        with suppress(OSError):
            is_display_controller = (device / "class").read_text().startswith("0x03")
            if is_display_controller and (device / "vendor").read_text().strip() == "0x10de":
                return True
    return (root / "usr/lib/wsl/lib/libcuda.so.1").exists()


def _routes(engine: Engine) -> Iterator[Route]:
    yield "hook"
    if engine.info.get("CDISpecDirs"):
        yield "cdi"
    if "nvidia" in (engine.info.get("Runtimes") or {}):
        yield "runtime"


def _accepts(engine: Engine, route: Route, empty: Subject) -> bool:
    """Nothing can start in an empty image. What counts is whether the request was the reason."""
    result = run_container(engine, Job(empty, ("/nothing",), ASKING_SECONDS), access_to(engine, route))
    return not (isinstance(result, NotStarted) and NO_SUCH_ROUTE.search(result.said))


@contextmanager
def _empty_image(engine: Engine) -> Iterator[Subject]:
    api = engine.client.api
    with owning(3 * ASKING_SECONDS) as owner:
        try:
            with uninterrupted(), engine_errors("import an empty image"):
                labels = [f"LABEL {key}={value}" for key, value in owner.labels.items()]
                api.import_image_from_data(archive({}), repository=owner.name, tag="latest", changes=labels)
            yield Subject(owner.name, "linux/amd64")
        finally:
            with uninterrupted(), suppress(MachineError), engine_errors("remove an empty image"):
                api.remove_image(owner.name)


def _pulled(engine: Engine, reference: str) -> Subject:
    with engine_errors(f"get {reference}, in which it asks the cards what they are"):
        try:
            image = engine.client.images.get(reference)
        except ImageNotFound:
            image = engine.client.images.pull(reference, platform="linux/amd64")
    return Subject(str(image.id), "linux/amd64")


def _ask_cards(engine: Engine, route: Route, helper: Subject) -> tuple[Card, ...]:
    # The toolkit brings nvidia-smi with it. What the helper image demands of the driver is beside the point.
    env = {"NVIDIA_DRIVER_CAPABILITIES": "utility", "NVIDIA_DISABLE_REQUIRE": "1"}
    output = ""
    for command in smi_queries():
        result = run_container(
            engine, Job(helper, command, ASKING_SECONDS, env=env, user="0"), access_to(engine, route)
        )
        if isinstance(result, NotStarted):
            if 'exec: "nvidia-smi"' in result.said:
                raise nothing_arrived("driver")
            raise toolkit_error(result.said)
        # One dead card makes nvidia-smi fail, and leaves the others usable.
        output = result.output
        if cards := read_cards(output):
            return cards
        if "not a valid field" not in output:
            break
    raise nothing_arrived("device", output=output)
