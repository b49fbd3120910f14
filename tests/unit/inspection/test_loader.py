import os
import tempfile
from pathlib import Path

import pytest

from torchkiln.gate.probe import driver, elf, libraries, loader, packages
from torchkiln.gate.probe.loader import Loader

NOBODY = elf.Elf("opener")


def test_the_search_order_is_glibcs(library, tmp_path):
    order = ["rpath", "inherited", "path", "cache", "system"]
    paths = [library(f"{place}/a.so") for place in order]
    search = Loader((f"{tmp_path}/path",), cache=(("a.so", paths[3]),), system=(f"{tmp_path}/system",))
    for path in paths:
        assert search.find("a.so", elf.Elf("", rpath=(f"{tmp_path}/rpath",)), (f"{tmp_path}/inherited",)) == path
        os.remove(path)
    assert search.find("a.so", NOBODY) is None


def test_runpath_comes_after_the_variable_and_switches_rpath_off(library, tmp_path):
    paths = {place: library(f"{place}/a.so") for place in ("rpath", "path", "runpath")}
    opener = elf.Elf("", rpath=(f"{tmp_path}/rpath",), runpath=(f"{tmp_path}/runpath",))
    assert Loader((f"{tmp_path}/path",)).find("a.so", opener, opener.rpath) == paths["path"]
    assert Loader().find("a.so", opener, opener.rpath) == paths["runpath"]


def test_a_library_for_another_cpu_is_passed_over(library, tmp_path):
    library("arm/a.so", machine=183)
    ours = library("x86/a.so")
    assert Loader((f"{tmp_path}/arm", f"{tmp_path}/x86")).find("a.so", NOBODY) == ours


def test_on_arm64_it_is_the_other_way_round(library, tmp_path, monkeypatch):
    monkeypatch.setattr(elf, "MACHINE", "aarch64")
    library("x86/a.so")
    ours = library("arm/a.so", machine=183)
    assert Loader((f"{tmp_path}/x86", f"{tmp_path}/arm")).find("a.so", NOBODY) == ours


def test_reads_this_machines_cache():
    assert elf.read(dict(loader.of_image({}).cache)["libc.so.6"]).soname == "libc.so.6"


def test_reads_the_loaders_settings(tmp_path):
    (tmp_path / "conf.d").mkdir()
    (tmp_path / "ld.so.conf").write_text("include conf.d/*.conf\n/last # a remark\n")
    (tmp_path / "conf.d/a.conf").write_text(f"/first/\ninclude {tmp_path}/ld.so.conf\n")
    (tmp_path / "ld.so.preload").write_text("/c.so\n")
    found = loader.of_image({"LD_LIBRARY_PATH": "/a::/b;/c", "LD_PRELOAD": "a.so:b.so"}, str(tmp_path))
    assert found == Loader(("/a", "/b", "/c"), ("a.so", "b.so", "/c.so"), (), ("/first", "/last"))


@pytest.fixture
def driver_files(tmp_path):
    def look(mounts=(), **settings):
        search = Loader(system=(f"{tmp_path}/system",), **settings)
        found = driver.files(search, NOBODY, (), list(mounts))
        return [(each["name"], each["kind"], each["source"], each["before_host"]) for each in found]

    return look


def test_stubs_and_compat_off_the_path_are_not_seen(library, driver_files, tmp_path):
    library("cuda/stubs/libcuda.so.1")
    library("cuda/compat/libcuda.so.1")
    library("system/libcudart.so.12")
    assert driver_files(library_path=(f"{tmp_path}/cuda",)) == []


def test_a_stub_is_known_by_its_link_or_its_contents(library, driver_files, tmp_path):
    library("copied/libcuda.so.1", sections={".dynstr": b"cuInit\0"})
    os.symlink(library("stubs/libnvidia-ml.so"), tmp_path / "copied/libnvidia-ml.so.1")
    assert driver_files(library_path=(f"{tmp_path}/copied",)) == [
        ("libcuda.so.1", "stub", "LD_LIBRARY_PATH", True),
        ("libnvidia-ml.so.1", "stub", "LD_LIBRARY_PATH", True),
    ]


def test_ldconfig_and_preloading_go_by_the_soname(library, driver_files, tmp_path):
    path = library("stubs/libcuda.so", soname="libcuda.so.1")
    assert driver_files(configured=(f"{tmp_path}/stubs",)) == [("libcuda.so.1", "stub", "ld.so.conf", True)]
    assert driver_files(preload=(path,)) == [("libcuda.so.1", "stub", "LD_PRELOAD", True)]
    assert driver_files(library_path=(f"{tmp_path}/stubs",)) == [("libcuda.so", "stub", "LD_LIBRARY_PATH", True)]


def test_nothing_hides_the_driver_from_behind_the_hosts_folders(library, driver_files, tmp_path):
    library("compat/libcuda.so.1")
    folders = ("/usr/local/nvidia/lib64", "/usr/lib/x86_64-linux-gnu", "/usr/lib64", f"{tmp_path}/compat")
    assert driver_files(library_path=folders) == [("libcuda.so.1", "compat", "LD_LIBRARY_PATH", False)]


def test_a_driver_that_the_runtime_mounted_is_not_the_images(library, driver_files, tmp_path):
    mounted = library("system/libcuda.so.550.54")
    os.symlink(mounted, tmp_path / "system/libcuda.so.1")
    assert len(driver_files(mounts=["/"])) == 2
    assert driver_files(mounts=["/", mounted]) == []


@pytest.fixture
def trail(library, tmp_path):
    """Of a torch that has cuDNN 9 as a wheel."""
    library("torch/lib/libtorch_global_deps.so", needed=["libcudnn.so.9", "libc.so.6"], rpath="$ORIGIN/../../cudnn")
    library("torch/lib/libcaffe2_nvrtc.so", needed=["libcuda.so.1"])
    parts = ("graph", "ops", "cnn", "adv", "heuristic", "engines_precompiled", "engines_runtime_compiled", "newer")
    files = ["cudnn/libcudnn.so.9", *(f"cudnn/libcudnn_{part}.so.9" for part in parts)]
    for file in files:
        library(file, soname=os.path.basename(file), runpath="$ORIGIN")
    (tmp_path / "info").mkdir()
    (tmp_path / "info/RECORD").write_text("".join(f"{file},sha256=x,1\n" for file in files))
    wheel = packages.Distribution("nvidia-cudnn-cu12", "9.1.0", f"{tmp_path}/info")

    def look(*library_path):
        elf.read.cache_clear()
        search = Loader(tuple(f"{tmp_path}/{folder}" for folder in library_path), system=())
        return {
            each["name"]: each for each in libraries.DependencyWalk(search, [], [wheel]).of(f"{tmp_path}/torch", ())
        }

    return look


def test_follows_cudnn_to_its_parts_and_leaves_the_driver_out(trail, tmp_path):
    (tmp_path / "cudnn/libcudnn_cnn.so.9").unlink()
    (tmp_path / "cudnn/libcudnn_newer.so.9").unlink()
    assert [name for name, each in trail().items() if not each["path"]] == ["libcudnn_cnn.so.9", "libcudnn_newer.so.9"]


def test_tells_another_copy_from_an_identical_one(trail, library):
    library("other/libcudnn_ops.so.9", soname="libcudnn_ops.so.9", needed=["libm.so.6"])
    library("other/libcudnn_cnn.so.9", soname="libcudnn_cnn.so.9", runpath="$ORIGIN")
    library("other/libcudnn.so.9")  # torch's RPATH comes first
    assert [name for name, each in trail("other").items() if each.get("is_another_copy")] == ["libcudnn_ops.so.9"]


@pytest.mark.parametrize("soname", ["libz.so.1", "libcudnn_ops.so.8"])
def test_a_link_to_another_library_is_damage(trail, library, soname):
    library("cudnn/libcudnn_ops.so.9", soname=soname)
    assert trail()["libcudnn_ops.so.9"]["damage"] == f"really {soname}"


def test_any_name_that_cudnn_tries_for_nvrtc_will_do(trail, library):
    names = b"libnvrtc.so.12\0libnvrtc.so\0"
    library("cudnn/libcudnn_engines_runtime_compiled.so.9", sections={".rodata": names})
    assert trail()["libnvrtc.so"]["path"] is None
    path = library("nvrtc/libnvrtc.so.12", sections={".rodata": b"libnvrtc-builtins.so.12.1\0"})
    found = trail("nvrtc")
    assert "libnvrtc.so" not in found
    assert (found["libnvrtc.so.12"]["path"], found["libnvrtc-builtins.so.12.1"]["path"]) == (path, None)


def test_finds_nvrtcs_builtins_under_another_name(trail, library):
    library("cudnn/libcudnn_engines_runtime_compiled.so.9", sections={".rodata": b"libnvrtc.so\0"})
    library("nvrtc/libnvrtc.so", sections={".rodata": b"libnvrtc-builtins.so.11.1\0"})
    assert trail("nvrtc")["libnvrtc-builtins.so.11.1"]["misnamed"] is None
    renamed = library("nvrtc/libnvrtc-builtins-07fb3db5.so.11.1")
    assert trail("nvrtc")["libnvrtc-builtins.so.11.1"]["misnamed"] == renamed


def test_follows_torchs_own_libraries_into_a_conda_prefix(library, tmp_path):
    loaded = [library(f"prefix/{name}") for name in ("libtorch.so", "libtorch_python.so")]
    linalg = library("prefix/libtorch_cuda_linalg.so", needed=["libcusolver.so.11"])
    (tmp_path / "info").mkdir()
    (tmp_path / "info/RECORD").write_text("torch/lib/libtorch_python.so,,\ntorch/lib/libcaffe2_nvrtc.so,,\n")
    (tmp_path / "info/INSTALLER").write_text("conda")
    torch = packages.Distribution("torch", "2.5.1", f"{tmp_path}/info")
    found = libraries.DependencyWalk(Loader(system=()), loaded, [torch]).of(f"{tmp_path}/torch", ())
    assert {each["name"]: each["path"] for each in found} == {
        "libtorch.so": loaded[0],
        "libtorch_python.so": loaded[1],
        "libtorch_cuda_linalg.so": linalg,
        "libcusolver.so.11": None,
        "libcaffe2_nvrtc.so": None,
    }
    assert {each["from_conda"] for each in found if "package" in each} == {True}


def test_names_the_outermost_part_that_keeps_others_out():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # pytest's own folders are all private
        file = Path(folder, "a.so")
        file.touch(0o600)
        assert libraries.closed_part(str(file)) == folder
        os.chmod(folder, 0o711)
        assert libraries.closed_part(str(file)) == str(file)
        file.chmod(0o644)
        assert libraries.closed_part(str(file)) is None
