import ast
import io
import json
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from support.index import wheel
from torchkiln import load
from torchkiln.errors import MachineError
from torchkiln.gate import probe
from torchkiln.gate.checks.facts import Facts
from torchkiln.gate.inspection import Contents, inspect, probe_archive
from torchkiln.gate.launcher import read_report
from torchkiln.oci.image import ImageConfig
from torchkiln.row import Claims
from torchkiln.runners.base import FILES_DIR, Outcome, OutOfResources, Runner

IMAGE = ImageConfig("id", "linux/amd64")
CPU_TORCH = {"version": "2.8.0+cpu", "imported": True}
NO_COMMAND = Outcome(127, "executable file not found")


def said(**facts):
    return Outcome(0, f"noise{probe.MARK} {json.dumps({'python': '3.12.1', 'uid': 0, **facts})}\r\nmore noise")


class Scripted(Runner):
    open = find_gpus = None

    def __init__(self, *answers):
        self.answers, self.jobs = list(answers), []

    def run(self, job):
        self.jobs.append(job)
        answer = self.answers.pop(0)
        if isinstance(answer, Exception):
            raise answer
        return answer


def names(inspection):
    return [finding.check for finding in inspection.findings]


def test_a_healthy_image_takes_one_job_and_no_gpu():
    runner = Scripted(said(torch=CPU_TORCH, glibc="2.36"))
    found = inspect(runner, IMAGE, Claims(), 60)
    assert (found.findings, found.contents) == ((), Contents("2.8.0", "cpu", "3.12.1", glibc="2.36"))
    assert [(job.gpus, job.user) for job in runner.jobs] == [(None, None)]


@pytest.mark.parametrize("first", [NO_COMMAND, Outcome(1, "SyntaxError"), said()])
def test_python3_is_tried_next(first):
    found = inspect(Scripted(first, said(torch=CPU_TORCH)), IMAGE, Claims(), 60)
    assert (found.findings, found.python, found.through_entrypoint) == ((), ("python3",), False)


def test_an_entrypoint_that_does_not_help_leaves_the_first_diagnosis():
    runner = Scripted(said(torch={"error": "ImportError: libfoo"}), Outcome(None, ""))
    found = inspect(runner, ImageConfig("id", "linux/amd64", entrypoint=("serve",)), Claims(), 600)
    assert (names(found), found.through_entrypoint) == (["torch-import"], False)
    assert runner.jobs[1].through_entrypoint


def test_imports_that_need_longer_behind_an_entrypoint_get_the_whole_timeout():
    runner = Scripted(NO_COMMAND, NO_COMMAND, said(torch={**CPU_TORCH, "error": "it hung"}), said(torch=CPU_TORCH))
    found = inspect(runner, replace(IMAGE, entrypoint=("conda", "run")), Claims(), 600)
    assert (found.findings, [job.timeout for job in runner.jobs[2:]]) == ((), [120, 600])


@pytest.mark.parametrize(
    ("outcome", "words"),
    [
        (NO_COMMAND, "no `python` or `python3`"),
        (Outcome(0, ""), "said nothing"),
        (Outcome(0, f'{probe.MARK} {{"python": "3'), "said nothing"),
        (Outcome(None, ""), "did not finish"),
        (Outcome(1, "cannot reach https://me:made-up@mirror.invalid"), "exit code 1: cannot reach https://me:***@"),
    ],
)
def test_a_probe_without_facts_fails(outcome, words):
    (finding,) = inspect(Scripted(outcome, outcome), IMAGE, Claims(), 60).findings
    assert (finding.check, finding.level) == ("probe-failed", "error")
    assert words in finding.seen


@pytest.mark.parametrize("outcome", [Outcome(137, ""), said(torch={**CPU_TORCH, "numpy_error": "it died of SIGKILL"})])
def test_running_out_of_memory_is_the_machines_fault(outcome):
    with pytest.raises(MachineError, match="memory"):
        inspect(Scripted(outcome), IMAGE, Claims(), 60)


def test_a_cluster_that_allows_no_root_does_not_stop_the_inspection():
    runner = Scripted(said(torch=CPU_TORCH, uid=1000), MachineError("forbidden"))
    assert inspect(runner, ImageConfig("id", "linux/amd64", user="1000"), Claims(), 60).findings == ()
    assert runner.jobs[1].user == "0"


@pytest.mark.parametrize(
    ("entrypoint", "through"),
    [
        ('export CUDA_VISIBLE_DEVICES=""; exec "$@"', True),
        ('LD_LIBRARY_PATH=/stubs:$LD_LIBRARY_PATH "$@"', True),
        ('printf "== CUDA ==\\nno driver"; export NVIDIA_CPU_ONLY=1; exec "$@"', False),
        ('export CUDA_VISIBLE_DEVICES=""; echo "unknown arguments: $*"; exit 2', False),
    ],
)
def test_an_entrypoint_is_gone_through_if_it_changes_what_torch_finds(tmp_path, entrypoint, through):
    class Local(Scripted):
        def run(self, job):
            if job.command[0] != "sh":
                return super().run(job)
            for name, content in job.files.items():
                (tmp_path / name).write_bytes(content)
            command = [*job.image.entrypoint, *(word.replace(FILES_DIR, str(tmp_path)) for word in job.command)]
            ran = subprocess.run(command, env=job.image.env, capture_output=True, text=True)
            return Outcome(ran.returncode, ran.stdout)

    env = {"PATH": "/usr/bin:/bin", "LD_LIBRARY_PATH": "/a b"}
    runner = Local(said(torch=CPU_TORCH), said(torch=CPU_TORCH, glibc="behind"))
    found = inspect(runner, replace(IMAGE, entrypoint=("sh", "-c", entrypoint, "-"), env=env), Claims(), 60)
    assert (found.through_entrypoint, found.contents.glibc) == (through, "behind" if through else None)


@pytest.mark.parametrize("answer", [Outcome(None, "Serving on 8000"), OutOfResources("out of time under emulation")])
def test_an_entrypoint_that_serves_costs_ten_seconds_and_no_more(answer):
    runner = Scripted(said(torch=CPU_TORCH), answer)
    found = inspect(runner, replace(IMAGE, entrypoint=("python", "app.py")), Claims(), 600)
    assert (found.findings, found.through_entrypoint, runner.jobs[1].timeout) == ((), False, 10)


@pytest.mark.parametrize("outcome", [said(), NO_COMMAND, said(torch={"error": "OSError: x.so: Permission denied"})])
def test_what_a_stand_in_user_cannot_reach_is_not_the_images_fault(outcome):
    outcome = replace(outcome, replaced_user="app", replaced_user_hint="Set runAsUser.")
    with pytest.raises(MachineError, match=r"its own user, app, .*\nSet runAsUser"):
        inspect(Scripted(outcome, outcome), replace(IMAGE, user="app"), Claims(), 60)


def test_nothing_runs_in_an_image_for_another_cpu():
    assert names(inspect(Scripted(), ImageConfig("id", "linux/arm64"), Claims(), 60)) == ["platform"]


@pytest.mark.parametrize(("machine", "found"), [("aarch64", []), ("x86_64", ["platform"])])
def test_an_image_must_hold_programs_of_the_platform_that_it_names(machine, found):
    runner, claims = Scripted(said(torch=CPU_TORCH, machine=machine)), Claims(platform="linux/arm64")
    assert names(inspect(runner, ImageConfig("id", "linux/arm64"), claims, 60)) == found


def test_a_wheel_builder_is_judged_by_its_configuration_alone():
    image = ImageConfig("id", "linux/amd64", env={"PYPI_TOKEN": "made-up", "CUDA_VISIBLE_DEVICES": ""})
    found = inspect(Scripted(), image, Claims("12.4", flavor="manylinux"), 60)
    assert names(found) == ["credential-left-in"]


def test_the_real_probe_finds_what_a_rows_packages_lack(tmp_path):
    requires = {"torch": [], "app": ["lib; extra == 'web'", "unused; extra == 'dev'"], "lib": ["lost", "left-out"]}
    for name, lines in requires.items():
        zipfile.ZipFile(io.BytesIO(wheel(name, "2.0.0", lines)[1])).extractall(tmp_path)
    (tmp_path / "probe.pyz").write_bytes(probe_archive())

    class Local(Scripted):
        is_in_place = True  # so that this machine's own settings files are not read

        def run(self, job):
            arguments = [word.replace(FILES_DIR, str(tmp_path)) for word in job.command[1:]]
            command, env = [sys.executable, "-S", *arguments], {"PYTHONPATH": str(tmp_path)}
            ran = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
            return Outcome(ran.returncode, ran.stdout)

    matrix = 'packages = "app[web]"\nleave_out = "left-out"\n[[matrix]]\ncuda = "cpu"\ntorch = "2.0.0"\n'
    (tmp_path / "versions.toml").write_text(matrix)
    found = inspect(Local(), IMAGE, replace(load(tmp_path / "versions.toml")[0].claims, compiler=False), 60)
    seen = [(each.level, each.seen) for each in found.findings if each.check == "dependency-missing"]
    assert seen == [("error", "The image lacks lost, which lib needs.")]


def test_the_probe_stands_alone_and_reports_a_torch_that_cannot_be_imported(tmp_path):
    (tmp_path / "probe.pyz").write_bytes(probe_archive())
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("raise OSError('no such library')")
    (tmp_path / "torch/version.py").write_text("__version__ = '2.8.0+cu128'\ncuda: Optional[str] = '12.8'\nhip = None")
    command = [sys.executable, "-S", "probe.pyz", "--in-place"]  # so that this machine's own files are not read
    output = subprocess.check_output(command, env={"PYTHONPATH": str(tmp_path)}, cwd=tmp_path, text=True)
    torch = read_report(Facts, output, probe.MARK).torch
    assert (torch.version, torch.cuda, torch.error) == ("2.8.0+cu128", "12.8", "OSError: no such library")


@pytest.mark.parametrize("path", sorted(Path(probe.__file__).parent.glob("*.py")), ids=lambda path: path.name)
def test_the_probe_is_python_3_7(path):
    assert ast.parse(path.read_text(), feature_version=(3, 7)).body
