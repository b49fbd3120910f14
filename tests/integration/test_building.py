"""The one Dockerfile, for real, with tiny stand-ins for the wheels."""

import json
import os
import ssl
import subprocess
import time
from pathlib import Path

import pytest
import requests
import trustme

from support.contents import files_in_image, settings_of, wheel_layers
from support.git import commit_all
from support.index import LARGE, only_index, small_index
from support.project import Project, unique
from support.registries import serving

OLD_ROW = '[[matrix]]\ncuda = "11.3"\ntorch = "1.12.0"\n'  # needs no compiler, so it builds in seconds


@pytest.fixture(scope="module")
def index():
    with small_index() as index:
        yield index


@pytest.fixture
def project(tmp_path, index):
    # The index is on the host's loopback.
    env = {"DOUBLE_GATE": "1", "TORCHKILN_NETWORK": "host", "TORCHKILN_TORCH_INDEX": index.url}
    project = Project(tmp_path / "a prøject", {**only_index(index.url, os.environ), **env})
    yield project
    project.run("clean", "--file", "versions.toml")


def build(project, *flags, **env):
    return project.run("build", "--json", *flags, **env).expect(0).row["image"]


def python(project, image, code, *options):
    return project.docker("run", "--rm", "--network=none", *options, image, "python", "-c", code)


def test_source_date_epoch_reaches_a_build_only_as_the_rows_own_argument(project):
    """From Docker 28.2 it is in the cache key of each WORKDIR, and CI has a new one in every run."""
    project.write(
        "Dockerfile", "FROM scratch\nARG SOURCE_DATE_EPOCH\nLABEL epoch=$SOURCE_DATE_EPOCH\nCOPY Dockerfile /\n"
    )
    for settings, expected in [("", ""), ('build_args = { SOURCE_DATE_EPOCH = "5" }', "5")]:
        project.write("versions.toml", f'dockerfile = "Dockerfile"\n{settings}\n{OLD_ROW}')
        image = build(project, SOURCE_DATE_EPOCH="86400")
        assert project.docker("inspect", "--format={{.Config.Labels.epoch}}", image) == expected


def test_a_row_from_the_torch_index_with_variables_that_stay_text(project):
    nasty = 'a "b" $HOME \\ `c` <<EOF #d'
    startup = "user = 1234\nworkdir = '/work'\nentrypoint = 'env'\nlabels = { team = 'vision' }\n"
    project.write("versions.toml", f"packages = 'torchvision'\nenv = {{ NASTY = '{nasty}' }}\n{startup}{OLD_ROW}")
    assert "locks/cuda11.3-torch1.12.0.txt is missing" in project.run("build", "--locked").expect(2).err
    image = build(project)
    code = "import os, torch, torchvision; print(torch.__version__, torchvision.__version__, os.environ['NASTY'])"
    assert python(project, image, code, "--user=12345") == f"1.12.0+cu113 0.13.0+cu113 {nasty}"
    assert python(project, image, "import os, torch; print(os.path.exists(torch.__cached__))", "--user=12345") == "True"
    links = project.docker("run", "--rm", image, "ls", "-L", "/opt/torchkiln/lib/cuda")
    assert links.split() == ["libnvrtc-builtins.so.11.3", "libnvrtc.so"]
    labels = json.loads(project.docker("inspect", "--format={{json .Config.Labels}}", image))
    assert labels["org.opencontainers.image.version"] == "1.12.0"

    (shown,) = project.run("show", "--json").expect(0).json["rows"]
    assembled = files_in_image(project, image), settings_of(project, image)
    assert "torch" in wheel_layers(project, image)
    project.docker("rmi", image)
    subprocess.run(shown["command"], cwd=shown["folder"], check=True, capture_output=True)
    assert (files_in_image(project, image), settings_of(project, image)) == assembled
    assert python(project, image, "import torch; print(torch.__version__)") == "1.12.0+cu113"


def test_a_base_whose_shell_activates_conda_does_not_take_torch_from_a_login(project):
    step = "RUN echo 'PATH=/usr/local/bin:$PATH # as conda activate does' >>/root/.bashrc"
    project.write("base/Dockerfile", f"FROM python:3.10-slim-bookworm\n{step}\n")
    project.docker("buildx", "build", "--load", "--tag", base := f"{unique()}:1", "base")
    project.write("versions.toml", f'base = "{base}"\nenv = {{ OURS = "a b" }}\n{OLD_ROW}')
    script = "python -c 'import os, torch; print(torch.__version__, os.environ[\"OURS\"])'"
    assert project.docker("run", "--rm", build(project), "su", "-", "-c", script) == "1.12.0+cu113 a b"
    project.docker("rmi", base)


def test_the_history_names_the_right_layers_on_a_base_of_the_users_own(project, index):
    """With three more steps in the base, BuildKit lets two stages on one parent overwrite each other's."""
    index.add("noisy", "1.0", files={"noise": os.urandom(3_000_000)})
    project.write("base/Dockerfile", "FROM python:3.10-slim-bookworm\n" + "RUN true\n" * 3)
    project.docker("buildx", "build", "--load", "--tag", base := f"{unique()}:1", "base")
    project.write("versions.toml", f'base = "{base}"\ncompiler = false\npackages = "noisy"\n{OLD_ROW}')
    ran = project.run("build", "--json").expect(0)
    history = project.docker("history", "--no-trunc", "--format={{.Size}} {{.CreatedBy}}", ran.row["image"])
    assert [line.split()[0][:2] for line in history.splitlines() if "noisy" in line] in (["3M"], ["3."])
    assert "other packages 3." in ran.err and "apt's packages" not in ran.err
    project.run("clean", "--file", "versions.toml")
    project.docker("rmi", base)


def test_torch_is_downloaded_once_and_before_buildx_is_done_with_the_base(project, index):
    def downloads():
        return [path for path in index.requests if path.startswith("/cu113/torch-") and path.endswith(".whl")]

    def answer_once_torch_is_asked_for(handler):
        deadline = time.monotonic() + 60
        while not downloads() and time.monotonic() < deadline:
            time.sleep(0.05)
        answers.append(len(downloads()))
        handler.reply(200)

    answers, base = [], f"{unique()}:1"
    with serving(answer_once_torch_is_asked_for) as address:
        wait = f"ONBUILD RUN python -c \"import urllib.request as web; web.urlopen('http://{address}')\""
        project.write("base/Dockerfile", f"FROM python:3.10-slim-bookworm\n{wait}\n")
        project.docker("buildx", "build", "--load", "--tag", base, "base")
        project.write("versions.toml", f'base = "{base}"\n{OLD_ROW}').run("lock").expect(0)
        index.requests.clear()
        ran = project.run("build", "--locked").expect(0)
    assert answers[0] == len(downloads()) == 1 and "0 of 1 wheels cached" in ran.out
    project.run("clean", "--file", "versions.toml")
    project.docker("rmi", base)


def test_a_lock_that_the_run_writes_is_an_uncommitted_change(project):
    project.write("versions.toml", OLD_ROW)
    commit_all(project.root)
    ran = project.run("build", "--json").expect(0)
    assert "locks/cuda11.3-torch1.12.0.txt is not committed" in ran.err
    labels = json.loads(project.docker("inspect", "--format={{json .Config.Labels}}", ran.row["image"]))
    assert labels["org.opencontainers.image.revision"].endswith("-dirty")


def test_a_cpu_row(project):
    project.write("versions.toml", OLD_ROW.replace("11.3", "cpu"))
    code = "import os, torch; print(torch.__version__, 'NVIDIA_VISIBLE_DEVICES' in os.environ)"
    assert python(project, build(project), code) == "1.12.0+cpu False"


def test_large_layers_are_the_same_whatever_the_row_the_base_or_the_engine(project, tmp_path, second_engine):
    base = f"{unique()}:1"
    project.write("base/Dockerfile", "FROM python:3.10-slim-bookworm\nRUN mkdir -m 700 /opt/x && chmod 775 /opt\n")
    wheels = '["nvidia-cuda-nvrtc-cu11", "nvidia-cudnn-cu11"]'
    project.write("versions.toml", f"packages = {wheels}\n{OLD_ROW}")
    first = wheel_layers(project, build(project))
    assert first.keys() > {"nvidia-cuda-nvrtc-cu11", "nvidia-cudnn-cu11", "torch"}

    other = project.clone(tmp_path / "other", second_engine)
    other.docker("buildx", "build", "--load", "--tag", base, "base")
    other.edit("versions.toml", '"nvidia-cuda-nvrtc-cu11", ', "")
    other.edit("versions.toml", "[[matrix]]", f'base = "{base}"\n[[matrix]]')
    del first["nvidia-cuda-nvrtc-cu11"]
    assert wheel_layers(other, build(other)) == first


def test_a_network_with_only_mirrors_leaves_nothing_in_the_image(project):
    ca, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    ca.issue_cert("127.0.0.1").configure_cert(tls)
    project.write("ca.pem", ca.cert_pem.bytes().decode())
    sources = project.docker(
        "run", "--rm", "debian:bookworm-slim", "sh", "-c", "cat /etc/apt/sources.list* /etc/apt/*.d/*; :"
    )
    debian = next(word for word in sources.split() if word.startswith("http") and word.rstrip("/").endswith("/debian"))
    asked = []

    def apt_mirror(handler):
        asked.append(handler.path)
        if "Authorization" not in handler.headers:
            return handler.reply(401, headers={"WWW-Authenticate": 'Basic realm="apt"'})
        if not handler.path.startswith("/debian/"):
            return handler.reply(404)
        response = requests.get(debian.rstrip("/") + handler.path.removeprefix("/debian"), timeout=120)
        return handler.reply(response.status_code, response.content)

    with small_index("ada:hunter22", tls) as index, serving(apt_mirror, tls) as apt:
        project.write("netrc", "machine 127.0.0.1 login ada password hunter22\n")
        project.write("versions.toml", f'apt = "hello"\nenv = {{ FRESH = "{unique()}" }}\nmax_age = 7\n{OLD_ROW}')
        project.env |= {"PIP_INDEX_URL": f"{index.url}/simple", "TORCHKILN_TORCH_INDEX": index.url}
        project.env |= {"TORCHKILN_APT_MIRROR": f"https://{apt}/debian", "NETRC": str(project.root / "netrc")}
        assert "did not answer" in project.run("build", UV_HTTP_RETRIES="0").expect(3).err
        project.env |= {
            "PIP_CERT": str(project.root / "ca.pem"),
            "ALL_PROXY": "",
            "NO_PROXY": "127.0.0.1,hunter22.invalid",
        }
        assert "refused the login" in project.run("build", NETRC="/dev/null").expect(3).err
        project.write(
            "base/Dockerfile", f"FROM python:3.10-slim-bookworm\nENV FRESH={unique()}\nRUN echo $FRESH >/fresh\n"
        )
        project.docker(
            "buildx", "build", "--load", "--tag", base := f"{unique()}:1", "base"
        )  # so that no cache answers
        project.edit("versions.toml", "max_age", f'base = "{base}"\nmax_age')
        ran = project.run("build", "--json", "--verbose").expect(0)
    image = ran.row["image"]
    assert any("/hello_" in path for path in asked)
    assert project.docker("run", "--rm", image, "hello") == "Hello, world!"
    described = project.docker("history", "--no-trunc", image) + project.docker("inspect", image) + ran.text
    assert "hunter22" not in described
    traces = ["hunter22", apt, index.url, ca.cert_pem.bytes().decode().splitlines()[3]]
    search = "grep -rlF -f - /etc /opt /root /run /tmp /var; :"
    assert project.docker("run", "--rm", "-i", image, "sh", "-c", search, stdin="\n".join(traces)) == ""
    project.run("clean", "--file", "versions.toml")
    project.docker("rmi", base)


def test_a_base_without_the_rows_python_gets_its_distributions(project):
    project.write("versions.toml", f'base = "debian:bookworm-slim"\n{OLD_ROW}')
    assert "no Python 3.10, and its distribution offers only 3.11" in project.run("build").expect(2).err


def test_steps_on_top_of_torchkiln(project):
    project.write(
        "Dockerfile",
        """
        ARG WORD=unset
        FROM debian:bookworm-slim
        ARG WORD
        RUN --mount=type=secret,id=token cat /run/secrets/token && echo $WORD >/word
        FROM torchkiln
        COPY --from=0 /word /word
        COPY . /app
        RUN grep -q index-url /etc/xdg/pip/pip.conf
        """,
    )
    project.write(".dockerignore", "*.log\n").write("token", unique("secret")).write("notes.log", "one")
    settings = 'dockerfile = "Dockerfile"\nbuild_args = { WORD = "torch{torch}" }\nsecrets = "id=token,src=token"\n'
    project.write("versions.toml", settings + OLD_ROW)
    ran = project.run("build", "--json", "--verbose").expect(0)
    assert (project.root / "token").read_text() not in ran.text
    script = "python -c 'import torch' && cat /word && ls -A /app && test ! -e /etc/xdg/pip"
    listed = project.docker("run", "--rm", ran.row["image"], "sh", "-c", script)
    assert listed.split() == ["torch1.12.0", ".dockerignore", "Dockerfile"]

    project.write("notes.log", "two").write("token", "another").edit(
        "versions.toml", "[[matrix]]", "tags = 'x'\n[[matrix]]"
    )
    assert project.run("build", "--json").expect(0).row["action"] == "nothing"
    (project.root / "token").unlink()
    assert "secret token is missing" in project.run("build", "--force").expect(2).err


def test_a_failing_step_is_named_once_with_what_it_printed(project):
    project.write("Dockerfile", "FROM debian:bookworm-slim\nRUN echo $((6 * 7)) && false\n")
    project.write("versions.toml", f'dockerfile = "Dockerfile"\n{OLD_ROW}')
    error = project.run("build", "--json").expect(1).row["error"]
    assert error["message"].endswith("RUN echo $((6 * 7)) && false")
    assert error["output"].splitlines()[0] == "42"


def test_a_build_that_cannot_fit_is_refused_before_it_starts(project):
    project.write("versions.toml", f"packages = 'torchvision'\n{OLD_ROW}")
    project.run("lock").expect(0)
    lock = project.root / "locks/cuda11.3-torch1.12.0.txt"
    lock.write_text(lock.read_text().replace(" bytes\n", f"{'0' * 12} bytes\n"))
    assert "--prune" in project.run("build", hooks={"before:prepare": "false"}).expect(3).err


def test_prune_keeps_what_later_rows_need_and_clean_takes_only_torchkilns(project, index, engine):
    state = Path(os.environ["TORCHKILN_STATE"])

    def cached(word):
        return {record["ID"] for record in engine.client.df()["BuildCache"] if word in record["Description"]}

    def on_host():
        return list(state.glob("layers/blobs/*"))

    shared, own, foreign = unique("nvidia-shared"), unique("nvidia-own"), unique("foreign")
    for name in (shared, own):
        index.add(name, "1.0", files={"large": LARGE})
    project.write("foreign/Dockerfile", f"FROM debian:bookworm-slim\nRUN echo {foreign}\n")
    project.docker("buildx", "build", "--load", "--tag", foreign, "foreign")
    second = OLD_ROW.replace("11.3", "cpu")
    project.write("versions.toml", f"{OLD_ROW}packages = ['{shared}', '{own}']\n{second}packages = '{shared}'\n")
    project.run("lock").expect(0)
    index.requests.clear()
    of_other_tests = cached("/run/torchkiln/")

    seen = {
        "before:build_image": f"awk 1 {state}/layers/leases/* >leases.txt; docker buildx du --verbose >cache.txt; :"
    }
    rows = project.run("build", "--json", "--prune", hooks=seen).expect(0).json["rows"]
    kept = [line.split()[1:] for line in (project.root / "leases.txt").read_text().splitlines() if "blobs/" in line]
    assert ([f"{shared}==1.0"] in kept, [f"{own}==1.0"] in kept) == (True, False)
    assert "system.sh" in (project.root / "cache.txt").read_text()
    assert [row["image"] for row in rows] == [None, None]
    assert (cached("/run/torchkiln/") - of_other_tests, on_host()) == (set(), [])
    assert index.requests.count(f"/simple/{shared.replace('-', '_')}-1.0-py3-none-any.whl") == 1

    image = build(project, "--only", "cpu")
    assert cached("/run/torchkiln/") - of_other_tests and on_host()
    assert project.run("clean", "--json", "--only", "cpu").expect(0).json["images"] == 1
    assert (cached("/run/torchkiln/") - of_other_tests, on_host()) == (set(), [])
    assert project.docker("images", "--quiet", image) == ""
    assert cached(foreign)
    project.docker("rmi", foreign)
