"""`history`, `rollback` and `gc` on a real Gitea, which lists every tag in lower case."""

import base64
import json
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pytest
import requests

from support.frozen import frozen_team
from support.project import unique
from support.published import client
from support.registries import free_port
from support.sandbox import ROOT
from support.staged import Team

TOOLS = Path("/var/tmp/torchkiln-tools/gitea")
USER, PASSWORD = "ada", "a-password-of-the-tests"
SETTINGS = """\
RUN_USER = nobody
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = http://127.0.0.1:{port}/
DISABLE_SSH = true
OFFLINE_MODE = true
[database]
DB_TYPE = sqlite3
SQLITE_JOURNAL_MODE = WAL
SQLITE_TIMEOUT = 30000
[security]
INSTALL_LOCK = true
[cron.update_checker]
ENABLED = false
"""


@pytest.fixture(scope="module")
def gitea():
    """Yield the owner's name in a new Gitea, which this machine is logged in to. Gitea refuses to run as root."""
    subprocess.run([ROOT / "scripts/conda-forge", TOOLS, "gitea=1.25"], check=True)
    folder, port = Path(tempfile.mkdtemp(prefix="gitea-")), free_port()
    (folder / "app.ini").write_text(SETTINGS.format(port=port))
    for path in (folder, folder / "app.ini"):
        shutil.chown(path, "nobody")
    env = {"HOME": str(folder), "USER": "nobody", "PATH": f"{TOOLS / 'bin'}{os.pathsep}{os.defpath}"}
    options = {"user": "nobody", "env": env, "cwd": folder, "stdout": subprocess.DEVNULL}
    program = [TOOLS / "bin/gitea", "--work-path", folder, "--config", folder / "app.ini"]
    subprocess.run([*program, "migrate"], check=True, **options)
    account = ["--username", USER, "--password", PASSWORD, "--email", "ada@example.com", "--must-change-password=false"]
    subprocess.run([*program, "admin", "user", "create", *account], check=True, **options)
    login = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
    (folder / "config.json").write_text(json.dumps({"auths": {f"127.0.0.1:{port}": {"auth": login}}}))
    with subprocess.Popen([*program, "web"], **options) as server, pytest.MonkeyPatch.context() as patch:
        try:
            patch.setenv("DOCKER_CONFIG", str(folder))
            wait_until_it_answers(server, port)
            yield f"127.0.0.1:{port}/{USER}"
        finally:
            server.kill()
    shutil.rmtree(folder)


def wait_until_it_answers(server, port):
    with requests.Session() as session:
        session.trust_env = False
        for _ in range(600):
            assert server.poll() is None, "Gitea has stopped"
            with suppress(requests.ConnectionError):
                return session.get(f"http://127.0.0.1:{port}/v2/", timeout=30)
            time.sleep(0.2)
    pytest.fail("Gitea does not answer")


@pytest.mark.parametrize("records", [None, "{repository}-records"])
def test_history_rollback_and_gc(tmp_path, gitea, records):
    team = Team(tmp_path, f"{gitea}/{unique()}", records=records)
    team.row["tags"] = ["Stable"]
    first, second, third = (team.publish() for _ in range(3))
    assert team.history() == [(third, "current"), (second, "earlier"), (first, "earlier")]
    team.rollback().expect(0)
    assert team.holds("Stable") == [second] and team.ask("status")["state"] == "held"
    assert team.garbage("--keep", "2", "--yes") == {first}
    assert team.history() == [(second, "current"), (third, "withdrawn"), (second, "earlier")]


def test_what_commit_85512cd_wrote_there_reads_and_moves_to_records(tmp_path, gitea):
    team = frozen_team(tmp_path, f"{gitea}/{unique()}")
    expected = [(each["digest"], each["state"]) for each in team.facts["history"][0]["images"]]
    assert team.history("--only", "plain") == expected
    team.top["records"] = "{repository}-records"
    team.run("gc", "--yes").expect(0)
    assert not [tag for tag in client(team.repository).tags() if tag.startswith("torchkiln-")]
    assert team.history("--only", "plain") == expected
