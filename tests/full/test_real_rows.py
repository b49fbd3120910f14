"""The real rows that `nox -s tests` leaves out. Each takes minutes and gigabytes, which it frees again."""

import shutil

import pytest

from support.nvcc import CUDA, nvcc_base
from support.project import Project, digest_in, tags_in, unique
from support.sandbox import ROOT


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    yield project
    project.run("clean", "--file=versions.toml").expect(0)


def with_shipped_matrix(project):
    shutil.copytree(ROOT / "locks", project.root / "locks")
    return project.write("versions.toml", (ROOT / "versions.toml").read_text())


def passed_strictly(ran):
    print(ran.err)
    assert ran.expect(0).row["findings"] == []
    return ran.row


@pytest.mark.parametrize("row", ["cuda10.2-torch1.9.0", "cuda12.8-torch2.8.0", "cuda13.2-torch2.16.0"])
def test_a_row_from_pypi_passes_with_no_finding(project, row):
    ran = with_shipped_matrix(project).run("build", f"--only={row}", "--locked", "--allow-cpu", "--json")
    contents = passed_strictly(ran)["tested"]["contents"]
    assert f"cuda{contents['cuda']}-torch{contents['torch']}" == row


def test_torchaudio_imports_on_cuda_13_2(project):
    shutil.copytree(ROOT / "locks", project.root / "locks")
    project.write(
        "versions.toml", 'packages = "torchaudio"\nmax_age = 30\n[[matrix]]\ncuda = "13.2"\ntorch = "2.16.0"\n'
    )
    image = passed_strictly(project.run("build", "--allow-cpu", "--json"))["image"]
    assert project.docker("run", "--rm", image, "python", "-c", "import torchaudio; print(torchaudio.__name__)")


def test_tensorboard_works_with_torch_1_9(project):
    project.write("versions.toml", 'packages = "tensorboard"\n[[matrix]]\ncuda = "10.2"\ntorch = "1.9.0"\n')
    image = passed_strictly(project.run("build", "--allow-cpu", "--json"))["image"]
    code = "import os, torch.utils.tensorboard as t; t.SummaryWriter('/x').add_scalar('a', 1); print(os.listdir('/x'))"
    assert "tfevents" in project.docker("run", "--rm", image, "python", "-c", code)


def test_a_row_is_held_to_the_packages_that_it_names(project):
    row = '[[matrix]]\ncuda = "11.7"\ntorch = "2.0.0"\n'
    project.write("versions.toml", f'packages = ["opencv-python", "transformers>=4.50"]\n{row}')
    assert 'Write "transformers<4.50"' in project.run("lock").expect(2).err
    project.edit("versions.toml", '>=4.50"]', '>=4.50,<4.52"]\nwaive = "torch-too-old"')
    findings = project.run("build", "--allow-cpu", "--json").expect(1).row["findings"]
    assert [finding["check"] for finding in findings] == ["import-broken"] * 2
    fixes = " ".join(finding["fix"] for finding in findings)
    assert 'pip install "transformers<4.50"' in fixes
    project.edit("versions.toml", '>=4.50,<4.52"]\nwaive = "torch-too-old"', '"]')
    advised = fixes.partition("for a row set ")[2].partition("].")[0]
    test = "python -c 'import transformers; assert transformers.is_torch_available(); transformers.BertModel'"
    project.edit("versions.toml", "[[matrix]]", f'{advised}]\ntest = "{test}"\n[[matrix]]')
    passed_strictly(project.run("build", "--allow-cpu", "--json"))


def test_the_devel_row_and_the_application_on_it_are_published(project, repository):
    flags = ("--locked", "--allow-cpu", "--json")
    with_shipped_matrix(project).env["TORCHKILN_REPOSITORY"] = repository
    devel = passed_strictly(project.run("push-all", "--only=devel", *flags))
    assert devel["tested"]["contents"]["nvcc"] == "13.2"
    assert devel["digest"] == digest_in(repository, "2.16.0-cuda13.2-py3.12-devel")

    shutil.copytree(ROOT / "examples/application", project.root / "application")
    application = Project(project.root / "application", project.env)
    try:
        row = passed_strictly(application.run("push-all", *flags))
        assert row["digest"] == digest_in(repository, "blend-2.16.0-cuda13.2")
        application.edit("versions.toml", "blend cpu", "blend nowhere 2>/dev/null")  # no traceback but torchkiln's
        application.edit("versions.toml", "blend-{torch}", "failing-{torch}")
        assert "blend nowhere" in application.run("push-all", *flags).expect(1).row["error"]["message"]
        assert not any(tag.startswith("failing") for tag in tags_in(repository))
    finally:
        application.run("clean", "--file=versions.toml")


def test_devel_before_cuda_13_takes_the_toolkit_and_python_from_its_base(project, engine):
    base = nvcc_base(engine, f"{unique()}:1")
    row = f'[[matrix]]\ncuda = "{CUDA}"\ntorch = "2.6.0"\npython = "3.11"\nflavor = "devel"\ntarget_gpus = "A100"\n'
    ran = project.write("versions.toml", f'base = "{base}"\n{row}').run("build", "--allow-cpu", "--json")
    print(ran.err)
    assert ran.expect(0).row["tested"]["contents"]["nvcc"] == CUDA
    # The base asks for a newer driver than the wheels need, as NVIDIA's do.
    assert {finding["check"] for finding in ran.row["findings"]} <= {"driver-floor-too-high"}
    engine.client.images.remove(base)


def test_the_mnist_example_runs_the_script(project):
    for folder in ("examples/mnist", "train"):
        shutil.copytree(ROOT / folder, project.root / folder)
    project.write("versions.toml", (ROOT / "versions.toml").read_text())
    example = Project(project.root / "examples/mnist")
    try:
        row = passed_strictly(example.run("build", "--allow-cpu", "--json"))
        assert "accuracy=0.9" in example.docker("run", "--rm", row["image"], "--no-cuda")
    finally:
        example.run("clean", "--file=versions.toml")
