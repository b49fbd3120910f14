"""A lock holds only releases that can work with the row's torch and CUDA."""

import os

import pytest

from support.in_process import run_here
from support.index import only_index, small_index
from support.project import Project
from torchkiln import load
from torchkiln.lock.file import read_lock

RELEASES = {
    "onnxruntime-gpu": ["1.18.1", "1.26.0", "1.27.0"],
    "tensorflow": ["2.14.1", "2.17.1", "2.20.0"],
    "tensorrt": ["8.5.3.1", "10.13.0.35", "11.4.0.106"],
    "bitsandbytes": ["0.45.5", "0.51.0"],
    "faiss-gpu": ["1.7.2", "1.15.1"],
    "transformers": ["4.49.0", "4.51.3"],
    "torch": ["2.2.0", "2.8.0", "2.16.0"],
    **{name: ["1.0"] for name in ("cupy-cuda11x", "cupy-cuda12x", "faiss-gpu-cu12", "jax-cuda12-plugin")},
}
TORCH = {"11.7": "2.0.0", "12.1": "2.2.0", "12.8": "2.8.0", "13.2": "2.16.0"}


@pytest.fixture(scope="module")
def index():
    with small_index() as index:
        for name, versions in RELEASES.items():
            for version in versions:
                index.add(name, version)
        index.add("jax", "0.6.2", requires=['jax-cuda12-plugin; extra == "cuda12"'])
        index.add("rembg", "1.0", requires=["onnxruntime-gpu"])
        index.add("onnxruntime-gpu", "1.18.0", folder="cuda12")
        yield index


@pytest.fixture
def project(tmp_path, index):
    return Project(tmp_path, only_index(index.url, os.environ))


def lock(project, cuda, settings, *flags):
    project.write("versions.toml", f'{settings}\n[[matrix]]\ncuda = "{cuda}"\ntorch = "{TORCH[cuda]}"\n')
    return run_here(project, "lock", *flags)


def versions(project):
    return {pin.name: pin.version for pin in read_lock(load(project.root / "versions.toml")[0].lock_file).pins}


@pytest.mark.parametrize(
    ("cuda", "wanted"),
    [
        ("11.7", {"onnxruntime-gpu": "1.18.1", "tensorflow": "2.14.1", "tensorrt": "8.5.3.1", "faiss-gpu": "1.7.2"}),
        ("11.7", {"bitsandbytes": "0.45.5", "transformers": "4.49.0", "cupy-cuda11x": "1.0"}),
        ("12.1", {"tensorflow": "2.17.1", "transformers": "4.51.3"}),
        ("12.8", {"onnxruntime-gpu": "1.26.0", "tensorflow": "2.20.0", "tensorrt": "10.13.0.35"}),
        ("13.2", {"onnxruntime-gpu": "1.27.0", "tensorrt": "11.4.0.106", "bitsandbytes": "0.51.0"}),
    ],
)
def test_the_newest_release_that_works_is_locked(project, cuda, wanted):
    names = [name.replace("onnxruntime-gpu", "rembg") for name in wanted]
    lock(project, cuda, f"packages = {names}").expect(0)
    assert versions(project).items() >= wanted.items()


@pytest.mark.parametrize(
    ("cuda", "package", "line"),
    [
        ("11.7", "onnxruntime-gpu>=1.20", 'Write "onnxruntime-gpu>=1.7,<1.19"'),
        ("12.1", "onnxruntime-gpu", 'Write "onnxruntime"'),  # its CUDA 12 builds need cuDNN 9
        ("13.2", "tensorflow", 'Write "tensorflow-cpu"'),
        ("11.7", "cupy-cuda12x", 'Write "cupy-cuda11x"'),
        ("11.7", "faiss-gpu-cu12", 'Write "faiss-gpu-cu11"'),
        ("13.2", "jax[cuda12]", 'Write "jax[cuda13]"'),
        ("13.2", "jax[cuda13]", "has no extra cuda13"),
        ("11.7", "transformers==4.51.3", 'Write "transformers<4.50"'),
    ],
)
def test_a_package_that_cannot_work_is_refused_with_the_line_to_write(project, cuda, package, line):
    assert line in lock(project, cuda, f'packages = "{package}"').expect(2).err
    assert not (project.root / "locks").exists()


def test_a_build_from_the_projects_own_index_is_not_held_to_pypis(project, index):
    own = (
        f'sources.onnxruntime-gpu.index = "a"\nindex = [{{ name = "a", url = "{index.url}/cuda12", explicit = true }}]'
    )
    project.write("pyproject.toml", f'[project]\nname = "a"\ndependencies = ["onnxruntime-gpu"]\n[tool.uv]\n{own}')
    lock(project, "12.1", 'requirements = "pyproject.toml"').expect(0)
    assert versions(project)["onnxruntime-gpu"] == "1.18.0"


@pytest.mark.parametrize(
    ("name", "waiver", "says"),
    [
        ("onnxruntime-gpu", "two-cuda-majors", "onnxruntime-gpu 1.27.0 is not built for the row's CUDA 11.7"),
        ("transformers", "torch-too-old", "transformers 4.51.3 does not work with torch 2.0.0"),
    ],
)
def test_a_lock_with_such_a_release_is_stale_unless_that_is_waived(project, name, waiver, says):
    lock(project, "11.7", f'packages = "{name}"\nwaive = "{waiver}"').expect(0)
    assert versions(project)[name] == RELEASES[name][-1]
    assert says in lock(project, "11.7", f'packages = "{name}"', "--locked").expect(2).err
    assert says in " ".join(lock(project, "11.7", f'packages = "{name}"').expect(0).out.split())
    assert versions(project)[name] == RELEASES[name][0]
