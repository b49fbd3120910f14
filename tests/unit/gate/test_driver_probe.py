"""The program that asks the driver directly, in a made-up container."""

import ctypes
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest

from torchkiln.gate.host_faults import Evidence, SeenCard
from torchkiln.gate.inside import driver_probe
from torchkiln.gate.launcher import read_report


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
        driver_probe.main(str(tmp_path))
        return read_report(Evidence, capsys.readouterr().out, "GPU_EVIDENCE")

    return testify


def test_it_asks_the_hosts_driver_whatever_the_image_sets(testify):
    seen = testify(["/usr/lib/libcuda.so.530.30", "/usr/lib/libcuda.so.550.54"], ["dev/nvidia3", "dev/nvidiactl"])
    assert seen.driver.endswith("550.54") and seen.driver_cuda == (12, 4) and seen.error is None
    assert seen.cards == (SeenCard(name="Tesla T4", capability=(7, 5), free_mib=5120),)
    assert len(seen.device_files) == 1


def test_it_asks_only_about_the_chosen_cards_where_all_arrive(testify, monkeypatch):
    monkeypatch.setenv("TORCHKILN_CARDS", "GPU-1")
    assert testify(["/usr/lib/wsl/drivers/nv/libcuda.so.1.1"], ["dev/dxg"]).cards
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "GPU-1"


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
    ran = subprocess.run(
        [sys.executable, driver_probe.__file__, "-c", program], env=env, capture_output=True, text=True
    )
    assert ran.returncode == 7 and ran.stdout.endswith("\nhidden -1\n")
    assert read_report(Evidence, ran.stdout, "GPU_EVIDENCE").cards is None


class Container:
    """Has the host's driver in /usr/lib, and in the image a forward-compatibility driver that refuses the card."""

    def __init__(self, root):
        self.root = root
        self.mounted = [self.driver("usr/lib/libcuda.so.535.54", 0)]
        self.driver("usr/local/cuda-12.4/compat/libcuda.so.550.54", 804)
        (root / "usr/local/cuda").symlink_to("cuda-12.4")
        self.write("etc/hostname", mtime=2000)

    def driver(self, name, code):
        """A real library, so that the real loader takes it. Its last bytes are what its cuInit would return."""
        libm = re.search(r"/\S+/libm[.-]\S+", Path("/proc/self/maps").read_text())[0]
        path = self.write(name)
        path.write_bytes(Path(libm).read_bytes() + b"%03d" % code)
        path.with_name("libcuda.so.1").unlink(missing_ok=True)
        path.with_name("libcuda.so.1").symlink_to(path.name)
        return str(path)

    def write(self, name, text="", mtime=1000):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        os.utime(path, (mtime, mtime))
        return path

    def ask(self, first):
        """The real loader searches `first`, which stands for its cache, and is no part of the image's variables."""
        env = {"LD_LIBRARY_PATH": f"{self.root / first}:{self.root}/usr/lib"}
        with patch.object(subprocess, "run", partial(subprocess.run, env=env)):
            return Evidence(**driver_probe.ask_loader(self.mounted, str(self.root)))


@pytest.fixture
def container(tmp_path, monkeypatch):
    monkeypatch.setattr(driver_probe, "PRINT_INIT_CODE", "import sys; print(int(open(sys.argv[1], 'rb').read()[-3:]))")
    return Container(tmp_path)


COMPAT = "usr/local/cuda/compat"
HOOKS_FILE = "etc/ld.so.conf.d/00-compat-0b5e7a1c-52f3-4d0e-9c57-7e1f4a3d2b68.conf"


def test_the_toolkits_hook_puts_the_compat_driver_first(container):
    container.write(HOOKS_FILE, f"/{COMPAT}\n", mtime=2001)
    container.write("etc/ld.so.cache", mtime=2001)
    assert container.ask(COMPAT).compat_error == 804
    container.driver(f"{COMPAT}/libcuda.so.550.54", 0)  # as on a data centre's card
    assert container.ask(COMPAT).compat_error is None


def test_an_older_toolkit_mounts_the_compat_driver(container):
    assert container.ask("usr/lib").compat_error is None
    container.mounted.append(container.driver("usr/lib/libcuda.so.550.54", 804))
    assert container.ask("usr/lib").compat_error == 804


@pytest.mark.parametrize("by", ["LD_LIBRARY_PATH", "its own cache", "etc/ld.so.conf.d/cuda.conf", HOOKS_FILE])
def test_a_compat_driver_that_the_image_puts_first_is_not_the_hosts(container, monkeypatch, by):
    container.write("etc/ld.so.cache", mtime=1000 if by == "its own cache" else 2001)
    if by == "LD_LIBRARY_PATH":
        monkeypatch.setenv(by, f"{container.root}/{COMPAT}/")
    elif by.endswith(".conf"):  # `docker commit` keeps the hook's file
        container.write(by, "/usr/local/cuda-12.4/compat/ # for old drivers\n")
    assert container.ask(COMPAT) == Evidence()


def test_it_sees_whether_the_host_links_libcuda_so(container):
    assert container.ask("usr/lib").lacks_link
    Path(container.mounted[0]).with_name("libcuda.so").symlink_to("libcuda.so.1")
    assert not container.ask("usr/lib").lacks_link


def test_the_loaders_answer_is_part_of_the_evidence(testify, container, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{container.root}/usr/lib")
    seen = testify(["/usr/lib/libcuda.so.535.54"])
    assert seen.cards and seen.lacks_link


@pytest.mark.parametrize(("version", "is_hosts"), [("550.54", True), ("535.54", False)])
def test_on_bare_metal_the_kernels_own_driver_passes_on_its_error(testify, container, monkeypatch, version, is_hosts):
    path = container.driver(f"usr/lib/libcuda.so.{version}", 0)
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{container.root}/usr/lib")
    seen = testify([], ["dev/nvidia0"], failing="cuInit")
    assert (seen.driver, seen.error) == (path if is_hosts else None, "CUDA_ERROR_DEVICE_UNAVAILABLE")
