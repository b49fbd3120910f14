"""Wheel layers that the host makes, against uv's own installs, other engines and other programs."""

import hashlib
import json
import os
import random
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import docker
import pytest
import uv
import zstandard

from support.awkward_wheels import awkward_project, publish_and_check
from support.contents import LISTING, files_in_image, settings_of, wheel_layers
from support.in_process import run_here
from support.index import only_index, sdist, small_index
from support.nvcc import TOOLS
from support.project import Project, digest_in, finish, registry_get, unique
from support.published import stored_compression
from support.registries import proxy
from support.sandbox import ROOT, sandbox
from support.wheels import EVERY_KIND, FILENAME, make_wheel, write_huge_wheel, write_layer
from torchkiln.layers.wheel import installed_files

SITE = "lib/python3.10/site-packages"
ROW = '[[matrix]]\ncuda = "11.3"\ntorch = "1.12.0"\ntags = "one"\n'
TOOLKIT = [
    "cu13/bin/nvcc",
    "cu13/include/a.h",
    "cu13/lib/libcudart.so.13",
    "cudnn/include/cudnn.h",
    "nccl/lib/libnccl.so.2",
]
NOISE = random.Random(0).randbytes(21_000_000)


@pytest.fixture(scope="module")
def index():
    with small_index() as index:
        index.add_file("my-pkg", FILENAME, make_wheel(EVERY_KIND))
        index.add_file("source", *sdist("source"))
        index.add("nvidia-toolkit", "1.0", files={f"nvidia/{name}": name for name in TOOLKIT} | {"noise": NOISE})
        index.add("linked", "1.0")
        yield index


@pytest.fixture
def project(tmp_path, index, repository):
    env = {"DOUBLE_GATE": "1", "DOUBLE_GPU": "1", "TORCHKILN_NETWORK": "host", "TORCHKILN_TORCH_INDEX": index.url}
    project = Project(tmp_path / "project", {**only_index(index.url, os.environ), **env})
    packages = ["my-pkg", "nvidia-toolkit", "nvidia-cuda-nvrtc-cu11"]
    yield project.write("versions.toml", f'repository = "{repository}"\npackages = {json.dumps(packages)}\n{ROW}')
    project.run("clean", "--file=versions.toml")


@pytest.mark.parametrize("store", ["classic", "containerd"])
@pytest.mark.parametrize("own_steps", [False, True])
def test_the_host_and_the_engine_make_the_same_image(project, index, repository, request, store, own_steps):
    project.env |= request.getfixturevalue("second_engine") if store == "containerd" else {}
    project.edit(
        "versions.toml", '"my-pkg"', f'"my-pkg", "source", "linked @ {index.url}/simple/linked-1.0-py3-none-any.whl"'
    )
    if own_steps:
        project.write("Dockerfile", "FROM torchkiln\nRUN hello >/said && sha256sum /opt/torchkiln/lib/cuda/* >/sums\n")
        project.edit("versions.toml", "[[matrix]]", 'dockerfile = "Dockerfile"\n[[matrix]]')
    made = []
    for where in ("engine", "host"):
        ran = project.run("push-all", "--force", TORCHKILN_LAYERS=where).expect(0)
        assert ("The builder installs the wheels" in ran.out) == (where == "engine")
        assert stored_compression(repository, "one")[1] == "gzip"
        project.run("clean", "--file=versions.toml").expect(0)
        project.docker("pull", image := f"{repository}:one")
        made.append((files_in_image(project, image), settings_of(project, image)))
        project.docker("rmi", image)
    assert f"opt/torchkiln/{SITE}/nvidia/cu13/lib/libnccl.so" in made[0][0]
    assert made[0] == made[1]


def test_the_builder_treats_overlaps_data_folders_and_signed_urls_as_the_host_does(tmp_path, repository):
    with awkward_project(tmp_path, repository) as project:
        _, by_builder = publish_and_check(project, repository, "engine")
        _, by_host = publish_and_check(project, repository, "host")
    assert by_builder == by_host


def test_an_image_that_was_only_built_is_uploaded_without_saving_its_wheels(project, repository, monkeypatch):
    run_here(project, "build").expect(0)
    saved, save = [], docker.APIClient.get_image

    def note_layers(api, image, *rest):
        saved.append(api.inspect_image(image)["RootFS"]["Layers"])
        return save(api, image, *rest)

    monkeypatch.setattr(docker.APIClient, "get_image", note_layers)
    assert run_here(project, "push-all", "--json").expect(0).row["action"] == "retag"
    assert stored_compression(repository, "one")[1] == "gzip"
    project.docker("pull", f"{repository}:one")
    assert len(saved) == 1 and not set(saved[0]) & set(wheel_layers(project, f"{repository}:one").values())
    project.docker("rmi", f"{repository}:one")


def test_containerd_pushes_a_dockerfiles_layers_itself_though_it_was_sent_plain_tars(
    project, repository, second_engine
):
    project.env |= second_engine
    project.run("push-all").expect(0)
    project.write("Dockerfile", "FROM torchkiln\nCOPY Dockerfile /\n")
    project.edit("versions.toml", "[[matrix]]", 'dockerfile = "Dockerfile"\n[[matrix]]')
    ran = project.run("push-all").expect(0)
    assert "The engine pushes the image" in ran.out and "of it sent" not in ran.out
    assert stored_compression(repository, "one")[1] == "gzip"


def test_a_fresh_classic_engine_sends_no_layer_twice(project, repository, tmp_path):
    host, _, name = repository.partition("/")
    sent = []

    def count(handler):
        sent.append(int(handler.headers.get("Content-Length", 0)))

    with proxy(host, count) as address:
        project.env["TORCHKILN_REPOSITORY"] = f"{address}/{name}"
        project.run("push-all").expect(0)
        assert sum(sent) > len(NOISE)
        project.edit("versions.toml", '"my-pkg"', '"my-pkg", "linked"')
        sent.clear()
        with sandbox(5250) as engine:
            fresh = project.clone(tmp_path / "fresh", engine)
            # The staging repository is new, and mounts what the published one has.
            row = fresh.run("push-all", "--json", TORCHKILN_STAGING=f"{address}/{name}-staging").expect(0).row
    assert (row["action"], row["digest"]) == ("build", digest_in(repository, "one"))
    assert sum(sent) < 5_000_000


@pytest.mark.parametrize("store", ["classic", "containerd"])
def test_a_fresh_engine_takes_apts_packages_from_the_published_image(project, repository, tmp_path, store):
    project.edit("versions.toml", "[[matrix]]", 'apt = "hello"\nmax_age = 9000\n[[matrix]]')
    project.run("push-all").expect(0)
    project.edit("versions.toml", '"my-pkg"', '"my-pkg", "linked", "source"')
    with sandbox(5250, store) as engine:
        fresh = project.clone(tmp_path / "fresh", engine | {"TORCHKILN_APT_MIRROR": "http://127.0.0.1:9/debian"})
        assert fresh.run("push-all", "--json").expect(0).row["action"] == "build"
        assert fresh.docker("run", "--rm", f"{repository}:one", "/usr/bin/hello") == "Hello, world!"
        assert "could not download" in fresh.run("push-all", "--force").expect(3).err
        for old, new in [('"hello"', '["hello", "sl"]'), ("max_age = 9000", "max_age = 0")]:
            fresh.run("clean").expect(0)
            fresh.edit("versions.toml", old, new)
            assert "could not download" in fresh.run("push-all").expect(3).err
            fresh.edit("versions.toml", new, old)


def test_a_kill_and_a_full_disk_while_compressing_leave_the_next_run_correct(project, repository):
    project.run("push-all").expect(0)
    before = digest_in(repository, "one")
    project.edit("versions.toml", "[[matrix]]", 'compression = "zstd"\n[[matrix]]')
    work, run = Path(os.environ["TORCHKILN_STATE"], "layers/work"), project.start("push-all")
    while not any(map(is_zstd, work.glob("*/*"))):
        assert run.poll() is None
    run.kill()
    finish(run)
    project.launcher = ("prlimit", "--fsize=10000000")  # a write past that fails, as on a full disk
    project.run("push-all").expect(3)
    assert digest_in(repository, "one") == before
    project.launcher = ()
    assert project.run("push-all", "--json").expect(0).row["action"] == "retag"
    assert stored_compression(repository, "one")[1] == "zstd"


def is_zstd(path):
    with suppress(FileNotFoundError), path.open("rb") as file:
        return file.read(4) == zstandard.FRAME_HEADER


def test_wheel_layers_go_to_staging_before_the_gate_and_nothing_else_does(project, repository):
    staging = f"{repository}-staging"
    project.run("push-all", TORCHKILN_STAGING=staging, DOUBLE_FAIL="1", hooks={"before:run_gate": "sleep 2"}).expect(1)
    project.run("push-all").expect(0)
    manifest = registry_get(repository, "manifests/one").json()
    history = registry_get(repository, f"blobs/{manifest['config']['digest']}").json()["history"]
    steps = [step.get("created_by", "") for step in history if not step.get("empty_layer")]
    staged = [registry_get(staging, f"blobs/{layer['digest']}", "HEAD").ok for layer in manifest["layers"]]
    assert staged == [step.startswith("WHEELS") for step in steps]
    assert registry_get(staging, "tags/list").status_code == 404


def test_a_full_disk_during_a_download_leaves_the_next_run_correct(project, repository, tmp_path):
    project.run("lock").expect(0)
    (state := tmp_path / "small").mkdir()
    script = """
        mount -t tmpfs -o size=600m none "$TORCHKILN_STATE"
        export FILL='cd $TORCHKILN_STATE; head -c 10m /dev/zero >a; cat /dev/zero >b 2>/dev/null; rm a'
        DOUBLE_HOOKS='{"after:prepare": "eval $FILL"}' "$@"
        echo "first: $?" && rm "$TORCHKILN_STATE/b" && "$@" && "$1" "$2" clean --file=versions.toml
    """
    command = ["unshare", "--mount", "sh", "-c", script, "-", sys.executable, ROOT / "tests/support/doubled.py"]
    ran = project.call(*command, "push-all", TORCHKILN_STATE=str(state)).expect(0)
    assert "first: 3" in ran.out and "builder installs" not in ran.out, ran.text
    assert "No space left" in ran.err or "A disk may be full" in ran.err, ran.text  # the download or buildx is first
    noise = project.docker("run", "--rm", f"{repository}:one", "sha256sum", f"/opt/torchkiln/{SITE}/noise")
    assert noise.split()[0] == hashlib.sha256(NOISE).hexdigest()
    project.docker("rmi", f"{repository}:one")


def test_the_builder_takes_over_where_the_host_cannot_download(project, index, monkeypatch):
    project.run("lock").expect(0)

    def refuse_the_host(handler):
        return 401 if handler.headers["User-Agent"] == "torchkiln" else None

    with proxy(index.url.removeprefix("http://"), refuse_the_host) as address:
        ran = project.run("build", "--force", PIP_INDEX_URL=f"http://{address}/simple").expect(0)
    assert "The builder installs the wheels, which is slower, as this machine could not download" in ran.out


@pytest.mark.parametrize("compression", ["gzip", "zstd"])
def test_skopeo_podman_and_apptainer_read_the_layers(project, repository, tmp_path, compression):
    project.edit("versions.toml", "[[matrix]]", f'compression = "{compression}"\n[[matrix]]')
    tools = TOOLS / "readers"
    subprocess.run([ROOT / "scripts/conda-forge", tools, "skopeo", "podman", "apptainer"], check=True)
    project.run("push-all").expect(0)
    image = f"{repository}:one"
    expected = files_in_image(project, image, f"/opt/torchkiln/{SITE}/my_pkg")
    project.docker("rmi", image)
    (policy := tmp_path / "policy.json").write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
    env = {"PATH": f"{tools}/bin:{os.environ['PATH']}", "APPTAINER_CACHEDIR": str(tmp_path / "cache")}

    def call(*command):
        return project.call(*command, **env).expect(0).out.strip()

    def files_under(root):
        return json.loads(call(sys.executable, "-c", LISTING, f"{root}/opt/torchkiln/{SITE}/my_pkg"))

    def sources(files):
        return {path: fields for path, fields in files.items() if "__pycache__" not in path}

    copy = ["skopeo", f"--policy={policy}", "copy", "--src-tls-verify=false", "--dest-decompress", f"docker://{image}"]
    call(*copy, f"dir:{tmp_path}/skopeo")
    config = registry_get(repository, "manifests/one").json()["config"]["digest"]
    for diff_id in registry_get(repository, f"blobs/{config}").json()["rootfs"]["diff_ids"]:
        assert (tmp_path / "skopeo" / diff_id[7:]).is_file()  # named by the hash of what skopeo inflated

    podman = ["podman", f"--root={tmp_path}/podman", f"--runroot=/run/{unique()}", "--storage-driver=vfs"]
    podman += ["--runtime=/bin/true", "--cgroup-manager=cgroupfs", "--events-backend=none"]
    call(*podman, "pull", "--tls-verify=false", f"--signature-policy={policy}", image)
    assert sources(files_under(call(*podman, "image", "mount", image))) == sources(expected)
    call(*podman, "rmi", "--force", image)

    call("apptainer", "build", "--no-https", "--sandbox", tmp_path / "apptainer", f"docker://{image}")
    assert sources(files_under(tmp_path / "apptainer")) == sources(expected)


def test_a_member_of_over_4_gb(tmp_path):
    digest = write_huge_wheel(path := tmp_path / FILENAME, 4_400_000_000)
    with path.open("rb") as source, (tmp_path / "layer").open("wb") as target:
        write_layer(installed_files(source, FILENAME, "3.10"), target)
    script = f"set -o pipefail; gzip -d <layer | tar -xO opt/torchkiln/{SITE}/huge | sha256sum; rm layer *.whl"
    assert Project(tmp_path).call("bash", "-ec", script).expect(0).out.split()[0] == digest


def test_the_real_image_has_the_files_that_uv_installs(shipped, torch_image):
    lock = shipped.root / "locks/cuda11.7-torch2.0.0.txt"
    shutil.copy(uv.find_uv_bin(), shipped.root / "uv")
    shutil.copy(os.environ.get("SSL_CERT_FILE") or "/etc/ssl/certs/ca-certificates.crt", shipped.root / "ca.pem")
    shipped.write("listing.py", LISTING)
    install = "/uv pip install -q --no-config --no-cache --no-deps --require-hashes --prefix /out -r /lock.txt"
    options = ["--network=host", "--env=SSL_CERT_FILE=/ca.pem", "--env=UV_CONSTRAINT="]
    container = shipped.docker("create", *options, torch_image, "sh", "-c", f"{install} && python /listing.py /out")
    try:
        for source, name in ((lock, "lock.txt"), *((name, name) for name in ("uv", "ca.pem", "listing.py"))):
            shipped.docker("cp", str(source), f"{container}:/{name}")
        theirs = json.loads(shipped.docker("start", "--attach", container))
    finally:
        shipped.docker("rm", "--force", container)
    ours = files_in_image(shipped, torch_image, "/opt/torchkiln")

    del theirs[".lock"]  # uv's own
    compiled = {path for path in ours if "__pycache__" in path.split("/")}
    assert len(theirs) > 15_000
    assert [path for path in theirs if path not in compiled and ours.get(path) != theirs[path]] == []
    added = {path for path in ours.keys() - theirs.keys() - compiled if not path.startswith("lib/cuda")}
    of_the_environment = {"pyvenv.cfg", "lib64", "include", "bin/python", "bin/python3", "bin/python3.10"}
    of_the_environment |= {"bin/activate", "bin/activate.csh", "bin/activate.fish", "bin/Activate.ps1"}
    assert added - of_the_environment == {"constraints.txt", f"{SITE}/_torchkiln_startup.py", f"{SITE}/torchkiln.pth"}

    script = "pip check && pip uninstall -qy sympy && ! command -v isympy && ! python -c 'import sympy'"
    script += " && pip install -q sympy && isympy --version"
    shipped.docker(
        "run",
        "--rm",
        "--network=host",
        f"--volume={shipped.root}/ca.pem:/ca.pem",
        "--env=PIP_CERT=/ca.pem",
        torch_image,
        "sh",
        "-c",
        script,
    )
