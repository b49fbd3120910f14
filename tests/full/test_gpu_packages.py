"""The real NVRTC, Triton, onnxruntime and JAX from PyPI, as far as they go without a GPU. No engine is needed."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from support.gate_doubles import Recorder
from torchkiln.gate.checks.facts import Library
from torchkiln.gate.inside import package_trials
from torchkiln.gate.inspection import Contents, Inspection
from torchkiln.gate.launcher import Launcher
from torchkiln.gate.target_compile import compile_for_targets
from torchkiln.row import Claims
from torchkiln.runners.in_place import InPlaceRunner


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Return a function that installs packages in a folder on PYTHONPATH, which is removed afterwards."""
    folder = tmp_path / "packages"

    def install(*requirements):
        options = ("--quiet", "--system-certs", "--no-cache", f"--python={sys.executable}", f"--target={folder}")
        subprocess.run([find_uv_bin(), "pip", "install", *options, *requirements], check=True)
        monkeypatch.setenv("PYTHONPATH", str(folder))
        return folder

    yield install
    shutil.rmtree(folder, ignore_errors=True)


def compile_for(*gpus, libraries=(), **claims):
    subject = InPlaceRunner.open_image(sys.executable, Recorder())
    inspection = Inspection(Contents(), (), torch_archs=("compute_50",), libraries=libraries)
    launcher = Launcher(subject.runner, subject.image, 300)
    return compile_for_targets(launcher, Claims(target_gpus=gpus, **claims), inspection)


def test_nvrtc_11_7_serves_an_l4_only_under_a_torch_that_falls_back_to_ptx(install):
    folder = install("nvidia-cuda-nvrtc-cu11==11.7.99")
    libraries = tuple(Library(path.name, path=str(path)) for path in folder.rglob("libnvrtc*.so*"))
    results = compile_for("T4", "L4", libraries=libraries, cuda="11.7", torch="2.0.0")
    assert (results.findings, results.summary) == ((), "NVRTC for T4 and L4")
    [finding] = compile_for("T4", "L4", libraries=libraries, cuda="11.7", torch="1.12.1").findings
    assert "for L4" in finding.seen and "invalid value for --gpu-architecture" in finding.seen


@pytest.mark.parametrize(
    ("version", "too_new", "fix"),
    [
        ("2.2.0", "B200", "TRITON_PTXAS_PATH"),
        ("2.3.1", "B200", "TRITON_PTXAS_PATH"),
        ("3.2.0", "RTX 5090", "This Triton is older"),
        ("3.4.0", "GB10", "TRITON_PTXAS_PATH"),
    ],
)
def test_triton_compiles_for_the_gpus_of_its_time(install, version, too_new, fix):
    folder = install(f"triton=={version}", "numpy", "setuptools")
    (folder / "torch.py").write_text("class version: hip = None")  # all that Triton 2.2 asks of torch
    results = compile_for(too_new, "T4", "H100", cuda="12.8")
    [finding] = results.findings
    assert results.summary == "Triton for T4 and H100"
    assert f"for {too_new}," in finding.seen and fix in finding.fix


def test_the_newest_triton_compiles_for_every_gpu_until_it_loses_its_assembler(install):
    folder = install("triton==3.9.0")
    results = compile_for("T4", "L4", "B300", "GB10", cuda="13.2")
    assert (results.findings, results.summary) == ((), "Triton for T4, L4, B300 and GB10")
    for path in folder.rglob("bin/ptxas*"):
        path.unlink()
    [finding] = compile_for("T4", cuda="13.2").findings
    assert "ptxas" in finding.seen


def run_trial(package):
    return subprocess.run([sys.executable, package_trials.__file__, package], capture_output=True, text=True)


def run_on_the_cpu(call):
    program = f"import package_trials; package_trials.{call}"
    subprocess.run([sys.executable, "-B", "-c", program], cwd=Path(package_trials.__file__).parent, check=True)


def test_onnxruntime_reads_the_model_and_only_its_gpu_build_must_reach_the_gpu(install):
    install("onnxruntime")
    run_on_the_cpu("try_onnxruntime('CPUExecutionProvider')")
    assert run_trial("onnxruntime").returncode == package_trials.SKIPPED
    install("onnxruntime-gpu")
    assert "it fell back to the CPU" in run_trial("onnxruntime").stderr
    install("--reinstall-package=onnxruntime", "onnxruntime")
    assert "has overwritten onnxruntime-gpu" in run_trial("onnxruntime").stderr


def test_jax_must_reach_the_gpu_only_with_a_cuda_plugin(install):
    install("jax")
    run_on_the_cpu("try_jax('cpu')")
    assert run_trial("jax").returncode == package_trials.SKIPPED
    install("jax[cuda12-local]")
    assert "it fell back to the CPU" in run_trial("jax").stderr
