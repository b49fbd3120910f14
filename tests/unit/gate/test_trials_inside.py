"""The parts of the trials that need no torch. The computations run in the integration tests and the full suite."""

import functools
import importlib.util
import json
import os
import sys
import tempfile
from pathlib import Path
from unittest.mock import MagicMock, patch

import pytest

from support.project import Project
from torchkiln.gate.inside import package_trials

TRITON_2_0_CANNOT_LINK = (
    "Command '['/usr/bin/gcc', '/tmp/tmpexj09tk2/main.c', '-O3', '-shared', '-fPIC', '-lcuda', '-o', "
    "'/tmp/tmpexj09tk2/f.cpython-311-x86_64-linux-gnu.so'{}]' returned non-zero exit status 1."
)


@pytest.fixture
def trials(tmp_path, monkeypatch):
    """Load inside/trials.py with a stand-in for torch, and undo its changes to the environment afterwards."""
    spec = importlib.util.spec_from_file_location("trials", Path(package_trials.__file__).with_name("trials.py"))
    module = importlib.util.module_from_spec(spec)
    with patch.dict(
        sys.modules, dict.fromkeys(["torch", "torch.distributed", "torch.nn", "torch.nn.functional"], MagicMock())
    ):
        spec.loader.exec_module(module)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with patch.dict(os.environ):
        os.environ.pop("LIBRARY_PATH", None)
        yield module


@pytest.fixture
def driver_folder(trials, tmp_path):
    for name in ("libcuda.so.1", "libcuda.so"):
        Project(tmp_path).write(f"driver/{name}", "")
    os.environ["LD_LIBRARY_PATH"] = str(tmp_path / "driver")
    return tmp_path / "driver"


def raising(message):
    def trial(device):
        raise RuntimeError(message)

    return trial


def test_a_trial_links_with_the_same_folders_as_the_users_own_call(trials, driver_folder, monkeypatch, capsys):
    monkeypatch.setattr(trials, "all_trials", lambda _: {"look": lambda device: os.environ.get("LIBRARY_PATH")})
    monkeypatch.setattr(sys, "argv", ["trials.py", "--device=cpu"])
    trials.main()
    report = json.loads(capsys.readouterr().out.rpartition("GATE_TRIALS")[2])
    assert report["done"] == [{"name": "look", "result": "passed", "detail": ""}]


def test_an_old_triton_is_excused_only_where_it_overlooked_the_driver(trials, driver_folder):
    def result(message):
        return trials.attempt(raising(message), "cuda")[0]

    assert result("AssertionError: libcuda.so cannot found!") == "skipped"
    assert result(TRITON_2_0_CANNOT_LINK.format("")) == "skipped"
    assert result(TRITON_2_0_CANNOT_LINK.format(f", '-L{driver_folder}'")) == "failed"
    os.environ["LIBRARY_PATH"] = str(driver_folder)
    assert result(TRITON_2_0_CANNOT_LINK.format("")) == "failed"
    del os.environ["LIBRARY_PATH"], os.environ["LD_LIBRARY_PATH"]
    assert result(TRITON_2_0_CANNOT_LINK.format("")) == "failed"


@pytest.mark.parametrize(("left", "result"), [("new/cuda_utils.so", "skipped"), ("new/bmm.cubin", "passed")])
def test_the_triton_operator_passes_only_if_it_compiled_a_kernel(trials, tmp_path, monkeypatch, left, result):
    os.environ["TRITON_CACHE_DIR"] = str(tmp_path)
    Project(tmp_path).write("earlier/import.cubin", "")
    monkeypatch.setattr(trials, "is_installed", lambda _: True)
    monkeypatch.setattr(trials, "compare", lambda *_: Project(tmp_path).write(left, ""))
    assert trials.attempt(trials.triton_operator, "cuda")[0] == result


def test_nvrtcs_error_survives_the_source_that_torch_prints_before_it(trials):
    error = "nvrtc: error: invalid value for --gpu-architecture (-arch)"
    assert trials.attempt(raising("#define POS_INFINITY\n" * 200 + error), "cuda")[1].endswith(error)


def test_processes_run_before_torch_takes_the_card_and_no_trial_is_named_for_curand(trials, monkeypatch):
    monkeypatch.setattr(trials, "is_installed", lambda package: package == "jax")
    names = list(trials.all_trials(MagicMock(modules=["vllm"])))
    assert names[:3] == ["import vllm", "jax", "cuBLAS half"] and "cuRAND" not in names


CUDA_PROVIDER = {"onnxruntime/capi/libonnxruntime_providers_cuda.so": ""}
CPU_ONNXRUNTIME = {"onnxruntime/__init__.py": "get_available_providers = lambda: ['CPUExecutionProvider']"}
CUDA_PLUGIN = {"jax_plugins/xla_cuda12/__init__.py": ""}
JAX_ON_THE_CPU = {
    "jax.py": """
import os, sys
assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
print("RuntimeError: Unable to load cuSPARSE. Is it installed?", file=sys.stderr)
default_backend = lambda: "cpu"
"""
}


@pytest.mark.parametrize(
    ("package", "files", "env", "result", "words"),
    [
        ("onnxruntime", CPU_ONNXRUNTIME, {}, "skipped", "a build without CUDA"),
        ("onnxruntime", CPU_ONNXRUNTIME | CUDA_PROVIDER, {}, "failed", "has overwritten onnxruntime-gpu"),
        ("jax", JAX_ON_THE_CPU, {}, "skipped", "no CUDA plugin"),
        ("jax", JAX_ON_THE_CPU | CUDA_PLUGIN, {"JAX_PLATFORMS": "cpu"}, "skipped", "JAX_PLATFORMS"),
        ("jax", JAX_ON_THE_CPU | CUDA_PLUGIN, {}, "failed", "fell back to the CPU (Unable to load cuSPARSE"),
        ("cupy", {"cupy.py": "import os; os.kill(os.getpid(), 15)"}, {}, "failed", "exit code -15"),
    ],
)
def test_a_package_fails_on_the_cpu_unless_it_is_meant_for_it(trials, tmp_path, package, files, env, result, words):
    for name, text in {"numpy.py": "", "torch.py": "", **files}.items():
        Project(tmp_path).write(name, text)
    os.environ.update(env, PYTHONPATH=str(tmp_path))
    found, detail = trials.attempt(functools.partial(trials.gpu_package, package), "cuda")
    assert found == result and words in detail


def test_a_package_that_needs_torch_first_passes_with_a_caveat(trials, monkeypatch):
    run = trials.run_python
    program = "import sys; '--after-torch' in sys.argv or sys.exit('libnvrtc.so.12: cannot open shared object file')"
    monkeypatch.setattr(trials, "run_python", lambda script, *arguments: run("-c", program, *arguments))
    result, detail = trials.attempt(functools.partial(trials.gpu_package, "cupy"), "cuda")
    assert result == "passed" and "only after `import torch`" in detail and "libnvrtc.so.12" in detail
