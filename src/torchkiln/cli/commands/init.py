"""Implements `init`, which writes the files of a new project. It never overwrites a file."""

import json
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from torchkiln import compat
from torchkiln.cli.commands.plan import needs_default_staging
from torchkiln.cli.registries import GHCR, registries
from torchkiln.cli.staging import common_host, default_staging
from torchkiln.cli.terminal import Terminal
from torchkiln.cli.workflows import gitlab_files, workflow_files
from torchkiln.errors import ConfigError
from torchkiln.files import write_atomically
from torchkiln.matrix import claims_from, load, session_of
from torchkiln.row import Row

GITLAB_COM = "registry.gitlab.com"
GITLAB_STAGING = "$CI_REGISTRY_IMAGE/pytorch-staging"
VERSIONS = """\
# Each [[matrix]] table gives one or more images. Top-level keys are defaults for every table.

# With no repository, images go to a registry on this machine.
# repository = "ghcr.io/you/pytorch"
# torchkiln's own tags go here, so that the repository lists only yours. On Docker Hub, create it first.
records = "{repository}-records"
packages = ["torchvision"]
max_age = 30

[[matrix]]
"""
NOXFILE = """\
import torchkiln

torchkiln.add_sessions({file})
"""
TASKS = """\
import torchkiln

ns = torchkiln.task_collection()
"""
DOCKERIGNORE = """\
# What a Dockerfile's `COPY . .` leaves out. These would rebuild the image at every change, or put a secret in it.
.git
**/.env
**/.venv
venv
**/.nox
**/.tox
**/__pycache__
**/.mypy_cache
**/.pytest_cache
**/.ruff_cache
"""


def start_project(
    terminal: Terminal, file: Path, cuda: str, torch: str, python: str, github: bool, gitlab: bool
) -> int:
    if file.exists() and (not (github or gitlab) or cuda or torch or python):
        raise ConfigError(f"{file} exists already, so nothing was written.", "Edit it, or start in another folder.")
    versions, rows = ("", load(file)) if file.exists() else _versions(cuda, torch, python)
    files = {
        file.name: versions,
        "noxfile.py": NOXFILE.format(file=json.dumps(file.name, ensure_ascii=False)),
        "tasks.py": TASKS,
    }
    if not any(row.dockerfile for row in rows):  # it would change what such a row is built from
        files[".dockerignore"] = DOCKERIGNORE
    for_ci = [make(file, rows) for make, is_wanted in ((workflow_files, github), (gitlab_files, gitlab)) if is_wanted]
    ci_texts = {name: text for each in for_ci for name, text in each.texts.items()}
    files |= ci_texts

    written = [name for name in files if not (file.parent / name).resolve().exists()]
    for name, text in files.items():
        if name in written:
            write_atomically(file.parent / name, text)
            terminal.say(("✓ ", "green"), f"wrote {file.parent / name}")
        else:
            _say_kept(terminal, file.parent / name, text, is_for_ci=name in ci_texts)
    for line in (line for each in for_ci for line in each.to_do):
        terminal.say(("! ", "yellow"), line)
    if for_ci and needs_default_staging(rows) and not any(row.embedded for row in rows):
        lines = []
        if github and common_host(rows) != GHCR:
            lines.append(_where_images_wait(rows, on_gitlab=False))
        if gitlab:
            lines.append(_where_images_wait(rows, on_gitlab=True))
        for line in dict.fromkeys(lines):
            terminal.say(("! ", "yellow"), line)
    terminal.say(f"\nNext:\n  torchkiln doctor\n  nox -s {session_of(rows[0])[0]}    # or: torchkiln push-all")
    terminal.document({"written": written, "kept": [name for name in files if name not in written]})
    return 0


def _where_images_wait(rows: Sequence[Row], *, on_gitlab: bool) -> str:
    host = common_host(rows) if on_gitlab else None
    if host == GITLAB_COM:
        return f"Images will await the GPU in {GITLAB_STAGING}, unless you set `staging`."
    if staging := default_staging(rows, ""):
        line = f"Images will await the GPU in {staging}. Create it if a push does not, or set `staging`."
    else:
        line = "Set `staging` to a private repository, in which images can await the GPU."
    if host and registries([host])[0].kind == "password":
        line += f" If {host} is GitLab's own, they wait in {GITLAB_STAGING} instead."
    return line


def _say_kept(terminal: Terminal, path: Path, text: str, *, is_for_ci: bool) -> None:
    terminal.say(("! ", "yellow"), f"kept {path}, which exists")
    if path.suffix == ".py" and "torchkiln" not in path.read_text("utf-8", "replace"):
        terminal.say(f"Add to it:\n{text}", indent=4)
    elif is_for_ci and path.read_text("utf-8", "replace") != text:
        terminal.say("It is not what `init` would write now. To get that, delete it and run this again.", indent=4)


def _versions(cuda: str, torch: str, python: str) -> tuple[str, Sequence[Row]]:
    asked = claims_from(cuda or None, torch or None, python or None)
    releases = list(compat.releases().values())
    if asked.target and asked.target.has_cuda:
        releases = [release for release in releases if asked.cuda in release.builds]
    if not asked.torch and not releases:
        raise ConfigError(f"No known torch release has a build for CUDA {asked.cuda}.", "Name one with --torch.")
    # Prefer the newest release whose build for that CUDA is on PyPI, which more networks can reach.
    torch = asked.torch or max(reversed(releases), key=lambda release: release.pypi_cuda == asked.cuda).version
    known = compat.release(torch)
    row = {"cuda": asked.cuda or (known.pypi_cuda if known else compat.current_pair()[0]), "torch": torch}
    if asked.python:
        row["python"] = asked.python
    text = VERSIONS + "".join(f'{key} = "{value}"\n' for key, value in row.items())
    with tempfile.TemporaryDirectory() as folder:
        trial = Path(folder, "versions.toml")
        trial.write_text(text, encoding="utf-8")
        try:
            return text, load(trial)
        except ConfigError as error:
            # The user typed flags, and has no file yet.
            message = re.sub(r"\S*versions\.toml, matrix 1(, \w+)?: ", "", error.message)
            raise ConfigError(message, re.sub(r'(cuda|torch|python) = "(.+?)"', r"--\1 \2", error.hint)) from None
