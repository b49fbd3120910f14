"""A lock: the exact packages of a row, in pip's requirements format, with no index in it."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchkiln.errors import ConfigError
from torchkiln.matrix.row import Row

FORMAT = 1
HEADER = re.compile(r"# torchkiln lock, format (\d+)\b.*\n# for (\{.*\})\n")
ENTRY = re.compile(
    r"\s*(?P<name>[a-z0-9][a-z0-9-]*)(?:==(?P<version>[\w.!+]+)| @ (?P<url>https?://\S+))"
    r"(?P<hashes>(?: \\\n +--hash=sha256:[0-9a-f]{64})+)"
    r"(?:\n +# (?P<size>\d+) bytes(?:, from the torch index, (?P<variant>\w+))?)?[ \t]*(?:\n|\Z)"
)


@dataclass(frozen=True)
class Pin:
    name: str
    version: str  # or the URL that the user gave
    hashes: tuple[str, ...]
    size: int = 0  # of the download; 0 if the index does not say
    variant: str | None = None  # the folder of the torch index that has it, such as "cu113"

    @property
    def requirement(self) -> str:
        return f"{self.name} @ {self.version}" if "://" in self.version else f"{self.name}=={self.version}"

    @property
    def with_hashes(self) -> str:
        return self.requirement + "".join(f" \\\n    --hash=sha256:{digest}" for digest in self.hashes) + "\n"


@dataclass(frozen=True)
class Lock:
    request: dict[str, Any]  # what the row asked for; the lock is current while that stays the same
    pins: tuple[Pin, ...]

    def __str__(self) -> str:
        text = f"# torchkiln lock, format {FORMAT}. Commit it; `torchkiln lock` writes it.\n"
        text += f"# for {json.dumps(self.request, sort_keys=True)}\n"
        for pin in self.pins:
            source = f", from the torch index, {pin.variant}" if pin.variant else ""
            text += f"{pin.with_hashes}    # {pin.size} bytes{source}\n"
        return text


@dataclass(frozen=True)
class Move:
    name: str
    old: str | None
    new: str | None


def lock_path(row: Row) -> Path:
    return row.root / "locks" / f"{row.id}.txt"


def has_toolkit_wheels(row: Row) -> bool:
    return row.flavor == "devel" and row.cuda != "cpu" and int(row.cuda.split(".")[0]) >= 13


def request_of(row: Row) -> dict[str, Any]:
    return {
        "cuda": row.cuda,
        "torch": row.torch,
        "python": ".".join(str(row.python).split(".")[:2]),
        "flavor": row.flavor,
        "packages": sorted(set(row.packages)),
    }


def read_lock(path: Path) -> Lock | None:
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except FileNotFoundError:
        return None
    advice = "Restore it from git, or delete it and run `torchkiln lock`."
    header = HEADER.match(text)
    if header and int(header[1]) > FORMAT:
        raise ConfigError(f"{path} has format {header[1]}, from a newer torchkiln.", "Upgrade torchkiln.")
    try:
        request = json.loads(header[2] if header else "")
    except ValueError:
        raise ConfigError(f"{path} does not start as a torchkiln lock does.", advice) from None
    pins = []
    position = header.end() if header else 0
    while entry := ENTRY.match(text, position):
        hashes = tuple(re.findall(r"[0-9a-f]{64}", entry["hashes"]))
        size = int(entry["size"] or 0)
        pins.append(Pin(entry["name"], entry["version"] or entry["url"], hashes, size, entry["variant"]))
        position = entry.end()
    if text[position:].strip() or not any(pin.name == "torch" for pin in pins):
        raise ConfigError(f"{path} is damaged at line {text.count(chr(10), 0, position) + 1}.", advice)
    return Lock(request, tuple(pins))


def current_lock(row: Row) -> Lock | None:
    """The row's lock, unless it is missing or the row has been edited since."""
    lock = read_lock(lock_path(row))
    return lock if lock and lock.request == request_of(row) else None


def missing_lock(row: Row) -> ConfigError:
    state = "is out of date" if lock_path(row).exists() else "is missing"
    return ConfigError(f"locks/{row.id}.txt {state}.", f"Run `torchkiln lock --only {row.id}`, and commit it.")


def moves(old: Lock | None, new: Lock) -> list[Move]:
    before = {pin.name: pin.version for pin in old.pins} if old else {}
    after = {pin.name: pin.version for pin in new.pins}
    names = sorted(before | after)
    return [Move(name, before.get(name), after.get(name)) for name in names if before.get(name) != after.get(name)]
