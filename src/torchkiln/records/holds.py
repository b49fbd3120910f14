"""Stores and finds holds. A hold stops every row from publishing the choices that a rollback withdrew."""

from collections.abc import Iterable
from datetime import datetime, timezone

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, ValidationError

from torchkiln.errors import RegistryError
from torchkiln.oci.manifest import short_digest
from torchkiln.oci.registry import Repository
from torchkiln.records.entries import RowTags
from torchkiln.records.kinds import HOLD, name_hash, short
from torchkiln.records.store import Records, name_in

Place = tuple[Repository, str]  # where a hold is stored, and the key of its tag


class Hold(BaseModel):
    """Records that a rollback withdrew some images, and blocks their choices until it is released."""

    model_config = ConfigDict(frozen=True)

    row: str
    recipe: str
    at: AwareDatetime
    withdrawn: tuple[str, ...] = ()  # the digests of the row's own images, the latest last
    to: str | None = None  # the digest of the row's image that was restored
    to_index: str | None = None  # the digest of the restored index, if the tags are multi-platform
    reason: str = ""
    released: bool = False
    tags: tuple[str, ...] = ()  # of the rows that were rolled back; empty from commit 85512cd
    moves: dict[str, str] = Field(default_factory=dict)  # the digest that the last rollback gave each tag that it moved
    subject: str = Field("", exclude=True)  # the hash that is held, taken from the hold's tag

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
        """Return whether the rollback moved this tag.

        A tag that never had an earlier image stays on the withdrawn one.
        """
        return tag in self.moves or tag not in self.tags


def release_advice(row_id: str) -> str:
    return f"Change the row, or run `torchkiln rollback --only {row_id} --release`."


def find_holds(records: Records, hashes: Iterable[str]) -> list[Hold]:
    """Return the unreleased holds on these hashes. A hash without one costs a single request to each repository."""
    subjects = dict.fromkeys(map(short, hashes))
    return _unreleased(place for subject in subjects for place in _places(records, subject))


def find_legacy_holds(records: Records, recipe: str, row_id: str) -> list[Hold]:
    """Return the holds that commit 85512cd put on this recipe. Their tags name a row, so this lists the tags."""
    subject, places = short(recipe), []
    for published in records.published:
        try:
            keys = {tag.key for tag in records.catalog.record_tags(published, HOLD) if tag.subject == subject}
        except RegistryError:  # a login may be allowed to push but not to list tags
            keys = {f"{name_hash(row_id)}-{subject}"}
        places += [(published, key) for key in sorted(keys - {subject})]
    return _unreleased(places)


def all_holds(records: Records) -> list[Hold]:
    """Return the holds that are not released, the oldest first."""
    return sorted(_unreleased(_listed_places(records)), key=lambda hold: hold.at)


def store_hold(records: Records, hold: Hold) -> None:
    for published in records.published:
        _write(_place_in_home(records, published, hold.subject), hold)


def release_holds(records: Records, subject: str) -> None:
    for place in dict.fromkeys([*_places(records, subject), *_listed_places(records)]):
        if place[1].endswith(subject) and (hold := _read(place)) and not hold.released:
            _write(place, hold.model_copy(update={"released": True}))


def copy_holds(records: Records, published: Repository) -> None:
    """Copy each hold from a published repository to its records repository, unless that has a newer version."""
    by_subject: dict[str, list[Hold]] = {}
    for key in {tag.key for tag in records.catalog.record_tags(published, HOLD)}:
        if hold := _read((published, key)):
            by_subject.setdefault(hold.subject, []).append(hold)
    for subject, holds in by_subject.items():  # commit 85512cd wrote one for each row
        standing = sorted([hold for hold in holds if not hold.released] or holds, key=lambda hold: hold.at)
        withdrawn = tuple(dict.fromkeys(digest for hold in standing for digest in hold.withdrawn))
        old = standing[-1].model_copy(update={"withdrawn": withdrawn})
        place = _place_in_home(records, published, subject)
        new = _read(place)
        if new is None or (old.withdrawn and (old.at, old.released) > (new.at, new.released)):
            _write(place, old)


def _place_in_home(records: Records, published: Repository, subject: str) -> Place:
    """Return where a hold is written.

    In a records repository, which projects may share, the key names the published one.
    """
    home = records.home_of[published]
    if home is published:
        return home, subject
    return home, f"{name_hash(name_in(home, published))}-{subject}"


def _places(records: Records, subject: str) -> list[Place]:
    in_homes = [_place_in_home(records, published, subject) for published in records.published]
    return list(dict.fromkeys([*in_homes, *((published, subject) for published in records.published)]))


def _listed_places(records: Records) -> list[Place]:
    places = {
        (source, tag.key)
        for source in records.sources
        for tag in records.catalog.record_tags(source, HOLD)
        if source in records.published or (source, tag.key) in _places(records, tag.subject)
    }
    return sorted(places, key=lambda place: (place[0].name, place[1]))


def _read(place: Place) -> Hold | None:
    (repository, key), subject = place, place[1].rpartition("-")[2]
    for document in HOLD.read_files(repository, key)[-1:]:
        try:
            return Hold.model_validate(document).model_copy(update={"subject": subject})
        except ValidationError:  # a damaged hold still counts, as it may not have been released
            reason = f"its hold in {repository.name} is damaged"
            return Hold(row="", recipe=subject, at=datetime.now(timezone.utc), reason=reason, subject=subject)
    return None


def _write(place: Place, hold: Hold) -> None:
    HOLD.write_file(*place, hold.model_dump_json(indent=1))


def _unreleased(places: Iterable[Place]) -> list[Hold]:
    """Return the unreleased holds at these places, with copies of the same hold counted once."""
    holds = [hold for hold in map(_read, places) if hold and not hold.released]
    return list({(hold.subject, hold.at): hold for hold in holds}.values())
