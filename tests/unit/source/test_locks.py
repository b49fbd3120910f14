"""The lock of `source_packages`, with real uv and git, and the key of each wheel."""

import os
import shutil

import pytest

from support.git import git
from support.index import only_index
from support.project import Project
from support.sources import ROW, add_sdist, commit, git_server, index_for_sources, source, write_source
from torchkiln import load
from torchkiln.building.spec import build_spec
from torchkiln.errors import ConfigError
from torchkiln.lock.file import current_lock, parse_lock
from torchkiln.lock.resolve import write_lock
from torchkiln.source_packages.fetching import check_out, content_hash, untracked_files

NEEDS_TORCH = {"setup.py": "import torch\nsetup(name='ext', install_requires=read())", "requirements.txt": "einops\n"}


@pytest.fixture
def index(monkeypatch):
    with index_for_sources() as index:
        for name, value in only_index(index.url, os.environ).items():
            monkeypatch.setenv(name, value)
        yield index


@pytest.fixture
def row_with(tmp_path):
    def row_with(settings, table=ROW):
        return load(Project(tmp_path).write("versions.toml", f"{settings}\n{table}").root / "versions.toml")[0]

    return row_with


def names(pins):
    return {pin.name for pin in pins}


def test_an_sdist_is_locked_with_both_kinds_of_dependencies(index, row_with):
    files = source("ext", "1.0", ["einops", "torch>=2", "absent; os_name == 'nt'"], ["torch==1.0", "helper"])
    add_sdist(index, "ext", "1.0", files)
    index.add("ext", "1.0")
    index.add("user", "1.0", requires=["ext"])
    row = row_with('source_packages = "ext"\npackages = "user"\ntest = "true"\ntest_packages = "small"')
    lock = write_lock(row)
    [ext] = lock.sources
    assert names(lock.pins) == {"torch", "numpy", "pip", "setuptools", "wheel", "einops", "user"}
    assert names(ext.own_pins) == {"helper", "ninja", "packaging"} and names(lock.test_pins) == {"small"}
    assert ext.hash in index.pages["/simple/ext/"][0] and ext.shaped_by == ("helper", "torch")
    assert current_lock(row) == lock

    text = str(lock)
    for damaged in (text.partition("# Compiled")[0], text.replace('"version":"1.0"', '"version":"1 0"')):
        with pytest.raises(ConfigError, match=r"cut off|damaged"):
            parse_lock(damaged)

    add_sdist(index, "ext", "2.0", source("ext", "2.0"))
    assert write_lock(row).sources[0].version == "1.0"
    assert write_lock(row, upgrade=True).sources[0].version == "2.0"


def test_only_what_shapes_a_wheel_changes_its_key(index, row_with):
    add_sdist(index, "ext", "1.0", source("ext", build_requires=["helper", "psutil"]))

    def key(entry='"ext"', settings="", table=ROW, upgrade=False):
        row = row_with(f"source_packages = {entry}\n{settings}", table)
        return build_spec(row, (not upgrade and current_lock(row)) or write_lock(row, upgrade=upgrade)).wheels[0].key

    first = key()
    for name in ("setuptools", "ninja", "psutil", "numpy"):
        index.add(name, "1.1")
    assert key(settings='packages = "small"\napt = "git"\nmax_age = 1\nenv.A = "b"', upgrade=True) == first
    assert key('{ package = "ext", env.MAX_JOBS = 1, requires = [], kernels = false }', 'flavor = "devel"') == first
    others = [
        key(settings='target_gpus = "A100"'),
        key(settings='target_gpus = "H100"'),
        key(settings='base = "ubuntu:22.04"'),
        key(settings='toolkit = "nvcc:1"'),
        key('{ package = "ext", env.A = 1 }'),
        key('{ package = "ext", apt = "git" }'),
        key(settings='python = "3.11"'),
        key(table=ROW.replace("2.1.0", "2.1.1")),
    ]
    index.add("helper", "2.0")
    assert len({first, *others, key(upgrade=True)}) == len(others) + 2


def test_the_known_facts_go_by_the_release(index, row_with):
    def wheel(name, version, settings=""):
        if f"-{version}.tar.gz" not in str(index.pages.get(f"/simple/{name}/")):
            add_sdist(index, name, version, source(name, version))
        row = row_with(f'source_packages = "{name}=={version}"\n{settings}')
        return build_spec(row, write_lock(row)).wheels[0]

    assert wheel("xformers", "0.0.35").kernels and not wheel("xformers", "0.0.36").kernels
    assert wheel("causal-conv1d", "1.4.0", 'target_gpus = "V100"')
    with pytest.raises(ConfigError, match="no kernels for V100"):
        wheel("causal-conv1d", "1.7.0", 'target_gpus = "V100"')
    one, more = (wheel("flash-attn", "2.0", f"target_gpus = {gpus}") for gpus in (["A100"], ["A100", "A10"]))
    assert one.key == more.key


def test_a_repository_stays_at_its_commit_until_an_upgrade(index, row_with, tmp_path):
    first = commit(tmp_path / "git/ops", {f"sub/{path}": text for path, text in source("ops").items()})
    with git_server(tmp_path / "git") as url:
        row = row_with(f'source_packages = "ops @ git+{url}/ops#subdirectory=sub"')
        assert write_lock(row).sources[0].hash == first
        second = commit(tmp_path / "git/ops", {})
        assert write_lock(row).sources[0].hash == first
        assert write_lock(row, upgrade=True).sources[0].hash == second
        for entry, said in {
            f"git+{url}/ops@v9": 'no branch, tag or commit "v9"',
            f"git+{url}/ops": "#subdirectory=",
            f"git+{url}/ops#subdirectory=sub": f'Write "ops @ git+{url}/ops#subdirectory=sub"',
            f"git+{url}/nothing": "could not fetch",
        }.items():
            with pytest.raises(ConfigError) as error:
                write_lock(row_with(f'source_packages = "{entry}"'))
            assert said in str(error.value)


def test_a_checkout_has_its_submodules_and_no_history(row_with, tmp_path):
    inner = commit(tmp_path / "git/inner", {"a.h": "old"})
    commit(tmp_path / "git/inner", {"a.h": "new"})
    commit(outer := tmp_path / "git/ops", {".gitmodules": '[submodule "i"]\npath = i\nurl = ../inner\n'})
    (outer / "i").mkdir()
    git(outer, "update-index", "--add", "--cacheinfo", f"160000,{inner},i")
    revision = commit(outer, {})
    with git_server(tmp_path / "git") as url:
        [package] = row_with(f'source_packages = "git+{url}/ops"').source_packages
        check_out(package, revision, tmp_path / "out", submodules=True)
    assert (tmp_path / "out/i/a.h").read_text() == "old" and not list((tmp_path / "out").rglob(".git"))


def test_a_folders_hash_is_that_of_any_clone(row_with, tmp_path):
    commit(tmp_path, {**source("ext"), ".gitignore": "*.so\n", ".dockerignore": "*.md\n"})
    [package] = row_with('source_packages = "."').source_packages
    first = content_hash(package)
    write_source(tmp_path, dict.fromkeys(["a.so", "README.md", "build/a.o", "ext.egg-info/a", "locks/a.txt"], ""))
    (tmp_path / "kernel.cu").chmod(0o600)
    (tmp_path / "empty").mkdir()
    assert content_hash(row_with('source_packages = "."\nmax_age = 1').source_packages[0]) == first
    shutil.move(tmp_path / "kernel.cu", tmp_path / "other.cu")
    assert content_hash(package) != first
    assert untracked_files(package) == ["other.cu"]
    (tmp_path / "link").symlink_to("../outside")
    with pytest.raises(ConfigError, match="leads out"):
        content_hash(package)


def test_where_only_the_code_knows_the_error_has_the_line_to_write(index, row_with, tmp_path):
    write_source(tmp_path / "ext", NEEDS_TORCH)
    with pytest.raises(ConfigError, match="without being run") as error:
        write_lock(row_with('source_packages = "./ext"'))
    row = row_with(f"source_packages = [{error.value.hint.splitlines()[-1]}]")
    assert "einops" in names(write_lock(row).pins)
    write_source(tmp_path / "ext", {"a.cu": ""})
    assert current_lock(row) is None


def test_sources_that_do_not_suit(index, row_with):
    url = add_sdist(index, "ext", "1.0", source("ext", requires=["torch>=2.5"]))
    add_sdist(index, "odd", "1.0", source("odd", build_requires=["helper>5"]))
    add_sdist(index, "old", "1.0", {"setup.py": "setup(python_requires='<3.9')"})
    for entry, said in {
        '"old"': "is for Python <3.9",
        '"ext"': "ext 1.0 needs torch>=2.5",
        f'"ext @ {url}"': "ext needs torch>=2.5",
        '"small"': "no sdist of small",
        '"absent"': "no package absent",
        '"odd"': "odd cannot get what it needs to build",
    }.items():
        with pytest.raises(ConfigError, match=said):
            write_lock(row_with(f"source_packages = {entry}"))
    assert write_lock(row_with('source_packages = { package = "odd", build_requires = "helper" }')).sources


def test_an_entry_of_packages_that_needs_torch_to_build_leads_here(index, row_with):
    add_sdist(index, "ext", "1.0", NEEDS_TORCH)
    static = "Metadata-Version: 2.4\nName: quiet\nVersion: 1.0\n"  # so that uv would lock it without a word
    add_sdist(index, "quiet", "1.0", {**source("quiet"), "PKG-INFO": static})
    index.add("user", "1.0", requires=["quiet"])
    for wanted, line in {"ext==1.0": "ext==1.0", "quiet": "quiet", "user": "quiet"}.items():
        with pytest.raises(ConfigError, match="needs torch to build") as error:
            write_lock(row_with(f'packages = "{wanted}"'))
        assert f'source_packages = ["{line}"]' in error.value.hint

    index.add("quiet", "0.9")
    index.add("limiting", "1.0", requires=["quiet<1"])
    assert "quiet" in names(write_lock(row_with('packages = ["limiting", "quiet"]')).pins)
