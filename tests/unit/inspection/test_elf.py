import os
import struct
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from torchkiln.gate.probe import elf, packages


def fatbin(*entries):
    body = b"".join(struct.pack("<H2xIQ12xI8xQ16x", kind, 64, 8, *rest) + b"kernels!" for kind, *rest in entries)
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body


def test_reads_a_real_program():
    python = elf.read(os.path.realpath(sys.executable))
    assert python.damage is None
    assert "libc.so.6" in python.needed
    assert ".text" in [name for name, _, _ in python.sections]


def test_reads_the_dynamic_section(library, tmp_path):
    found = elf.read(library("a.so", soname="a.so.1", needed=["b", "c"], rpath="$ORIGIN/x:/y", runpath="${ORIGIN}"))
    assert (found.soname, found.needed) == ("a.so.1", ("b", "c"))
    assert (found.rpath, found.runpath) == ((f"{tmp_path}/x", "/y"), (str(tmp_path),))


@pytest.mark.parametrize(("flags", "asks"), [(6, False), (7, True)])
def test_sees_a_request_for_an_executable_stack(library, flags, asks):
    assert elf.read(library("a.so", stack=flags)).executable_stack is asks


@pytest.mark.parametrize(
    ("keep", "damage"), [(0, "empty"), (3, "not a shared library"), (40, "cut short or corrupt"), (600, "cut short")]
)
def test_a_truncated_library_is_damaged(library, keep, damage):
    path = library("a.so", sections={".text": bytes(1000)})
    os.truncate(path, keep)
    assert elf.read(path).damage == damage


def test_a_library_without_its_section_headers_is_whole(library):
    path = library("a.so", soname="a.so")
    os.truncate(path, os.path.getsize(path) - 64)
    assert (elf.read(path).damage, elf.read(path).soname) == (None, "a.so")


def test_reads_the_archs_of_every_fatbin(library):
    section = fatbin((2, 86, 0), (1, 120, 0)) + bytes(24) + fatbin((2, 90, 1 << 20), (2, 100, 1 << 21), (8, 70, 0))
    found = elf.read(library("a.so", sections={".nv_fatbin": section, ".rodata": fatbin((2, 50, 0))}))
    assert elf.gpu_archs(found) == ["compute_120", "sm_100f", "sm_86", "sm_90a"]


@settings(derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.dictionaries(st.integers(0, 550), st.integers(0, 255), max_size=8))
def test_a_corrupt_library_never_stops_the_probe(library, changes):
    path = Path(library("a.so", needed=["b"], sections={".nv_fatbin": fatbin((2, 86, 0), (1, 86, 0))}))
    data = bytearray(path.read_bytes())
    for at, value in changes.items():
        data[at] = value
    path.write_bytes(data)
    assert len(packages.describe_extension(str(path), "a")["archs"]) <= 2


@pytest.mark.parametrize(
    ("text", "says"),
    [(b"Not compiled with GPU support", True), (b"built without CUDA", True), (b"not compiled with MKL", False)],
)
def test_sees_that_an_extension_left_its_gpu_path_out(library, text, says):
    path = library("a.so", sections={".rodata": text + b"\0"})
    assert packages.describe_extension(path, "a")["says_cpu_only"] is says


def test_finds_the_extensions_that_python_would_import(library, tmp_path, monkeypatch):
    ours = library("first/ops/_C.so", needed=["libc10.so"])
    (tmp_path / "first/ops/__init__.py").touch()
    alone = library("second/flash.abi3.so", needed=["libtorch_cuda.so"])
    nested = library("second/horovod/torch/mpi.so", needed=["libc10.so"])
    library("second/ops/_C.so", needed=["libc10.so"])
    library("first/ops/_C.cpython-27-x86_64-linux-gnu.so", needed=["libc10.so"])
    library("first/numpy/core.so", needed=["libc.so.6"])
    library("first/torch/_C.so", needed=["libtorch_python.so"])
    monkeypatch.setattr(sys, "path", [str(tmp_path / "first"), str(tmp_path / "second")])
    assert packages.extension_files({}) == {ours: "ops", alone: "flash", nested: "horovod"}
