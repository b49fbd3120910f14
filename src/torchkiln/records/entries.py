"""Defines an entry of history: one move of some tags to one image. docs/history.md gives the format.

Each entry has a tag of its own, which never moves, so two runs lose none and tags may be immutable. The file under that
tag repeats the repository's earlier entries, so that few files tell all. An entry counts while its tag exists.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from typing import Any

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, ValidationError

from torchkiln.building.labels import OCI, RECIPE, inputs_of
from torchkiln.oci.answers import DIGEST
from torchkiln.oci.model import Image
from torchkiln.records.kinds import name_hash, timed_key
from torchkiln.records.receipts import Pass
from torchkiln.target import AMD64, ARM64

MOST_REPEATED = 200
NOT_RECORDED = "not recorded"


class Entry(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow")  # a later release's fields are repeated too

    row: str
    event: str = "publish"  # or "rollback", or one of a later release
    at: AwareDatetime
    digest: str = Field(pattern=DIGEST)  # of the row's own image
    index: str | None = Field(None, pattern=DIGEST)  # what the tags held, where several rows share them
    recipe: str = ""
    choices: str = ""  # the hash that a rollback of this image holds
    commit: str = ""
    reason: str = NOT_RECORDED
    size: int = 0
    tested: Pass | None = None
    tags: tuple[str, ...] = ()  # without the repository; empty where they are not known
    platform: str = ""
    repositories: tuple[str, ...] = ()  # those that have the tags, if the entry is in a repository for records
    # The digests that each tag held before. An entry is written before the move, and this tells whether that followed.
    replaced: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    is_recorded: bool = Field(True, exclude=True)  # False for one that only tags and receipts tell of

    @property
    def tagged_digest(self) -> str:
        return self.index or self.digest

    @property
    def key(self) -> str:
        return timed_key(name_hash(self.row), self.at)

    def is_for(self, platform: str) -> bool:
        """Go by the row's id for an entry of commit 85512cd, which has no platform."""
        by_id = ARM64 if self.row.endswith(f"-{ARM64.name}") else AMD64
        return platform == (self.platform or by_id.platform)


class _File(BaseModel):
    entries: list[Entry]


def entry_for(row_id: str, image: Image, tested: Pass | None, tags: Iterable[str], index: str | None) -> Entry:
    """Return an entry with what the image itself tells. Its time is that of the build."""
    labels = image.config.labels
    inputs = inputs_of(labels)
    return Entry(
        row=row_id,
        at=inputs.built if inputs else datetime.now(timezone.utc),
        digest=image.manifest.digest,
        index=index,
        recipe=labels.get(RECIPE, ""),
        choices=inputs.choices if inputs else "",
        commit=labels.get(f"{OCI}revision", ""),
        size=image.manifest.size,
        tested=tested,
        tags=tuple(tags),
        platform=image.config.platform,
        is_recorded=False,
    )


def after(entries: Iterable[Entry], at: datetime) -> datetime:
    """Return that time, or one just after the last entry, whatever the other machines' clocks said."""
    return max([at, *(entry.at + timedelta(microseconds=1) for entry in entries)])


def file_text(earlier: Sequence[Entry], entry: Entry) -> str:
    return _File(entries=[*earlier[-MOST_REPEATED:], entry]).model_dump_json()


def entries_in(document: Any) -> list[Entry]:
    """Return the entries of a file, without any that is damaged."""
    written = document.get("entries") if isinstance(document, dict) else None
    entries = []
    for each in written if isinstance(written, list) else ():
        with suppress(ValidationError):
            entries.append(Entry.model_validate(each))
    return [entry for entry in entries if 1970 <= entry.at.year < 9000]  # so that a later time can be written
