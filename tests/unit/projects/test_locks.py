"""A project's own files and its tests' packages, through the real uv and a loopback index."""

import hashlib
import os
import shutil
import sys

import pytest
import uv

from support.in_process import run_here
from support.index import only_index, small_index, wheel
from support.project import Project
from torchkiln.building.spec import build_spec
from torchkiln.gate.identity import gate_id
from torchkiln.lock.file import current_lock
from torchkiln.matrix import load

ROW = '[[matrix]]\ncuda = "11.7"\ntorch = "2.0.0"\n'
PYPROJECT = """
[project]
name = "app"
version = "1"
requires-python = ">=3.10"
dependencies = ["torchvision", "shared", "forked<2; python_version < '3.11'", "forked>=2; python_version >= '3.11'"]
optional-dependencies.train = ["strict"]
[dependency-groups]
dev = ["checker"]
[tool.uv]
workspace.members = ["shared"]
sources.shared = { workspace = true }
override-dependencies = ["rich>=1"]
"""


@pytest.fixture
def index():
    with small_index() as index:
        for name, version in [("forked", "1.0"), ("forked", "2.0"), ("rich", "1.0"), ("plug", "1.0")]:
            index.add(name, version)
        index.add("strict", "1.0", requires=["rich<1"])
        index.add("checker", "1.0", requires=["plug", "numpy"])
        yield index


@pytest.fixture
def project(tmp_path, index):
    return Project(tmp_path, only_index(index.url, os.environ))


@pytest.fixture
def with_uv_lock(project, index):
    """Locked with torch 2.0.1, before the index got newer releases."""
    project.write("pyproject.toml", PYPROJECT.replace('"torchvision"', '"torchvision", "numpy<2"'))
    project.write("shared/pyproject.toml", '[project]\nname = "shared"\nversion = "1"\ndependencies = ["rich"]\n')
    run_uv(project, "lock", f"--default-index={index.url}/simple")
    for name in ("rich", "plug", "checker"):
        index.add(name, "9.0")
    return project


def run_uv(project, *arguments):
    project.call(uv.find_uv_bin(), *arguments, "--python", sys.executable, UV_NO_CONFIG="0").expect(0)


def lock(project, settings, code=0):
    return run_here(project.write("versions.toml", f"{settings}\n{ROW}"), "lock").expect(code)


def locked(project):
    (row,) = load(project.root / "versions.toml")
    return row, current_lock(row)


def versions(pins):
    return {pin.name: pin.version for pin in pins}


def test_the_pins_of_a_uv_lock_hold_and_the_row_chooses_torch(with_uv_lock):
    ran = lock(with_uv_lock, 'requirements = "uv.lock"\nextras = "train"\ntest = "a"\ntest_packages = "checker"')
    row, result = locked(with_uv_lock)
    wanted = {"torch": "2.0.0", "torchvision": "0.15.1", "rich": "1.0", "forked": "1.0", "strict": "1.0"}
    assert versions(result.pins).items() >= wanted.items()
    assert versions(result.test_pins) == {"checker": "1.0", "plug": "1.0"}
    assert "torch 2.0.1" in ran.out and "./shared" in ran.out
    assert set(row.claims.packages) == {"torchvision", "numpy", "forked", "strict", "rich"}

    with_uv_lock.edit("pyproject.toml", '"torchvision"', '"torchvision", "rich>=9", "absent"')
    assert "Run `uv lock`" in run_here(with_uv_lock, "plan").expect(2).err


@pytest.mark.parametrize("name", ["pylock.toml", "requirements.txt"])
def test_what_uv_exports(with_uv_lock, name):
    run_uv(with_uv_lock, "export", "--frozen", "--no-dev", "--output-file", name)
    lock(with_uv_lock, f'requirements = "{name}"')
    pins = versions(locked(with_uv_lock)[1].pins)
    assert (pins["torch"], pins["rich"], pins["forked"]) == ("2.0.0", "1.0", "1.0")


def test_a_lock_as_constraints_adds_nothing(with_uv_lock):
    lock(with_uv_lock, 'requirements = "shared/pyproject.toml"\nconstraints = "uv.lock"')
    pins = versions(locked(with_uv_lock)[1].pins)
    assert pins["rich"] == "1.0" and "forked" not in pins


@pytest.mark.parametrize("name", ["uv.lock", "pyproject.toml"])
def test_a_workspace_that_is_no_project_stands_for_its_members(project, index, name):
    project.write("pyproject.toml", '[tool.uv.workspace]\nmembers = ["a"]')
    member = 'name = "a"\nversion = "1"\nrequires-python = ">=3.10"\noptional-dependencies.x = ["plug"]'
    run_uv(project.write("a/pyproject.toml", f"[project]\n{member}"), "lock", f"--default-index={index.url}/simple")
    project.write("versions.toml", f'requirements = "{name}"\nextras = "x"\n{ROW}')
    assert locked(project)[0].claims.packages == ("plug",)


def test_another_package_of_the_same_name_and_version_is_refused(with_uv_lock, index):
    del index.pages["/simple/rich/"]
    index.add_file("rich", *wheel("rich", "1.0", files={"rich/other.py": ""}))
    assert "other files for rich==1.0" in lock(with_uv_lock, 'requirements = "uv.lock"', 2).err


def test_a_projects_own_index_needs_no_setting_of_the_machine(project, index):
    index.add("rich", "0.1", folder="ours")
    source = f'sources.rich.index = "ours"\nindex = [{{ name = "ours", url = "{index.url}/ours", explicit = true }}]'
    project.write("pyproject.toml", f'[project]\nname = "a"\ndependencies = ["rich"]\n[tool.uv]\n{source}')
    lock(project, 'requirements = "pyproject.toml"')
    assert versions(locked(project)[1].pins)["rich"] == "0.1"


def test_constraints_and_leave_out(project):
    project.write("r.txt", "forked\nchecker\nsetuptools==80.0\ntorch==2.8.0")
    lock(project, 'requirements = "r.txt"\nconstraints = ["forked<2", "rich==1.0"]\nleave_out = "plug"')
    pins = versions(locked(project)[1].pins)
    assert (pins["forked"], pins["setuptools"]) == ("1.0", "69.0") and pins.keys().isdisjoint({"plug", "rich"})
    project.edit("versions.toml", "forked<2", "forked<3")
    assert "out of date" in run_here(project, "lock", "--locked").expect(2).err


def test_test_packages_change_the_gate_and_never_the_recipe(project, index):
    def state(packages):
        lock(project, f'test = "a"\ntest_packages = {packages}')
        row, result = locked(project)
        return build_spec(row, result).recipe, gate_id(row.claims)

    states = [state(packages) for packages in ("[]", '"checker"', '["checker", "rich"]')]
    assert (len({recipe for recipe, _ in states}), len({gate for _, gate in states})) == (1, 3)
    assert "conflict with the image's" in lock(project, 'test = "a"\ntest_packages = "numpy>=2"', 2).err


@pytest.mark.parametrize(
    ("package", "says"),
    [
        ("rihc", "The index has no package rihc."),
        ("rich==7", "The index has no such release of rich."),
        ("rich>=7", "The index has no such release of rich."),
        ("windows", "windows==1.0 has no wheel for this row's Python on Linux."),
        ("numpy==2.1.0", "torchkiln adds numpy<2"),
        ('forked<2", "needy', "cannot be installed together"),
    ],
)
def test_a_lock_that_fails_says_why(project, index, package, says):
    index.add("windows", "1.0", tag="cp310-cp310-win_amd64")
    index.add("needy", "1.0", requires=["forked>=2"])
    said = lock(project, f'packages = ["{package}"]', 2).err
    assert says in said and "compile" not in said


APP = '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.10"\ndependencies = ["numpy<2"]\n'
FOR_TESTS = 'requirements = "uv.lock"\ntest = "a"\ntest_packages = "checker"'
AS_CONSTRAINTS = 'requirements = "pyproject.toml"\nconstraints = "uv.lock"'


def uv_locked(project, index, text):
    run_uv(project.write("pyproject.toml", APP + text), "lock", f"--default-index={index.url}/simple")
    return project


def test_a_package_with_no_hash_must_come_from_its_own_index(project, index):
    index.add("plug", "1.0", folder="ours", with_hash=False, files={"plug/ours.py": ""})
    source = f'sources.plug.index = "ours"\nindex = [{{ name = "ours", url = "{index.url}/ours", explicit = true }}]'
    uv_locked(project, index, f'[dependency-groups]\ndev = ["plug", "checker"]\n[tool.uv]\n{source}')
    run_uv(project, "export", "--frozen", "--output-file", "pylock.toml")
    needed = ['requirements = "uv.lock"\ngroups = "dev"', 'packages = "checker"\nconstraints = "uv.lock"', FOR_TESTS]
    own_files = [hashlib.sha256(index.files["/ours/plug-1.0-py3-none-any.whl"]).hexdigest()]
    for settings in needed:
        lock(project, settings)
        assert [each for pin in locked(project)[1].every_pin if pin.name == "plug" for each in pin.hashes] == own_files

    shutil.rmtree(project.root / "locks")
    project.edit("pyproject.toml", source, "")  # now only the lock names that index
    for settings in needed:
        assert "takes plug from it, with no hash" in " ".join(lock(project, settings, 2).err.split())
    assert "other files for plug" in lock(project, 'requirements = "pylock.toml"', 2).err  # uv export hashes it
    lock(project, 'requirements = "uv.lock"')
    project.env["UV_INDEX"] = f"{index.url}/ours"
    lock(project, needed[0])


@pytest.mark.parametrize(
    ("settings", "version", "says"),
    [
        (f'{AS_CONSTRAINTS}\ngroups = "dev"', "1.0", "other files for plug==1.0"),
        (FOR_TESTS, "1.0", "other files for plug==1.0"),
        (FOR_TESTS, "7.0", "no such release of plug"),
    ],
)
def test_a_namesake_is_refused_in_constraints_and_for_the_tests(project, index, settings, version, says):
    uv_locked(project, index, '[dependency-groups]\ndev = ["checker"]')
    del index.pages["/simple/plug/"]
    index.add("plug", version, files={"plug/other.py": ""})
    assert says in lock(project, settings, 2).err


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("forked==1.0 ; sys_platform == 'linux'", ""),
        ("", 'packages = "forked<2"'),
        ("", 'test = "a"\ntest_packages = "forked<2"'),
        ("forked", 'leave_out = "forked"\ntest = "a"\ntest_packages = "forked<2"'),
    ],
)
def test_an_override_does_not_erase_the_teams_limits(project, line, settings):
    project.write("pyproject.toml", APP + '[tool.uv]\noverride-dependencies = ["forked>=1"]')
    lock(project.write("r.txt", f"-e .\n{line}"), f'requirements = "r.txt"\n{settings}')
    result = locked(project)[1]
    assert versions(result.pins + result.test_pins)["forked"] == "1.0"


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("pyproject.toml", '["strict"]', '["strict>1"]'),
        ("pyproject.toml", '["strict"]', '["strict[more]"]'),
        ("pyproject.toml", '["checker"]', '["checker", "absent"]'),
        ("pyproject.toml", "forked<2;", "forked<1;"),
        ("shared/pyproject.toml", '"rich"', '"rich", "absent"'),
    ],
)
def test_a_stale_uv_lock_is_refused(with_uv_lock, file, old, new):
    with_uv_lock.write("versions.toml", f'requirements = "uv.lock"\nextras = "train"\ngroups = "dev"\n{ROW}')
    run_here(with_uv_lock, "plan").expect(0)
    with_uv_lock.edit(file, old, new)
    assert "Run `uv lock`" in run_here(with_uv_lock, "plan").expect(2).err


def test_the_extra_chooses_between_the_pins_of_a_lock_as_constraints(project, index):
    extras = 'optional-dependencies = { old = ["forked<2"], new = ["forked>=2"] }'
    uv_locked(project, index, f'{extras}\n[tool.uv]\nconflicts = [[{{ extra = "old" }}, {{ extra = "new" }}]]')
    index.add("forked", "3.0")
    lock(project, f'{AS_CONSTRAINTS}\nextras = "new"')
    assert versions(locked(project)[1].pins)["forked"] == "2.0"
    assert "pins of forked differ" in lock(project, f'{AS_CONSTRAINTS}\npackages = "forked"').out
