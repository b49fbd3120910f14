"""The build that buildx gets when the host makes the wheels' layers, and the image that comes of both.

The builder never sees a library. It gets the wheels' Python sources to compile, and an outline: empty files under the
names that the later steps look for. The outline's layer is then exchanged for the real ones.
"""

import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from torchkiln.building.labels import RECIPE
from torchkiln.building.spec import LARGE_LINE, BuildSpec, install_rank, large_pins, stage_label, wheel_stages
from torchkiln.layers.image import LayeredImage
from torchkiln.layers.overlaps import Overlap
from torchkiln.layers.tar import Layer
from torchkiln.layers.wheels import Group
from torchkiln.oci.manifest import OCI_MANIFEST

# Several, so that one more package leaves most small wheels' layers as they are.
SHARED_LAYERS = 4
SMALL_PINS = "source=pins/small.txt,"
SMALL_STEP = "COPY --link --from=torchkiln-small-kept /out/files/ /\n"
OUTLINE_IN_HISTORY = "COPY /outline/ /"
WHEELS_IN_HISTORY = "WHEELS"
PYTHON_LINE = "FROM ${TORCHKILN_BASE} AS torchkiln-python\n"
NATIVE_LINE = "FROM --platform=$BUILDPLATFORM ${TORCHKILN_BASE} AS torchkiln-native\n"
FACTS_STAGES = """
FROM torchkiln-python AS torchkiln-asking
RUN --mount=from=torchkiln-files,source=inside/facts.py,target=/run/torchkiln/facts.py \\
    ["/opt/torchkiln/bin/python", "-IB", "/run/torchkiln/facts.py"]

FROM scratch AS torchkiln-facts
COPY --from=torchkiln-asking /facts.json /
"""
BYTECODE_STAGE = """\
FROM {python} AS torchkiln-bytecode-{name}
RUN --mount=from=torchkiln-files,source=tools/install.py,target=/run/torchkiln/install.py \\
    --mount=from=torchkiln-files,source=inside/bytecode.py,target=/run/torchkiln/bytecode.py \\
    --mount=from=torchkiln-files,source={sources},target=/run/sources.tar.gz \\
    {command}

"""


def groups_of(spec: BuildSpec, compiled: Mapping[str, Path]) -> list[Group]:
    """In the order of their layers. `compiled` has the wheel of each source package."""
    large = large_pins(spec.pins)
    groups = [Group(f"of-{pin.name}", (pin,), (stage_label(pin),), is_large=True) for pin in large]
    groups += [Group(f"of-{each.name}", (), (each.label,), True, compiled[each.name]) for each in spec.wheels]
    small = sorted((pin for pin in spec.pins if pin not in large), key=install_rank)
    for number in range(SHARED_LAYERS):
        if pins := tuple(pin for pin in small if zlib.crc32(pin.name.encode()) % SHARED_LAYERS == number):
            groups.append(Group(f"small-{number}", pins, tuple(map(stage_label, pins)), is_large=False))
    return groups


def install_order(spec: BuildSpec) -> list[str]:
    """Return the names of the row's packages. Where two contain one path, the later one wins."""
    return [*(pin.name for pin in sorted(spec.pins, key=install_rank)), *(wheel.name for wheel in spec.wheels)]


def without_lost_files(
    groups: Sequence[Group], overlaps: Sequence[Overlap], layer_of: Mapping[str, int]
) -> list[Group]:
    """Return the groups, each without the files that would hide a winner's. `layer_of` has each package's position.

    Only groups of small wheels change: the large ones lie lowest, and already in the order of installation.
    """
    left_out: list[set[str]] = [set() for _ in groups]
    for overlap in overlaps:
        if layer_of[overlap.loser] > layer_of[overlap.winner]:
            left_out[layer_of[overlap.loser]].update(overlap.paths)
    return [replace(group, left_out=tuple(sorted(paths))) for group, paths in zip(groups, left_out, strict=True)]


def facts_dockerfile(spec: BuildSpec) -> str:
    """The spec's, with the target `torchkiln-facts`."""
    return spec.dockerfile.replace(LARGE_LINE, f"{FACTS_STAGES}\n{LARGE_LINE}", 1)


def outline_dockerfile(spec: BuildSpec, sources: Mapping[Group, str], sdists: str | None, *, on_builder: bool) -> str:
    """The spec's, with other stages for the wheels. The arguments are paths in the context `torchkiln-files`.

    Bytecode is the same for every CPU, so `on_builder` compiles it with the base of the builder's own platform.
    """
    python = "torchkiln-native" if on_builder else "torchkiln-python"
    stages = _native_stage(spec.dockerfile) if on_builder else ""
    outline = "FROM scratch AS torchkiln-outline\n"
    large_bytecode, small_bytecode = "FROM scratch AS torchkiln-bytecode\n", ""
    for group, path in sources.items():
        # The labels are for the cache record's description, by which a prune knows it.
        command = json.dumps(["/opt/torchkiln/bin/python", "-IB", "/run/torchkiln/bytecode.py", *group.labels])
        stages += BYTECODE_STAGE.format(python=python, name=group.name, sources=path, command=command)
        source = f"--from=torchkiln-bytecode-{group.name}"
        outline += f"COPY {source} /out/outline/ /outline/\n"
        if group.is_large:
            large_bytecode += f"COPY {source} /out/bytecode/ /\n"
        else:
            small_bytecode += f"COPY --link {source} /out/bytecode/ /\n"
    layers = "COPY --link --from=torchkiln-outline /outline/ /\nCOPY --link --from=torchkiln-bytecode / /\n"
    ours = f"{stages}{outline}\n{large_bytecode}\n{LARGE_LINE}{layers}{small_bytecode}"
    text = _replaced(spec.dockerfile, wheel_stages(spec.pins, spec.wheels), ours)
    return _replaced(text, SMALL_PINS, f"source={sdists},") if sdists else _replaced(text, SMALL_STEP, "")


def with_wheels(outlined: LayeredImage, position: int, wheels: Mapping[Group, Layer]) -> LayeredImage:
    """The image with these layers in place of the outline, which is the one at `position`."""
    layers = list(outlined.layers)
    layers[position : position + 1] = wheels.values()
    config = json.loads(outlined.config)
    config["rootfs"]["diff_ids"] = [layer.diff_id for layer in layers]
    history = config["history"]
    step = max(n for n, entry in enumerate(history) if entry.get("created_by", "").startswith(OUTLINE_IN_HISTORY))
    history[step : step + 1] = [
        history[step] | {"created_by": f"{WHEELS_IN_HISTORY} {' '.join(group.labels)}", "comment": "torchkiln"}
        for group in wheels
    ]
    return LayeredImage.of(json.dumps(config, separators=(",", ":")).encode(), layers, outlined.manifest.media_type)


def bare_image(spec: BuildSpec, layers: Sequence[Layer]) -> LayeredImage:
    """Only for the engine to unpack these layers. The label shows other runs that it has them."""
    config = {
        "os": "linux",
        "architecture": spec.row.target.architecture.name,
        "created": "2000-01-01T00:00:00Z",
        "config": {"Labels": {RECIPE: ""}},
        "rootfs": {"type": "layers", "diff_ids": [layer.diff_id for layer in layers]},
    }
    return LayeredImage.of(json.dumps(config).encode(), layers, OCI_MANIFEST)


def _native_stage(dockerfile: str) -> str:
    start = dockerfile.index(PYTHON_LINE) + len(PYTHON_LINE)
    return NATIVE_LINE + dockerfile[start : dockerfile.index("\nFROM ", start) + 1]


def _replaced(text: str, old: str, new: str) -> str:
    assert old in text, "image.Dockerfile and this file go together"
    return text.replace(old, new, 1)
