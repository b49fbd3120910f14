"""What the probe learns of an image's other packages, files and shells."""

import json
import math
import os
import struct
import subprocess
import sys
import zipfile

import pytest

from torchkiln.gate.probe import files, gpu_code, imports, sessions
from torchkiln.gate.probe.distributions import Distribution
from torchkiln.gate.probe.loader import Loader

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%064d\nsize 46830571\n" % 0
HEADER = json.dumps({"weight": {"dtype": "U8", "shape": [8], "data_offsets": [0, 8]}}).encode()
TENSORS = struct.pack("<Q", len(HEADER)) + HEADER + bytes(8)


def distribution(site, name, *paths):
    folder = site / f"{name}-1.0.dist-info"
    folder.mkdir(parents=True)
    (folder / "RECORD").write_text("".join(f"{path},,{(site / path).stat().st_size}\n" for path in paths))
    return Distribution(name, "1.0", str(folder))


def test_the_walk_finds_what_cannot_be_weights_and_leaves_the_rest(tmp_path):
    with zipfile.ZipFile(tmp_path / "whole.pt", "w") as archive:
        archive.writestr("data.pkl", bytes(100))
    damaged = {
        "app/pointer.bin": (POINTER, "a Git LFS pointer"),
        "app/tokenizer.json": (POINTER, "a Git LFS pointer"),
        "app/gated.safetensors": (b"Access to model org/name is restricted.", "a server's error page"),
        "app/page.ckpt": (b"\n<!DOCTYPE html><title>Virus scan warning", "a server's error page"),
        "app/nothing.onnx": (b"", "empty"),
        "app/half.pth": ((tmp_path / "whole.pt").read_bytes()[:80], "cut short"),
        "app/half.safetensors": (TENSORS[:-1], "cut short"),
    }
    healthy = {
        "app/whole.safetensors": TENSORS,
        "app/logo.png": POINTER,
        "app/marker.bin": b"",
        "site-packages/easy-install.pth": b"",
        "site-packages/lib/tests/bad.pt": b"",
        "hub/.no_exist/0a/model.safetensors": b"",
        "mounted/pointer.pt": POINTER,
    }
    for name, content in ({name: content for name, (content, _) in damaged.items()} | healthy).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "app/linked.pt").symlink_to("/models/for-users-to-mount.pt")
    (tmp_path / "hub/model.bin").symlink_to("../../blobs/0a")
    os.mkfifo(tmp_path / "app/pipe.pt")

    found = files.walk(f"{tmp_path}/", [f"{tmp_path}/mounted"], math.inf)
    expected = {name: what for name, (_, what) in damaged.items()} | {"hub/model.bin": "a link to nothing"}
    assert found["damaged"] == {f"{tmp_path}/{name}": what for name, what in expected.items()}
    assert files.walk(f"{tmp_path}/", [], 0)["is_complete"] is False


def test_the_walk_finds_owners_that_a_rootless_engine_cannot_map(tmp_path):
    for name, owner in {"nobodys": (65534, 65534), "from-a-laptop": (0, 718322462)}.items():
        (tmp_path / name).touch()
        os.chown(tmp_path / name, *owner)
    assert files.walk(f"{tmp_path}/", [], math.inf)["high_owners"] == {f"{tmp_path}/from-a-laptop": 718322462}


def test_only_libraries_that_are_tied_to_a_cuda_are_followed(tmp_path, library):
    library("nvidia/cublas/lib/libcublas.so.11")
    library("app/old.so", needed=["libcublas.so.11", "libcuda.so.1", "libavcodec.so.58"])
    library("app/new.so", needed=["libcublas.so.12", "libcudnn.so.9"])
    library("app/any.so", needed=["libnccl.so.2"])
    library("app/extension.so", needed=["libc10.so", "libcudart.so.12"])
    library("app/late.so", sections={".nv_fatbin": b"", ".rodata": b"\0libcublas.so.12\0"})
    installed = [
        distribution(tmp_path, "nvidia-cublas-cu11", "nvidia/cublas/lib/libcublas.so.11"),
        distribution(tmp_path, "app", *(f"app/{name}.so" for name in ("old", "new", "any", "extension", "late"))),
    ]
    found = gpu_code.describe(installed, Loader(system=()), [])
    assert {os.path.basename(each["path"]): each["lacks"] for each in found} == {
        "old.so": [],
        "new.so": ["libcublas.so.12", "libcudnn.so.9"],
        "late.so": ["libcublas.so.12"],
    }


def test_an_undefined_symbol_is_traced_to_the_library_that_was_replaced(tmp_path):
    def compile_library(name, source, *options):
        command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", name, f"-Wl,-soname,{name}", "-L.", *options]
        subprocess.run(command, input=source.encode(), cwd=tmp_path, check=True)

    compile_library("libcomm.so", "void commStart() {}")
    compile_library("libother.so", "void commRecv(); void otherStart() { commRecv(); }")
    compile_library("user.so", "void commRecv(); void use() { commRecv(); }", "-Wl,--no-as-needed", "-lother", "-lcomm")
    installed = [distribution(tmp_path, "comm", "libcomm.so"), distribution(tmp_path, "other", "libother.so")]

    def owner(symbol):
        return gpu_code.symbol_owner(
            f"ImportError: {tmp_path}/user.so: undefined symbol: {symbol}", Loader(), installed
        )

    assert (owner("commRecv")["name"], owner("commRecv")["was_replaced"]) == ("libcomm.so", False)
    with (tmp_path / "libcomm.so").open("ab") as file:
        file.write(b"\0")
    assert (owner("commRecv")["package"], owner("commRecv")["was_replaced"]) == ("comm", True)
    assert owner("iJIT_NotifyEvent") is None


def test_a_module_is_imported_alone_only_as_far_as_its_own_import_of_torch(tmp_path, monkeypatch):
    site = tmp_path / "site-packages"
    site.mkdir()
    sources = {
        "torch": "raise RuntimeError('imported again')",
        "starts_with_torch": "import torch",
        "fails_first": "import helper; import torch",
        "helper": "import lost",
    }
    for name, source in sources.items():
        (site / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(site)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    *_, last = imports.try_each_alone({"starts_with_torch": "a", "fails_first": "b"}, seconds=30)
    found = {each["module"]: each for each in last["imports"]}
    assert found["starts_with_torch"]["error"] is None
    assert found["fails_first"]["error"] == "ModuleNotFoundError: No module named 'lost'"
    assert found["fails_first"]["traceback"][-1] == str(site / "helper.py")


def test_the_loader_and_the_shells_are_heard_and_a_banner_is_not(tmp_path, monkeypatch):
    (tmp_path / ".bashrc").write_text("echo 'Welcome. Error: none'\nsource /build/activate\nexport KEY= 0made-up\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("LD_PRELOAD", "libgone.so")
    monkeypatch.setenv("LC_ALL", "xx_XX.UTF-8")
    heard = "\n".join(sessions.complaints())
    assert "libgone.so" in heard and "setlocale" in heard and "/build/activate" in heard
    assert "Welcome" not in heard and "job control" not in heard and "made-up" not in heard
