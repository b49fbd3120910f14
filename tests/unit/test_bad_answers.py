"""Damaged state, a registry that answers nonsense, and real bugs."""

import json
import sys
from types import SimpleNamespace

import pytest

from support.project import Project
from support.registries import serving
from torchkiln import retry
from torchkiln.building.local_images import LocalImages
from torchkiln.errors import RegistryError
from torchkiln.files import state_dir
from torchkiln.oci.connection import Connection
from torchkiln.oci.manifest import digest_of
from torchkiln.oci.model import Image
from torchkiln.oci.registry import Repository

DEEP = "[" * 100_000
NOTE = {"row": "a", "root": "/caf\udce9", "builder": None, "cache": {}, "names": ["127.0.0.1:5000/a@sha256:00"]}


def removed_by_clean(text):
    removed = []
    api = SimpleNamespace(remove_image=removed.append, images=lambda _: [])
    (state_dir("engines", "id") / "notes.json").write_text(text)
    LocalImages(SimpleNamespace(id="id", client=SimpleNamespace(api=api))).clean({(NOTE["row"], NOTE["root"])})
    return removed


@pytest.mark.parametrize(
    "damage",
    [{"names": None}, {"names": [1]}, {"names": [""]}, {"cache": []}, {"row": []}, pytest.param(DEEP, id="deep")],
)
def test_damaged_notes_count_as_none(damage):
    assert removed_by_clean(json.dumps({"format": 1, "notes": {"image": NOTE}})) == [*NOTE["names"], "image"]
    text = DEEP if damage == DEEP else json.dumps({"format": 1, "notes": {"image": NOTE | damage}})
    assert removed_by_clean(text) == []


@pytest.fixture
def ask(tmp_path, monkeypatch):
    monkeypatch.setattr(retry, "PAUSES", ())
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))

    def ask(question, reply):
        def answer(handler):
            handler.body()
            handler.reply(*((200,) if handler.path == "/v2/" else reply(handler)))

        with serving(answer) as address:
            return question(Repository(Connection(f"{address}/a", lambda _: False)))

    return ask


@pytest.mark.parametrize(
    "answer",
    [
        (202,),
        (202, b"", {"Location": "http://["}),
        (307, b"", {"Location": "http://["}),
        (401, b"", {"WWW-Authenticate": 'Bearer realm="http://["'}),
        (429, b"", {"Retry-After": "²"}),
        (400, DEEP.encode()),
    ],
    ids=lambda answer: str(answer[0]),
)
def test_a_malformed_answer_is_the_registrys_fault(ask, answer):
    with pytest.raises(RegistryError):
        ask(Repository.check_push, lambda _: answer)


@pytest.mark.parametrize("body", [DEEP, '{"token": "a\\nb"}', '{"token": "\\u2603"}'], ids=["deep", "line", "unicode"])
def test_a_malformed_token_is_a_refusal(ask, body):
    def reply(handler):
        challenge = {"WWW-Authenticate": f'Bearer realm="http://{handler.headers["Host"]}/token"'}
        return (200, body.encode()) if handler.path.startswith("/token") else (401, b"", challenge)

    with pytest.raises(RegistryError, match="Cannot push"):
        ask(Repository.check_push, reply)


@pytest.mark.parametrize(
    ("config", "blob"),
    [
        ('{"config": {"Labels": {"a": "b"}}}', {"size": "5"}),
        ('{"config": {"Labels": {"a": "b"}}}', {"digest": 5}),
        ('{"config": {"Labels": ["a"]}}', {}),
        ('{"config": {"Env": [1]}}', {}),
        ('{"config": 1}', {}),
        ('{"history": [null]}', {}),
        pytest.param(DEEP, {}, id="deep"),
    ],
)
def test_a_malformed_image_is_one_that_torchkiln_did_not_build(ask, config, blob):
    manifest = json.dumps({"config": {"digest": digest_of(config.encode()), "size": 5} | blob, "layers": []})

    def look(repository):
        remote = Image.read(repository, repository.tagged("one"))
        return remote.config.labels, remote.manifest.size

    found = ask(look, lambda handler: (200, (config if "/blobs/" in handler.path else manifest).encode()))
    assert found == ({}, 0 if blob else 5)


def test_an_image_in_a_registry_has_its_whole_config(ask):
    settings = {"User": "ada", "Entrypoint": ["tini", "--"], "Cmd": ["serve"], "Env": ["A=b=c"], "Labels": {"d": "e"}}
    config = json.dumps({"os": "linux", "architecture": "amd64", "config": settings}).encode()
    manifest = json.dumps({"config": {"digest": digest_of(config), "size": len(config)}, "layers": []}).encode()
    found = ask(
        lambda repository: Image.read(repository, repository.tagged("one")).config,
        lambda handler: (200, config if "/blobs/" in handler.path else manifest),
    )
    assert (found.platform, found.user, found.entrypoint, found.cmd) == (
        "linux/amd64",
        "ada",
        ("tini", "--"),
        ("serve",),
    )
    assert (found.env, found.labels) == ({"A": "b=c"}, {"d": "e"})


BUG = """
import os
import torchkiln
from torchkiln.pipeline import run

run.run = lambda *_, **__: {}[os.environ["PIP_INDEX_URL"]]
"""


@pytest.mark.parametrize(
    "door", [["main", "push-all", "--json"], ["invoke", "push-all"], ["nox", "-t", "build"]], ids=lambda door: door[0]
)
def test_a_bug_has_its_own_exit_code_and_a_traceback_with_no_secret(tmp_path, door):
    project = Project(tmp_path).write("versions.toml", '[[matrix]]\ncuda = "11.7"\ntorch = "2.0.0"\n')
    project.write("main.py", f"{BUG}import torchkiln.__main__")
    project.write("tasks.py", f"{BUG}ns = torchkiln.task_collection()")
    project.write("noxfile.py", f"{BUG}torchkiln.add_sessions()")
    ran = project.call(sys.executable, "-m", *door, PIP_INDEX_URL="http://ada:a/S3cr3t'@127.0.0.1/simple")
    assert ran.code == 70, ran.text
    assert "Traceback" in ran.err and "KeyError" in ran.err
    assert "S3cr3t" not in ran.text
    if "--json" in door:
        assert ran.json["error"]["exit_code"] == 70
