"""What the files for GitHub and for GitLab share: their names, their templates, and where torchkiln comes from."""

import json
import os
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path
from urllib.parse import quote, urlsplit

from torchkiln.git import git

TEMPLATES = Path(__file__).with_name("workflow_templates")
PLACEHOLDER = re.compile(r"^( *)@([A-Z_]+)@\n|@([A-Z_]+)@", re.MULTILINE)


@dataclass(frozen=True)
class CiFiles:
    texts: dict[str, str]  # by their paths from the folder of the matrix
    to_do: list[str]  # what the user has to set before they work


def top_of(file: Path) -> tuple[Path, Path]:
    """The top of the git repository, where CI looks for its files, and the path from there to `file`."""
    folder = file.parent.resolve()
    existing = next(filter(Path.is_dir, [folder, *folder.parents]))
    top = Path(git(existing, "rev-parse", "--show-toplevel") or folder).resolve()
    return top, (folder / file.name).relative_to(top)


def from_folder(file: Path, top: Path, texts: Mapping[str, str]) -> dict[str, str]:
    return {Path(os.path.relpath(top / path, file.parent.resolve())).as_posix(): text for path, text in texts.items()}


def name_of(versions: Path) -> str:
    """Each matrix of a repository has files, jobs, concurrency groups and a branch of its own."""
    words = [*versions.parent.parts, *([] if versions.name == "versions.toml" else [versions.stem])]
    return "-".join(["torchkiln", *re.findall(r"[a-z0-9]+", quote("-".join(words), safe=" ").lower())])


def most_common(runners: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    """For a job that serves all rows."""
    counts = Counter(filter(None, runners))
    return max(counts, key=counts.__getitem__, default=())


def fill(template: str, values: Mapping[str, str]) -> str:
    """A placeholder that has a line to itself stands for any number of lines, at its indentation."""

    def value(match: re.Match[str]) -> str:
        if match[3]:
            return values[match[3]]
        lines = values[match[2]].rstrip("\n")
        return textwrap.indent(f"{lines}\n", match[1]) if lines else ""

    return PLACEHOLDER.sub(value, (TEMPLATES / f"{template}.yml").read_text("utf-8"))


def source_of(top: Path) -> str:
    """Where a runner can get this very torchkiln. Empty if only this machine can."""
    checkout = Path(__file__).resolve().parents[3]
    if (checkout / "src" / "torchkiln").is_dir() and checkout.is_relative_to(top):
        folder = checkout.relative_to(top).as_posix()
        if git(top, "ls-files", "--", folder):
            return folder
    with suppress(PackageNotFoundError):
        return pinned_source(distribution("torchkiln").read_text("direct_url.json") or "")
    return ""


def pinned_source(direct_url: str) -> str:
    """The git URL and commit in an installer's direct_url.json, without any login."""
    try:
        record = json.loads(direct_url)
        url, vcs, commit = urlsplit(record["url"]), record["vcs_info"]["vcs"], record["vcs_info"]["commit_id"]
        port = f":{url.port}" if url.port and url.scheme != "ssh" else ""
    except (ValueError, KeyError, TypeError):
        return ""
    if vcs != "git" or url.scheme not in ("http", "https", "ssh") or not url.hostname:
        return ""
    scheme = "https" if url.scheme == "ssh" else url.scheme  # a runner has no SSH key
    folder = f"#subdirectory={record['subdirectory']}" if record.get("subdirectory") else ""
    return f"git+{scheme}://{url.hostname}{port}{url.path}@{commit}{folder}"
