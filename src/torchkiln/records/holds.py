"""A hold keeps every row from publishing what a rollback withdrew: the user's choices for that image."""

from collections.abc import Collection, Iterable
from datetime import datetime, timezone

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, ValidationError

from torchkiln.errors import RegistryError
from torchkiln.oci.manifest import short_digest
from torchkiln.oci.registry import Repository
from torchkiln.records.catalog import parallel_map
from torchkiln.records.kinds import HOLD, name_hash, short
from torchkiln.records.store import Records
from torchkiln.records.tag_history import RowTags


class Hold(BaseModel):
    model_config = ConfigDict(frozen=True)

    row: str
    recipe: str
    at: AwareDatetime
    withdrawn: tuple[str, ...] = ()  # the digests of the row's own images, the latest last
    to: str | None = None  # the digest of the row's image that came back
    to_index: str | None = None  # and of the index, if the tags were to hold one
    reason: str = ""
    released: bool = False
    tags: tuple[str, ...] = ()  # of the rows that were rolled back; empty from commit 85512cd
    moves: dict[str, str] = Field(default_factory=dict)  # the digest that the last rollback gave each tag that it moved
    key: str = Field("", exclude=True)  # the rest of its tag

    @property
    def subject(self) -> str:
        return self.key[-32:]

    @property
    def summary(self) -> str:
        if not self.withdrawn:
            return self.reason
        why = f" ({self.reason})" if self.reason else ""
        return f"{short_digest(self.withdrawn[-1])} was rolled back on {self.at:%Y-%m-%d}{why}"

    def is_about(self, row_tags: RowTags) -> bool:
        """Return whether the rollback was of this row's tags, and not of another row's or another branch's."""
        return row_tags.overlaps(self.tags) if self.tags else self.row in ("", row_tags.row.id)

    def moves_tag(self, tag: str) -> bool:
        """Return False for a tag that stays on the withdrawn image, because it never held another."""
        return tag in self.moves or tag not in self.tags


def release_advice(row_id: str) -> str:
    return f"Change the row, or run `torchkiln rollback --only {row_id} --release`."


def find_holds(records: Records, hashes: Iterable[str]) -> list[Hold]:
    """Return the holds on these hashes. Where there has never been one, each is one request to each repository."""
    keys = dict.fromkeys(map(short, hashes))
    return _unreleased([(source, key) for key in keys for source in records.sources])


def find_legacy_holds(records: Records, recipes: Collection[str], row_id: str) -> list[Hold]:
    """Return the holds that commit 85512cd put on these recipes. Their tags name a row, so this lists the tags."""
    wanted, places = set(map(short, recipes)), []
    for source in records.sources:
        try:
            keys = {tag.key for tag in records.catalog.record_tags(source, HOLD) if tag.subject in wanted} - wanted
        except RegistryError:  # a login may push, and not list
            keys = {f"{name_hash(row_id)}-{recipe}" for recipe in wanted}
        places += [(source, key) for key in sorted(keys)]
    return _unreleased(places)


def all_holds(records: Records) -> list[Hold]:
    places = [(source, tag.key) for source in records.sources for tag in records.catalog.record_tags(source, HOLD)]
    found = parallel_map(lambda place: _unreleased([place]), dict.fromkeys(places))
    by_time = sorted((hold for holds in found for hold in holds), key=lambda hold: hold.at)
    return list({hold.key: hold for hold in by_time}.values())


def read_hold(repository: Repository, key: str) -> Hold | None:
    for document in HOLD.read_files(repository, key)[-1:]:
        try:
            return Hold.model_validate(document).model_copy(update={"key": key})
        except ValidationError:  # it may not have been released
            reason = f"its hold in {repository.name} is damaged"
            return Hold(row="", recipe=key[-32:], at=datetime.now(timezone.utc), reason=reason, key=key)
    return None


def write_hold(repository: Repository, hold: Hold) -> None:
    HOLD.write_file(repository, hold.key, hold.model_dump_json(indent=1))


def release_hold(records: Records, hold: Hold) -> None:
    for source in records.sources:
        if HOLD.exists(source, hold.key):
            write_hold(source, hold.model_copy(update={"released": True}))


def _unreleased(places: Iterable[tuple[Repository, str]]) -> list[Hold]:
    """Count a hold that any one repository has."""
    holds = (read_hold(repository, key) for repository, key in places)
    return [hold for hold in holds if hold and not hold.released]
