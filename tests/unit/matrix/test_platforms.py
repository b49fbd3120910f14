"""`platform`, from the file to rows, recipes, locks and CI files."""

from pathlib import Path

import pytest
import yaml

from torchkiln import compat, load, select
from torchkiln.building.spec import build_spec
from torchkiln.cli import workflows
from torchkiln.cli.documents import row_document
from torchkiln.errors import ConfigError
from torchkiln.lock.file import Lock, Pin, parse_lock, request_of
from torchkiln.matrix.claims import claims_from
from torchkiln.matrix.ids import session_of
from torchkiln.oci.image import ImageConfig
from torchkiln.runners.base import Job
from torchkiln.runners.kubernetes.job import job_manifest, read_template
from torchkiln.target import AMD64, ARM64

PAIR = 'cuda = "13.2"\ntorch = "2.16.0"\n'
BOTH = f'{PAIR}platform = ["linux/amd64", "linux/arm64"]\n'


@pytest.fixture
def rows_of(tmp_path):
    def rows_of(*tables):
        (tmp_path / "versions.toml").write_text("".join(f"[[matrix]]\n{table}\n" for table in tables))
        return load(tmp_path / "versions.toml")

    return rows_of


@pytest.fixture
def refusal(rows_of):
    def refusal(*tables):
        with pytest.raises(ConfigError) as raised:
            rows_of(*tables)
        return f"{raised.value.message} {raised.value.hint}"

    return refusal


@pytest.mark.parametrize(
    ("typed", "platform"),
    [
        *((each, "linux/arm64") for each in ("arm64", "aarch64", "linux/arm64/v8", " Linux/ARM64 ", "arm64v8")),
        *((each, "linux/amd64") for each in ("x86_64", "amd64", "linux/amd64", "x86-64", "linux/x86_64")),
    ],
)
def test_spellings(rows_of, typed, platform):
    (row,) = rows_of(f'{PAIR}platform = "{typed}"')
    assert row.platform == row_document(row)["platform"] == claims_from(platform=typed).platform == platform


@pytest.mark.parametrize("typed", ['"linux/amd64, linux/arm64"', '["x86_64", "arm64", "aarch64"]'])
def test_lists(rows_of, typed):
    rows = rows_of(f"{PAIR}platform = {typed}")
    assert [row.platform for row in rows] == ["linux/amd64", "linux/arm64"]
    assert [select(rows, name) for name in ("x86_64", "linux/arm64", "aarch64")] == [rows[:1], rows[1:], rows[1:]]


def test_the_amd64_row_stays_what_it_was(rows_of):
    (before,) = rows_of(PAIR)
    amd64, arm64 = rows_of(BOTH)
    assert amd64 == before
    assert (request_of(amd64), build_spec(amd64, None).recipe) == (request_of(before), build_spec(before, None).recipe)
    assert (arm64.id, arm64.tags, arm64.lock_file.name) == (f"{before.id}-arm64", before.tags, f"{before.id}-arm64.txt")
    assert session_of(arm64) == ("build-cuda13.2", "torch2.16.0-arm64")
    assert request_of(arm64) == {**request_of(before), "platform": "linux/arm64"}
    assert build_spec(arm64, None).recipe != build_spec(before, None).recipe
    assert (amd64.siblings, arm64.siblings, before.siblings) == ((arm64,), (amd64,), ())
    assert [select([amd64, arm64], name) for name in ("amd64", "arm64", amd64.id)] == [[amd64], [arm64], [amd64]]


@pytest.mark.parametrize(("name", "ids"), [("ml", ["ml", "ml-arm64"]), ("ml-{arch}", ["ml-amd64", "ml-arm64"])])
def test_a_name_ends_in_arm64_once(rows_of, name, ids):
    assert [row.id for row in rows_of(f'{BOTH}name = "{name}"')] == ids


def test_tables_of_their_own_share_tags_too_and_arch_in_a_tag_parts_them(rows_of):
    amd64, arm64 = rows_of(f'{PAIR}packages = "einops"', f'{PAIR}platform = "arm64"')
    assert (amd64.siblings, arm64.siblings) == ((arm64,), (amd64,))
    assert [(row.tag_names, row.siblings) for row in rows_of(f'{BOTH}tags = "x-{{arch}}"')] == [
        (("x-amd64",), ()),
        (("x-arm64",), ()),
    ]


def test_vars_named_arch_and_platform_mean_what_they_did(rows_of):
    table = f'{PAIR}vars = {{ arch = "sm90", platform = ["aws", "gcp"] }}\ntags = "{{arch}}-{{platform}}"\n'
    assert [row.tag_names for row in rows_of(table + 'exclude = { platform = "gcp" }')] == [("sm90-aws",)]


def test_exclude(rows_of):
    rows = rows_of(f'{BOTH}flavor = ["runtime", "devel"]\nexclude = {{ flavor = "devel", platform = "aarch64" }}')
    assert [(row.flavor, row.platform, len(row.siblings)) for row in rows] == [
        ("runtime", "linux/amd64", 1),
        ("runtime", "linux/arm64", 1),
        ("devel", "linux/amd64", 0),
    ]


@pytest.mark.parametrize(
    ("tables", "words"),
    [
        ([f'{PAIR}platform = "linux/arm/v7"'], "is not a platform that torchkiln builds for"),
        ([f'{PAIR}platform = "darwin/arm64"'], "Docker on a Mac runs Linux images"),
        ([f'{PAIR}platforms = "arm64"'], 'Did you mean "platform"?'),
        ([f'{BOTH}gpu_runner = ["self-hosted", "x64"]'], "Both platforms would go to the same runners"),
        ([f'{BOTH}ci_runner = "ubuntu-latest-8-cores"'], "Both platforms would go to the same runners"),
        ([f'{BOTH}exclude = {{ platform = "arm65" }}'], "is not a platform"),
        ([f'{BOTH}tags = ["x", "x-{{arch}}"]'], "share all of their tags and repositories, or none"),
        ([f'{PAIR}tags = "x"', 'cuda = "cpu"\ntorch = "2.16.0"\nplatform = "arm64"\ntags = "x"'], "cuda is the same"),
        ([f'{PAIR}tags = "x"', f'{PAIR}platform = "arm64"\ntags = "x"\nsign = true'], "`sign` is the same"),
        (['cuda = "11.7"\ntorch = "2.0.0"\nplatform = "arm64"'], "torch 2.0.0 on arm64 has no build for CUDA 11.7"),
        (['cuda = "12.8"\ntorch = "2.8.0"\nplatform = "arm64"'], "It has builds for 12.9"),
        ([f'{BOTH}target_gpus = "T4"'], "torch 2.16.0 on arm64 for CUDA 13.2 cannot run on T4"),
        ([f'{BOTH}target_gpus = "Jetson AGX Orin"'], "Jetson is another stack"),
        ([f'{PAIR}platform = "arm64"\ntarget_gpus = "8.7"'], "Jetson is another stack"),
        ([f'{PAIR}platform = "l4t"'], "Jetson is another stack"),
        (['cuda = "rocm6.4"\ntorch = "2.8.0"'], "ROCm, which is not supported"),
        (['cuda = "cpu"\ntorch = "2.8.0+rocm6.4"'], "ROCm, which is not supported"),
        ([f'{PAIR}rocm = "6.4"'], "ROCm, which is not supported"),
        ([f'{PAIR}target_gpus = "MI300X"'], "ROCm, which is not supported"),
        (['cuda = "xpu"\ntorch = "2.8.0"'], "XPU, which is not supported"),
        (['cuda = "cpu"\ntorch = "2.8.0+xpu"'], "XPU, which is not supported"),
        ([f'{BOTH}gpu_runner = {{ arm64 = "a", aarch64 = "b" }}'], "names a platform twice"),
        ([f'{BOTH}gpu_runner = {{ gpu = "a" }}'], "is not a platform"),
    ],
)
def test_refusals(refusal, tables, words):
    assert words in refusal(*tables)


def test_a_gpu_binds_only_where_it_exists(rows_of):
    amd64, arm64 = rows_of(f'{BOTH}target_gpus = ["H100", "GH200", "DGX Spark"]')
    assert (amd64.claims.target_gpus, arm64.claims.target_gpus) == (("H100",), ("H100", "GH200", "DGX Spark"))
    older = 'cuda = "12.6"\ntorch = "2.11.0"\nplatform = ["amd64", "arm64"]\ntarget_gpus = ["P100", "GH200"]'
    assert [row.claims.target_gpus for row in rows_of(older)] == [("P100",), ("GH200",)]
    for platform in ("", 'platform = "amd64"'):  # with no arm64 row to bind, it is not dropped unseen
        (alone,) = rows_of(f'{PAIR}target_gpus = "GH200"\n{platform}')
        assert alone.claims.target_gpus == ("GH200",)


def test_facts():
    arm = compat.releases(ARM64)
    assert {version for version, each in arm.items() if each.pypi_cuda == "cpu"} == {
        version for version in arm if compat.numbers(version) < (2, 11)
    }
    assert all(each.builds for version, each in arm.items() if compat.numbers(version) >= (2, 4))
    assert all(each.pypi_cuda in ("cpu", *each.builds) for each in arm.values())
    assert compat.can_run("2.16.0", "13.2", (7, 5), AMD64) is True
    assert compat.can_run("2.16.0", "13.2", (7, 5), ARM64) is False
    assert compat.can_run("2.9.0", "12.8", (7, 5), ARM64) is None  # second-hand, so it refuses nothing


def test_markers_and_dockerfiles_see_the_rows_own_platform(rows_of, tmp_path):
    (tmp_path / "pyproject.toml").write_text(
        "[project]\nname = 'x'\nversion = '1'\n"
        """dependencies = ["mkl; platform_machine == 'x86_64'", "nvpl; platform_machine == 'aarch64'"]"""
    )
    (tmp_path / "Dockerfile").write_text("FROM example.com/tools-$TARGETARCH AS tools\nFROM torchkiln\n")
    rows = rows_of(f'{BOTH}requirements = "pyproject.toml"\ndockerfile = "Dockerfile"')
    assert [(row.packages, row.dockerfile.images) for row in rows] == [
        (("mkl",), ("example.com/tools-amd64",)),
        (("nvpl",), ("example.com/tools-arm64",)),
    ]


@pytest.mark.parametrize(
    ("version", "size", "variant", "others", "refused"),
    [
        ("2.5.1", 90_000_000, "cu124", [], "aarch64 build for the CPU"),
        ("2.5.1", 90_000_000, None, [], "build for cpu"),
        ("2.5.1+cpu", 90_000_000, "cu124", [], "build for cpu"),
        ("2.5.1", 2_300_000_000, "cu124", [], None),
        ("2.5.1", 400_000_000, "cu124", ["nvidia-cudnn-cu12"], None),
    ],
)
def test_a_cuda_lock_never_has_a_cpu_wheel(rows_of, version, size, variant, others, refused):
    (row,) = rows_of('cuda = "12.4"\ntorch = "2.5.1"\nplatform = "arm64"')
    hashes = ("0" * 64,)
    lock = Lock(
        request_of(row), (*(Pin(name, "1", hashes) for name in others), Pin("torch", version, hashes, size, variant))
    )
    if refused:
        with pytest.raises(ConfigError, match=refused):
            parse_lock(str(lock))
    else:
        assert parse_lock(str(lock)) == lock


@pytest.mark.parametrize(
    ("settings", "ci", "gpu"),
    [
        ("", [["ubuntu-24.04"], ["ubuntu-24.04-arm"]], [[], []]),
        ('ci_runner = "ubuntu-22.04"', [["ubuntu-22.04"], ["ubuntu-22.04-arm"]], [[], []]),
        ('ci_runner = { aarch64 = "graviton" }', [["ubuntu-24.04"], ["graviton"]], [[], []]),
        ('gpu_runner = { amd64 = "h100", "linux/arm64" = ["a", "b"] }', None, [["h100"], ["a", "b"]]),
        ('gpu_runner = ["self-hosted", "g"]', None, [["self-hosted", "g", "X64"], ["self-hosted", "g", "ARM64"]]),
        ('gpu_runner = "self-hosted"\nrunner = "slurm"', None, [["self-hosted"], ["self-hosted"]]),
    ],
)
def test_each_row_has_runners_of_its_own_architecture(rows_of, settings, ci, gpu):
    rows = rows_of(BOTH + settings)
    assert [list(row.gpu_runner) for row in rows] == gpu
    assert ci is None or [list(row.ci_runner) for row in rows] == ci


def test_ci_files_send_each_row_to_its_runner(rows_of, tmp_path):
    rows = rows_of(f'{BOTH}gpu_runner = {{ amd64 = "h100", arm64 = "gh200" }}')
    files = workflows.render(Path("versions.toml"), rows, "source", ["main"])
    for workflow, job in [("publish", "build"), ("pull-request", "test"), ("upgrade", "test")]:
        jobs = yaml.safe_load(files[f".github/workflows/torchkiln-{workflow}.yml"])["jobs"]
        assert jobs[job]["runs-on"] == "${{ matrix.row.runner }}"

    jobs = yaml.safe_load(workflows.gitlab_files(tmp_path / "versions.toml", rows).texts[".gitlab-ci.yml"])
    for name, builder, card in [("amd64", ["docker"], ["h100"]), ("arm64", ["docker", "arm64"], ["gh200"])]:
        test, build, publish = (jobs[f"torchkiln-{name}-{step}"] for step in ("test", "build", "publish"))
        assert (test["tags"], build["tags"], publish["tags"]) == (builder, builder, card)
        commands = [*test["script"], *(job["variables"]["TORCHKILN_TASK"] for job in (build, publish))]
        assert all(command.endswith(f" --only {name}") for command in commands)
        assert publish["dependencies"] == [f"torchkiln-{name}-build"]
    assert (jobs["torchkiln-lock"]["stage"], jobs["torchkiln-lock"]["artifacts"]["paths"]) == (".pre", ["locks"])


@pytest.mark.parametrize("architecture", [AMD64, ARM64])
def test_a_kubernetes_job_selects_its_images_architecture(architecture):
    job = Job(ImageConfig("image", architecture.platform), ("true",), timeout=1)
    pod = job_manifest("name", job, read_template(None), deadline=1, keep=1)["spec"]["template"]["spec"]
    assert pod["nodeSelector"] == {"kubernetes.io/arch": architecture.name}
