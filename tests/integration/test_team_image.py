"""A row's user and its tests' files and packages, in a real build with tiny stand-ins for the wheels."""

import json
import os
import subprocess

import pytest

from support.in_process import run_here
from support.index import only_index, small_index
from support.project import Project
from torchkiln.building.dockerfile import read_shipped
from torchkiln.engine.images import read_config
from torchkiln.gate.launcher import Launcher, load_scripts
from torchkiln.gate.user_tests import pack, run_test
from torchkiln.matrix import load
from torchkiln.pipeline.execute import claims_for_gate
from torchkiln.row import Suite, SuiteFile
from torchkiln.runners.docker.runner import DockerRunner

VERSIONS = r"""
user = { name = "app", uid = 1234 }
workdir = '/my "work"'
entrypoint = ["sh", "-c", 'echo "$(whoami)" "$PWD" "$0"']
cmd = "'$a b'"
labels = { team = 'a "b" $c' }
dockerfile = "Dockerfile"
test = "checker"
test_files = "tests"
test_packages = "checker"

[[matrix]]
cuda = "11.3"
torch = "1.12.0"
"""
CHECKER = {
    "checker/cli.py": "import plug, os\ndef main(): print(plug.__version__, open('tests/a b').read(), os.getuid())",
    "checker-1.0.dist-info/entry_points.txt": "[console_scripts]\nchecker = checker.cli:main\n",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    with small_index() as index:
        index.add("plug", "7.0")
        index.add("checker", "1.0", requires=["plug"], files=CHECKER)
        env = {"TORCHKILN_NETWORK": "host", "TORCHKILN_TORCH_INDEX": index.url, **only_index(index.url, os.environ)}
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        project = Project(tmp_path).write("versions.toml", VERSIONS).write("tests/a b", "ours")
        yield project.write("Dockerfile", "FROM torchkiln\nRUN touch /etc/as-root\nCMD theirs")
        run_here(project, "clean", "--file", "versions.toml")


def test_the_image_starts_as_its_keys_say_and_its_tests_get_what_it_lacks(project, engine):
    image = run_here(project, "build", "--json").expect(0).row["image"]
    assert project.docker("run", "--rm", image) == 'app /my "work" $a b'
    config = json.loads(project.docker("inspect", "--format={{json .Config}}", image))
    assert (config["User"], config["Labels"]["team"]) == ("1234", 'a "b" $c')
    assert run_here(project, "build", "--json").expect(0).row["action"] == "nothing"  # the first run wrote the lock

    launcher = Launcher(DockerRunner(engine), read_config(engine, image), 60)
    script = "touch a ~/.cache/a; cp /bin/true ~/.local/bin/mine; mine; ! python -c 'import plug' 2>/dev/null"
    assert run_test(launcher, script, {}).exit_code == 0
    (row,) = load(project.root / "versions.toml")
    packed = pack(claims_for_gate(row).suite)
    outcome = run_test(launcher, "checker; PYTHONPATH=src checker; touch tests/new; exit 7", packed)
    assert (outcome.exit_code, outcome.output.splitlines()) == (7, ["7.0 ours 1234"] * 2)

    project.write("tests/a b", "edited")
    assert run_here(project, "build", "--json").expect(0).row["action"] == "retest"


@pytest.mark.parametrize("hidden", ["", "tar"])
def test_the_folder_is_made_for_any_user_on_a_read_only_root_and_removed(engine, hidden):
    """The scripts are somewhere else than usual too, and in the second case there is no tar."""
    suite = Suite((SuiteFile("sub/run", b"kept", True),))
    files = {**load_scripts("in_folder.sh"), **pack(suite), "test.sh": b"cat sub/run; chmod 500 sub; exit 3"}
    write = "".join(
        f"python -c 'import sys; sys.stdout.buffer.write(bytes.fromhex(\"{data.hex()}\"))' >{name}; "
        for name, data in files.items()
    )
    script = f"cd /files; {write} sh -e ./in_folder.sh; echo ' '$? $(ls -A /dev/shm)"
    options = ["--read-only", "--user=4321", "--tmpfs=/files:mode=1777", "--network=none"]
    if hidden:
        script = f"cp -rs /usr/bin /files; rm /files/bin/{hidden}; PATH=/usr/local/bin:/files/bin; {script}"
    command = ["docker", "run", "--rm", *options, "python:3.10-slim-bookworm", "sh", "-c", script]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "kept 3\n"


@pytest.mark.parametrize(
    ("arguments", "entry"),
    [
        ("1000 '' app", "app:x:1000:1000::/home/app:"),
        ("1000 '' ''", "ubuntu:x:1000:100::/home/ubuntu:"),
        ("65534 '' ''", "nobody:x:65534:65534::/home/nobody:"),
        ("1000660000 0 ''", "user:x:1000660000:0::/home/user:"),
        ("1000 '' nobody", "torchkiln-error: The base has a user nobody already, with the id 65534."),
    ],
)
def test_a_user_on_a_base_that_has_some(engine, arguments, entry):
    launcher = Launcher(DockerRunner(engine), read_config(engine, "python:3.10-slim-bookworm"), 60)
    text = read_shipped("add_user.sh")
    uid = arguments.split()[0]
    script = f"""useradd -m -u 1000 -g 100 ubuntu; sh "$(dirname "$0")/add.sh" {arguments} ''; getent passwd {uid}"""
    assert launcher.run_shell(script.encode(), {"add.sh": text.encode()}).output.startswith(entry)
