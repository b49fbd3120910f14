"""The hashes that holds are stored under. They must stay the same in every release, whatever its build steps are."""

import json
import shutil

import pytest

from support.project import Project
from support.sandbox import ROOT
from torchkiln import load
from torchkiln.building import dockerfile
from torchkiln.building.choices import choices_of
from torchkiln.building.legacy_recipe import legacy_recipe
from torchkiln.building.spec import build_spec
from torchkiln.lock.file import read_lock

FIXTURES = ROOT / "tests/fixtures"
RECIPES = json.loads((FIXTURES / "recipes-85512cd/recipes.json").read_text())
CHOICES = json.loads((FIXTURES / "choices.json").read_text())


@pytest.fixture
def project(tmp_path):
    shutil.copytree(FIXTURES / "recipes-85512cd", tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    shutil.copyfile(FIXTURES / "lock-format-1.txt", tmp_path / "lock.txt")
    return Project(tmp_path)


def specs(project):
    found = {}
    for row in load(project.root / "versions.toml"):
        lock = read_lock(project.root / ("lock-with-sources.txt" if row.source_packages else "lock.txt"))
        found[row.id] = build_spec(row, lock if row.has_lock else None)
    return found


@pytest.mark.parametrize("has_other_steps", [False, True])
def test_both_hashes_outlast_a_change_of_torchkilns_build_steps(project, tmp_path, monkeypatch, has_other_steps):
    if has_other_steps:
        steps = Project(shutil.copytree(ROOT / "dockerfiles", tmp_path / "steps"))
        steps.edit("image.Dockerfile", "USER root\n", "USER root\nENV NEW=1\n")
        steps.write("install.py", "print('another installer')\n")
        monkeypatch.setattr(dockerfile, "shipped", lambda name: steps.root)
        for name in ("INSTALLED_LAYERS", "USER_PATH"):
            monkeypatch.setattr(dockerfile, name, getattr(dockerfile, name) + "RUN true\n")
        assert not {each.recipe for each in specs(project).values()} & {each["recipe"] for each in RECIPES.values()}
    found = specs(project)
    assert {name: choices_of(spec) for name, spec in found.items()} == CHOICES
    assert {
        name: {"recipe": legacy_recipe(spec), "wheels": [wheel.key for wheel in spec.wheels]}
        for name, spec in found.items()
    } == RECIPES


@pytest.mark.parametrize(
    ("file", "old", "new", "is_a_new_choice"),
    [
        ("lock.txt", "idna==3.22", "idna==3.23", True),
        ("Dockerfile", "pip list", "pip check", True),
        ("train.txt", "a file", "another file", True),
        ("versions.toml", "ubuntu:22.04", "ubuntu:24.04", True),
        ("versions.toml", 'STEP = "1"', 'STEP = "2"', True),
        ("versions.toml", '"ffmpeg"', '"sox"', True),
        ("versions.toml", '"/cache"', '"/data"', True),
        ("versions.toml", '"vision"', '"speech"', True),
        ("versions.toml", "user = 1000", "user = 1001", True),
        ("versions.toml", '["train.py"]', '["serve.py"]', True),
        ("Dockerfile", "RUN pip", "# a comment\nRUN pip", False),
        ("versions.toml", 'tags = "settings"', 'tags = "other"\npython = ["3.10"]', False),
        ("versions.toml", '["git", "ffmpeg"]', '["ffmpeg", "git"]\nmax_age = 3\ntest = "true"', False),
    ],
)
def test_what_counts_as_a_choice(project, file, old, new, is_a_new_choice):
    project.edit(file, old, new)
    assert (choices_of(specs(project)["settings"]) != CHOICES["settings"]) == is_a_new_choice


def test_a_new_day_or_commit_in_a_label_is_no_choice(project, monkeypatch):
    project.edit("versions.toml", '"vision"', '"{date}-{sha}"')
    found = []
    for day in (1, 2):
        monkeypatch.setenv("SOURCE_DATE_EPOCH", str(day * 86_400))
        monkeypatch.setenv("CI_COMMIT_SHA", str(day) * 40)
        found.append(specs(project)["settings"])
    assert found[0].recipe != found[1].recipe and choices_of(found[0]) == choices_of(found[1])
