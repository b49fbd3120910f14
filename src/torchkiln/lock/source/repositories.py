"""Checks a source package out with this machine's git, and so with its logins. No build sees those."""

import os
import re
import subprocess
from pathlib import Path

from torchkiln.errors import ConfigError, KilnError, MachineError, is_disk_full
from torchkiln.files import remove_folder
from torchkiln.row import SourcePackage
from torchkiln.wording import quoted

# When a git hook runs torchkiln, these point to the user's own repository.
_OF_ANOTHER_REPOSITORY = re.compile(r"GIT_(DIR|WORK_TREE|INDEX_FILE|COMMON_DIR|OBJECT_DIRECTORY|PREFIX)")
_SETTINGS = ("-c", "core.autocrlf=false", "-c", "core.eol=lf", "-c", f"core.hooksPath={os.devnull}")
_NO_REPOSITORY = re.compile(r"not found|does not (exist|appear to be a git repo)|not exported|not valid: is this a git")


class _GitFailed(Exception):
    pass


def check_out(package: SourcePackage, revision: str, target: Path, *, submodules: bool) -> str:
    """Check out a revision with this machine's git and its logins, and return the commit.

    The .git folders are removed, because their content differs from one clone to the next.
    """
    target.mkdir(parents=True)
    try:
        _git(target, "init", "--quiet")
        _git(target, "remote", "add", "origin", package.location)  # a submodule's URL may be relative to it
        commit = _fetch(package, revision or "HEAD", target)
        _git(target, "checkout", "--quiet", "--detach", commit)
        if submodules:
            _check_out_submodules(target)
    except _GitFailed as failure:
        raise _explained(package, str(failure)) from None
    for path in list(target.rglob(".git")):
        if path.is_dir():
            remove_folder(path)
        else:
            path.unlink(missing_ok=True)
    return commit


def _fetch(package: SourcePackage, revision: str, folder: Path) -> str:
    # A plain web server has no shallow fetch, and not every server lets a commit be fetched by its hash.
    for options in (["--depth=1"], []):
        try:
            _git(folder, "fetch", "--quiet", *options, "origin", revision)
            return _git(folder, "rev-parse", "FETCH_HEAD^{commit}")
        except _GitFailed:
            continue
    _git(folder, "fetch", "--quiet", "--tags", "origin")
    try:
        return _git(folder, "rev-parse", "--verify", f"{revision}^{{commit}}")
    except _GitFailed:
        advice = "Check the revision. If the lock's commit is gone, run `torchkiln lock --upgrade`."
        raise ConfigError(f"{package.location} has no branch, tag or commit {quoted(revision)}.", advice) from None


def _check_out_submodules(folder: Path) -> None:
    update = ("submodule", "update", "--quiet", "--init", "--recursive")
    try:
        _git(folder, *update, "--depth=1")
    except _GitFailed:
        _git(folder, "submodule", "deinit", "--quiet", "--all", "--force")
        remove_folder(folder / ".git" / "modules")
        _git(folder, *update)


def _git(folder: Path, *arguments: str) -> str:
    env = {name: value for name, value in os.environ.items() if not _OF_ANOTHER_REPOSITORY.fullmatch(name)}
    try:
        done = subprocess.run(
            ["git", *_SETTINGS, *arguments],
            cwd=folder,
            env=env | {"GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
    except FileNotFoundError:
        raise MachineError("There is no `git` command, which a source package needs.", "Install git.") from None
    if done.returncode:
        raise _GitFailed(done.stderr.strip())
    return done.stdout.strip()


def _explained(package: SourcePackage, output: str) -> KilnError:
    if is_disk_full(output):
        return MachineError("This machine's disk is full.", "Free some, as with `torchkiln clean`.")
    advice = f"See that `git clone --recursive {package.location}` works on this machine, without a prompt."
    kind = ConfigError if _NO_REPOSITORY.search(output) else MachineError
    return kind(f"git could not fetch {package.name}.", advice, output=output)
