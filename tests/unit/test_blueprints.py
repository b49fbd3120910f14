"""What goes into a recipe, and what does not."""

import json
import shutil
from datetime import datetime, timedelta, timezone

import pytest

from support.git import commit_all, git
from support.project import Project
from support.sandbox import ROOT
from torchkiln import load
from torchkiln.building import dockerfile
from torchkiln.building import spec as blueprints
from torchkiln.building.bases import Base
from torchkiln.building.builder import prepare
from torchkiln.building.labels import INPUTS, labels_for, staleness
from torchkiln.building.spec import build_spec
from torchkiln.dockerfile.context import context_files
from torchkiln.git import source_url
from torchkiln.layers import wheels
from torchkiln.layers.groups import large_pins
from torchkiln.lock.file import current_lock, read_lock
from torchkiln.lock.network import Network

LOCK = read_lock(ROOT / "tests/fixtures/lock-format-1.txt")
ROW = '[[matrix]]\ncuda = "11.7"\ntorch = "2.0.0"\n'
FILES = ["README.md", "a.py", "docs/README.md", "docs/deep/b.py", "keep/x.log", "readme.py", "x.log"]


def spec(folder, settings="", row=ROW):
    (found,) = load(Project(folder).write("versions.toml", f"{settings}\n{row}").root / "versions.toml")
    return build_spec(found, LOCK if found.has_lock else None)


@pytest.mark.parametrize(
    ("settings", "counts"),
    [
        ('tags = "x"\nrepository = "acme/x"\nmax_age = 3\ntest = "true"\ntarget_gpus = "T4"', False),
        ('torch_index = "https://a.example"\napt_mirror = "https://b.example"\nnetwork = "host"', False),
        ('apt = "git"', True),
        ('env = { A = "b" }', True),
        ('base = "ubuntu:22.04"', True),
    ],
)
def test_only_what_changes_the_image_changes_the_recipe(tmp_path, settings, counts):
    assert (spec(tmp_path / "a").recipe != spec(tmp_path / "b", settings).recipe) == counts


def why_rebuilt(before, after):
    stale = staleness(labels_for(before, {before.row.base: "sha256:1"}), after, None)
    return stale and stale.reason


@pytest.mark.parametrize("name", ["finish.py", "system.sh", "image.Dockerfile", "layers.py", "layers.Dockerfile"])
def test_a_comment_in_torchkilns_own_steps_rebuilds_nothing_and_a_step_says_whose_it_is(tmp_path, monkeypatch, name):
    folder = shutil.copytree(ROOT / "dockerfiles", tmp_path / "dockerfiles")
    monkeypatch.setattr(dockerfile, "shipped", lambda _: folder)
    Project(tmp_path).write("image/Dockerfile", "FROM torchkiln\n")
    before = spec(tmp_path, 'dockerfile = "image/Dockerfile"')
    for added, reason in [("# why", None), ("ENV", "torchkiln's own build steps have changed since it was built")]:
        (folder / name).write_text(f"{(folder / name).read_text()}\n{added}\n")
        assert why_rebuilt(before, spec(tmp_path, 'dockerfile = "image/Dockerfile"')) == reason


@pytest.mark.parametrize("name", ["layers/wheel.py", "layers/tar.py", "layers/groups.py", "building/compose.py"])
def test_a_change_to_the_code_that_makes_layers_rebuilds_and_a_comment_does_not(tmp_path, monkeypatch, name):
    before, code_id = spec(tmp_path), wheels.code_id.__wrapped__
    for package in ("layers", "building"):
        shutil.copytree(ROOT / "src/torchkiln" / package, tmp_path / package)
    monkeypatch.setattr(wheels, "code_id", lambda: code_id(tmp_path / "layers"))
    monkeypatch.setattr(blueprints, "__file__", str(tmp_path / "building/spec.py"))
    for added, reason in [("# why", None), ("FIX = 1", "torchkiln's own build steps have changed since it was built")]:
        (tmp_path / name).write_text(f"{(tmp_path / name).read_text()}\n{added}\n")
        assert why_rebuilt(before, spec(tmp_path)) == reason


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("# why", "# why not\n\n", None),
        ("#include <a>", "#include <b>", "the Dockerfile changed"),
        ("syntax=a", "syntax=b", "the Dockerfile changed"),
    ],
)
def test_only_what_acts_in_a_users_dockerfile_counts(tmp_path, old, new, reason):
    project = Project(tmp_path).write("x/Dockerfile", "# syntax=a\nFROM scratch\n# why\nCOPY <<E /a\n#include <a>\nE\n")
    before = spec(tmp_path, 'dockerfile = "x/Dockerfile"')
    project.edit("x/Dockerfile", old, new)
    assert why_rebuilt(before, spec(tmp_path, 'dockerfile = "x/Dockerfile"')) == reason


@pytest.mark.parametrize(("gpu", "reason"), [("A30", None), ("T4", "the TORCH_CUDA_ARCH_LIST changed")])
def test_a_target_gpu_rebuilds_a_devel_row_only_if_it_changes_what_is_compiled_for(tmp_path, gpu, reason):
    before = spec(tmp_path, 'flavor = "devel"\ntarget_gpus = ["A100"]')
    assert why_rebuilt(before, spec(tmp_path, f'flavor = "devel"\ntarget_gpus = ["A100", "{gpu}"]')) == reason


@pytest.mark.parametrize(
    ("patterns", "left_out"),
    [
        (["README*"], ["README.md"]),
        (["*.log"], ["x.log"]),
        (["**/*.log", "!keep"], ["x.log"]),
        (["/docs/"], ["docs/README.md", "docs/deep/b.py"]),
        (["docs", "!docs/**/b.p?"], ["docs/README.md"]),
        (["./[a-b].py", "*/*/*"], ["a.py", "docs/deep/b.py"]),
        (["*", "!*.py"], ["README.md", "docs/README.md", "docs/deep/b.py", "keep/x.log", "x.log"]),
    ],
)
def test_dockerignore(tmp_path, patterns, left_out):
    for name in FILES:
        Project(tmp_path).write(name, "")
    assert sorted(set(FILES) - set(context_files(tmp_path, tuple(patterns)))) == left_out


def test_two_clones_agree_and_the_git_folder_counts_as_its_commit(tmp_path):
    def recipe(folder):
        return spec(tmp_path / folder, 'dockerfile = "Dockerfile"').recipe

    Project(tmp_path / "a").write("Dockerfile", "FROM scratch\nCOPY . /\n")
    commit_all(tmp_path / "a")
    git(tmp_path, "clone", "a", "b")
    (tmp_path / "b/Dockerfile").chmod(0o664)
    assert recipe("a") == recipe("b")
    git(tmp_path / "b", "commit", "-qm", "two", "--allow-empty")
    assert recipe("a") != recipe("b")

    for remote in ("https://ada:secret@example.com/acme/x.git", "git@example.com:acme/x.git"):
        git(tmp_path / "b", "remote", "set-url", "origin", remote)
        assert source_url(tmp_path / "b") == "https://example.com/acme/x"


def test_the_layers_that_rows_share_come_first(tmp_path):
    names = [pin.name for pin in large_pins(LOCK.pins)]
    assert names[-4:] == ["cmake", "triton", "torch", "torchvision"]
    assert all(name.startswith("nvidia-") for name in names[:-4])


@pytest.mark.parametrize(("targets", "archs"), [("[]", "3.7;5.0;6.0;7.0;7.5;8.0;8.6"), ('["T4", "L4"]', "7.5;8.6")])
def test_the_arch_list_holds_only_what_the_rows_nvcc_knows(tmp_path, targets, archs):
    arguments = spec(tmp_path, f'flavor = "devel"\ntarget_gpus = {targets}').arguments
    assert (arguments["TORCHKILN_ARCH_LIST"], arguments["TORCHKILN_MAX_GCC"]) == (archs, "11")


def test_an_image_past_max_age_is_stale_unless_the_run_may_not_build(tmp_path):
    plan, bases = spec(tmp_path, "max_age = 30"), {"python:3.10-slim-bookworm": "sha256:1"}

    def aged(days):
        labels = labels_for(plan, bases)
        built = (datetime.now(timezone.utc) - timedelta(days=days)).isoformat()
        return labels | {INPUTS: json.dumps(json.loads(labels[INPUTS]) | {"built": built})}

    assert staleness(aged(29), plan, bases) is None
    assert staleness(aged(31), plan, bases).expired
    assert staleness(aged(31), plan, None) is None
    assert "not built by torchkiln" in staleness({INPUTS: "[]"}, plan, bases).reason


def test_bases_are_pinned_unless_that_would_replace_a_stage_and_no_secret_is_an_argument(tmp_path):
    Project(tmp_path).write("image/Dockerfile", "FROM node AS node\nRUN make\nFROM debian:12\nCOPY --from=node /a /a\n")
    plan = spec(tmp_path, 'dockerfile = "image/Dockerfile"')
    bases = {name: Base("sha256:1", f"{name}@sha256:1") for name in ("node", "debian:12")}
    network = Network(index="https://ada:hunter22@a.example", proxies={"HTTPS_PROXY": "http://ada:hunter22@b.example"})
    command = prepare(plan, bases, network, tmp_path / "out").image_command()
    pinned = [argument for argument in command if "docker-image://" in argument]
    assert pinned == ["--build-context=debian:12=docker-image://debian:12@sha256:1"]
    assert "--build-arg=HTTPS_PROXY" in command
    assert "hunter22" not in " ".join(command)


def test_the_rows_from_pypi_have_current_locks():
    locked = [row.id for row in load(ROOT / "versions.toml") if current_lock(row)]
    on_pypi = ["cuda10.2-torch1.9.0", "cuda11.7-torch2.0.0", "cuda12.8-torch2.8.0", "cuda13.2-torch2.16.0"]
    assert {*on_pypi, "cuda13.2-torch2.16.0-devel"} <= set(locked)
