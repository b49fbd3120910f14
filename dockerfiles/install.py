"""Runs in a build, and installs the packages of /run/packages/pins.json under /out/files with uv.

The pins are in the order of installation. With the argument `split`, the largest folders move to /out/nvidia and
/out/torch, which become layers of their own. The files are those that torchkiln's own layers/wheel.py gives.
"""

from __future__ import annotations

import base64
import contextlib
import csv
import gc
import hashlib
import json
import multiprocessing
import os
import py_compile
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Iterator

OUT = Path("/out")
FILES = OUT / "files"
SITE = sysconfig.get_path("purelib")
# Not zero: a zip file cannot hold a date before 1980, and people zip installed packages.
FIXED_TIME = 946684800
PACKAGES = Path("/run/packages")
SPLIT = {"nvidia": ("nvidia",), "torch": ("torch", "triton")}  # the folders of site-packages that go to each part


class Package:
    """Reads and edits one installed package through its .dist-info folder."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.site = folder, folder.parent
        metadata = (folder / "METADATA").read_text("utf-8", "replace")
        self.name = normalised(re.findall(r"(?im)^Name:\s*(\S+)", metadata)[0])
        with (folder / "RECORD").open(encoding="utf-8", newline="") as file:
            self.rows = [row for row in csv.reader(file) if row]

    def hashes(self) -> dict[str, str]:
        """Return the hash that RECORD gives for each file, by its path from site-packages."""
        return {os.path.normpath(row[0]): row[1] for row in self.rows}

    def update_record(self, old: Path, new: Path, content: bytes | None) -> None:
        """Note in RECORD that a file has moved, and its new content if that has changed."""
        name = os.path.relpath(old, self.site)
        for row in self.rows:
            if row[0] == name:
                row[0] = os.path.relpath(new, self.site)
                if content is not None:
                    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
                    row[1:] = [f"sha256={digest}", str(len(content))]

    def save_record(self) -> None:
        with (self.folder / "RECORD").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(sorted(self.rows))


def normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def packages_in(site: str) -> list[Package]:
    return [Package(record.parent) for record in Path(site).glob("*.dist-info/RECORD")]


def remove_url_query(package: Package) -> None:
    """Remove the query from the URL that uv has recorded, because that of a signed URL is a credential."""
    path = package.folder / "direct_url.json"
    if path.exists():
        record = json.loads(path.read_bytes())
        if "?" in record.get("url", ""):
            record["url"] = record["url"].partition("?")[0]
            path.write_text(json.dumps(record, separators=(",", ":")))
            package.update_record(path, path, path.read_bytes())
            package.save_record()


def install_data_folder(package: Package, data: Path) -> None:
    """Install a .data folder as pip does. uv leaves it in site-packages unless it is spelled as the .dist-info is."""
    prefix = Path(f"{FILES}{sys.prefix}")
    targets = {
        "purelib": package.site,
        "platlib": package.site,
        "scripts": prefix / "bin",
        "headers": prefix / f"include/site/python3.{sys.version_info.minor}" / package.name,
        "data": prefix,
    }
    own_files = package.hashes()
    for path in [Path(entry) for entry in tree(data) if entry.is_file()]:
        kind, *rest = path.relative_to(data).parts
        if kind not in targets or not rest:
            sys.exit(f"torchkiln-error: {package.name} has {path.name} in no folder of .data that installers know.")
        target, content = targets[kind].joinpath(*rest), None
        if kind == "scripts":
            launcher = re.sub(r"(-script\.py|\.exe|\.pya)$", "", os.path.relpath(target, package.site))
            if launcher in own_files:
                continue
            if path.read_bytes().startswith(b"#!python"):
                content = re.sub(rb"\A[^\r\n]*\r?\n?", f"#!{sys.executable}\n".encode(), path.read_bytes())
                path.write_bytes(content)
            path.chmod(0o755)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.replace(target)
        package.update_record(path, target, content)
    shutil.rmtree(data)
    package.save_record()


def correct(package: Package) -> None:
    """Make the two corrections to what uv has installed."""
    remove_url_query(package)
    for name in sorted({path.partition("/")[0] for path in package.hashes()}):
        folder = package.site / name
        if re.fullmatch(rf"{re.escape(package.name)}-\d.*-data", normalised(name)) and folder.is_dir():
            install_data_folder(package, folder)


def overlap_winners(packages: list[Package]) -> list[Package]:
    """Return the packages that may have another file than an earlier package has at the same path."""
    seen: dict[str, set[str]] = {}
    winners = []
    for package in packages:
        hashes = package.hashes()
        if any(path in seen and (not digest or seen[path] != {digest}) for path, digest in hashes.items()):
            winners.append(package)
        for path, digest in hashes.items():
            seen.setdefault(path, set()).add(digest)
    return winners


def install(pins: list[dict[str, str]]) -> None:
    run_uv(pins)
    # uv installs packages in parallel, so chance decides between two that have the same path.
    installed = {package.name: package for package in packages_in(f"{FILES}{SITE}")}
    by_name = {pin["name"]: pin for pin in pins}
    for package in overlap_winners([installed[name] for name in by_name if name in installed]):
        run_uv([by_name[package.name]], "--reinstall")


def run_uv(pins: list[dict[str, str]], *options: str) -> None:
    secret, ca = Path("/run/secrets/torchkiln-index"), Path("/run/secrets/torchkiln-ca")
    settings = json.loads(secret.read_text()) if secret.exists() else {}
    # The base's own uv settings would change what is installed.
    env = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
    env.update(settings.get("env", {}))
    if ca.exists():
        env["SSL_CERT_FILE"] = str(ca)
    command = [str(PACKAGES / "uv"), "pip", "install", "--no-config", "--no-cache", "--no-deps", "--require-hashes"]
    command += ["--python", sys.executable, "--prefix", f"{FILES}{sys.prefix}", *options, "-r", "-"]

    groups: dict[tuple[str, str, str], str] = {}
    for pin in pins:
        source = pin["options"], pin["variant"], settings.get("sources", {}).get(pin["name"], "")
        groups[source] = groups.get(source, pin["options"]) + pin["requirement"]
    for (_, variant, index), text in groups.items():
        # Every file is checked against its hash, so any index will do for a package that is not bound to one.
        indexes = {"UV_INDEX_STRATEGY": "first-index" if index else "unsafe-first-match"}
        if variant:
            indexes.update(UV_DEFAULT_INDEX=f"{settings['torch_index']}/{variant}", UV_INDEX=index)
        else:
            indexes.update(UV_INDEX=f"{index} {env.get('UV_INDEX', '')}".strip())
        if subprocess.run(command, input=text.encode(), env={**env, **indexes}).returncode:
            sys.exit(1)
    for leftover in FILES.glob(f"{sys.prefix[1:]}/.lock"):
        leftover.unlink()
    for package in packages_in(f"{FILES}{SITE}"):
        correct(package)


def tree(root: Path) -> Iterator[os.DirEntry[str]]:
    """Yield all that a folder contains. Path.rglob takes seconds over torch's headers."""
    for entry in list(os.scandir(root)):
        yield entry
        if entry.is_dir(follow_symlinks=False):
            yield from tree(Path(entry))


def normalise(entry: os.DirEntry[str]) -> None:
    """Fix the mode and the time, so that the same wheels always make the same layer."""
    if not entry.is_symlink():
        mode = entry.stat().st_mode & 0o7777
        usual = 0o755 if mode & 0o111 else 0o644
        if mode != usual:
            os.chmod(entry, usual)
    os.utime(entry, (FIXED_TIME, FIXED_TIME), follow_symlinks=False)


def compile_source(path: str) -> None:
    os.utime(path, (FIXED_TIME, FIXED_TIME))  # bytecode records its source's time
    # Some packages ship files that do not compile, on purpose. pip skips those too.
    with contextlib.suppress(py_compile.PyCompileError):
        py_compile.compile(path, dfile=path[len(str(FILES)) :], doraise=True)


def compile_sources() -> None:
    sources = [entry.path for entry in tree(FILES) if entry.name.endswith(".py") and entry.is_file()]
    sources = sorted(path for path in sources if path.startswith(f"{FILES}{SITE}/") and "/tests/" not in path)
    gc.disable()  # the compiler leaves no cycles
    with multiprocessing.get_context("fork").Pool(min(len(os.sched_getaffinity(0)), len(sources) // 100 + 1)) as pool:
        pool.map(compile_source, sources, chunksize=25)


def split() -> None:
    """Move the libraries out of /out/files. Bytecode stays, because it differs between builds of one Python."""
    for part, names in SPLIT.items():
        site = Path(f"{OUT / part}{SITE}")
        site.mkdir(parents=True)
        for folder in filter(Path.is_dir, (Path(f"{FILES}{SITE}", name) for name in names)):
            folder.rename(site / folder.name)
        for cache in [entry for entry in tree(site) if entry.name == "__pycache__"]:
            target = FILES / Path(cache).relative_to(OUT / part)
            target.parent.mkdir(parents=True, exist_ok=True)
            os.rename(cache, target)


if __name__ == "__main__":
    FILES.mkdir(parents=True)
    install(json.loads((PACKAGES / "pins.json").read_bytes()))
    compile_sources()
    if sys.argv[1:] == ["split"]:
        split()
    for each in tree(OUT):
        normalise(each)
