"""{branch}, {sha} and {date}: looked up when first used, and then the same for every row."""

import hashlib
import os
import re
from datetime import datetime, timezone
from pathlib import Path

from torchkiln.errors import ConfigError
from torchkiln.git import git, head

_LONGEST_BRANCH = 64
_CI_BRANCH = ("GITHUB_HEAD_REF", "GITHUB_REF_NAME", "CI_COMMIT_REF_NAME")
_CI_SHA = ("GITHUB_SHA", "CI_COMMIT_SHA")


class Stamps:
    """Looks up {branch}, {sha} and {date} on first use, so that every row gets the same values."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._found: dict[str, str] = {}

    def get(self, name: str) -> str:
        if name not in self._found:
            self._found[name] = {"branch": self._branch, "sha": self._sha, "date": _date}[name]()
        if not self._found[name]:
            missing, variables = ("branch", _CI_BRANCH) if name == "branch" else ("commit", _CI_SHA)
            raise ConfigError(
                f"{{{name}}} has no value: git finds no {missing} in {self._root}.",
                f"Check out a branch, or set {variables[-1]}.",
            )
        return self._found[name]

    def _branch(self) -> str:
        branch = git(self._root, "symbolic-ref", "--quiet", "HEAD").removeprefix("refs/heads/")
        branch = branch or _first_set(_CI_BRANCH)
        safe = tag_safe(branch).lstrip(".-")
        if branch and (len(safe) > _LONGEST_BRANCH or not branch.isascii() or not safe):
            # Add a hash, because two branches could otherwise be shortened to the same tag.
            digest = hashlib.sha256(os.fsencode(branch)).hexdigest()[:8]
            return f"{safe[: _LONGEST_BRANCH - 9].rstrip('-')}-{digest}".lstrip("-")
        return safe

    def _sha(self) -> str:
        return sha_of(self._root)


def sha_of(root: Path) -> str:
    """Return the current commit according to git or the CI service, or an empty string."""
    return head(root) or tag_safe(_first_set(_CI_SHA))


def tag_safe(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", text)


def _first_set(variables: tuple[str, ...]) -> str:
    return next(filter(None, map(os.environ.get, variables)), "")


def _date() -> str:
    epoch = os.environ.get("SOURCE_DATE_EPOCH", "").strip()
    if epoch and not re.fullmatch(r"[0-9]{1,10}", epoch):
        raise ConfigError("SOURCE_DATE_EPOCH is not a time.", "Set it to seconds since 1970, or unset it.")
    moment = datetime.fromtimestamp(int(epoch), timezone.utc) if epoch else datetime.now(timezone.utc)
    return moment.strftime("%Y%m%d")
