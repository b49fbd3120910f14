"""Application images with real packages: each fault is found, and the command that the finding advises removes it."""

import re
import shutil
from functools import partial

import pytest
from faults import built_target

from support.project import Project, unique
from support.sandbox import ROOT
from torchkiln.engine.images import read_config
from torchkiln.gate.inspection import inspect
from torchkiln.gate.launcher import Launcher
from torchkiln.gate.start import start_image
from torchkiln.row import Claims
from torchkiln.runners.docker.runner import DockerRunner

# The check, its level, words of the finding, and whether its advice is a command.
BROKEN = {
    "ctranslate2-for-another-cuda": ("gpu-package-broken", "error", "libcublas.so.12", False),
    "onnxruntime-for-another-cuda": ("gpu-package-broken", "error", "libcudnn.so.9", True),
    "cupy-for-another-cuda": ("gpu-package-broken", "error", "cupy-cuda12x", True),
    "transformers-too-new": ("import-broken", "error", "transformers<4.50", True),
    "dependency-moved": ("import-broken", "error", "tokenizers", True),
    "no-libgomp": ("import-needs-torch", "warning", "libgomp1", True),
    "nccl-replaced": ("torch-import", "error", "libnccl.so.2", True),
    "no-tesseract": ("program-missing", "warning", "tesseract-ocr", True),
    "numba-cannot-cache": ("import-broken", "error", "NUMBA_CACHE_DIR", False),
    "folder-not-writable": ("start-fails", "error", "/app/models", False),
    "gradio-on-localhost": ("port-unreachable", "warning", "0.0.0.0", False),
    "gradio-on-another-port": ("port-unreachable", "warning", "7860", False),
    "kernel-in-another-environment": ("kernel-lacks-torch", "error", "python3", True),
    "ssh-without-torch": ("login-lacks-torch", "warning", "ssh", True),
}


@pytest.fixture
def build(engine):
    return partial(built_target, engine, dockerfile="applications.Dockerfile")


def findings_of(engine, tag):
    runner, image = DockerRunner(engine), read_config(engine, tag)
    found = inspect(runner, image, Claims(cuda="11.7", torch="2.0.0"), 600)
    return found.findings + start_image(Launcher(runner, image, 600), found.case).findings


@pytest.mark.parametrize("target", BROKEN)
def test_a_fault_is_found_and_its_advice_works(engine, torch_image, build, target):
    check, level, words, advises_a_command = BROKEN[target]
    with build(torch_image, target) as tag:
        finding = next(each for each in findings_of(engine, tag) if each.check == check)
        assert finding.level == level and words in finding.seen + finding.fix
        command = re.search(r"Run `([^`]+)`", finding.fix)
        assert bool(command) == advises_a_command
        if command:
            with build(tag, "advised", ADVICE=command[1]) as advised:
                assert findings_of(engine, advised) == ()


@pytest.mark.parametrize("target", ["gradio", "packages-for-this-cuda", "downloads-its-model", "ssh"])
def test_a_healthy_application_gives_no_finding(engine, torch_image, build, target):
    with build(torch_image, target) as tag:
        assert findings_of(engine, tag) == ()


def test_a_row_on_a_notebook_base_has_its_torch_in_the_notebook(engine, build, registry_address, tmp_path):
    base = f"{registry_address}/{unique()}:notebook"
    with build("scratch", "notebook-base") as tag:
        engine.client.api.tag(tag, base)
        engine.client.api.push(base)
    project = Project(tmp_path)
    shutil.copytree(ROOT / "locks", tmp_path / "locks")
    row = f'base = "{base}"\npackages = ["torchvision"]\n[[matrix]]\ncuda = "11.7"\ntorch = "2.0.0"\n'

    as_root = project.write("versions.toml", row).run("build", "--inspect-only").expect(1)
    assert "start-fails" in as_root.text and "set `user`" in as_root.text

    project.write("versions.toml", f'user = "1000"\n{row}')
    image = read_config(engine, project.run("build", "--inspect-only", "--json").expect(0).row["image"])
    found = inspect(DockerRunner(engine), image, Claims(), 600)
    assert found.findings == ()
    assert {each.kind: each.has_torch for each in found.case.facts.sessions} == {"kernel": True, "terminal": True}
