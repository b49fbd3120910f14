"""Works out which images each tag has held, and which of those are a row's own. It reads no registry."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Literal

from torchkiln.matrix.templates import SHORT_SHA, Stamps, sha_of
from torchkiln.records.entries import Entry
from torchkiln.row import Row

Outcome = Literal["moved", "stayed", "missing"]


class RowTags:
    """Recognises a row's tags, including those that it had on other days and commits, and its entries in history.

    A tag counts as dated or as naming the commit if it contains the present date or commit, whatever its template.

    An entry with one of the row's tags is in the row's history. The row `owns` that entry, and so may withdraw it,
    unless another row or branch published it. That is only possible if the entry also has a tag that this row lacks.
    """

    def __init__(self, row: Row) -> None:
        commit = sha_of(row.root)
        stamps = {commit: "[0-9a-f]{40,64}", commit[:SHORT_SHA]: "[0-9a-f]{7}"} if commit else {}
        stamps[Stamps(row.root).get("date")] = "[0-9]{8}"
        any_stamp = re.compile(f"({'|'.join(map(re.escape, stamps))})")

        def pattern(names: Sequence[str]) -> re.Pattern[str]:
            each = ("".join(stamps.get(part) or re.escape(part) for part in any_stamp.split(name)) for name in names)
            return re.compile("|".join(each))

        self.row = row
        self.moving = [name for name in row.tag_names if not any_stamp.search(name)]
        self._any, self._of_branch = pattern(row.tag_names), pattern(row.branch_tags)

    def matches(self, tag: str) -> bool:
        return bool(self._any.fullmatch(tag))

    def overlaps(self, tags: Collection[str]) -> bool:
        return any(map(self.matches, tags))

    def names_branch(self, tags: Collection[str]) -> bool:
        return any(map(self._of_branch.fullmatch, tags))

    def has_all(self, tags: Collection[str]) -> bool:
        return all(map(self.matches, tags))

    def is_another_branch(self, tags: Collection[str]) -> bool:
        return bool(self.row.branch_tags) and not self.has_all(tags) and not self.names_branch(tags)

    def is_of_another(self, entry: Entry, other_rows: Collection[str] = ()) -> bool:
        """Return whether another branch, or another row of the file, published the entry."""
        return self.is_another_branch(entry.tags) or (entry.row in other_rows and not self.has_all(entry.tags))

    def owns(self, entry: Entry, other_rows: Collection[str] = ()) -> bool:
        """Return whether the entry is this row's, whatever the row was called then."""
        if not entry.tags:
            return entry.row == self.row.id
        return self.overlaps(entry.tags) and not self.is_of_another(entry, other_rows)


def confirmed(entries: Sequence[Entry], live: Mapping[str, Collection[str]]) -> list[Entry]:
    """Return the entries without the tags that never moved, because the run was killed, refused or overtaken.

    The entries are of one platform, the oldest first. `live` has the present digests of some tags.
    """
    of_tag: dict[str, list[Entry]] = {}
    for entry in entries:
        for tag in entry.tags:
            of_tag.setdefault(tag, []).append(entry)
    outcomes = {
        (id(entry), tag): outcome for tag in of_tag for entry, outcome in _outcomes(tag, of_tag[tag], live.get(tag))
    }
    kept = []
    for entry in entries:
        if all(outcomes[id(entry), tag] != "stayed" for tag in entry.tags):
            kept.append(entry)  # a tag that is missing may have been deleted since
        elif tags := tuple(tag for tag in entry.tags if outcomes[id(entry), tag] == "moved"):
            kept.append(entry.model_copy(update={"tags": tags}))
    return kept


def _outcomes(tag: str, entries: Sequence[Entry], live: Collection[str] | None) -> Iterator[tuple[Entry, Outcome]]:
    """Yield each entry with whether it moved this tag, judged by the digest that the tag was next seen to have."""
    next_digests = live
    for position, entry in reversed(list(enumerate(entries))):
        before = entry.replaced.get(tag)
        outcome: Outcome = "moved"
        if before is not None and next_digests is not None and entry.tagged_digest not in next_digests:
            if not next_digests:
                outcome = "moved" if before else "missing"
            elif set(next_digests) <= {*before, *_rival_digests(tag, entries, position)}:
                outcome = "stayed"
        if outcome != "stayed":
            next_digests = before
        yield entry, outcome


def _rival_digests(tag: str, entries: Sequence[Entry], position: int) -> list[str]:
    """Return the images of earlier runs that tried to replace the same image. Only one such run can have succeeded."""
    before = entries[position].replaced.get(tag)
    earlier = (entries[number] for number in reversed(range(position)))
    return [entry.tagged_digest for entry in takewhile(lambda entry: entry.replaced.get(tag) == before, earlier)]
