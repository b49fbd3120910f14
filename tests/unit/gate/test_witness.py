"""The program that asks the driver directly, in a made-up container."""

import ctypes
import os
import subprocess
import sys

import pytest

from torchkiln.gate.host_faults import Evidence, SeenCard
from torchkiln.gate.inside import witness
from torchkiln.gate.rig import told


class Driver:
    """A libcuda with one T4, which fails as the real one does while CUDA_VISIBLE_DEVICES hides it."""

    def __init__(self, failing):
        self.failing = failing

    def __getattr__(self, name):
        def function(*arguments):
            if name == self.failing or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
                return 46
            if name == "cuGetErrorName":
                arguments[1]._obj.value = b"CUDA_ERROR_DEVICE_UNAVAILABLE"
            elif name == "cuDeviceGetName":
                arguments[0].value = b"Tesla T4"
            elif name == "cuDeviceGetAttribute":
                arguments[0]._obj.value = {75: 7, 76: 5}[arguments[1]]
            elif value := {"cuDriverGetVersion": 12040, "cuDeviceGetCount": 1, "cuMemGetInfo_v2": 5 << 30}.get(name):
                arguments[0]._obj.value = value
            return 0

        return function


@pytest.fixture
def testify(tmp_path, monkeypatch, capsys):
    def testify(mounts, files=(), failing=None):
        lines = [f"1 0 8:1 / {point} ro - ext4 /dev/sda1 rw" for point in ["/", *mounts]]
        written = {"proc/self/mountinfo": "\n".join(lines), "proc/driver/nvidia/version": "NVRM version: 550.54 Thu"}
        for name, text in (written | dict.fromkeys(files, "")).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(ctypes, "CDLL", lambda _: Driver(failing))
        witness.main(str(tmp_path))
        return Evidence.model_validate_json(told(capsys.readouterr().out, "GPU_EVIDENCE"))

    return testify


def test_it_asks_the_hosts_driver_whatever_the_image_sets(testify):
    seen = testify(["/usr/lib/libcuda.so.530.30", "/usr/lib/libcuda.so.550.54"], ["dev/nvidia3", "dev/nvidiactl"])
    assert seen.driver.endswith("550.54") and seen.driver_cuda == (12, 4) and seen.error is None
    assert seen.cards == (SeenCard(name="Tesla T4", capability=(7, 5), free_mib=5120),)
    assert len(seen.device_files) == 1


def test_it_finds_the_folder_that_gke_mounts(testify):
    assert "nvidia/lib64" in testify(["/usr/local/nvidia"], ["usr/local/nvidia/lib64/libcuda.so.1"]).driver


def test_a_stub_in_the_image_is_not_a_driver_that_arrived(testify):
    assert testify([], ["lib/libcuda.so.1"], failing="cuInit").driver is None


def test_it_passes_on_the_drivers_own_error(testify):
    seen = testify(["/usr/lib/libcuda.so.550.54"], failing="cuDevicePrimaryCtxRetain")
    assert seen.driver and seen.error == "CUDA_ERROR_DEVICE_UNAVAILABLE"


def test_it_speaks_first_and_then_becomes_the_program_with_the_images_variables(tmp_path):
    (tmp_path / "ctypes.py").write_text("raise ImportError")  # keeps it off this machine's driver
    program = "import os; print('hidden', os.environ['CUDA_VISIBLE_DEVICES']); raise SystemExit(7)"
    env = {"CUDA_VISIBLE_DEVICES": "-1", "PYTHONPATH": str(tmp_path)}
    ran = subprocess.run([sys.executable, witness.__file__, "-c", program], env=env, capture_output=True, text=True)
    assert ran.returncode == 7 and ran.stdout.endswith("\nhidden -1\n")
    assert Evidence.model_validate_json(told(ran.stdout, "GPU_EVIDENCE")).cards is None
