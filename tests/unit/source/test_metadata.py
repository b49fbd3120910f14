"""What is read of a source that cannot be run. A wrong answer is worse than none."""

import pytest

from torchkiln.compat.torch_extra import requirements_on_linux
from torchkiln.source_packages.metadata import Tree, read_metadata

OLD = "Metadata-Version: 2.1\nName: a\n"


def metadata(files):
    return read_metadata(Tree(tuple(files), lambda path: files.get(path, "").encode()))


def requires(files, extra=""):
    lines = metadata(files).requires
    return None if lines is None else [each.name for each in requirements_on_linux(lines, "3.12", extra)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("setup(name='a')", []),
        ("setuptools.setup(install_requires=['b', 'c; os_name == \"nt\"'])", ["b"]),
        ("needs = ['b']\nsetup(install_requires=needs)", ["b"]),
        (r"setup(install_requires='b  # why\nc')", ["b", "c"]),
        ("needs = ['b']\nif cuda: needs.append('c')\nsetup(install_requires=needs)", None),
        ("needs = ['b']\nif cuda: needs += ['c']\nsetup(install_requires=needs)", None),
        ("setup(install_requires=read('requirements.txt'))", None),
        ("setup(**options)", None),
        ("if cuda: setup(install_requires=['b'])\nelse: setup()", None),
        ("print 'old'", None),
    ],
)
def test_setup_py(text, expected):
    assert requires({"setup.py": text}) == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"pyproject.toml": "[project]\ndependencies = ['b']\noptional-dependencies.x = ['c']"}, ["b", "c"]),
        ({"pyproject.toml": "[project]\ndynamic = ['dependencies']"}, None),
        (
            {
                "pyproject.toml": "project.dynamic = ['dependencies']\ntool.setuptools.dynamic.dependencies.file = 'r'",
                "r": "# why\nb\n",
            },
            ["b"],
        ),
        ({"PKG-INFO": f"{OLD}Requires-Dist: b\nRequires-Dist: c; extra == 'y'\n"}, ["b"]),
        ({"PKG-INFO": OLD}, None),
        ({"PKG-INFO": OLD.replace("2.1", "2.4")}, []),
        ({"PKG-INFO": OLD.replace("2.1", "2.4") + "Dynamic: Requires-Dist\n"}, None),
        ({"PKG-INFO": OLD, "a.egg-info/PKG-INFO": OLD}, []),
        (
            {
                "PKG-INFO": OLD,
                "a.egg-info/PKG-INFO": OLD,
                "a.egg-info/requires.txt": "b\n\n[:os_name == 'posix']\nc\n[x]\nd\n[x:os_name == 'nt']\ne\n[y]\nf\n",
            },
            ["b", "c", "d"],
        ),
        ({"setup.py": "setup()", "setup.cfg": "[options]\ninstall_requires =\n  b>=1\n  c\n"}, ["b", "c"]),
    ],
)
def test_the_other_files(files, expected):
    assert requires(files, extra="x") == expected


def test_whether_it_has_kernels_and_needs_torch():
    assert metadata({"csrc/a.cu": ""}).has_cuda_files
    assert metadata({"third_party/a.cu": "", "setup.py": "kind = cpp.CUDAExtension if gpu else None"}).has_cuda_files
    assert not metadata({"third_party/cutlass/a.cu": "", "tests/a.cu": ""}).has_cuda_files
    assert metadata({"setup.py": "from torch.utils import cpp_extension"}).needs_torch_to_build
    assert not metadata({"setup.py": "try:\n import torch\nexcept ImportError: pass", "a.cu": ""}).needs_torch_to_build
    declared = {"pyproject.toml": "build-system.requires = ['torch>=2']"}
    assert metadata({**declared, "a.cpp": ""}).needs_torch_to_build and not metadata(declared).needs_torch_to_build
