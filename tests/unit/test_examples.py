"""The examples, and the files that the how-tos show, give the rows that they say they give."""

import itertools
import re

import yaml

from support.project import Project
from support.sandbox import ROOT
from support.sources import source, write_source
from torchkiln.building.spec import build_spec
from torchkiln.lock.file import current_lock
from torchkiln.matrix import load
from torchkiln.source_packages.fetching import source_files

EXAMPLES = ROOT / "examples"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text("utf-8"), re.M | re.S)


def test_bagua_has_its_13_tags():
    rows = Project(EXAMPLES / "bagua").run("plan", "--json").expect(0).json["rows"]
    published = (ROOT / "tests/unit/matrix/public/bagua.tags").read_text().split()
    assert len(published) == 13
    assert sorted(tag for row in rows for tag in row["tags"]) == sorted(published)
    assert len({row["dockerfile"] for row in rows}) == 2


def test_each_bagua_row_starts_from_the_base_that_its_tag_names():
    for row in load(EXAMPLES / "bagua/versions.toml"):
        (tag,) = row.tag_names
        training = f"pytorch/pytorch:{tag.removeprefix('master-pytorch-')}-devel"
        assert row.dockerfile.images == (training if row.torch else f"pytorch/manylinux-cuda{tag}",)
        assert bool(row.claims.gpu_tests) == row.claims.needs_gpu


def test_the_application_is_compiled_for_a_runtime_row():
    (row,) = load(EXAMPLES / "application/versions.toml")
    assert (row.id, row.dockerfile) == ("cuda13.2-torch2.16.0", None)
    assert row.claims.tests and row.claims.gpu_tests
    spec = build_spec(row, current_lock(row))
    [wheel] = spec.wheels
    assert (wheel.env, wheel.kernels) == ({"TORCH_CUDA_ARCH_LIST": "7.5;8.0;9.0"}, True)
    in_image, in_compile = ({pin.name for pin in pins} for pins in (spec.pins, wheel.pins))
    assert "torchvision" in in_image and "nvidia-cuda-nvcc" in in_compile - in_image
    assert source_files(wheel.package) == [
        "blend/__init__.py",
        "blend/__main__.py",
        "csrc/binding.cpp",
        "csrc/kernel.cu",
        "pyproject.toml",
        "setup.py",
    ]


def test_the_migration_keeps_the_tags_and_bases_of_its_workflow(tmp_path):
    job = yaml.safe_load(blocks("migrating.md", "yaml")[0])
    axes, settings = job["strategy"]["matrix"], job["steps"][0]["with"]
    excluded, included = axes.pop("exclude"), axes.pop("include")
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    points = [point for point in points if not any(each.items() <= point.items() for each in excluded)] + included

    def filled(text, point):
        return re.sub(r"\$\{\{ matrix\.(\w+) \}\}", lambda match: point[match[1]], text)

    project = Project(tmp_path).write("versions.toml", blocks("migrating.md", "toml")[0])
    project.write(settings["file"], "ARG BASE\nFROM $BASE\nARG TORCH\n")
    rows = load(tmp_path / "versions.toml")
    assert {row.tags[0]: row.dockerfile.build_args for row in rows} == {
        filled(settings["tags"], point): dict(line.split("=") for line in filled(settings["build-args"], point).split())
        for point in points
    }


def test_the_page_on_source_packages_has_rows_that_load(tmp_path):
    write_source(tmp_path / "kernels", source("kernels"))
    compiled, prebuilt = (
        load(Project(tmp_path).write("versions.toml", text).root / "versions.toml")[0]
        for text in blocks("source-packages.md", "toml")
    )
    assert [package.kind for package in compiled.source_packages] == ["index", "git", "folder"]
    assert "cu12torch2.8" in prebuilt.packages[0]
