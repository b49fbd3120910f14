"""Secrets in each encoding and each kind of output, and what is no secret."""

import base64
import html
import json
import os
import shlex
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.in_process import run_here
from support.index import only_index, small_index
from support.project import Project
from support.registries import serving
from torchkiln import load, masking
from torchkiln.cli.guard import add_row_secrets, guarded
from torchkiln.errors import MachineError

ROW = '[[matrix]]\ncuda = "11.7"\ntorch = "2.0.0"\n'
ENCODINGS = [
    str,
    repr,
    json.dumps,
    shlex.quote,
    html.escape,
    quote_plus,
    lambda text: quote(quote(text, safe="")),
    lambda text: quote(text, safe="/[]@!"),
    lambda text: repr(text.encode()),
    lambda text: json.dumps(text, ensure_ascii=False).replace("<", r"\u003c"),
]


def shown(text, folder, **env):
    """Every kind of output of a task that says `text` and fails."""
    files = {name: folder / name for name in ("GITHUB_STEP_SUMMARY", "GITHUB_OUTPUT")}

    def command(terminal):
        terminal.table(["Cell"], [[text]])
        terminal.open_fold(text)
        terminal.set_output("rows", [{"id": text}])
        raise MachineError(text, text, output="." * 494 + f" {text}")  # a line is cut at 500 characters

    with pytest.MonkeyPatch.context() as patch:
        for name, value in {**files, **env, "GITHUB_ACTIONS": "true"}.items():
            patch.setenv(name, str(value))
        for file in files.values():
            file.write_text("")
        assert guarded(command, json=True) == 3
    return "".join(file.read_text() for file in files.values())


def test_a_secret_shows_in_no_encoding_and_no_output(tmp_path, capsys):
    @settings(max_examples=25, derandomize=True, deadline=None, database=None)
    @given(st.text(" \t!\"#$%&'()*+,/:;<=>?@[\\]^`{|}~é☃\x1b", min_size=1, max_size=8), st.integers(0, 2))
    def check(awkward, offset):
        secret = f"Zq7{awkward}Xk9w"
        said = " ".join(encode(secret) for encode in ENCODINGS)
        files = shown(said, tmp_path, UV_INDEX_A_PASSWORD=secret)
        out, err = capsys.readouterr()
        assert "***" in json.loads(out)["error"]["message"]
        assert "Zq7" not in out + err + files and "Xk9w" not in out + err + files

        encoded = base64.b64encode(b"x" * offset + secret.encode() + b"\n").decode()
        shown(encoded, tmp_path, UV_INDEX_A_PASSWORD=secret)
        assert encoded[4:12] not in "".join(capsys.readouterr())

    check()


@pytest.mark.parametrize(
    "text",
    [
        "git+https://example.com/a/b@abc ssh://git@example.com/a docker-image://python:3.10@sha256:00",
        "https://pkgs.example.com/team/feed@Release/simple is json, says ada",
        "pytorch, torch2.0.0 and torchkiln",
        "https://ada:${TOKEN}@example.com",
    ],
)
def test_what_is_no_secret_is_left_alone(tmp_path, capsys, text):
    index = "https://ada:torch@pkgs.example.com/team/feed@Release/simple?format=json"
    shown(text, tmp_path, PIP_INDEX_URL=index)
    assert json.loads(capsys.readouterr().out)["error"]["message"] == text


def test_a_token_that_is_a_urls_whole_login_is_masked_though_no_setting_holds_it(tmp_path, capsys):
    shown("https://made_up_0123456789abcdef@example.com/a", tmp_path)
    assert json.loads(capsys.readouterr().out)["error"]["message"] == "https://***@example.com/a"


@pytest.mark.parametrize("line", ["API_TOKEN=Qv8wLm3z", "machine a login b password Qv8wLm3z", '{"key": "Qv8wLm3z"}'])
def test_a_value_in_a_secret_file_of_settings_is_masked_by_itself(tmp_path, monkeypatch, line):
    monkeypatch.setattr(masking, "_known", {})
    project = Project(tmp_path).write("Dockerfile", "FROM scratch").write("settings", line)
    project.write("versions.toml", f'{ROW}dockerfile = "Dockerfile"\nsecrets = "id=settings"')
    add_row_secrets(load(tmp_path / "versions.toml"))
    assert masking.mask("Bearer Qv8wLm3z") == "Bearer ***"


def test_names_that_programs_read_stay_whole_though_a_password_is_part_of_them(tmp_path, monkeypatch):
    monkeypatch.setattr(masking, "_known", {})
    project = Project(tmp_path).write("versions.toml", f'repository = "ghcr.io/acmeml/x"\ntags = "one"\n{ROW}')
    row = run_here(project, "plan", "--json", UV_INDEX_A_PASSWORD="acmeml", UV_INDEX_B_PASSWORD="cuda11").row
    assert (row["id"], row["tags"]) == ("cuda11.7-torch2.0.0", ["ghcr.io/acmeml/x:one"])
    masking.add_secrets(["acmeml"])
    assert masking.mask("acmeml for ghcr.io/acmeml/x:one@sha256:00") == "*** for ghcr.io/acmeml/x:one@sha256:00"


@pytest.mark.parametrize(
    ("setting", "token"),
    [
        ("UV_INDEX", "Zq7Xk9wLm3zQv8wA"),
        ("PIP_INDEX_URL", "onlylowercaseletters"),
        ("torch_index", "Zq7Xk"),
        ("source", "0f3c9a1e-77b2-4d0c-9e55-a1b2c3d4e5f6"),
    ],
)
def test_a_token_in_the_path_of_an_index_that_is_down_is_masked(tmp_path, setting, token):
    project = Project(tmp_path).write("versions.toml", ROW)
    with small_index() as index, serving(lambda handler: handler.reply(503)) as address:
        env, url = only_index(index.url, os.environ), f"http://{address}/{token}/acme/python/simple"
        if setting == "torch_index":
            project.write("versions.toml", f'torch_index = "{url}"\n{ROW}')
        elif setting == "source":
            own = f'sources.a.index = "a"\nindex = [{{ name = "a", url = "{url}", explicit = true }}]'
            project.write("app/pyproject.toml", f'[project]\ndependencies = ["a"]\n[tool.uv]\n{own}')
            project.write("versions.toml", f'requirements = "app/pyproject.toml"\n{ROW}')
        else:
            env[setting] = url
        ran = run_here(project, "lock", "--json", UV_HTTP_RETRIES="0", **env)
    assert token not in ran.text
    assert f"http://{address}/***/acme/python/simple/" in ran.expect(3).err


def test_a_name_in_an_indexs_path_is_masked_only_in_that_hosts_urls(tmp_path, capsys):
    text = "a.example/my-project-123/base:1 has https://{}/{}/simple/a/"
    index = "https://a.example/my-project-123/simple"
    for host, part in [("a.example", "***"), ("b.example", "my-project-123")]:
        shown(text.format(host, "my-project-123"), tmp_path, UV_INDEX=index)
        assert json.loads(capsys.readouterr().out)["error"]["message"] == text.format(host, part)


@pytest.mark.parametrize("query", ["sp=r&sig=S3cr3t%2F", "X-Amz-Signature=S3cr3t", "S3cr3t"])
def test_no_query_of_any_url_is_shown(tmp_path, capsys, query):
    files = shown(f"See (https://a.example/a.whl?{query}).", tmp_path)
    out, err = capsys.readouterr()
    assert json.loads(out)["error"]["message"] == "See (https://a.example/a.whl?***)."
    assert "S3cr3t" not in err + files


@pytest.mark.parametrize("task", ["plan", "lock"])
def test_the_signed_url_of_a_wheel_is_not_shown(tmp_path, task):
    project = Project(tmp_path)
    with small_index() as index:
        project.write("versions.toml", f'packages = "a @ {index.url}/a-1-py3-none-any.whl?sp=r&sig=S3cr3t"\n{ROW}')
        ran = run_here(project, task, "--json", **only_index(index.url, os.environ))
    assert "a-1-py3-none-any.whl?***" in ran.text and "S3cr3t" not in ran.text


def test_a_mistake_quotes_a_url_that_has_no_login(tmp_path):
    project = Project(tmp_path).write("versions.toml", f'{ROW}packages = "git+https://example.com/a/b@abc"')
    assert '"git+https://example.com/a/b@abc"' in run_here(project, "plan").expect(2).err


@pytest.mark.parametrize(
    ("url", "code"),
    [
        ("http://ada:a/S3cr3t@HOST", 2),
        ("http://ada:[S3cr3t@HOST", 2),
        ("http://ada:a#S3cr3t@HOST", 2),
        ("http://HOST/x?token=S3cr3t&rest=", 3),
    ],
)
def test_lock_shows_no_part_of_an_indexs_login(tmp_path, url, code):
    project, summary = Project(tmp_path).write("versions.toml", ROW), tmp_path / "summary.md"
    with serving(lambda handler: handler.reply(401)) as address:
        env = only_index(url.replace("HOST", address), os.environ)
        ran = run_here(project, "lock", "--json", GITHUB_STEP_SUMMARY=str(summary), **env)
    assert "S3cr3t" not in ran.expect(code).text + summary.read_text()
