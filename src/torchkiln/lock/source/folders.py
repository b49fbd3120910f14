"""The files of a source package's folder, and the hash of them, which is the same in every clone."""

import hashlib
import os
import shutil
import stat
from collections.abc import Iterable
from pathlib import Path

from torchkiln.dockerfile.context import context_files, read_ignore_file
from torchkiln.errors import ConfigError, MachineError
from torchkiln.files import state_root
from torchkiln.fingerprint import digest
from torchkiln.git import git
from torchkiln.matrix.suite import LEFTOVERS, ignored_by_git
from torchkiln.row import SourcePackage
from torchkiln.wording import quoted

# A build by hand leaves these behind. A `!` pattern in the folder's .dockerignore includes one again.
IGNORED = ("build", "dist", ".eggs", "**/*.egg-info", "**/*.o", "**/*.cpython-*.so", "**/*.abi3.so")
LOGINS = (".env", "gha-creds-*.json")  # Google's login on GitHub Actions writes the second into the checkout


def source_files(package: SourcePackage) -> list[str]:
    """Return the files and symlinks of a source folder. Empty folders are skipped, because git does not track them."""
    folder = Path(package.location)
    withheld = [*package.withheld, state_root(), *ignored_by_git(folder)]
    ignore = [*IGNORED, *LOGINS, *read_ignore_file(folder / ".dockerignore"), *(f"**/{name}" for name in LEFTOVERS)]
    try:
        names = context_files(folder, ignore, withheld=withheld)
        return [name for name in names if os.path.isfile(folder / name) or os.path.islink(folder / name)]
    except OSError as error:
        raise _unreadable(error) from None


def untracked_files(package: SourcePackage) -> list[str]:
    """Return the files of a source folder that git does not track, and that another clone would therefore lack."""
    untracked = git(Path(package.location), "ls-files", "-z", "--others").split("\0")
    return sorted(set(untracked).intersection(source_files(package)))


def content_hash(package: SourcePackage) -> str:
    """Return a hash of a source folder's files, which is the same in every clone."""
    return _hash(Path(package.location), source_files(package))


def copy_folder(package: SourcePackage, locked: str, target: Path) -> None:
    folder, names = Path(package.location), source_files(package)
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / name, target / name, follow_symlinks=False)
    if _hash(target, names) != locked:
        raise MachineError(f"{folder} changed after this run had read it.", "Run again.")


def _hash(folder: Path, names: Iterable[str]) -> str:
    try:
        return digest({name: _content(folder, name) for name in names})
    except OSError as error:
        raise _unreadable(error) from None


def _content(folder: Path, name: str) -> object:
    path = folder / name
    if path.is_symlink():
        target = os.readlink(path)
        if os.path.isabs(target) or os.path.normpath(Path(name).parent / target).split(os.sep)[0] == "..":
            advice = "Only that folder is compiled. Copy the files in, or list the link in its .dockerignore."
            raise ConfigError(f"The link {quoted(name)} leads out of {folder}.", advice)
        return target
    hasher = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            hasher.update(chunk)
    return [hasher.hexdigest(), bool(path.stat().st_mode & stat.S_IXUSR)]


def _unreadable(error: OSError) -> ConfigError:
    advice = "Make it readable, or list it in that folder's .dockerignore."
    return ConfigError(f"Cannot read {error.filename} of a source package: {error.strerror}.", advice)
