"""What a cluster can do to a job, in the words that it then uses."""

import os

import pytest

from support.gate_doubles import Recorder
from support.project import Project
from torchkiln.errors import MachineError
from torchkiln.gate.host_faults import blame_from_output
from torchkiln.oci.image import ImageConfig
from torchkiln.row import Slurm
from torchkiln.runners.apptainer.folders import OTHER_HOSTS_SECONDS, job_folder, remove_dead_jobs
from torchkiln.runners.apptainer.program import Apptainer
from torchkiln.runners.apptainer.runner import ApptainerRunner
from torchkiln.runners.base import Gpus, Job, Outcome
from torchkiln.runners.slurm import with_gpus


@pytest.fixture
def program(tmp_path, monkeypatch):
    def answering(text):
        Project(tmp_path).write("singularity", f"#!/bin/sh\necho {text}\n")
        (tmp_path / "singularity").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        return Apptainer()

    return answering


def test_an_old_singularity_is_refused_and_a_new_one_gets_its_own_variables(program):
    with pytest.raises(MachineError, match="too old"):
        program("singularity version 3.8.7")
    assert program("singularity-ce version 4.1 --no-eval").variable("A") == "SINGULARITYENV_A"


@pytest.mark.parametrize(
    ("code", "output"),
    [
        (1, 'Error for command "exec": unknown flag: --nv\n\nOptions for exec command:\n\n\n\n'),
        (255, "FATAL:   container creation failed: fusermount: mountpoint /dev/fuse is not a directory\n"),
        (255, "FATAL:   container creation failed: mount error:\none\ntwo\nthree\n"),
        (1, "OSError: [Errno 107] Transport endpoint is not connected"),
        (None, "OSError: [Errno 116] Stale file handle"),
    ],
)
def test_apptainers_own_failures_are_the_machines(program, code, output):
    with pytest.raises(MachineError):
        program("--no-eval").outcome(Outcome(code, output))


@pytest.mark.parametrize(("gpus", "asked"), [(Gpus(), "all"), (Gpus(1, ("GPU-1",)), "all"), (None, "")])
def test_nvidia_container_cli_is_told_to_give_a_contained_job_its_cards(program, tmp_path, monkeypatch, gpus, asked):
    program("--no-eval _SUID_INSTALL=1 asked=$NVIDIA_VISIBLE_DEVICES")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")
    runner, image = ApptainerRunner(tmp_path / "own", None, Recorder()), ImageConfig("/a.sif", "linux/amd64")
    with runner.fetch(image):
        assert runner.run(Job(image, ("true",), 9, gpus=gpus)).output.endswith(f"asked={asked}\n")


def test_a_jobs_own_failure_stays_the_images(program):
    failed = Outcome(255, "FATAL: a test says so\nls: /x: not a directory")
    assert program("--no-eval").outcome(failed) == failed


@pytest.mark.parametrize(
    "output",
    [
        "ImportError: /lib/libc.so.6: version `GLIBC_2.34' not found (required by /.singularity.d/libs/libGLX.so.0)",
        "node:1:1 [0] graph/xml.cc:332 NCCL WARN Could not find real path of /sys/class/pci_bus/0000:00",
        "node:1:1 [0] misc/nvmlwrap.cc:98 NCCL WARN nvmlInit_v2() failed: Driver/library version mismatch",
        "The server socket has failed to listen on any local network address. (errno: 98 - Address already in use).",
        "ImportError: /dev/shm/torchkiln-a/tmp/tmpb/cuda_utils.so: failed to map segment from shared object",
        "OSError: [Errno 122] Disk quota exceeded",
    ],
)
def test_the_hosts_fault_on_its_face(output):
    with pytest.raises(MachineError):
        blame_from_output(Outcome(1, output), on_gpu=True)


def test_a_broken_nccl_is_the_images_fault():
    blame = blame_from_output(Outcome(1, "NCCL WARN Cuda failure 'invalid device function'"), on_gpu=True)
    assert blame is None


@pytest.mark.parametrize(
    ("gpus", "given", "passed"),
    [
        (2, "", "--gres=gpu:2"),
        (0, "--mem=8G", "--mem=8G"),
        (1, "--gres=lscratch:10 --gres-flags=a", "--gres-flags=a --gres=lscratch:10,gpu:1"),
        (1, "--gres=tmp:1,gpu:a100:1", "--gres=tmp:1,gpu:a100:1"),
        (1, "--gpus-per-node=1", "--gpus-per-node=1"),
    ],
)
def test_the_request_for_gpus_joins_the_rows_own(gpus, given, passed):
    assert with_gpus(Slurm(gpus=gpus, args=tuple(given.split()))) == passed.split()


def test_only_jobs_that_must_be_dead_are_removed(tmp_path):
    with job_folder(tmp_path) as dead:
        pass
    recent, old = tmp_path / "torchkiln-elsewhere-1", tmp_path / "torchkiln-elsewhere-2"
    recent.mkdir()
    old.mkdir()
    os.utime(old, (0, old.stat().st_mtime - OTHER_HOSTS_SECONDS - 1))
    removed = []
    with job_folder(tmp_path):
        remove_dead_jobs(tmp_path, removed.append)
    assert set(removed) == {dead, old}
