"""Engines that the sandbox cannot play: with cards, with CDI, with NVIDIA's runtime as the default, on arm64."""

import os
import signal
from contextlib import nullcontext
from unittest.mock import Mock

import pytest

from torchkiln.engine import Engine
from torchkiln.errors import MachineError
from torchkiln.gate.docker import gpus as docker_gpus
from torchkiln.gate.docker import runner as docker_runner
from torchkiln.gate.docker.containers import Ended, NotStarted, bounded, uninterrupted
from torchkiln.gate.docker.gpus import host_has_nvidia_card
from torchkiln.gate.docker.runner import DockerRunner
from torchkiln.gate.runner import Gpus, Job, Outcome, Subject
from torchkiln.matrix.row import Claims

IMAGE = Subject("sha256:abc", "linux/amd64")
ROW = Claims(cuda="11.7", torch="2.0.0")
NO_HOOK = NotStarted('could not select device driver "nvidia" with capabilities: [[gpu]]')
ACCEPTED = NotStarted('exec: "/nothing": stat /nothing: no such file or directory')
T4 = "{0}, GPU-{0}, Tesla T4, 550.54.14, {1}, 0, Default, [N/A], 7.5\n"
TWO_CARDS = Ended(0, T4.format(0, 9000) + T4.format(1, 15000), False)
DONE = Ended(0, "", False)
CDI = {"CDISpecDirs": ["/etc/cdi"]}
NVIDIA_RUNTIME = {"Runtimes": {"nvidia": {"path": "nvidia-container-runtime"}, "runc": {"path": "runc"}}}


@pytest.fixture
def play(monkeypatch):
    """Gives a runner whose containers end as told, and the list of what each asked the engine for."""

    def play(*results, host="unix:///docker.sock", has_card=False, **info):
        left, asked = list(results), []

        def run_container(_engine, _job, access):
            asked.append(access)
            return left.pop(0)

        monkeypatch.setattr(docker_gpus, "run_container", run_container)
        monkeypatch.setattr(docker_runner, "run_container", run_container)
        monkeypatch.setattr(docker_gpus, "_empty_image", lambda _: nullcontext(IMAGE))
        monkeypatch.setattr(docker_gpus, "host_has_nvidia_card", lambda: has_card)
        return DockerRunner(Engine(Mock(), host, {"Architecture": "x86_64", **info}, {})), asked

    return play


def train_on(runner, gpus=None):
    return runner.run(Job(IMAGE, ("python",), 9, gpus=gpus))


@pytest.mark.parametrize(
    "said",
    [
        NO_HOOK.said,
        'exec: "nvidia-container-runtime": executable file not found in $PATH',
        "failed to discover GPU vendor from CDI: no known GPU vendor found",
        "nvidia-container-cli: initialization error: WSL environment detected but no adapters were found",
    ],
)
def test_a_refused_request_means_no_gpu_and_is_asked_once(play, said):
    no_spec = NotStarted("CDI device injection failed: unresolvable CDI devices nvidia.com/gpu=all")
    runner, asked = play(NotStarted(said), no_spec, **CDI)
    assert runner.find_gpus(ROW, ()) == runner.find_gpus(ROW, ("0",)) == runner.cards()
    assert "no GPU runtime" in runner.cards().reason and len(asked) == 2


@pytest.mark.parametrize(("host", "stranded"), [("unix:///docker.sock", True), ("ssh://builder", False)])
def test_only_a_local_engine_strands_this_hosts_card(play, host, stranded):
    runner, _ = play(NO_HOOK, host=host, has_card=True)
    assert runner.find_gpus(ROW, ()).stranded == stranded


@pytest.mark.parametrize(
    ("vendor", "kind", "found"),
    [("0x10de", "0x030200", True), ("0x10de", "0x040300", False), ("0x8086", "0x030000", False)],
)
def test_a_card_is_found_without_its_driver(tmp_path, vendor, kind, found):
    device = tmp_path / "sys/bus/pci/devices/0000-01"
    device.mkdir(parents=True)
    (device / "vendor").write_text(vendor + "\n")
    (device / "class").write_text(kind + "\n")
    assert host_has_nvidia_card(tmp_path) == found


def test_the_hook_gets_a_uuid(play):
    runner, asked = play(ACCEPTED, TWO_CARDS, DONE)
    train_on(runner, runner.find_gpus(ROW, ()))
    assert (asked[-1].request.device_ids, asked[-1].request.capabilities) == (["GPU-1"], [["gpu"]])


def test_cdi_gets_a_device_name(play):
    runner, asked = play(NO_HOOK, ACCEPTED, TWO_CARDS, DONE, DONE, **CDI)
    train_on(runner, runner.find_gpus(ROW, ()))
    train_on(runner, runner.find_gpus(ROW, ("all",)))
    assert [access.request.device_ids for access in asked[-2:]] == [["nvidia.com/gpu=1"], ["nvidia.com/gpu=all"]]
    assert asked[-1].request.driver == "cdi"


def test_a_hook_in_cdi_mode_gives_way_to_the_runtime(play):
    refusal = NotStarted("invoking the NVIDIA Container Runtime Hook directly is not supported")
    runner, asked = play(refusal, ACCEPTED, refusal, TWO_CARDS, DONE, **NVIDIA_RUNTIME)
    train_on(runner, runner.find_gpus(ROW, ()))
    assert (asked[-1].runtime, asked[-1].env) == ("nvidia", {"NVIDIA_VISIBLE_DEVICES": "GPU-1"})


@pytest.mark.parametrize(("default", "runtime"), [("nvidia", "runc"), ("runc", None), ("runsc", None)])
def test_a_job_without_gpus_gets_none_and_keeps_its_variables(play, default, runtime):
    runner, asked = play(DONE, DefaultRuntime=default, **NVIDIA_RUNTIME)
    train_on(runner)
    assert (asked[0].runtime, asked[0].request, asked[0].env) == (runtime, None, {})


def test_a_full_card_is_asked_again_for_the_next_row(play):
    runner, _ = play(ACCEPTED, Ended(0, T4.format(0, 10), False), ACCEPTED, TWO_CARDS)
    with pytest.raises(MachineError, match="10 MiB free"):
        runner.find_gpus(ROW, ())
    assert runner.find_gpus(ROW, ()) == Gpus(1, ("GPU-1",))


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (NotStarted("nvidia-container-cli: load library failed: libnvidia-ml.so.1: cannot open"), "driver is not"),
        (NotStarted("nvidia-container-cli: nvml error: driver/library version mismatch"), "Reboot"),
        (NotStarted('exec: "nvidia-smi": executable file not found in $PATH'), "no driver arrived"),
        (Ended(6, "No devices were found", False), "no device arrived"),
    ],
)
def test_an_accepted_request_never_becomes_no_gpu(play, answer, said):
    runner, _ = play(ACCEPTED, answer)
    with pytest.raises(MachineError, match=said):
        runner.find_gpus(ROW, ())


def test_a_driver_below_the_images_floor_is_the_hosts_fault(play):
    said = "hook #0: stderr: nvidia-container-cli: requirement error: unsatisfied condition: cuda>=12.8: unknown"
    runner, _ = play(ACCEPTED, TWO_CARDS, NotStarted(said))
    with pytest.raises(MachineError, match=r"GPU: nvidia-container-cli.*cuda>=12.8\nUpdate"):
        train_on(runner, Gpus())


@pytest.mark.parametrize(
    "ending", [Ended(139, "", False), Ended(None, "", False), Ended(1, "exec /bin/sh: exec format error", False)]
)
def test_a_crash_is_the_hosts_fault_only_under_emulation(play, ending):
    assert train_on(play(ending)[0]) == Outcome(ending.exit_code, ending.output)
    with pytest.raises(MachineError, match="under emulation"):
        train_on(play(ending, Architecture="aarch64")[0])


def test_an_emulating_engine_has_no_gpu_and_still_judges(play):
    runner, _ = play(Ended(1, "AssertionError", False), Architecture="aarch64")
    assert "aarch64" in runner.find_gpus(ROW, ()).reason
    assert train_on(runner).exit_code == 1


def test_an_engine_that_lacks_its_own_program_is_not_an_image_without_python(play):
    with pytest.raises(MachineError, match="runc"):
        train_on(play(NotStarted('exec: "runc": executable file not found in $PATH'))[0])


def test_a_container_killed_for_memory(play):
    with pytest.raises(MachineError, match="out of memory"):
        train_on(play(Ended(1, "", True))[0])


@pytest.mark.parametrize("size", [0, 7, 8, 13, 14, 100])
@pytest.mark.parametrize("chunk", [1, 100])
def test_long_output_keeps_both_ends(size, chunk):
    text = ("abcdefghijk" * 10)[:size]
    kept = bounded((text[at : at + chunk].encode() for at in range(0, size, chunk)), head=2, tail=5)
    assert kept == (text if size <= 7 else f"ab\n[{size - 7} bytes left out]\n{text[-5:]}")


@pytest.mark.parametrize("signals", [1, 2])
def test_one_interrupt_waits_and_a_second_does_not(signals):
    finished = False
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        for _ in range(signals):
            os.kill(os.getpid(), signal.SIGINT)
        finished = True
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert finished == (signals == 1)
