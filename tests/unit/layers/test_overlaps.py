"""Checks which wheel's file an image gets when several wheels contain one path."""

import random
import runpy
from types import SimpleNamespace

import pytest

from torchkiln.building import outline
from torchkiln.building.source.wheel_file import STAMP
from torchkiln.building.spec import LARGE_WHEEL, LAST
from torchkiln.errors import ImageError
from torchkiln.files import shipped
from torchkiln.layers.overlaps import Overlap, checksums_of, find_overlaps
from torchkiln.layers.tar import File
from torchkiln.lock.file import Pin

IN_ORDER = ["nvidia-a", "nvidia-b", "a", "a-gpu", "b", "c", "m", "u", "z", *LAST]


@pytest.mark.parametrize("seed", range(50))
def test_the_stacked_layers_equal_an_install_of_one_wheel_after_another(seed):
    chance = random.Random(seed)
    names = chance.sample(IN_ORDER, chance.randint(2, len(IN_ORDER)))
    files = {name: {path: chance.choice("xyz") for path in chance.sample("pqrstu", 3)} for name in names}
    pins = tuple(Pin(name, "1.0", ("0",), chance.choice([1, 1, LARGE_WHEEL])) for name in names)
    spec = SimpleNamespace(pins=pins, wheels=())

    groups = outline.groups_of(spec, {})
    layer_of = {pin.name: number for number, group in enumerate(groups) for pin in group.pins}
    stacked = {}
    for group in outline.without_lost_files(groups, find_overlaps(files, outline.install_order(spec)), layer_of):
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


def test_the_builder_has_the_same_order_of_installation(tmp_path):
    for name in [*IN_ORDER, "compiled"]:
        (folder := tmp_path / f"{name.replace('-', '_')}-1.0.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name.upper()}\n")
        (folder / "RECORD").write_text(f"{folder.name}/{STAMP if name == 'compiled' else 'METADATA'},,\n")
    packages_in = runpy.run_path(str(shipped("dockerfiles") / "install.py"))["packages_in"]
    pins = [Pin(name, "1.0", ("0",)) for name in sorted(IN_ORDER)]
    spec = SimpleNamespace(pins=pins, wheels=[SimpleNamespace(name="compiled")])
    assert [each.name for each in packages_in(tmp_path)] == outline.install_order(spec) == [*IN_ORDER, "compiled"]
