"""Runs in a build: installs /run/pins.txt under /out, so that the same wheels always make the same layer.

install.py small                         everything in /out/files
install.py large NAME==VERSION [VARIANT] bytecode apart, in /out/bytecode; VARIANT is a folder of the torch index
install.py list-owners                   writes /owners.json: which installed package owns each path
install.py drop-lost-files               removes from /out/files what a package in /run/owners.json has precedence for

It gives the files that torchkiln's own layers/wheel.py and layers/overlaps.py give.
"""

from __future__ import annotations

import base64
import contextlib
import csv
import gc
import glob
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
INSTALLED_LAST = ("triton", "torch", "torchvision", "torchaudio")


class Package:
    """Reads and edits one installed package through its .dist-info folder."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.site = folder, folder.parent
        metadata = (folder / "METADATA").read_text("utf-8", "replace")
        self.name = normalised(re.findall(r"(?im)^Name:\s*(\S+)", metadata)[0])
        with (folder / "RECORD").open(encoding="utf-8", newline="") as file:
            self.rows = [row for row in csv.reader(file) if row]

    def rank(self) -> tuple[bool, int, bool, str]:
        """Return its place in the order of installation. Of two packages with one path, the later wins."""
        is_source_package = any(row[0] == f"{self.folder.name}/torchkiln.json" for row in self.rows)
        last = INSTALLED_LAST.index(self.name) if self.name in INSTALLED_LAST else -1
        return is_source_package, last, "nvidia" not in self.name, self.name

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
    """Return the packages of a site-packages folder, in the order of installation."""
    return sorted((Package(record.parent) for record in Path(site).glob("*.dist-info/RECORD")), key=Package.rank)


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


def install(variant: str | None) -> None:
    run_uv(Path("/run/pins.txt"), variant)
    # uv installs packages side by side, so chance decides between two that have one path.
    lines = Path("/run/pins.txt").read_text().replace("\\\n", "").splitlines()
    pins = {re.split("[= ]", line)[0]: line for line in lines}
    for package in overlap_winners(packages_in(f"{FILES}{SITE}")):
        Path("/tmp/winner.txt").write_text(pins[package.name])
        run_uv(Path("/tmp/winner.txt"), variant, "--reinstall")


def run_uv(pins: Path, variant: str | None, *options: str) -> None:
    secret, ca = Path("/run/secrets/torchkiln-index"), Path("/run/secrets/torchkiln-ca")
    settings = json.loads(secret.read_text()) if secret.exists() else {}
    # The base's own uv settings would change what is installed.
    env = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
    env.update(settings.get("env", {}))
    if variant:
        env.update(UV_DEFAULT_INDEX=f"{settings['torch_index']}/{variant}", UV_INDEX="")
    if ca.exists():
        env["SSL_CERT_FILE"] = str(ca)
    command = ["/run/torchkiln/uv", "pip", "install", "--no-config", "--no-cache", "--no-deps", "--require-hashes"]
    command += ["--python", sys.executable, "--prefix", f"{FILES}{sys.prefix}", *options, "-r", "-"]
    for index, text in pins_by_index(pins, settings.get("sources", {})).items():
        # Every file is held to its hash, so any index will do for a package that is not bound to one.
        strategy = "first-index" if index else "unsafe-first-match"
        indexes = {"UV_INDEX": f"{index} {env.get('UV_INDEX', '')}".strip(), "UV_INDEX_STRATEGY": strategy}
        if subprocess.run(command, input=text.encode(), env={**env, **indexes}).returncode:
            sys.exit(1)
    for leftover in FILES.glob(f"{sys.prefix[1:]}/.lock"):
        leftover.unlink()
    for package in packages_in(f"{FILES}{SITE}"):
        correct(package)


def pins_by_index(pins: Path, sources: dict[str, str]) -> dict[str, str]:
    """Return the text of the pins that are bound to each index. The others, and any options, have an empty key."""
    groups: dict[str, str] = {}
    for entry in re.split(r"(?m)^(?=\S)", pins.read_text()):
        index = sources.get(entry.partition("==")[0], "")
        groups[index] = groups.get(index, "") + entry
    if "--no-index" in groups.get("", ""):  # a compiled wheel comes from no index
        return {"": pins.read_text()}
    return {index: text for index, text in groups.items() if text}


def tree(root: Path) -> Iterator[os.DirEntry[str]]:
    """As Path.rglob("*"), which takes seconds over torch's headers."""
    for entry in list(os.scandir(root)):
        yield entry
        if entry.is_dir(follow_symlinks=False):
            yield from tree(Path(entry))


def settle(entry: os.DirEntry[str]) -> None:
    if not entry.is_symlink():
        mode = entry.stat().st_mode & 0o7777
        usual = 0o755 if mode & 0o111 else 0o644
        if mode != usual:
            os.chmod(entry, usual)
    os.utime(entry, (FIXED_TIME, FIXED_TIME), follow_symlinks=False)


def compile_source(path: str) -> None:
    os.utime(path, (FIXED_TIME, FIXED_TIME))  # bytecode records its source's time
    # Some packages ship files that do not compile, on purpose. pip passes over those too.
    with contextlib.suppress(py_compile.PyCompileError):
        py_compile.compile(path, dfile=path[len(str(FILES)) :], doraise=True)


def compile_sources() -> None:
    sources = [entry.path for entry in tree(FILES) if entry.name.endswith(".py") and entry.is_file()]
    sources = sorted(path for path in sources if path.startswith(f"{FILES}{SITE}/") and "/tests/" not in path)
    gc.disable()  # the compiler leaves no cycles
    with multiprocessing.get_context("fork").Pool(min(len(os.sched_getaffinity(0)), len(sources) // 100 + 1)) as pool:
        pool.map(compile_source, sources, chunksize=25)


def move(entry: os.DirEntry[str], part: str) -> None:
    target = OUT / part / Path(entry).relative_to(FILES)
    target.parent.mkdir(parents=True, exist_ok=True)
    os.rename(entry, target)


def main(kind: str, pin: str = "", variant: str | None = None) -> None:
    for part in ("files", "bytecode", "largest"):
        (OUT / part).mkdir(parents=True)
    install(variant)
    compile_sources()
    installed = list(tree(FILES))
    if pin.startswith("torch=="):
        # Docker compresses a layer on one core, and torch's is the one that every new release uploads.
        files = (entry for entry in installed if entry.is_file() and not entry.name.endswith(".pyc"))
        move(max(files, key=lambda entry: (entry.stat(follow_symlinks=False).st_size, entry.path)), "largest")
    if kind == "large":
        # Bytecode differs between builds of one Python, and must not take the libraries' layer with it.
        for cache in (entry for entry in installed if entry.name == "__pycache__"):
            move(cache, "bytecode")
    for entry in tree(OUT):
        settle(entry)


def list_owners() -> None:
    owners = [(package.rank(), list(package.hashes())) for package in packages_in(SITE)]
    Path("/owners.json").write_text(json.dumps(owners))


def drop_lost_files() -> None:
    owners = json.loads(Path("/run/owners.json").read_bytes())
    below = {path: tuple(rank) for rank, paths in owners for path in paths}
    ranks = [(package.rank(), package) for package in packages_in(f"{FILES}{SITE}")]
    here = {path: rank for rank, package in ranks for path in package.hashes()}
    for name in here.keys() & below.keys():
        if below[name] > here[name]:
            path = Path(f"{FILES}{SITE}", name)
            bytecode = path.parent.glob(f"__pycache__/{glob.escape(path.stem)}.*.pyc") if path.suffix == ".py" else ()
            for lost in filter(Path.exists, [path, *bytecode]):
                lost.unlink()
                os.utime(lost.parent, (FIXED_TIME, FIXED_TIME))


if __name__ == "__main__":
    if sys.argv[1] == "list-owners":
        list_owners()
    elif sys.argv[1] == "drop-lost-files":
        drop_lost_files()
    else:
        main(*sys.argv[1:])
