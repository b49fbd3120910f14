"""The gate in place, on Pythons that have no torch, and on a machine whose nvidia-smi is a script."""

import os
import subprocess
import sys
import zipfile

import pytest

from support.gate_doubles import Recorder
from support.in_process import run_here
from support.project import Project
from support.sandbox import ROOT
from torchkiln import task_collection
from torchkiln.errors import MachineError
from torchkiln.gate.inspection import inspect
from torchkiln.gate.probe import driver, elf
from torchkiln.gate.probe.loader import of_image
from torchkiln.matrix.check_names import CHECK_NAMES, UNWAIVABLE
from torchkiln.row import Claims
from torchkiln.runners import local_cards
from torchkiln.runners.base import FILES_DIR, Gpus, Job, Outcome
from torchkiln.runners.in_place import InPlaceRunner

ROW = Claims(cuda="11.7", torch="2.0.0")
CARD = "{0}, GPU-{0}ab, NVIDIA A100, 550.54.15, {1}, 0, Default, {2}, 8.0"
TWO_CARDS = f"{CARD.format(0, 39000, 'Disabled')}\n{CARD.format(1, 20000, 'Disabled')}"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("bundle"))
    return project.root / project.run("bundle", "--json").expect(0).json["path"]


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """An environment with only the standard library."""
    folder = tmp_path_factory.mktemp("bare") / "an env"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    return folder


@pytest.fixture
def subject():
    return InPlaceRunner.open_image(sys.executable, Recorder())


@pytest.fixture
def smi(tmp_path, monkeypatch):
    def answer(text, visible=None):
        Project(tmp_path).write("nvidia-smi", f"#!/bin/sh\ncat <<END\n{text}\nEND\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        monkeypatch.setattr(local_cards, "host_has_nvidia_card", lambda: True)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    return answer


def test_the_zipapp_needs_nothing_installed_writes_nothing_and_says_what_the_command_says(bundle, bare, tmp_path):
    project, before = Project(tmp_path, {"TMPDIR": str(tmp_path)}), set(bare.rglob("*"))
    carried = project.call(bare / "bin/python", bundle, "--json", "--target-gpu", "H100", PYTHONPATH="").expect(1)
    assert [(each["check"], "--interpreter" in each["fix"]) for each in carried.json["findings"]] == [
        ("torch-import", True)
    ]
    assert carried.json == project.run("check", "--interpreter", str(bare / "bin/python"), "--json").expect(1).json
    assert set(bare.rglob("*")) == before and not list(tmp_path.iterdir())
    assert not os.listdir(os.environ["TORCHKILN_STATE"])
    assert "--nope" in project.call(bare / "bin/python", bundle, "--nope", "--json").expect(2).json["error"]["message"]


TORCH_BESIDE_A_PASCAL_CARD = """
import os, types
def cudnn_version():
    if os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        raise RuntimeError("cuDNN version 91900 is not compatible with devices with SM < 7.5.")
    return 91900
__version__, _C, version = "2.11.0", None, types.SimpleNamespace(cuda="13.0")
backends = types.SimpleNamespace(cudnn=types.SimpleNamespace(version=cudnn_version))
"""
CPU_TORCH = """
import types
__version__, _C, version = "2.13.0+cpu", None, types.SimpleNamespace(cuda=None)
cuda = types.SimpleNamespace(is_available=lambda: False)
"""


def test_an_old_card_in_the_machine_is_not_held_against_cudnn(bare, tmp_path, monkeypatch):
    Project(tmp_path).write("torch/__init__.py", TORCH_BESIDE_A_PASCAL_CARD)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    subject = InPlaceRunner.open_image(str(bare), Recorder())
    found = inspect(subject.runner, subject.image, Claims(), 60)
    assert found.contents.cudnn == "9.19"
    assert "cuda-library-shadowed" not in [each.check for each in found.findings]


def test_gpu_trial_reaches_the_gate_from_a_checkout_with_nothing_installed(bare, tmp_path):
    Project(tmp_path).write("torch/__init__.py", CPU_TORCH)
    env = {"PYTHONPATH": str(tmp_path), "PIP_NO_INDEX": "1"}
    ran = Project(tmp_path).call(bare / "bin/python", ROOT / "scripts/gpu-trial", **env).expect(1)
    assert "torch 2.13.0, CPU build" in ran.err and "Traceback" not in ran.err


@pytest.mark.parametrize("has_cache", [False, True])
def test_bytecode_is_written_only_to_a_cache_that_the_user_names(subject, tmp_path, monkeypatch, has_cache):
    Project(tmp_path).write("packages/small.py", "")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "packages"))
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path / "cache") if has_cache else "")
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    assert subject.runner.run(Job(subject.image, ("python", "-c", "import small"), 60)).exit_code == 0
    assert [path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("small.*.pyc")] == ["cache"] * has_cache


def test_the_zipapp_takes_checks_flags_and_holds_no_compiled_code(bundle, tmp_path):
    flags = {f"--{name.replace('_', '-')}" for name in task_collection()["check"].help} - {"--image", "--runner"}
    assert flags <= set(Project(tmp_path).call(sys.executable, bundle, "--help").expect(0).out.split())
    names = zipfile.ZipFile(bundle).namelist()
    assert not [name for name in names if name.endswith((".so", ".pyc"))]
    assert {name.partition("-")[0] for name in names if "LICENSE" in name} == {"packaging", "rich", "tomli"}


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--here --image x", "check no image"),
        ("--interpreter /no/python", "There is no program"),
        ("--image x --runner slurm", "Use docker or apptainer"),
        ("--image x --runner aptainer", 'Did you mean "apptainer"'),
    ],
)
def test_usage_errors(tmp_path, flags, said):
    assert said in run_here(Project(tmp_path), "check", *flags.split()).expect(2).err


def test_only_checks_that_can_be_waived_go_unjudged():
    assert set(InPlaceRunner.cannot_judge) <= CHECK_NAMES - UNWAIVABLE


def test_a_job_gets_its_files_and_its_cards_and_is_ended_in_time(subject):
    def run(*command, timeout=60, **options):
        return subject.runner.run(Job(subject.image, command, timeout, **options))

    script = {"a.py": b"import os; print(os.environ['CUDA_VISIBLE_DEVICES']); exit(5)"}
    assert run("python", f"{FILES_DIR}/a.py", files=script, gpus=Gpus(1, ("GPU-1",))) == Outcome(5, "GPU-1\n")
    assert run("sh", "-c", "kill -9 $$").exit_code == 137
    assert run("absent").exit_code == 127
    assert run("sh", "-c", "sleep 600 & wait", timeout=0.2).exit_code is None


@pytest.mark.parametrize(
    ("visible", "wanted", "taken"),
    [(None, (), "0"), ("1", (), "1"), ("GPU-1a", ("all",), "1"), ("1, 0", ("all",), "01"), ("1,7,0", ("all",), "1")],
)
def test_only_the_cards_that_the_platform_gave_are_taken(subject, smi, visible, wanted, taken):
    smi(TWO_CARDS, visible)
    assert subject.runner.find_gpus(ROW, wanted) == Gpus(len(taken), tuple(f"GPU-{each}ab" for each in taken))


# A libcuda that sees one card, whose UUID is sixteen bytes of 0x11.
LIBCUDA = """
int cuInit(unsigned flags) { return INIT_CODE; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetUuid(char *uuid, int device) { __builtin_memset(uuid, 0x11, 16); return 0; }
"""
FASTEST = "GPU-11111111-1111-1111-1111-111111111111"


@pytest.mark.parametrize(("init_code", "taken"), [(0, FASTEST), (802, "GPU-0ab")])
def test_cuda_says_which_of_two_different_cards_a_number_means(subject, smi, tmp_path, monkeypatch, init_code, taken):
    build = ["cc", "-shared", "-fPIC", f"-DINIT_CODE={init_code}", "-o", tmp_path / "libcuda.so.1", "-xc", "-"]
    subprocess.run(build, input=LIBCUDA, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    smi(TWO_CARDS.replace("NVIDIA A100", "NVIDIA A30", 1).replace("GPU-1ab", FASTEST), "0")
    assert subject.runner.find_gpus(ROW, ()) == Gpus(1, (taken,))


@pytest.mark.parametrize(
    ("answer", "visible", "said"),
    [
        *((TWO_CARDS, visible, "hides every card") for visible in ("", "-1", "2", "NoDevFiles")),
        ("Failed to initialize NVML: Driver/library version mismatch", None, "version mismatch"),
    ],
)
def test_a_card_that_cannot_be_used_is_explained_and_the_cpu_does_not_stand_in(subject, smi, answer, visible, said):
    smi(answer, visible)
    found = subject.runner.find_gpus(ROW, ())
    assert said in found.reason and found.has_unusable_card


def test_a_card_that_the_table_rules_out_is_tried_all_the_same(subject, smi):
    smi(CARD.format(0, 39000, "Disabled"))
    assert subject.runner.find_gpus(Claims(cuda="13.0"), ()) == Gpus(1, ("GPU-0ab",))


def test_a_full_card_is_the_machines_fault_and_a_slice_is_left_to_cuda(subject, smi):
    smi(CARD.format(0, 200, "Disabled"))
    with pytest.raises(MachineError, match="200 MiB free"):
        subject.runner.find_gpus(ROW, ())
    for visible in (None, "MIG-1234"):
        smi(CARD.format(0, "[N/A]", "Enabled"), visible)
        assert subject.runner.find_gpus(ROW, ()) == Gpus()


@pytest.mark.parametrize(("order", "hides"), [(("stubs", "host"), True), (("host", "stubs"), False)])
def test_a_stub_counts_only_before_the_hosts_driver(tmp_path, order, hides):
    for name in order:
        Project(tmp_path).write(f"{name}/libcuda.so.1", "")
    loader = of_image({"LD_LIBRARY_PATH": ":".join(str(tmp_path / name) for name in order)})
    found = driver.files(loader, elf.read(os.path.realpath(sys.executable)), (), [], in_place=True)
    assert any(each["kind"] == "stub" and each["before_host"] for each in found) == hides
