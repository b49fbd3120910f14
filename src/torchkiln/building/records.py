"""notes.json: what each recipe has left on one engine. The builder's own cache entries name no owner."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from filelock import FileLock
from pydantic import BaseModel, StringConstraints

from torchkiln.errors import MachineError
from torchkiln.files import write_atomically

FORMAT = 1
# These go to the engine and to buildx.
Name = Annotated[str, StringConstraints(pattern=r"^[\w\[][\w.:/@\[\]-]*$")]
CacheId = Annotated[str, StringConstraints(pattern=r"^[[:graph:]]+$")]


class CacheRecord(BaseModel):
    """The cache entries and the image names that one recipe has left."""

    row: str
    root: str
    builder: Name | None = None
    cache: dict[CacheId, str] = {}  # with their descriptions
    names: list[Name] = []  # other than the local name, such as a digest that was pulled


class _Format(BaseModel):
    format: int


class _Notes(BaseModel):
    notes: dict[Name, CacheRecord]


def read_notes(path: Path) -> dict[str, CacheRecord]:
    try:
        document = json.loads(path.read_bytes())  # pydantic's own parser refuses a folder's name that is not UTF-8
        if _Format.model_validate(document).format > FORMAT:
            raise MachineError(f"{path} is from a newer torchkiln.", "Upgrade torchkiln, or set TORCHKILN_STATE.")
        return _Notes.model_validate(document).notes
    except (FileNotFoundError, ValueError, RecursionError):
        return {}  # costs only some cache that `clean` will not find


@contextmanager
def editing_notes(path: Path) -> Iterator[dict[str, CacheRecord]]:
    with FileLock(path.with_suffix(".lock")):
        notes = read_notes(path)
        yield notes
        document = {"format": FORMAT, "notes": {name: vars(record) for name, record in notes.items()}}
        write_atomically(path, json.dumps(document, indent=1))
