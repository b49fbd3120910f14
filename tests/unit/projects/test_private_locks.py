"""A package that a project binds to an index comes only from there, and a lock follows the project's hashes."""

import hashlib
import os
import re
import sys
from contextlib import closing

import pytest
import uv

from support.in_process import run_here
from support.index import only_index, wheel
from support.project import Project
from support.random_projects import check_against_uv
from support.sources import add_sdist, commit, git_server, index_for_sources, source, write_source
from torchkiln import load
from torchkiln.layers.download import Downloader, NotDownloaded
from torchkiln.layers.python import Python
from torchkiln.lock.file import read_lock
from torchkiln.lock.for_tests import fetch_test_packages
from torchkiln.lock.network import host_network

ROW = '[[matrix]]\ncuda = "12.1"\ntorch = "2.1.0"\n'
LOCK = "locks/cuda12.1-torch2.1.0.txt"
PYPROJECT = 'requirements = "app/pyproject.toml"'
OWN_WHEEL = "/ours/mylib-1.0-py3-none-any.whl"


@pytest.fixture
def index():
    with index_for_sources() as index:
        index.add("mylib", "1.0", folder="ours", files={"mylib/ours.py": ""})
        for version in ("1.0", "9.0"):
            index.add("mylib", version)
        index.add("parent", "1.0", requires=["mylib"])
        yield index


@pytest.fixture
def project(tmp_path, index, monkeypatch):
    """Return a project on a machine that knows both indexes, and takes the newest release of either, as pip does."""
    for name, value in {**only_index(index.url, os.environ), "PIP_EXTRA_INDEX_URL": f"{index.url}/ours"}.items():
        monkeypatch.setenv(name, value)
    return Project(tmp_path)


def sources(index, folder="ours"):
    declared = f'{{ name = "ours", url = "{index.url}/{folder}", explicit = true }}'
    return f'[tool.uv]\nsources.mylib.index = "ours"\nindex = [{declared}]\n'


def app(project, dependencies, rest):
    head = '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.10"\n'
    return project.write("app/pyproject.toml", f"{head}dependencies = {dependencies}\n{rest}")


def lock(project, settings, *flags, code=0):
    return run_here(project.write("versions.toml", f"{settings}\n{ROW}"), "lock", *flags).expect(code)


def row_of(project):
    return load(project.root / "versions.toml")[0]


def pin_of(project):
    found = read_lock(project.root / LOCK)
    pins = [*found.pins, *found.test_pins, *(pin for each in found.sources for pin in each.own_pins)]
    return next(pin for pin in pins if pin.name == "mylib")


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def assert_private(project, index):
    assert pin_of(project).hashes == (sha256(index.files[OWN_WHEEL]),)
    assert "/simple/mylib/" not in index.requests


@pytest.mark.parametrize(
    ("dependencies", "more", "settings"),
    [
        (["mylib"], "", PYPROJECT),
        (["parent"], 'dev-dependencies = ["mylib"]', PYPROJECT),
        (["parent"], 'override-dependencies = ["mylib>=1"]', PYPROJECT),
        (["mylib"], "", 'packages = "parent"\nconstraints = "app/pyproject.toml"'),
        ([], "", f'{PYPROJECT}\npackages = "mylib"'),
        (["mylib"], "", 'requirements = "r.txt"'),
        ([], 'dev-dependencies = ["mylib"]', f'{PYPROJECT}\nsource_packages = "ext"'),
    ],
    ids=["direct", "indirect", "overridden", "constraints", "packages", "editable", "build requirement"],
)
def test_a_bound_package_is_locked_from_its_index_and_no_other_is_asked(project, index, dependencies, more, settings):
    add_sdist(index, "ext", "1.0", source("ext", "1.0", [], ["mylib"]))
    lock(app(project, dependencies, sources(index) + more).write("r.txt", "-e ./app"), settings)
    assert_private(project, index)


def test_a_bound_test_package_is_locked_and_fetched_from_its_index(project, index, monkeypatch):
    monkeypatch.setenv("UV_INDEX", f"{index.url}/simple {index.url}/ours")
    app(project, [], sources(index) + 'dev-dependencies = ["mylib"]')
    lock(project, f'{PYPROJECT}\ntest = "a"\ntest_packages = "parent"')
    assert {"mylib/ours.py", "parent/__init__.py"} <= {file.name for file in fetch_test_packages(row_of(project))}
    assert_private(project, index)


@pytest.mark.parametrize("kind", ["explicit = false", "default = true"])
def test_a_projects_own_index_comes_before_the_machines(project, index, kind):
    for page in [page for page in index.pages if page.startswith("/simple/") and "mylib" not in page]:
        index.pages[page.replace("simple", "ours")] = index.pages[page]
    lock(app(project, ["parent"], f'[[tool.uv.index]]\nurl = "{index.url}/ours"\n{kind}'), PYPROJECT)
    assert_private(project, index)


def test_an_index_with_the_layout_of_pytorchs_binds_too(project, index):
    index.pages["/whl/cu117/mylib/"] = index.pages["/ours/mylib/"]
    lock(app(project, ["mylib"], sources(index, "whl/cu117")), PYPROJECT)
    assert_private(project, index)


def test_a_variable_moves_an_index_of_the_same_name(project, index, monkeypatch):
    monkeypatch.setenv("UV_INDEX", f"{index.url}/simple ours={index.url}/ours")
    lock(app(project, ["mylib"], sources(index, "gone")), PYPROJECT)
    assert_private(project, index)


def test_a_source_that_names_no_index_is_refused(project, index):
    app(project, ["mylib"], '[tool.uv]\nsources.mylib.index = "typo"')
    assert 'names the index "typo"' in lock(project, PYPROJECT, code=2).err


def test_a_bound_package_that_the_chosen_parent_does_without_stays_out(project, index):
    index.add("user", "1.0")
    index.add("user", "2.0", requires=["mylib>1"])
    lock(app(project, ["user"], sources(index) + 'dev-dependencies = ["mylib"]'), PYPROJECT)
    assert "mylib" not in (project.root / LOCK).read_text()


def test_a_source_packages_own_sources_bind_its_requirements(project, index, tmp_path):
    files = source("ext", "1.0", [], ["mylib"])
    files["pyproject.toml"] += f"\n{sources(index)}"
    write_source(tmp_path / "ext", files)
    lock(project, 'source_packages = "./ext"')
    assert_private(project, index)
    commit(tmp_path / "repositories/ext", files)
    with git_server(tmp_path / "repositories") as url:
        lock(project, f'source_packages = "ext @ git+{url}/ext"', "--upgrade")
    assert_private(project, index)


def test_a_bound_package_is_downloaded_from_no_other_index(project, index, monkeypatch):
    monkeypatch.setenv("UV_INDEX", f"{index.url}/ours")
    lock(app(project, ["mylib"], sources(index)), PYPROJECT)
    index.pages["/simple/mylib/"] = index.pages.pop("/ours/mylib/")
    with closing(Downloader(host_network(row_of(project)), project.root)) as downloader, pytest.raises(NotDownloaded):
        downloader.find(pin_of(project), Python(10, "", 36, "x86_64"))


@pytest.mark.parametrize("name", ["uv.lock", "pylock.toml", "requirements.txt"])
def test_a_lock_gets_its_own_file_from_behind_a_namesake(project, index, monkeypatch, name):
    app(project, ["mylib"], sources(index))
    command = [uv.find_uv_bin(), "export", "--project=app", f"--default-index={index.url}/simple"]
    output = [] if name == "uv.lock" else [f"--output-file=app/{name}"]
    project.call(*command, *output, "--python", sys.executable, UV_NO_CONFIG="0").expect(0)
    monkeypatch.setenv("UV_INDEX", f"{index.url}/simple {index.url}/ours")
    lock(project, f'requirements = "app/{name}"')
    assert pin_of(project).hashes == (sha256(index.files[OWN_WHEEL]),)


def pylock(project, *files):
    wheels = ", ".join(f'{{ name = "{name}", hashes.sha256 = "{sha256(data)}" }}' for name, data in files)
    text = f'lock-version = "1.0"\npackages = [{{ name = "mylib", version = "1.0", wheels = [{wheels}] }}]'
    return project.write("pylock.toml", text)


@pytest.mark.parametrize(("version", "tag"), [("1.0.0", "py3-none-any"), ("1.0", "cp310-cp310-win_amd64")])
def test_a_namesake_cannot_pass_for_a_locked_file(project, index, version, tag):
    del index.pages["/ours/mylib/"], index.pages["/simple/mylib/"]
    index.add("mylib", version)
    pylock(project, wheel("mylib", "1.0", files={"mylib/ours.py": ""}, tag=tag))
    assert "other files for mylib" in lock(project, 'requirements = "pylock.toml"', code=2).err


def test_a_changed_hash_makes_the_lock_stale_and_only_the_projects_files_are_locked(project, index):
    plain, native = wheel("mylib", "1.0"), wheel("mylib", "1.0", tag="cp310-cp310-manylinux2014_x86_64")
    index.add_file("mylib", *native)
    lock(pylock(project, plain), 'requirements = "pylock.toml"')
    assert pin_of(project).hashes == (sha256(plain[1]),)
    says = "a file of mylib==1.0 that the project's lock does not have"
    assert says in lock(pylock(project, native), 'requirements = "pylock.toml"', "--locked", code=2).err
    assert says in " ".join(lock(project, 'requirements = "pylock.toml"').out.split())
    assert pin_of(project).hashes == (sha256(native[1]),)


def test_the_file_at_a_url_must_have_the_projects_hash(project, index):
    archive = f'archive = {{ url = "{index.url}{OWN_WHEEL}", hashes.sha256 = "{"a" * 64}" }}'
    project.write("pylock.toml", f'lock-version = "1.0"\npackages = [{{ name = "mylib", {archive} }}]')
    assert "other files for mylib" in lock(project, 'requirements = "pylock.toml"', code=2).err


def test_a_new_or_changed_source_makes_the_lock_stale(project, index):
    lock(app(project, ["mylib"], ""), PYPROJECT)
    assert pin_of(project).version == "9.0"
    app(project, ["mylib"], sources(index))
    assert "took mylib==9.0 from another index" in lock(project, PYPROJECT, "--locked", code=2).err
    assert "took mylib==9.0 from another index" in lock(project, PYPROJECT, "--json").row["reason"]
    assert pin_of(project).version == "1.0"
    app(project, ["mylib"], sources(index, "simple"))
    assert "sources have changed" in lock(project, PYPROJECT, "--locked", code=2).err


def test_a_right_lock_that_records_no_indexes_stays_current(project, index):
    lock(app(project, ["mylib"], sources(index)), PYPROJECT)
    index.requests.clear()
    lock(project, PYPROJECT, "--locked")
    assert index.requests == []
    text, changes = re.subn(r'"indexes": "\w+", ', "", (project.root / LOCK).read_text())
    assert changes == 1
    assert lock(project.write(LOCK, text), PYPROJECT, "--json").row["state"] == "unchanged"
    assert (project.root / LOCK).read_text() == text


def test_a_lock_with_no_count_is_current_until_it_loses_a_dependency(project, index):
    lock(project, 'packages = "parent"')
    text = re.sub(r", \d+ pins", "", (project.root / LOCK).read_text())
    lock(project.write(LOCK, text), 'packages = "parent"', "--locked")
    project.write(LOCK, text.replace(str(pin_of(project)), ""))
    assert "has lost mylib" in lock(project, 'packages = "parent"', "--locked", code=2).err
    assert "has lost mylib" in lock(project, 'packages = "parent"').out
    assert pin_of(project).version == "9.0"


def test_exclude_newer_holds_for_all_but_torch_and_its_wheels(project, index):
    del index.pages["/simple/torch/"]
    index.add("torch", "2.1.0", requires=["nvidia-cublas-cu12==12.1"])
    index.add("nvidia-cublas-cu12", "12.1")
    for page, links in index.pages.items():
        for number, link in enumerate(links):
            year = 2025 if re.search("torch|nvidia|mylib-9", link) else 2020
            index.pages[page][number] = link.replace("<a ", f'<a data-upload-time="{year}-01-01T00:00:00Z" ')
    lock(app(project, ["mylib"], '[tool.uv]\nexclude-newer = "2024-01-01"'), PYPROJECT)
    assert pin_of(project).version == "1.0"
    project.edit("app/pyproject.toml", "2024-01-01", "31.01.2024")
    assert "the value of exclude-newer" in lock(project, PYPROJECT, "--upgrade", code=2).err


def test_a_random_project_gets_the_files_that_uv_chooses(tmp_path):
    check_against_uv(1, tmp_path)
