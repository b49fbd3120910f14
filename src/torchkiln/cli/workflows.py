"""The GitHub Actions files of a project. This repository's own come from the same templates."""

import json
import os
import re
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path
from urllib.parse import quote, urlsplit

from torchkiln.errors import ConfigError
from torchkiln.git import git

TEMPLATES = Path(__file__).with_name("workflow_templates")
WORKFLOWS = ("pull-request", "publish", "upgrade")
ACTIONS = {
    "CHECKOUT": "actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1",
    "UPLOAD": "actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0",
    "DOWNLOAD": "actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1",
}


def workflow_files(file: Path) -> dict[str, str]:
    """Each file's text, by its path from the folder of `file`. GitHub reads them only at the top of a repository."""
    folder = file.parent.resolve()
    existing = next(filter(Path.is_dir, [folder, *folder.parents]))
    top = Path(git(existing, "rev-parse", "--show-toplevel") or folder).resolve()
    default = git(top, "symbolic-ref", "refs/remotes/origin/HEAD").removeprefix("refs/remotes/origin/")
    branches = [default] if default else ["main", "master"]
    files = render((folder / file.name).relative_to(top), _source(top), branches)
    return {Path(os.path.relpath(top / path, folder)).as_posix(): text for path, text in files.items()}


def render(versions: Path, source: str, branches: list[str]) -> dict[str, str]:
    """Paths, given and returned, are from the top of the repository. An empty `source` leaves it to a variable."""
    # Each matrix of a repository has files, concurrency groups and a branch of its own.
    words = [*versions.parent.parts, *([] if versions.name == "versions.toml" else [versions.stem])]
    name = "-".join(["torchkiln", *re.findall(r"[a-z0-9]+", quote("-".join(words), safe=" ").lower())])
    values = {
        **ACTIONS,
        "NAME": name,
        "VERSIONS": _yaml(f"./{versions.as_posix()}"),
        "LOCKS": _yaml(f"./{(versions.parent / 'locks').as_posix()}"),
        "SOURCE": _yaml(source),
        "BRANCHES": _yaml([re.sub(r"([+!])", r"\\\1", branch) for branch in branches]),  # they are patterns
    }
    paths = {f".github/workflows/{name}-{workflow}.yml": workflow for workflow in WORKFLOWS}
    paths[f".github/actions/{name}/action.yml"] = "setup"
    return {
        path: re.sub(r"@([A-Z]+)@", lambda match: values[match[1]], (TEMPLATES / f"{template}.yml").read_text("utf-8"))
        for path, template in paths.items()
    }


def _yaml(value: str | list[str]) -> str:
    text = json.dumps(value, ensure_ascii=False)
    if "${{" in text:
        raise ConfigError(f"GitHub Actions would read {text} as an expression.", "Rename it, without ${{.")
    return text


def _source(top: Path) -> str:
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
