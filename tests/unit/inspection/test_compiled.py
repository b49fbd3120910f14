"""What the gate makes of a package that torchkiln has compiled: from its files, through the probe, to findings."""

import json
import struct
import sys

import pytest

from torchkiln.gate.checks import extensions, hardware
from torchkiln.gate.checks.distributions import source_versions
from torchkiln.gate.checks.facts import Case, Facts, Torch
from torchkiln.gate.launcher import from_json
from torchkiln.gate.probe import distributions, packages
from torchkiln.oci.image import ImageConfig
from torchkiln.row import Claims

CHECKS = (
    *(extensions.others, extensions.compiled_for_another_torch),
    *(extensions.without_cuda, extensions.compiled_without_kernels, hardware.extension_gpus),
    *(hardware.compiled_library_gpus, source_versions),
)
LINKED = {"needed": ["libc10.so"]}
CPU_ONLY = {**LINKED, "sections": {".rodata": b"Not compiled with CUDA support\0"}}


def kernels(arch):
    entry = struct.pack("<H2xIQ12xI8xQ", 2, 48, 0, arch, 0)
    return {"sections": {".nv_fatbin": struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entry)) + entry}}


@pytest.mark.parametrize(
    ("libraries", "stamp", "load_error", "expected"),
    [
        ({"ops_cuda.so": LINKED | kernels(80), "ops/cpu.so": CPU_ONLY}, {}, None, []),
        ({"ops/libkernels.so": kernels(80), "ops/_C.so": LINKED}, {}, None, []),
        ({"ops/_C.so": LINKED}, {}, None, ["extension-without-cuda"]),
        ({}, {}, None, ["extension-without-cuda"]),
        ({"ops/_C.so": LINKED}, {"kernels": False}, None, []),
        ({"ops/_C.so": CPU_ONLY}, {"kernels": False}, None, ["extension-without-cuda"]),
        ({"ops/_C.so": CPU_ONLY}, {"claims": (("ops", False),)}, None, []),
        ({}, {"kernels": False, "claims": (("ops", True),)}, None, ["extension-without-cuda"]),
        ({"ops/a.so": kernels(80), "ops/b.so": kernels(90)}, {}, None, ["extension-for-other-gpus"]),
        ({"ops/a.so": kernels(80), "ops/b_sm90.so": kernels(90)}, {}, None, []),
        ({"ops/a.so": kernels(80)}, {"needed": "ops>=2"}, None, ["source-version"]),
        ({"ops/a.so": kernels(80)}, {"needed": "ops>=2; extra == 'a'"}, None, []),
        ({"ops/libkernels.so": kernels(90)}, {}, None, ["extension-for-other-gpus"]),
        ({"ops/_C.so": LINKED | kernels(80)}, {"torch": "2.8.1"}, None, ["extension-broken"]),
        ({"ops/_C.so": LINKED | kernels(80)}, {"cuda": "12.6"}, None, ["extension-broken"]),
        ({"ops/io.so": LINKED | kernels(80)}, {}, "libaio.so.1: cannot open", ["extension-broken"]),
        ({"ops/io.so": LINKED | kernels(80)}, {}, "libcuda.so.1: cannot open", []),
    ],
)
def test_findings(tmp_path, monkeypatch, library, libraries, stamp, load_error, expected):
    library("other/_C.so", **LINKED, **kernels(80))  # another package's kernels do not count
    errors = {library(path, **fields): load_error for path, fields in libraries.items()}
    (info := tmp_path / "ops-1.0.dist-info").mkdir()
    (info / "RECORD").write_text("".join(f"{path},,\n" for path in libraries))
    (info / "torchkiln.json").write_text(json.dumps({"torch": "2.8.0", "cuda": "12.8", "kernels": True, **stamp}))
    (user := tmp_path / "user-1.0.dist-info").mkdir()
    (user / "METADATA").write_text(f"Requires-Dist: {stamp.get('needed', 'ops>=1')}\n")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path)])
        installed = distributions.installed()
        found = packages.extension_files(installed)
    seen = {
        "extensions": [packages.describe_extension(*each) for each in found.items()],
        "compiled": packages.describe_compiled(installed, found),
    }
    case = Case(
        from_json(Facts, {"python": "3.12.1", "uid": 0, "packages": {"ops": "1.0"}, **seen}),
        Torch(version="2.8.0+cu128", cuda="12.8", archs=("sm_80", "sm_90"), imported=True, load_errors=errors),
        ImageConfig("id", "linux/amd64", ""),
        Claims(cuda="12.8", target_gpus=("A100",), kernels=stamp.get("claims", ())),
    )
    assert [finding.check for check in CHECKS for finding in check(case)] == expected
