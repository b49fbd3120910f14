"""Hashes a build context, and gives the builder a copy of exactly what was hashed."""

import hashlib
import os
import shutil
import stat
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torchkiln.dockerfile.context import EVERYTHING, context_paths, folders_of_secrets, readable_files, with_parents
from torchkiln.dockerfile.parser import target_args
from torchkiln.errors import ConfigError, MachineError
from torchkiln.fingerprint import digest
from torchkiln.git import revision
from torchkiln.row import OwnDockerfile, Row

# Group write comes from a umask of 002. Without it, clones on two machines agree.
USUAL_MODES = {0o664: 0o644, 0o775: 0o755}


@dataclass(frozen=True)
class ContextPath:
    kind: int  # as in st_mode
    mode: int
    content: str  # a file's hash, or a link's target
    size: int = 0  # of what was hashed


@dataclass(frozen=True)
class Snapshot:
    root: Path
    sources: Sequence[str]  # as COPY names them
    entries: Mapping[str, ContextPath]  # each folder before what it holds
    digests: Mapping[str, str]  # what counts in the recipe, for each path

    @property
    def digest(self) -> str:
        return digest(self.digests)


def take_snapshot(
    row: Row, own: OwnDockerfile, dockerfile: str, ignore: Sequence[str], *, whole: bool = False
) -> Snapshot:
    arguments = target_args(row.target.architecture) | dict(own.build_args)
    sources = [EVERYTHING] if whole else context_paths(dockerfile, arguments)
    try:
        names = sorted(with_parents(readable_files(row, own, dockerfile, ignore, sources)))
        # Any git command that runs meanwhile makes and removes these.
        names = [name for name in names if not (_is_inside_git(name) and name.endswith(".lock"))]
        # Clones without the secret lack these, so they stay out of the recipe.
        uncounted = folders_of_secrets(row, own, ignore).difference(names)
        entries = {name: entry for name in sorted([*names, *uncounted]) if (entry := _entry(own.context, name))}
    except OSError as error:
        advice = "Make it readable, or list it in .dockerignore."
        raise ConfigError(f"Cannot read {error.filename} in the build context: {error.strerror}.", advice) from error
    digests = {}
    for name, entry in entries.items():
        if _is_git(name):
            digests[name] = _commit_digest(own.context / name)
        elif not _is_inside_git(name) and name not in uncounted:
            digests[name] = digest([entry.kind, entry.mode, entry.content])
    return Snapshot(own.context, sources, entries, digests)


def copy_snapshot(snapshot: Snapshot, parent: Path) -> Path:
    """Return a new folder in `parent` with what was hashed. Raise MachineError if the context has changed."""
    # For a folder whose name it has seen, the builder takes a file of the same size and time to be unchanged.
    target = parent / f"context-{snapshot.digest[:16]}"
    target.mkdir(mode=0o755)
    for name, entry in snapshot.entries.items():
        if not _copied(snapshot, name, entry, target):
            raise MachineError(
                f"{snapshot.root / name} changed after this run had read it.", "Run again, or list it in .dockerignore."
            )
    # Last, and from the inside out: a folder may be read-only, and writing into one changes its time.
    for name, entry in reversed(list(snapshot.entries.items())):
        if entry.kind != stat.S_IFLNK:
            with suppress(FileNotFoundError):
                original = os.stat(snapshot.root / name)
                os.utime(target / name, ns=(original.st_atime_ns, original.st_mtime_ns))
            os.chmod(target / name, entry.mode)
    return target


def _entry(root: Path, name: str) -> ContextPath | None:
    """Describe one path of the context, or return None for a socket, a pipe or a device."""
    path = os.path.join(root, name)
    status = os.lstat(path).st_mode
    kind, mode = stat.S_IFMT(status), stat.S_IMODE(status)
    if kind == stat.S_IFLNK:
        return ContextPath(kind, 0, os.readlink(path))
    if kind not in (stat.S_IFREG, stat.S_IFDIR):
        return None
    if kind == stat.S_IFDIR:
        mode &= ~stat.S_ISGID  # every folder inherits it from a shared one, as on a Kubernetes volume
    is_hashed = kind == stat.S_IFREG and not _is_inside_git(name)
    content, size = _hash_and_size(path) if is_hashed else ("", 0)
    return ContextPath(kind, USUAL_MODES.get(mode, mode), content, size)


def _copied(snapshot: Snapshot, name: str, entry: ContextPath, target: Path) -> bool:
    """Copy one path, and return whether the copy is what was hashed."""
    source, copy = snapshot.root / name, target / name
    if _is_git(name) and _commit_digest(source) != snapshot.digests[name]:
        return False
    if entry.kind == stat.S_IFDIR:
        copy.mkdir()
    elif entry.kind == stat.S_IFLNK:
        os.symlink(entry.content, copy)
    elif os.path.isfile(source):
        shutil.copyfile(source, copy)
        if _is_inside_git(name):
            return True
        os.truncate(copy, entry.size)  # one that has only grown, such as this run's log, still holds what was hashed
        return _hash_and_size(copy) == (entry.content, entry.size)
    else:
        return False
    return True


def _is_git(name: str) -> bool:
    return f"/{name}".endswith("/.git") and not _is_inside_git(name)


def _is_inside_git(name: str) -> bool:
    return "/.git/" in f"/{name}"


def _commit_digest(git_folder: Path) -> str:
    """Hash a .git folder by its commit, because no two clones have the same files there."""
    return digest(revision(git_folder.parent))


def _hash_and_size(path: Path | str) -> tuple[str, int]:
    hasher = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            hasher.update(chunk)
        return hasher.hexdigest(), file.tell()
