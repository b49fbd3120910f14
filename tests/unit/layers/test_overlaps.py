"""Checks which wheel's file an image gets when several wheels contain one path."""

import json
import random
from types import SimpleNamespace

import pytest

from torchkiln.building.builder import Workspace
from torchkiln.errors import ImageError
from torchkiln.layers.groups import (
    LARGE_WHEEL,
    LAST,
    CompiledWheel,
    Overlap,
    checksums_of,
    find_overlaps,
    groups_of,
    in_install_order,
    without_lost_files,
)
from torchkiln.layers.tar import File
from torchkiln.lock.file import Pin

IN_ORDER = ["nvidia-a", "nvidia-b", "a", "a-gpu", "b", "c", "m", "u", "z", *LAST]


@pytest.mark.parametrize("seed", range(50))
def test_the_stacked_layers_equal_an_install_of_one_wheel_after_another(seed):
    chance = random.Random(seed)
    names = chance.sample(IN_ORDER, chance.randint(2, len(IN_ORDER)))
    files = {name: {path: chance.choice("xyz") for path in chance.sample("pqrstu", 3)} for name in names}
    pins = tuple(Pin(name, "1.0", ("0",), chance.choice([1, 1, LARGE_WHEEL])) for name in names)
    overlaps = find_overlaps(files, [pin.name for pin in in_install_order(pins)])
    stacked = {}
    for group in without_lost_files(groups_of(pins, ()), overlaps):
        assert not (group.is_large and group.left_out)  # a large wheel's layer is the same in every row
        for pin in group.pins:
            stacked |= {path: text for path, text in files[pin.name].items() if path not in group.left_out}
    assert stacked == {path: text for name in IN_ORDER if name in names for path, text in files[name].items()}


def test_only_files_with_another_content_or_mode_overlap():
    first = [File("folder", None), File("same", b"1"), File("content", b"1"), File("mode", b"1")]
    second = [File("folder", None), File("same", b"1"), File("content", b"2"), File("mode", b"1", is_executable=True)]
    checksums = {"a": checksums_of(first), "b": checksums_of(second)}
    assert find_overlaps(checksums, ["a", "b"]) == [Overlap("a", "b", ("content", "mode"))]


def test_a_file_where_another_package_has_a_folder_is_refused():
    with pytest.raises(ImageError, match='"docs" is a file in b, and a folder in a'):
        find_overlaps({"a": {"docs/api/index": ""}, "b": {"docs": ""}}, ["a", "b"])


def test_the_builder_has_the_same_order_of_installation(tmp_path, monkeypatch):
    (file := tmp_path / "file").touch()
    monkeypatch.setattr("torchkiln.building.builder.uv_for_images", lambda *_: file)
    spec = SimpleNamespace(row=SimpleNamespace(target=SimpleNamespace(architecture=None)))
    pins = [Pin(name, "1.0", ("0",)) for name in sorted(IN_ORDER)]
    compiled = CompiledWheel("compiled", "", "compiled-1.0-py3-none-any.whl", "sha256:0", file)
    Workspace(spec, None, tmp_path, tmp_path, (), {}).add_packages(pins, {"compiled": compiled})
    given = json.loads((tmp_path / "files/packages/pins.json").read_text())
    assert [each["name"] for each in given] == [*IN_ORDER, "compiled"]
