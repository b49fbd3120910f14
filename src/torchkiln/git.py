"""Asks git about the checkout that contains a folder."""

import os
import re
import subprocess
from pathlib import Path

# Running nox or invoke creates these, so they do not count as uncommitted changes.
CACHES = (":(top,exclude,glob)**/__pycache__/**", ":(top,exclude,glob)**/.nox/**")


def git(folder: Path, *arguments: str) -> str:
    """Run git and return its output. Return an empty string if git is missing or fails."""
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True)
    except OSError:
        return ""
    return os.fsdecode(done.stdout).strip() if done.returncode == 0 else ""


def head(folder: Path) -> str:
    return git(folder, "rev-parse", "--verify", "--quiet", "HEAD")


def revision(folder: Path) -> str:
    """Return the current commit, followed by "-dirty" if there are uncommitted changes."""
    commit = head(folder)
    return f"{commit}-dirty" if commit and uncommitted(folder) else commit


def uncommitted(folder: Path) -> list[str]:
    """Return the changed and new files of the whole repository. A lock in `folder` counts even if git ignores it."""
    # The options override any setting of the user's that hides a change.
    options = ["--porcelain", "-z", "--no-renames", "--untracked-files=all", "--ignore-submodules=none"]
    status = git(folder, "--no-optional-locks", "status", *options, "--", ":/", *CACHES)
    changed = [entry.split(maxsplit=1)[-1] for entry in status.split("\0") if entry]
    locks = git(folder, "ls-files", "-z", "--others", "--full-name", "--", "locks/*.txt").split("\0")
    return sorted({*changed, *locks} - {""})


def source_url(folder: Path) -> str:
    """Return the https address of the remote `origin`, without any login, or an empty string."""
    remote = git(folder, "remote", "get-url", "origin")
    match = re.fullmatch(
        r"(?:https?://(?:[^/]*@)?|(?:ssh://)?git@)([\w.-]+)(?::\d+)?[:/]([\w./~-]+?)(?:\.git)?/?", remote
    )
    return f"https://{match[1]}/{match[2]}" if match else ""
