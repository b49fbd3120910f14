"""Every way through the gate, with a scripted runner and a scripted inspection."""

from dataclasses import replace

import pytest

from support.gate_doubles import evidence, report
from support.scripted_gate import CARD, CONTENTS, FAILED, IMAGE, NO_CUDA, NO_GPU, ON_CPU, PASSED
from torchkiln.errors import MachineError
from torchkiln.gate import trials
from torchkiln.gate.findings import Finding
from torchkiln.gate.inspection import Contents
from torchkiln.gate.training import Training
from torchkiln.matrix.check_names import UNWAIVABLE
from torchkiln.row import Claims
from torchkiln.runners.base import Gpus, Outcome


def crash(text):
    return report(1, ok=False, error="exception", message=f"RuntimeError: {text}")


def test_a_pass_on_a_gpu(trial):
    verdict = trial(report())
    assert verdict.passed and verdict.on_gpu
    assert verdict.training == Training(True, "NVIDIA A100", 0.971, 2.5)
    assert trial.progress.steps == {
        "inspect": CONTENTS.summary,
        "train": "97.1% on NVIDIA A100",
        "trials": "1 passed on the GPU",
    }
    assert trial.progress.warnings == []
    [job] = trial.runner.jobs
    assert job.gpus == CARD and job.timeout == 9 and "--no-cuda" not in job.command
    assert sum(map(len, job.files.values())) < 2**20


def test_the_cpu_never_stands_in_silently(trial):
    verdict = trial(ON_CPU, found=NO_GPU)
    assert verdict.passed and not verdict.on_gpu
    [warning] = trial.progress.warnings
    assert "not tested on a GPU" in warning and NO_GPU.reason in warning
    assert "--no-cuda" in trial.runner.jobs[0].command


def test_the_device_is_chosen_for_what_the_image_holds(trial):
    assert trial(report(), cuda=None, torch=None, python=None).passed
    assert trial.asked == [Claims(cuda="11.7", torch="2.0.0")]


@pytest.mark.parametrize("claimed", ["cpu", None])
def test_a_cpu_build_needs_no_gpu(trial, claimed):
    trial.finds(contents=Contents(torch="2.0.0", cuda="cpu"))
    assert trial(report(device_type="cpu", devices=["CPU"], cuda=None), cuda=claimed).passed
    assert trial.asked == trial.progress.warnings == []


def test_a_cpu_build_never_passes_where_a_gpu_is_required(trial):
    trial.finds(contents=Contents(torch="2.0.0", cuda="cpu"))
    assert "is a CPU build" in trial(cuda=None, require_cuda=True).failure


def test_a_failed_trial_fails_the_image_and_a_skipped_one_is_listed(trial):
    results = (trials.Trial("cuFFT", "failed"), trials.Trial("attention", "skipped", "it came with torch 2.0"))
    trial.tried = trials.Tried(results, (finding("gpu-trial"),), "")
    verdict = trial(report(), tests=("never",))
    assert (verdict.failure, verdict.trials) == ("The image failed a check: gpu-trial.", results)
    assert trial(report(), waive=("gpu-trial",)).not_run == ("attention (it came with torch 2.0)",)


def test_later_steps_start_python_as_inspection_did(trial):
    trial.finds(python=("/opt/conda/bin/python3",), through_entrypoint=True)
    trial(report(), PASSED, tests=("true",))
    assert trial.runner.jobs[0].command[0] == "/opt/conda/bin/python3"
    assert [job.through_entrypoint for job in trial.runner.jobs] == [True, True]


@pytest.mark.parametrize(
    ("outcome", "reason"),
    [
        (report(device_type="cpu"), "asked of cuda, but ran on cpu"),
        (report(accuracy=0.949), "94.9%"),
        (report(accuracy=float("nan")), "nan%"),
        (report(accuracy=97), "9700.0%"),
        (report(torch="2.0.1"), "torch 2.0.1"),
        (report(cuda="11.8"), "CUDA 11.8"),
        (report(cuda=None), "CUDA cpu"),
        (report(python="3.1.5"), "Python 3.1.5"),
        (report(world_size=2), "given 1 devices"),
        (report(1, ok=False, error="accuracy", message="The accuracy is 11.0%"), "11.0%"),
    ],
)
def test_a_report_is_checked(trial, outcome, reason):
    verdict = trial(outcome)
    assert not verdict.passed and not verdict.on_gpu
    assert reason in verdict.failure
    assert trial.progress.steps["train"] == "failed"


@pytest.mark.parametrize(
    ("outcome", "reason"),
    [
        (Outcome(0, "accuracy=0.99"), "without its report"),
        (Outcome(0, "MNIST_REPORT {cut"), "without its report"),
        (Outcome(0, 'MNIST_REPORT {"ok": true}'), "without its report"),
        (Outcome(134, "Could not load library libcudnn_cnn_infer.so.8"), "exit code 134"),
        (Outcome(None, ""), "`timeout` of 9 s"),
        (report(139), "exit code 139"),
        (NO_CUDA, "torch cannot use CUDA"),
        (replace(NO_CUDA, exit_code=0), "torch cannot use CUDA"),
        (crash("The NVIDIA driver on your system is too old"), "too old"),  # the host's is not: the image hides it
        (crash("no kernel image is available"), "no kernel image"),
    ],
)
def test_a_failure_beside_a_working_gpu_is_the_images(trial, outcome, reason):
    verdict = trial(outcome, evidence())
    assert not verdict.passed and reason in verdict.failure
    assert "did reach the container" in verdict.hint
    assert verdict.output == outcome.output
    training, driver_probe = trial.runner.jobs
    assert (driver_probe.image, driver_probe.gpus) == (training.image, training.gpus)
    assert driver_probe.env["NVIDIA_DRIVER_CAPABILITIES"] == "compute,utility"


def test_a_report_may_follow_an_unfinished_line(trial):
    assert trial(Outcome(0, "warning: " + report().output.splitlines()[-1] + "\r\nbye")).passed


def test_a_failure_on_the_cpu_calls_no_driver_probe(trial):
    assert "exit code 1" in trial(Outcome(1, "Traceback"), found=NO_GPU).failure


@pytest.mark.parametrize(
    ("outcomes", "said"),
    [
        ((NO_CUDA, evidence(device_files=[])), "no device arrived"),
        ((NO_CUDA, evidence(driver=None, cards=None)), "no driver arrived"),
        ((NO_CUDA, evidence(error="CUDA_ERROR_SYSTEM_NOT_READY")), "even without torch: CUDA_ERROR_SYSTEM_NOT_READY"),
        ((NO_CUDA, evidence(error="CUDA_ERROR_DEVICE_UNAVAILABLE")), "full or busy"),
        ((NO_CUDA, evidence(cards=[])), "Only 0 of the 1"),
        ((NO_CUDA, evidence(driver_cuda=[10, 2])), "driver 515.43.04 or later"),
        ((crash("PTX was compiled with an unsupported toolchain"), evidence(driver_cuda=[11, 4])), "up to CUDA 11.4"),
        ((NO_CUDA, Outcome(139, "")), "could not even say"),
        ((crash("no kernel image"), evidence(cards=[{"name": "H100", "capability": [9, 0]}])), "H100.*\n.*A100"),
        ((crash("cuDNN"), evidence(cards=[{"name": "T4", "capability": [7, 5], "free_mib": 90}])), "only 90 MiB"),
        ((crash("CUDA out of memory. Tried to allocate 2 MiB"),), "GPU ran out of memory"),
        ((crash("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"),), "GPU ran out of memory"),
        ((crash("all CUDA-capable devices are busy or unavailable"),), "GPU is busy"),
        ((crash("CUDA error: uncorrectable ECC error encountered"),), "GPU failed"),
        ((Outcome(137, ""),), "out of memory"),
        ((Outcome(1, "traceback : Signal 9 (SIGKILL) received by PID 7"),), "out of memory"),
        ((crash("No space left on device"),), "out of disk"),
        ((MachineError("evicted"),), "evicted"),
    ],
)
def test_the_hosts_faults_give_no_verdict_and_nothing_falls_back(trial, outcomes, said):
    with pytest.raises(MachineError, match=said):
        trial(*outcomes)
    assert len(trial.runner.jobs) == len(outcomes)
    assert trial.runner.reserved is None and trial.progress.warnings == []


def test_an_older_minor_driver_excuses_no_other_failure(trial):
    assert not trial(crash("cuDNN error"), evidence(driver_cuda=[11, 4])).passed


TWO = {"world_size": 2, "backend": "nccl", "devices": ["NVIDIA A100"] * 2}


def test_two_gpus_train_together_over_nccl(trial):
    assert trial(report(**TWO), found=Gpus(2)).training.device == "2 × NVIDIA A100"
    command = trial.runner.jobs[0].command
    assert {"torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1", "--backend=nccl"} <= set(command)


def test_two_gpus_do_without_the_network_that_the_image_is_set_up_for(trial):
    image = replace(IMAGE, env={"NCCL_NET": "IB", "NCCL_SOCKET_IFNAME": "ib0"})
    assert trial(report(**TWO), found=Gpus(2), image=image).passed
    env = {**image.env, **trial.runner.jobs[0].env}
    assert (env["NCCL_NET"], env["NCCL_SOCKET_IFNAME"]) == ("Socket", "lo")


@pytest.mark.parametrize(("changes", "reason"), [({"backend": "gloo"}, "not NCCL"), ({"world_size": 1}, "used 1")])
def test_two_gpus_must_both_be_used(trial, changes, reason):
    assert reason in trial(report(**TWO | changes), found=Gpus(2)).failure


def probed(outcome, **seen):
    return replace(outcome, output=f"\n{evidence(**seen).output}{outcome.output}", node="node-7")


def test_the_container_that_trains_is_its_own_driver_probe(trial):
    with pytest.raises(MachineError, match="CUDA_ERROR_UNKNOWN"):
        trial(probed(NO_CUDA, error="CUDA_ERROR_UNKNOWN"))
    [job] = trial.runner.jobs
    assert job.command[1].endswith("/driver_probe.py") and "driver_probe.py" in job.files
    verdict = trial(probed(NO_CUDA))
    assert not verdict.passed and verdict.output == NO_CUDA.output


def test_a_driver_that_the_image_may_have_kept_out_is_sought_on_the_same_node(trial):
    assert not trial(probed(NO_CUDA, driver=None, cards=None), evidence()).passed
    assert [job.node for job in trial.runner.jobs] == [None, "node-7"]


def test_an_extensions_archs_do_not_excuse_a_failed_training(trial):
    trial.finds(contents=replace(CONTENTS, archs=("sm_86",)))
    assert "cuDNN error" in trial(probed(crash("cuDNN error"))).failure


@pytest.mark.parametrize("failure", [Outcome(None, ""), crash("ncclSystemError: System call failed")])
def test_nccl_is_tried_again_without_the_hosts_links(trial, failure):
    failure = probed(failure, cards=[{"name": "A100", "capability": [8, 0]}] * 2)
    with pytest.raises(MachineError, match="only with NCCL_P2P_DISABLE=1"):
        trial(failure, report(**TWO), found=Gpus(2))
    first, again = trial.runner.jobs
    assert again.env == {**first.env, "NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"} and again.node == "node-7"
    assert not trial(failure, failure, found=Gpus(2)).passed


def test_a_test_that_a_stand_in_user_may_not_run_gives_no_verdict(trial):
    denied = Outcome(1, "/app/x: Permission denied\nGATE_EXIT 1\n")
    assert not trial(report(), denied, tests=("x",)).passed
    assert not trial(report(), replace(FAILED, replaced_user="app"), tests=("x",)).passed
    with pytest.raises(MachineError, match="runAsUser"):
        trial(report(), replace(denied, replaced_user="app", replaced_user_hint="Set runAsUser."), tests=("x",))


def finding(check, level="error"):
    return Finding(check, level, "seen", "fix")


def test_an_error_stops_the_gate_and_gives_the_line_to_paste(trial):
    trial.finds(finding("a"), finding("b"), finding("b"), finding("c", "warning"))
    verdict = trial(waive=("a",))
    assert verdict.failure == "The image failed a check: b."
    assert 'waive = ["a", "b"]' in verdict.hint
    assert [each.waived for each in verdict.findings] == [True, False, False, False]
    assert trial.progress.steps == {"inspect": "failed"} and trial.asked == []


def test_some_checks_cannot_be_waived(trial):
    name = min(UNWAIVABLE)
    trial.finds(finding(name))
    verdict = trial(waive=(name,))
    assert not verdict.passed and verdict.hint == ""


def test_a_warning_fails_only_under_strict(trial):
    trial.finds(finding("a", "warning"))
    assert trial(report()).passed
    assert not trial(strict=True).passed
    assert trial(report(), strict=True, waive=("a",)).passed


def test_user_tests_run_on_the_gpu_after_training(trial):
    verdict = trial(report(), PASSED, PASSED, tests=("one",), gpu_tests=("two",))
    assert verdict.passed and verdict.not_run == ()
    assert [job.files["script.sh"] for job in trial.runner.jobs[1:]] == [b"one", b"two"]


def test_gpu_tests_are_reported_as_not_run_on_a_cpu(trial):
    verdict = trial(ON_CPU, PASSED, found=NO_GPU, tests=("one",), gpu_tests=("two",))
    assert verdict.passed and verdict.not_run == ("gpu_test: two",)


@pytest.mark.parametrize(
    ("outcome", "reason"),
    [
        (FAILED, "exit code 3"),
        (replace(FAILED, exit_code=0), "exit code 3"),  # the entrypoint dropped the exit code
        (Outcome(0, "Welcome"), "exit code 126"),  # the entrypoint dropped the command
        (Outcome(None, ""), "did not finish"),
    ],
)
def test_a_failing_user_test_fails_the_image(trial, outcome, reason):
    verdict = trial(report(), outcome, tests=("pytest -x", "never"))
    assert reason in verdict.failure and "pytest -x" in verdict.failure
    assert "GATE_EXIT" not in verdict.output
    assert trial.progress.steps["test"] == "failed"


def test_a_card_that_an_extension_was_not_built_for_is_not_the_images_fault(trial):
    no_kernel = Outcome(1, "no kernel image is available for execution\nGATE_EXIT 1")
    assert not trial(report(), no_kernel, evidence(), gpu_tests=("x",)).passed
    with pytest.raises(MachineError, match="no kernels for the host's P100"):
        trial(report(), no_kernel, evidence(cards=[{"name": "P100", "capability": [6, 0]}]), gpu_tests=("x",))


def test_an_images_secret_stays_out_of_what_is_shown(trial):
    image = replace(IMAGE, env={"HF_TOKEN": "hf_" + "a1B2" * 9})
    said = f"bad token {image.env['HF_TOKEN']}"
    verdict = trial(crash(said), evidence(), image=image)
    assert "bad token" in verdict.failure and "a1B2" not in repr(verdict)
    with pytest.raises(MachineError) as raised:
        trial(Outcome(137, said), image=image)
    assert "bad token" in raised.value.output and "a1B2" not in raised.value.output
