"""Runs the gate's steps in order, in the same way on every runner, and returns a verdict on the image."""

import json
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace

from torchkiln.errors import ImageError, MachineError
from torchkiln.gate import entrypoint
from torchkiln.gate.findings import Finding
from torchkiln.gate.host_faults import Needs, blame_after_training
from torchkiln.gate.inspection import Contents, Inspection, inspect
from torchkiln.gate.launcher import Launcher
from torchkiln.gate.probe.credentials import scrub
from torchkiln.gate.start import start_image
from torchkiln.gate.target_compile import compile_for_targets, targets_to_compile_for
from torchkiln.gate.toolchain import try_toolchain
from torchkiln.gate.training import Training, train
from torchkiln.gate.trials import Trial, run_trials, summary_of
from torchkiln.gate.user_tests import advice_on_failure, network_for_tests, pack, run_host_test, run_test
from torchkiln.matrix.check_names import UNWAIVABLE
from torchkiln.oci.image import ImageConfig
from torchkiln.progress import Progress, Step
from torchkiln.row import Claims
from torchkiln.runners.base import Gpus, NoGpu, Runner

EMULATION_SLOWDOWN = 5  # by which each step's time limit is multiplied
CANNOT_RUN = (126, 127)  # a shell's exit codes for a program that is not executable, or missing


@dataclass(frozen=True)
class Trained:
    """Records that an image has trained, and that its trials found nothing."""

    training: Training
    trials: tuple[Trial, ...]


@dataclass(frozen=True)
class Verdict:
    passed: bool
    contents: Contents
    findings: tuple[Finding, ...]
    training: Training | None
    not_run: tuple[str, ...]  # what this run had to leave out, such as "gpu_test: pytest -m gpu"
    failure: str = ""
    hint: str = ""
    output: str = ""
    trials: tuple[Trial, ...] = ()
    listing: tuple[str, ...] = ()  # the image's packages, as probe/listing.py writes them
    test_network: bool = False  # a test has run with a network
    trained: Trained | None = None  # set once the image has come as far as the row's tests
    reuses_training: bool = False  # `training` and `trials` are an earlier run's, perhaps on another card
    step: str = ""  # the last that began, or for a test its key
    command: str = ""  # of that test

    @property
    def on_gpu(self) -> bool:
        return self.training is not None and self.training.on_gpu


def run_gate(
    runner: Runner,
    image: ImageConfig,
    claims: Claims,
    *,
    device: Callable[[Claims], Gpus | NoGpu] | None,
    timeout: int,
    progress: Progress,
    strict: bool = False,
    require_cuda: bool = False,
    trained: Trained | None = None,
    stop: threading.Event | None = None,
) -> Verdict:
    """Test an image and return the verdict, whether it passes or fails. A fault of the machine raises MachineError.

    `device` says where to train, and is asked only if the image needs a GPU. Without it there is no training,
    and so none of the user's tests. `require_cuda` fails an image that turns out to need no GPU.
    `trained` is from an earlier run, and takes the place of training and trials on the same kind of device.
    `stop` ends a `host_test`, for a gate in a thread that Ctrl-C does not reach.
    """
    if image.platform == claims.platform:  # inspection fails any other, and runs nothing in it
        runner.require_architecture(claims.architecture)
    if runner.emulates(claims.architecture):
        timeout *= EMULATION_SLOWDOWN
    gate = _Gate(Launcher(runner, image, timeout), claims, progress, strict)
    try:
        with runner.fetch(image):
            gate.inspect()
            if require_cuda and not gate.claims.needs_gpu:
                seen = f"torch {gate.claims.torch} is a CPU build, and --require-gpu rules out training on the CPU."
                raise ImageError(seen, "Install a CUDA build of torch in the image.")
            gate.compile_for_targets()
            if device is None:
                gate.compile()
                gate.start()
                gate.leave_the_rest()
            else:
                with gate.cards:
                    gate.take_device(device)
                    trained = gate.reuse(trained) or gate.train_and_try()
                    gate.compile()
                    gate.start()
                    gate.verdict = replace(gate.verdict, trained=trained)
                    gate.test(stop or threading.Event())
    except ImageError as error:
        failure, output = scrub(error.message, image.env), scrub(error.output, image.env)
        return replace(gate.verdict, failure=failure, hint=error.hint, output=output)
    except MachineError as error:
        error.output = scrub(error.output, image.env)
        raise
    return replace(gate.verdict, passed=True)


class _Gate:
    """Carries out the steps of one run. Each adds to the verdict, and raises ImageError if the image fails it."""

    def __init__(self, launcher: Launcher, claims: Claims, progress: Progress, strict: bool) -> None:
        self.launcher = launcher
        self.claims = claims
        self.progress = progress
        self.strict = strict
        self.verdict = Verdict(False, Contents(), (), None, ())
        self.inspection = Inspection(Contents(), ())
        self.cards = ExitStack()  # releases the GPUs that the steps have reserved

    @property
    def needs(self) -> Needs:
        return Needs(self.claims.cuda, self.verdict.contents.archs)

    def inspect(self) -> None:
        with self._step("inspect") as step:
            found = inspect(self.launcher.runner, self.launcher.image, self.claims, self.launcher.timeout)
            self.verdict = replace(self.verdict, contents=found.contents, listing=found.listing)
            self.inspection = found
            self._leave_out(*found.not_run)
            if self.launcher.runner.emulates(self.claims.architecture):
                self._leave_out(f"anything on {self.claims.architecture.name} hardware (it was emulated)")
            step.summary = found.contents.summary
            self._judge(found.findings)
            self.launcher = replace(self.launcher, python=found.python, through_entrypoint=found.through_entrypoint)
            if self.claims.flavor == "manylinux" and self.launcher.image.entrypoint:
                greeting = entrypoint.run_briefly(self.launcher, entrypoint.GREETING_SECONDS)
                self._judge(tuple(entrypoint.findings(self.launcher.image, greeting)))
                self.launcher = replace(self.launcher, through_entrypoint=greeting.exit_code == 0)
        known = found.contents
        self.claims = replace(self.claims, torch=self.claims.torch or known.torch, cuda=self.claims.cuda or known.cuda)

    def compile_for_targets(self) -> None:
        if not targets_to_compile_for(self.claims, self.inspection):
            return
        with self._step("targets") as step:
            results = compile_for_targets(self.launcher, self.claims, self.inspection)
            self._log(step, results.output)
            self._leave_out(*results.not_run)
            step.summary = results.summary
            self._judge(results.findings, results.output)

    def take_device(self, device: Callable[[Claims], Gpus | NoGpu]) -> None:
        found = device(self.claims) if self.claims.needs_gpu else None
        if isinstance(found, NoGpu):
            why = f"{found.reason.rstrip('.')}. {found.hint}".strip()
            self.progress.warn(f"Training on the CPU, so this image is not tested on a GPU. {why}")
        if isinstance(found, Gpus):
            self.launcher = replace(self.launcher, gpus=found)

    def reuse(self, trained: Trained | None) -> Trained | None:
        if trained is None or trained.training.on_gpu != bool(self.launcher.gpus):
            return None
        with self._step("train") as step:
            self._reserve_cards()
            self.verdict = replace(self.verdict, training=trained.training, reuses_training=True)
            self._add_trials(trained.trials)
            step.summary = f"{trained.training.accuracy:.1%} on {trained.training.device}, in an earlier run"
        return trained

    def train_and_try(self) -> Trained | None:
        """Train and run the trials. Return what a later run may reuse, which is nothing if they have findings."""
        if self.claims.flavor == "manylinux":
            return None
        training, earlier = self._train(), self.verdict.findings
        self._run_trials()
        return Trained(training, self.verdict.trials) if self.verdict.findings == earlier else None

    def _reserve_cards(self) -> None:
        if self.launcher.gpus:
            self.cards.enter_context(self.launcher.runner.reserve(self.launcher.gpus))

    def _train(self) -> Training:
        with self._step("train") as step:
            self._reserve_cards()
            training = train(self.launcher, self.claims, Needs(self.claims.cuda, self.inspection.torch_archs))
            self.verdict = replace(self.verdict, training=training)
            step.summary = f"{training.accuracy:.1%} on {training.device}"
        return training

    def _add_trials(self, trials: tuple[Trial, ...]) -> None:
        self.verdict = replace(self.verdict, trials=trials)
        self._leave_out(*(f"{each.name} ({each.detail})" for each in trials if each.result == "skipped"))

    def _run_trials(self) -> None:
        with self._step("trials") as step:
            tried = run_trials(self.launcher, self.claims, self.inspection)
            self._log(step, tried.output)
            self._add_trials(tried.trials)
            step.summary = summary_of(tried.trials, on_gpu=self.launcher.gpus is not None)
            self._judge(tried.findings, tried.output)
        if passed := [each.name for each in tried.trials if each.result == "passed"]:
            where = "Passed" if self.launcher.gpus else "Passed on the CPU, which does not test their CUDA code"
            self.progress.note(f"{where}: {', '.join(passed)}.")

    def compile(self) -> None:
        if self.claims.flavor == "runtime" or not self.claims.allows_cuda:
            return
        with self._step("compile") as step:
            tried = try_toolchain(self.launcher, self.claims, self.needs)
            self._log(step, tried.output)
            known = self.verdict.contents
            contents = replace(known, nvcc=tried.nvcc or known.nvcc, glibc=tried.glibc or known.glibc)
            self.verdict = replace(self.verdict, contents=contents, listing=self.verdict.listing or tried.listing)
            self._judge(tried.findings, tried.output)
            step.summary = tried.summary
        if self.claims.flavor == "devel" and not self.launcher.gpus:
            self._leave_out("running the CUDA extension")

    def start(self) -> None:
        if self.inspection.case is None:
            return
        with self._step("start") as step:
            started = start_image(self.launcher, self.inspection.case)
            self._log(step, started.output)
            step.summary = started.summary
            if started.not_judged:
                self._leave_out(f"the image's own command ({started.not_judged})")
            self._judge(started.findings, started.output)

    def test(self, stop: threading.Event) -> None:
        tests = [("test", command) for command in self.claims.tests]
        if self.launcher.gpus:
            tests += [("gpu_test", command) for command in self.claims.gpu_tests]
        else:
            self._leave_out(*(f"gpu_test: {command}" for command in self.claims.gpu_tests))
        if not (tests or self.claims.host_tests):
            return
        with self._step("test") as step:
            packed = pack(self.claims.suite) if tests else {}
            for key, command in tests:
                self._run_test(key, command, packed, step)
            for command in self.claims.host_tests:
                self._run_host_test(command, step, stop)
            step.summary = f"{len(tests) + len(self.claims.host_tests)} passed"

    def leave_the_rest(self) -> None:
        if self.claims.flavor != "manylinux":
            self._leave_out("training", "trials")
        self._leave_out(*(f"test: {command}" for command in self.claims.tests))
        self._leave_out(*(f"gpu_test: {command}" for command in self.claims.gpu_tests))
        self._leave_out(*(f"host_test: {command}" for command in self.claims.host_tests))

    def _run_host_test(self, command: str, step: Step, stop: threading.Event) -> None:
        self.verdict = replace(self.verdict, step="host_test", command=command)
        outcome = run_host_test(self.launcher, command, self.claims.suite, stop)
        self._log(step, outcome.output)
        if outcome.exit_code in CANNOT_RUN:
            raise MachineError(
                f"This `host_test` could not run a program (exit code {outcome.exit_code}): {command}",
                "Install it on this machine, or in the image if the command runs it there. The image is not judged.",
                output=outcome.output,
            )
        if outcome.exit_code != 0:
            hint = "It runs on this machine, in the folder of versions.toml, with the image in $IMAGE."
            raise ImageError(
                f"This `host_test` {self.launcher.ending(outcome)}: {command}", hint, output=outcome.output
            )

    def _run_test(self, key: str, command: str, packed: Mapping[str, bytes], step: Step) -> None:
        self.verdict = replace(self.verdict, step=key, command=command, test_network=self.claims.test_network)
        outcome = run_test(replace(self.launcher, network=network_for_tests(self.claims)), command, packed)
        self._log(step, outcome.output)
        if outcome.exit_code == 0:
            return
        blame_after_training(self.launcher, self.needs, outcome)
        hint = advice_on_failure(packed, self.claims.test_network)
        raise ImageError(f"This `{key}` {self.launcher.ending(outcome)}: {command}", hint, output=outcome.output)

    def _step(self, name: str) -> AbstractContextManager[Step]:
        self.verdict = replace(self.verdict, step=name)
        return self.progress.step(name)

    def _log(self, step: Step, output: str) -> None:
        for line in scrub(output, self.launcher.image.env).splitlines():
            step.log(line)

    def _leave_out(self, *what: str) -> None:
        self.verdict = replace(self.verdict, not_run=self.verdict.not_run + what)

    def _judge(self, findings: tuple[Finding, ...], output: str = "") -> None:
        excused = set(self.claims.waive) - UNWAIVABLE
        findings = tuple(replace(finding, waived=finding.check in excused) for finding in findings)
        self.verdict = replace(self.verdict, findings=self.verdict.findings + findings)
        failing = [finding for finding in findings if not finding.waived and (self.strict or finding.level == "error")]
        names = list(dict.fromkeys(finding.check for finding in failing))
        if not names:
            return
        hint = ""
        if waivable := [name for name in names if name not in UNWAIVABLE]:
            line = f"waive = {json.dumps([*self.claims.waive, *waivable])}"
            hint = f"To accept {', '.join(waivable)} for this row, put this in its table:\n  {line}"
        count = f"{len(names)} checks" if len(names) > 1 else "a check"
        raise ImageError(f"The image failed {count}: {', '.join(names)}.", hint, output=output)
