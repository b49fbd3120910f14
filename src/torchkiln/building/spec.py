"""Everything that a row's build is made of, from the checkout alone, and the hash of it: the recipe."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from packaging.utils import canonicalize_name

from torchkiln import compat
from torchkiln.building import startup
from torchkiln.building.snapshot import Snapshot, take_snapshot
from torchkiln.building.source.spec import WheelSpec, wheel_specs
from torchkiln.dockerfile.context import ignore_patterns
from torchkiln.dockerfile.parser import directives, instructions, read_dockerfile
from torchkiln.errors import ConfigError
from torchkiln.files import shipped
from torchkiln.fingerprint import digest, fingerprint
from torchkiln.lock.file import Lock, Pin, has_toolkit_wheels
from torchkiln.lock.resolver import TORCH_FAMILY
from torchkiln.row import OwnDockerfile, Row
from torchkiln.target import AMD64

LARGE_WHEEL = 20_000_000
# The torch family changes from row to row, and its layers come last. Engines share only an equal start.
LAST = ("triton", *TORCH_FAMILY)
LARGE_LINE = "FROM torchkiln-system AS torchkiln-large\n"
WHEEL_STAGE = """\
FROM torchkiln-python AS torchkiln-wheel-{name}
RUN --mount=from=torchkiln-files,source=tools,target=/run/torchkiln \\
    --mount=from=torchkiln-files,source=pins/large/{name}.txt,target=/run/pins.txt \\
    --mount=type=secret,id=torchkiln-index --mount=type=secret,id=torchkiln-ca \\
    {command}

"""
COMPILED_STAGE = """\
FROM torchkiln-python AS torchkiln-wheel-{name}
RUN --mount=from=torchkiln-files,source=tools,target=/run/torchkiln \\
    --mount=from=torchkiln-files,source=compiled/{name},target=/run/wheel \\
    --mount=from=torchkiln-files,source=compiled/{name}/pins.txt,target=/run/pins.txt \\
    {command}

"""
INSTALL_LARGE = ("/opt/torchkiln/bin/python", "-IB", "/run/torchkiln/install.py", "large")
LOGIN_STEP = """\
RUN --mount=from=torchkiln-files,source=tools/login.py,target=/run/torchkiln/login.py \\
    {command}
"""
TOOLS = ("system.sh", "install.py", "finish.py", "startup.py", "login.py")
TEMPLATE = "template"  # the part of a recipe that comes with torchkiln itself
# Gives a `pip install` in the user's steps the host's index and CA, for that step only.
HOST_SETTINGS = (
    "--mount=type=secret,id=torchkiln-pip,target=/etc/xdg/pip/pip.conf,mode=0444 "
    "--mount=type=secret,id=torchkiln-ca,mode=0444"
)


@dataclass(frozen=True)
class BuildSpec:
    row: Row
    dockerfile: str
    files: Mapping[str, str]  # the context `torchkiln-files`, less uv
    arguments: Mapping[str, str]
    ignore: tuple[str, ...]  # .dockerignore for the user's context
    context: Snapshot | None
    pins: tuple[Pin, ...]
    parts: Mapping[str, str]  # a hash of each input, to say which one changed
    wheels: tuple[WheelSpec, ...] = ()  # of the source packages
    own_dockerfile: str = ""  # the text of the user's own

    @property
    def recipe(self) -> str:
        return digest(self.parts)


def build_spec(row: Row, lock: Lock | None) -> BuildSpec:
    own = row.dockerfile
    pins = lock.pins if lock else ()
    wheels = wheel_specs(row, lock, _arch_list(row)) if lock and row.source_packages else ()
    own_text = read_dockerfile(own.path) if own else ""
    tools, arguments, template, dockerfile = {}, {}, "", own_text
    if row.base:
        folder = shipped("dockerfiles")
        tools = {f"tools/{name}": (folder / name).read_text("utf-8") for name in TOOLS}
        template = (folder / "image.Dockerfile").read_text("utf-8")
        arguments = _arguments(row)
        dockerfile = template.replace(LARGE_LINE, wheel_stages(pins, wheels))
        dockerfile += startup.env_steps(row.env) + startup.first_steps(row.startup)
        if row.has_lock:
            command = ["/opt/torchkiln/bin/python", "-IB", "/run/torchkiln/login.py", *row.env]
            dockerfile += LOGIN_STEP.format(command=json.dumps(command))
        if own:
            dockerfile = joined(dockerfile, own_text, own, HOST_SETTINGS)
        dockerfile += startup.last_steps(row.startup, after_own_steps=own is not None)
        tools |= startup.user_script(row.startup)
    arguments |= own.build_args if own else {}
    pin_files = _pin_files(row, pins) if lock else {}
    ignore = ignore_patterns(own) if own else ()
    context = take_snapshot(row, own, own_text, ignore) if own else None
    scripts = {name: fingerprint(name, text.encode()) for name, text in tools.items()}
    user_script = scripts.pop(startup.SCRIPT, None)
    settings = dict(arguments)
    arch_list = settings.pop("TORCHKILN_ARCH_LIST", "")
    parts = {
        TEMPLATE: digest([effective_steps(template), scripts]),
        "lock": digest(pin_files),
        "Dockerfile": digest(effective_steps(dockerfile)),
        "settings": digest(settings),
        "TORCH_CUDA_ARCH_LIST": digest(arch_list),
        "context": context.digest if context else "",
    }
    # Only where a row has them, so that every other row keeps its recipe.
    if user_script:
        parts["user"] = digest([user_script, startup.first_steps(row.startup)])
    if row.target.architecture != AMD64:
        parts["platform"] = digest(row.platform)
    if row.labels:
        parts["labels"] = digest(dict(row.labels))
    if wheels:
        parts["source packages"] = digest([wheel.key for wheel in wheels])
    return BuildSpec(row, dockerfile, tools | pin_files, arguments, ignore, context, pins, parts, wheels, own_text)


def with_whole_context(spec: BuildSpec) -> BuildSpec:
    """For a base with ONBUILD steps. The recipe stays: like a base's digest, they cannot be told from the checkout."""
    own = spec.row.dockerfile
    if own is None:
        return spec
    context = take_snapshot(spec.row, own, read_dockerfile(own.path), spec.ignore, whole=True)
    return replace(spec, context=context)


def large_pins(pins: tuple[Pin, ...]) -> list[Pin]:
    """The wheels that get a layer each, in the order of those layers."""
    large = [pin for pin in pins if _is_large(pin)]
    return sorted(large, key=install_rank)


def install_rank(pin: Pin) -> tuple[int, bool, str]:
    """Return the key that sorts pins in the order of installation. dockerfiles/install.py has the same order."""
    return pin.name in LAST and LAST.index(pin.name) + 1, "nvidia" not in pin.name, pin.name


def stage_label(pin: Pin) -> str:
    """What names this wheel in its build step, and so in that step's cache record."""
    return f"{pin.name}=={pin.hashes[0][:12] if '://' in pin.version else pin.version}"


def _is_large(pin: Pin) -> bool:
    return pin.size >= LARGE_WHEEL or pin.name in LAST or (pin.name.startswith("nvidia-") and not pin.size)


def effective_steps(dockerfile: str) -> list[object]:
    """Return what the builder acts on. Comments are left out, so that rewording one rebuilds nothing."""
    lines = dockerfile.split("\n")
    steps: list[object] = [directives(dockerfile)]
    for step in instructions(dockerfile):
        has_heredoc = "<<" in step.arguments  # whose lines are all text, even those that start with #
        steps.append(lines[step.first_line : step.last_line + 1] if has_heredoc else [step.keyword, step.arguments])
    return steps


def wheel_stages(pins: tuple[Pin, ...], wheels: tuple[WheelSpec, ...]) -> str:
    large = large_pins(pins)
    if not large:
        return LARGE_LINE
    stages, layers, bytecode = "", "", "FROM scratch AS torchkiln-bytecode\n"
    for pin in large:
        command = [*INSTALL_LARGE, stage_label(pin), *filter(None, [pin.variant])]
        stages += WHEEL_STAGE.format(name=pin.name, command=json.dumps(command))
    for wheel in wheels:
        stages += COMPILED_STAGE.format(name=wheel.name, command=json.dumps([*INSTALL_LARGE, wheel.label]))
    for name in [*(pin.name for pin in large), *(wheel.name for wheel in wheels)]:
        for part in ("largest", "files") if name == "torch" else ("files",):
            layers += f"COPY --link --from=torchkiln-wheel-{name} /out/{part}/ /\n"
        bytecode += f"COPY --from=torchkiln-wheel-{name} /out/bytecode/ /\n"
    return f"{stages}{bytecode}\n{LARGE_LINE}{layers}COPY --link --from=torchkiln-bytecode / /\n"


def _pin_files(row: Row, pins: tuple[Pin, ...]) -> dict[str, str]:
    family = [
        pin.requirement for pin in pins if canonicalize_name(pin.name) in TORCH_FAMILY and "://" not in pin.version
    ]
    # Only NumPy's limit: pip applies constraints to build environments too, which may need a new setuptools.
    limits = [limit for name, limit in compat.limits(str(row.torch)).items() if name == "numpy"]
    return {
        **{f"pins/large/{pin.name}.txt": pin.with_hashes for pin in pins if _is_large(pin)},
        "pins/small.txt": "".join(pin.with_hashes for pin in pins if not _is_large(pin)),
        "pins/constraints.txt": "".join(f"{line}\n" for line in [*(family or [f"torch=={row.torch}"]), *limits]),
    }


def _arguments(row: Row) -> dict[str, str]:
    kind = "cpu" if not row.target.has_cuda and row.flavor != "manylinux" else row.flavor
    arguments = {
        "BASE": row.base,
        "KIND": kind,
        "PYTHON": row.python if row.has_lock else None,
        "APT": " ".join(sorted(row.apt)),
        "COMPILER": "g++" if row.claims.compiler and row.has_lock else None,
    }
    if kind == "devel":
        arguments["MAX_GCC"] = str(compat.max_gcc(row.cuda) or "")
        arguments["ARCH_LIST"] = _arch_list(row)
        arguments["CUDA_HOME"] = "/opt/torchkiln/cuda" if has_toolkit_wheels(row) else None
    return {f"TORCHKILN_{name}": value for name, value in arguments.items() if value}


def _arch_list(row: Row) -> str:
    """For each target, the wheel's own architecture that runs on it: the row's nvcc is sure to know those."""
    known = compat.wheel_archs(str(row.torch), row.cuda, row.target.architecture)
    newest_cuda, newest_torch = compat.current_pair()
    nearest = known or compat.wheel_archs(newest_torch, newest_cuda, row.target.architecture) or ()
    archs = [arch for arch in nearest if arch.startswith("sm_")]
    chosen = {compat.capability(arch) for arch in archs}
    if targets := [compat.capability(gpu) for gpu in row.claims.target_gpus]:
        chosen = {
            max((compat.capability(arch) for arch in archs if known and compat.runs_on([arch], gpu)), default=gpu)
            for gpu in targets
        }
    return ";".join(f"{major}.{minor}" for major, minor in sorted(chosen))


def joined(ours: str, theirs: str, own: OwnDockerfile, run_options: str) -> str:
    """Puts the user's stages after ours, and their directives and global arguments before both."""
    if directives(theirs).get("escape") == "`":
        raise ConfigError(f"{own.path}: `FROM torchkiln` does not work with `# escape=`.", "Use backslashes.")
    our_stages = sum(step.keyword == "FROM" for step in instructions(ours))
    lines, steps = theirs.split("\n"), instructions(theirs)
    for step in steps:
        first = step.first_line
        if step.keyword == "RUN":
            lines[first] = re.sub(r"(?i)^\s*RUN\b", f"RUN {run_options}", lines[first])
        if step.keyword in ("RUN", "COPY"):
            for number in range(first, step.last_line + 1):
                # A stage that is named by its number has moved down.
                lines[number] = re.sub(
                    r"(?<!\S)(--from=|--mount=\S*?\bfrom=)(\d{1,9})(?=[,\s])",
                    lambda match: f"{match[1]}{int(match[2]) + our_stages}",
                    lines[number],
                )
    start = next((step.first_line for step in steps if step.keyword == "FROM"), 0)
    return "\n".join([*lines[:start], ours, *lines[start:]])
