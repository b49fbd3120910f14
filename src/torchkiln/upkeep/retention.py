"""Works out from history which images `gc` may delete, and which of those it keeps all the same."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from fnmatch import fnmatchcase
from functools import cached_property

from torchkiln.building.spec import BuildSpec
from torchkiln.records.entries import Entry
from torchkiln.records.holds import Hold
from torchkiln.records.store import Records
from torchkiln.records.tag_history import RowTags, confirmed
from torchkiln.row import Row
from torchkiln.target import ARCHITECTURES
from torchkiln.upkeep.history import Histories, History, is_held_by

FEWEST_FOR_OTHERS = 2  # the image under another branch's tag, and one for that branch to go back to


@dataclass(frozen=True)
class Policy:
    rows: Sequence[Row]  # those that are cleaned
    former_rows: Sequence[str]  # patterns for the ids of rows that have left the file, which are cleaned too
    is_partial: bool  # the user has named some rows
    keep: int
    recent: datetime

    @cached_property
    def row_ids(self) -> set[str]:
        return {row.id for row in self.rows}


@dataclass
class Retention:
    cleaned: list[Entry] = field(default_factory=list)  # the entries whose images may go
    owners: dict[str, str] = field(default_factory=dict)  # the row's id, by the digest of each of those
    kept: set[str] = field(default_factory=set)
    current: set[str] = field(default_factory=set)
    of_others: list[Entry] = field(default_factory=list)  # of another row, branch or project that may still need them
    unrecorded: dict[Records, list[Entry]] = field(default_factory=dict)  # what only tags and receipts tell of
    former_rows: set[str] = field(default_factory=set)  # the ids in history that no row of the file answers for

    def clean(self, entries: Iterable[Entry], row_id: str) -> None:
        for entry in entries:
            self.cleaned.append(entry)
            self.owners |= dict.fromkeys(_digests([entry]), row_id)


def retention_for(histories: Histories, policy: Policy, specs: Sequence[BuildSpec]) -> Retention:
    """Apply the policy to the history of every repository. `specs` are what this checkout would build."""
    result = Retention()
    groups: dict[Records, list[History]] = {}
    for row in histories.rows if policy.former_rows else policy.rows:
        of_rows = groups.setdefault(histories.services.records(row), [])
        if row.id in policy.row_ids:
            of_rows.append(histories.of(row))
    for records, of_rows in groups.items():
        _Group(histories, records, of_rows, policy, result).add(specs)

    cleaned = {entry.key for entry in result.cleaned}
    sources = {source for records in groups for source in records.sources}
    others = [entry for source in sources for entry in histories.catalog.entries(source) if entry.key not in cleaned]
    result.kept |= _digests(others)
    result.of_others += others
    return result


class _Group:
    """Applies the policy to the rows that have the same repositories."""

    def __init__(
        self, histories: Histories, records: Records, of_rows: Sequence[History], policy: Policy, result: Retention
    ) -> None:
        self.of_rows, self.policy, self.result = of_rows, policy, result
        self.written = records.entries()
        self.live = histories.live_digests(records, {tag for entry in self.written for tag in entry.tags})
        by_platform = ([entry for entry in self.written if entry.is_for(platform)] for platform in ARCHITECTURES)
        self.confirmed = [entry for entries in by_platform for entry in confirmed(entries, self.live)]
        self.holds = histories.holds_in(records)
        self.ids = {row.id for row in histories.rows}
        self.former = former_rows(histories, records)
        self.left_out = [each for each in _rows_in(histories, records) if each.row.id not in policy.row_ids]

    def add(self, specs: Sequence[BuildSpec]) -> None:
        for history in self.of_rows:
            self._add_row(history)
        freed = self._add_former_rows()
        self._keep_for_other_tags([entry for entry in self.confirmed if entry.key not in freed])
        # An entry whose tags have not moved yet may be of a run that is about to move them.
        moved = {entry.key for entry in self.confirmed}
        self.result.kept |= _digests(e for e in self.written if e.key not in moved and e.at > self.policy.recent)
        of_freed = _digests(entry for entry in self.written if entry.key in freed)
        for hold in self.holds:
            is_checkout_held = any(is_held_by(spec, hold) for spec in specs)
            if is_checkout_held or not (self._has_ended(hold) or of_freed.issuperset(hold.withdrawn)):
                self.result.kept.update(filter(None, [*hold.withdrawn, hold.to, hold.to_index, *hold.moves.values()]))

    def _add_row(self, history: History) -> None:
        row, row_tags, result = history.row, history.row_tags, self.result
        written = [entry for entry in self.written if entry.is_for(row.platform) and not self._is_left_out(entry)]
        # These were of a branch that is gone, or had tags that a retention rule has deleted.
        abandoned = [entry for entry in written if entry.row == row.id and not self._has_a_tag(entry)]
        shared = [entry for entry in written if row_tags.overlaps(entry.tags)]
        unrecorded = [entry for entry in history.own if not entry.is_recorded]
        result.unrecorded.setdefault(history.records, []).extend(unrecorded)
        result.clean([*shared, *abandoned, *unrecorded], row.id)
        result.of_others += [entry for entry in shared if self._is_of_another_branch(entry, row_tags)]

        result.kept.update(history.tagged.values())  # read by name, while the list may lag
        self._keep_last(history.own)
        self._keep_last(sorted([*history.own, *abandoned], key=lambda entry: entry.at))
        for tag in row_tags.moving:
            self._keep_last([entry for entry in history.entries if tag in entry.tags])
        if history.current and row_tags.moving:
            result.current.add(history.current.digest)

    def _add_former_rows(self) -> set[str]:
        """Clean those that were asked for, and return the keys of their entries."""
        self.result.former_rows.update(self.former)
        freed: set[str] = set()
        for row_id, entries in self.former.items():
            if any(matches_id(row_id, pattern) for pattern in self.policy.former_rows):
                self.result.clean(entries, row_id)
                self._keep_last(entries)
                freed.update(entry.key for entry in entries)
        return freed

    def _keep_for_other_tags(self, entries: Sequence[Entry]) -> None:
        """Keep the last images of each tag that exists and is no cleaned row's: it may be another branch's."""
        withdrawn = {digest for hold in self.holds for digest in hold.withdrawn}
        of_tag: dict[tuple[str, str], list[Entry]] = {}
        for entry in entries:
            for tag in entry.tags if entry.digest not in withdrawn else ():
                of_tag.setdefault((tag, entry.platform), []).append(entry)
        for (tag, _), held in of_tag.items():
            if self.live[tag] and not any(history.row_tags.matches(tag) for history in self.of_rows):
                self._keep_last(held, max(self.policy.keep, FEWEST_FOR_OTHERS))

    def _keep_last(self, entries: Sequence[Entry], number: int | None = None) -> None:
        number = self.policy.keep if number is None else number
        self.result.kept.update(_last([entry.digest for entry in entries], number))
        self.result.kept.update(_last([entry.tagged_digest for entry in entries], number))

    def _has_ended(self, hold: Hold) -> bool:
        """Return whether a cleaned row that the hold is of has published since."""
        own = (entry for history in self.of_rows if hold in history.holds for entry in history.own)
        return any(entry.event == "publish" and entry.at > hold.at for entry in own)

    def _has_a_tag(self, entry: Entry) -> bool:
        return any(self.live[tag] for tag in entry.tags)

    def _is_left_out(self, entry: Entry) -> bool:
        return any(
            entry.is_for(each.row.platform) and each.owns(entry, self.ids - {each.row.id}) for each in self.left_out
        )

    def _is_of_another_branch(self, entry: Entry, row_tags: RowTags) -> bool:
        return row_tags.is_of_another(entry) and any(self.live[tag] for tag in entry.tags if not row_tags.matches(tag))


def former_rows(histories: Histories, records: Records) -> dict[str, list[Entry]]:
    """Return the entries of each row that has left the file. A row whose tags are still in it was only renamed."""
    ids, present = {row.id for row in histories.rows}, _rows_in(histories, records)
    former: dict[str, list[Entry]] = {}
    for entry in records.entries():
        is_shared = any(each.overlaps(entry.tags) and entry.is_for(each.row.platform) for each in present)
        if entry.row not in ids and not is_shared:
            former.setdefault(entry.row, []).append(entry)
    return former


def _rows_in(histories: Histories, records: Records) -> list[RowTags]:
    names = {repository.name for repository in records.published}
    return [histories.row_tags(row) for row in histories.rows if not names.isdisjoint(row.repositories)]


def matches_id(row_id: str, pattern: str) -> bool:
    return fnmatchcase(row_id.lower(), pattern.strip().lower())


def _last(digests: Sequence[str], number: int) -> Collection[str]:
    return list(dict.fromkeys(reversed(digests)))[:number]


def _digests(entries: Iterable[Entry]) -> set[str]:
    return {digest for entry in entries for digest in (entry.digest, entry.tagged_digest)}
