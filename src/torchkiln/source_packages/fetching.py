"""Gets the files of a source package from a folder, a git repository or an archive."""

import hashlib
import lzma
import os
import posixpath
import re
import shutil
import stat
import subprocess
import tarfile
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path

from torchkiln.dockerfile.context import context_files, read_ignore_file
from torchkiln.errors import ConfigError, KilnError, MachineError, is_disk_full
from torchkiln.files import MAX_BYTES, remove_folder, state_root
from torchkiln.fingerprint import digest
from torchkiln.git import git
from torchkiln.matrix.suite import LEFTOVERS, ignored_by_git
from torchkiln.row import SourcePackage
from torchkiln.source_packages.metadata import Tree
from torchkiln.wording import quoted

# A build by hand leaves these behind. A `!` pattern in the folder's .dockerignore includes one again.
IGNORED = ("build", "dist", ".eggs", "**/*.egg-info", "**/*.o", "**/*.cpython-*.so", "**/*.abi3.so")
LOGINS = (".env", "gha-creds-*.json")  # Google's login on GitHub Actions writes the second into the checkout

# When a git hook runs torchkiln, these point to the user's own repository.
_OF_ANOTHER_REPOSITORY = re.compile(r"GIT_(DIR|WORK_TREE|INDEX_FILE|COMMON_DIR|OBJECT_DIRECTORY|PREFIX)")
_GIT_SETTINGS = ("-c", "core.autocrlf=false", "-c", "core.eol=lf", "-c", f"core.hooksPath={os.devnull}")
_NO_REPOSITORY = re.compile(r"not found|does not (exist|appear to be a git repo)|not exported|not valid: is this a git")

_METADATA_FILES = (".toml", ".cfg", ".txt", ".in", "PKG-INFO", "setup.py")
_ARCHIVE_ERRORS = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError)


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
        commit = _fetch_commit(package, revision or "HEAD", target)
        _git(target, "checkout", "--quiet", "--detach", commit)
        if submodules:
            _check_out_submodules(target)
    except _GitFailed as failure:
        raise _git_error(package, str(failure)) from None
    for path in list(target.rglob(".git")):
        if path.is_dir():
            remove_folder(path)
        else:
            path.unlink(missing_ok=True)
    return commit


def _fetch_commit(package: SourcePackage, revision: str, folder: Path) -> str:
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
            ["git", *_GIT_SETTINGS, *arguments],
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


def _git_error(package: SourcePackage, output: str) -> KilnError:
    if is_disk_full(output):
        return MachineError("This machine's disk is full.", "Free some, as with `torchkiln clean`.")
    advice = f"See that `git clone --recursive {package.location}` works on this machine, without a prompt."
    kind = ConfigError if _NO_REPOSITORY.search(output) else MachineError
    return kind(f"git could not fetch {package.name}.", advice, output=output)


def read_archive(name: str, path: Path) -> Tree:
    """Return the files below an archive's top folder. Only the content of possible metadata files is read."""
    try:
        files = _zip_files(path) if zipfile.is_zipfile(path) else _tar_files(path)
    except _ARCHIVE_ERRORS:
        raise ConfigError(
            f"The source of {name} is damaged, or is not a tar or zip archive.", "Check its URL."
        ) from None
    files = {posixpath.normpath(each): content for each, content in files.items()}
    tree = Tree(tuple(files), lambda each: files.get(each, b""))
    tops = {each.partition("/")[0] for each in files}
    return tree.below(min(tops)) if len(tops) == 1 and min(tops) not in files else tree


def _zip_files(path: Path) -> dict[str, bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [each.filename for each in archive.infolist() if not each.is_dir()]
        return {name: archive.open(name).read(MAX_BYTES) if name.endswith(_METADATA_FILES) else b"" for name in names}


def _tar_files(path: Path) -> dict[str, bytes]:
    files = {}
    with tarfile.open(path) as archive:
        for member in archive:
            if member.isfile() and (file := archive.extractfile(member)):
                files[member.name] = file.read(MAX_BYTES) if member.name.endswith(_METADATA_FILES) else b""
    return files
