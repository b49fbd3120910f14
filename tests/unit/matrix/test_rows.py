import subprocess
import sys
from pathlib import Path

import pytest

from torchkiln.building.spec import build_spec
from torchkiln.matrix import check_names
from torchkiln.oci.references import embedded_repository
from torchkiln.row import Claims, Kubernetes, OwnDockerfile, Row

PUBLIC = Path(__file__).parent / "public"


@pytest.mark.parametrize("name", ["bagua", "runpod"])
def test_a_public_matrix_gives_its_owners_tags(rows, name):
    dockerfiles = dict.fromkeys(["training.Dockerfile", "builder.Dockerfile"], "ARG BASE\nFROM $BASE\n")
    loaded = rows((PUBLIC / f"{name}.toml").read_text(), dockerfiles)
    assert sorted(tag for row in loaded for tag in row.tags) == sorted((PUBLIC / f"{name}.tags").read_text().split())


def test_the_defaults(row_with, tmp_path):
    assert row_with() == Row(
        id="cuda11.7-torch2.0.0",
        root=tmp_path,
        cuda="11.7",
        torch="2.0.0",
        python="3.10",
        flavor="runtime",
        claims=Claims(cuda="11.7", torch="2.0.0", python="3.10", compiler=True, locked=("torch",)),
        repositories=("127.0.0.1:5959/pytorch",),
        tag_names=("2.0.0-cuda11.7-py3.10-runtime",),
        embedded=True,
        base="python:3.10-slim-bookworm",
    )


def test_each_setting_reaches_the_row(row_with, monkeypatch):
    monkeypatch.setattr(check_names, "CHECK_NAMES", frozenset({"some-check"}))
    row = row_with("""
        repository = ["acme/a", "docker.io/acme/a", "ghcr.io/acme/{flavor}"]
        tags = ["one", "one", "{torch}"]
        apt = "libgl1=1.6.0-1"
        env = { A = " $HOME {{x}} {cuda} ", B = 1, C = true, D = "" }
        target_gpus = ["T4", 8.6]
        oldest_driver = 470
        test = "true\\necho ${HOME} {cuda}"
        gpu_test = ["nvidia-smi"]
        waive = "Some_Check"
        timeout = 5
        allow_cpu = true
        gpu = [0, "GPU-1a2b"]
        gpu_runner = ["self-hosted", "gpu"]
        max_age = 30
        torch_index = "https://user:pw@mirror.example/whl/"
        apt_mirror = "http://mirror.example/debian"
        network = "host"
        builder = "remote"
        staging = "acme/staging"
        runner = "kubernetes"
    """)
    assert row.tags == ("acme/a:one", "acme/a:2.0.0", "ghcr.io/acme/runtime:one", "ghcr.io/acme/runtime:2.0.0")
    assert (row.apt, row.env) == (("libgl1=1.6.0-1",), {"A": " $HOME {x} 11.7 ", "B": "1", "C": "true", "D": ""})
    assert (row.claims.target_gpus, row.claims.oldest_driver) == (("T4", "8.6"), "470")
    assert (row.claims.tests, row.claims.gpu_tests) == (("true\necho ${HOME} {cuda}",), ("nvidia-smi",))
    assert (row.claims.waive, row.timeout, row.allow_cpu, row.max_age) == (("some-check",), 5, True, 30)
    assert (row.gpu, row.gpu_runner) == (("0", "GPU-1a2b"), ("self-hosted", "gpu"))
    assert (row.torch_index, row.apt_mirror) == ("https://user:pw@mirror.example/whl", "http://mirror.example/debian")
    assert (row.network, row.builder, row.staging, row.runner) == ("host", "remote", "acme/staging", "kubernetes")
    assert not row.embedded


def test_a_row_can_leave_out_the_compiler_unless_it_is_devel(rows):
    table = '[[matrix]]\ncuda = "11.7"\ntorch = "2.0.0"\nflavor = ["runtime", "devel"]\n'
    for line, expected in (("", ["g++", "g++"]), ("compiler = false", [None, "g++"])):
        assert [build_spec(row, None).arguments.get("TORCHKILN_COMPILER") for row in rows(table + line)] == expected


def test_tables_merge_and_lists_replace(rows, tmp_path):
    first, second = rows(
        """
        cuda = "11.7"
        apt = ["git"]
        env = { A = "1", B = "1" }
        [[matrix]]
        torch = "2.0.0"
        apt = []
        env = { B = "2" }
        kubernetes = { gpus = 0 }
        [[matrix]]
        torch = "2.0.1"
        [kubernetes]
        context = "prod"
        namespace = "ml"
        gpus = 2
        pod-template = "pod.yaml"
        """,
        {"pod.yaml": ""},
    )
    assert (first.apt, first.env) == ((), {"A": "1", "B": "2"})
    assert (second.apt, second.env) == (("git",), {"A": "1", "B": "1"})
    assert first.kubernetes == Kubernetes("prod", "ml", 0, tmp_path / "pod.yaml")
    assert second.kubernetes == Kubernetes("prod", "ml", 2, tmp_path / "pod.yaml")


@pytest.mark.parametrize(
    ("lines", "row_id", "tag"),
    [
        ('cuda = "11.7.1"', "cuda11.7-torch2.0.0", "2.0.0-cuda11.7.1-py3.10-runtime"),
        ('cuda = "cpu"', "cpu-torch2.0.0", "2.0.0-cpu-py3.10-runtime"),
        ('python = "3.9"', "cuda11.7-torch2.0.0", "2.0.0-cuda11.7-py3.9-runtime"),
        ('python = ["3.9"]\nflavor = "devel"', "cuda11.7-torch2.0.0-devel-py3.9", "2.0.0-cuda11.7-py3.9-devel"),
        (
            'vars = { z = [1], m = 2, a = ["x/y"] }',
            "cuda11.7-torch2.0.0-ax-y-z1",
            "2.0.0-cuda11.7-py3.10-runtime-ax-y-z1",
        ),
        ('flavor = "manylinux"\nbase = "b"', "cuda11.7-manylinux", "cuda11.7-manylinux"),
        ('name = "t{torch:short:nodot}"', "t20", "2.0.0-cuda11.7-py3.10-runtime"),
    ],
)
def test_ids_and_default_tags(row_with, lines, row_id, tag):
    row = row_with(lines)
    assert (row.id, row.tag_names) == (row_id, (tag,))


@pytest.mark.parametrize(
    ("lines", "base"),
    [
        ('python = "3.10.15"', "python:3.10.15-slim-bookworm"),
        ('flavor = "devel"', "nvidia/cuda:11.7.1-cudnn8-devel-ubuntu22.04"),
        ('flavor = "devel"\npython = "3.8"', "nvidia/cuda:11.7.1-cudnn8-devel-ubuntu20.04"),
        ('flavor = "devel"\ncuda = "12.8.0"\ntorch = "2.8.0"', "nvidia/cuda:12.8.0-cudnn-devel-ubuntu24.04"),
        ('flavor = "devel"\ncuda = "13.2"\ntorch = "2.16.0"', "python:3.12-slim-bookworm"),
        ('flavor = "devel"\npython = "3.11"\nbase = "acme/cuda:{cuda}"', "acme/cuda:11.7"),
    ],
)
def test_bases(row_with, lines, base):
    assert row_with(lines).base == base


@pytest.mark.parametrize(
    "lines",
    ['flavor = "devel"\npython = "3.11"', 'flavor = "devel"\ncuda = "10.2"\ntorch = "1.9.0"', 'flavor = "manylinux"'],
)
def test_a_row_with_no_default_base_asks_for_one(refusal_of, lines):
    assert "Set base" in refusal_of(lines)


def test_a_compiler_is_promised_by_devel_and_from_torch_2(rows):
    loaded = rows('[[matrix]]\ncuda = "11.7"\ntorch = ["1.13.1", "2.0.0"]\nflavor = ["runtime", "devel"]')
    assert [row.claims.compiler for row in loaded] == [False, True, True, True]


def test_defaults_pass_by_rows_that_cannot_use_them(rows):
    builder, cpu = rows("""
        torch = ["2.0.0", "2.0.1"]
        packages = "torchvision"
        target_gpus = "A100"
        apt = "git"
        [[matrix]]
        cuda = "11.7"
        flavor = "manylinux"
        base = "acme/builder"
        [[matrix]]
        cuda = "cpu"
        torch = "2.0.0"
    """)
    assert (builder.torch, builder.python, builder.packages, builder.has_lock) == (None, None, (), False)
    assert (builder.base, builder.apt) == ("acme/builder", ("git",))
    assert (cpu.packages, cpu.claims.target_gpus) == (("torchvision",), ())


def test_exclude(rows):
    loaded = rows("""
        exclude = [{ cuda = "cu117", os = "b" }, { torch = ["2.0.1", "2.1.0"], python = 3.10 }]
        [[matrix]]
        cuda = ["11.7.1", "11.8"]
        torch = ["2.0.0", "2.0.1"]
        vars = { os = ["a", "b"] }
        [[matrix]]
        cuda = "11.7"
        torch = "1.13.1"
    """)
    ids = ["cuda11.7-torch2.0.0-osa", "cuda11.8-torch2.0.0-osa", "cuda11.8-torch2.0.0-osb", "cuda11.7-torch1.13.1"]
    assert [row.id for row in loaded] == ids


def test_a_dockerfile_on_torchkiln(row_with, tmp_path):
    row = row_with(
        'dockerfile = "app/Dockerfile"\npackages = "einops"\nbuild_args = { B = "torchkiln" }\nsecrets = "id=a, env=A"',
        {"app/Dockerfile": "ARG B=ubuntu\nFROM $B\nCOPY --from=busybox /bin/sh /sh"},
    )
    assert row.dockerfile == OwnDockerfile(
        tmp_path / "app/Dockerfile", tmp_path / "app", True, ("busybox",), {"B": "torchkiln"}, ("id=a,env=A",)
    )
    assert (row.has_lock, row.packages, row.claims.python, row.claims.compiler) == (True, ("einops",), "3.10", True)


def test_no_compiler_is_promised_by_a_last_stage_from_elsewhere(row_with):
    row = row_with('dockerfile = "D"', {"D": "FROM torchkiln AS build\nFROM debian\nCOPY --from=build /opt /opt"})
    assert (row.has_lock, row.claims.compiler) == (True, False)


def test_a_dockerfile_that_brings_torch(rows, tmp_path):
    (row,) = rows(
        """
        packages = "torchvision"
        base = "ubuntu"
        env = { A = "1" }
        [[matrix]]
        cuda = "11.7"
        torch = "2.0.0"
        dockerfile = "app/Dockerfile"
        context = "."
        """,
        {"app/Dockerfile": "FROM pytorch/pytorch:2.0.0"},
    )
    assert (row.base, row.packages, row.env, row.has_lock, row.claims.compiler) == (None, (), {}, False, False)
    assert (row.dockerfile.context, row.tag_names) == (tmp_path, ("2.0.0-cuda11.7-runtime",))


@pytest.mark.parametrize(
    ("lines", "claimed"),
    [
        ("", None),
        ('build_args = { PYTHON = "{python}" }', None),
        ('tags = "23.04-py3"', None),
        ('tags = "numpy3.9"', None),
        ('python = "3.9"', "3.9"),
        ('tags = "p{python}"', "3.10"),
        ('tags = ["latest", "2.0-py311"]', "3.11"),
    ],
)
def test_its_python_is_claimed_only_where_it_is_named(row_with, lines, claimed):
    assert row_with(f'dockerfile = "D"\n{lines}', {"D": "FROM ubuntu"}).claims.python == claimed


def test_variables_replace_what_any_table_says(row_with, monkeypatch):
    settings = {
        "REPOSITORY": "ghcr.io/Acme/one, acme/two",
        "STAGING": "acme/staging",
        "GPU": "0,1",
        "NETWORK": "host",
        "BUILDER": "",
        "TORCH_INDEX": "http://127.0.0.1:1/whl",
        "APT_MIRROR": "http://127.0.0.1:1/debian",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"TORCHKILN_{name}", value)
    row = row_with('repository = "acme/file"\ngpu = "all"\nbuilder = "file"\nnetwork = "none"')
    assert (row.repositories, row.staging, row.gpu) == (("ghcr.io/acme/one", "acme/two"), "acme/staging", ("0", "1"))
    assert (row.network, row.builder) == ("host", "file")
    assert (row.torch_index, row.apt_mirror) == (settings["TORCH_INDEX"], settings["APT_MIRROR"])


@pytest.mark.parametrize(
    ("name", "value"), [("REPOSITORY", ""), ("REPOSITORY", " "), ("GPU", "H100"), ("REGISTRY_PORT", "70000")]
)
def test_a_bad_variable_is_named(refusal_of, monkeypatch, name, value):
    monkeypatch.setenv(f"TORCHKILN_{name}", value)
    assert f"TORCHKILN_{name}" in refusal_of('repository = "acme/file"')


def test_the_embedded_registry_can_move(row_with, monkeypatch):
    monkeypatch.setenv("TORCHKILN_REGISTRY_PORT", "6001")
    assert row_with().repositories == (embedded_repository(),) == ("127.0.0.1:6001/pytorch",)


def test_loading_needs_no_engine_and_no_network_library():
    code = "import sys, torchkiln.matrix; print(*{'docker', 'requests', 'kubernetes'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
