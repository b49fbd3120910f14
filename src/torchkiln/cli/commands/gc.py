"""Implements `gc`, which lists or deletes what nothing needs in the registry."""

import re
from collections.abc import Sequence
from datetime import datetime, timedelta, timezone

from torchkiln.cli.documents import Document
from torchkiln.cli.each_row import histories_of
from torchkiln.cli.steps import ShownProgress
from torchkiln.cli.terminal import Terminal
from torchkiln.errors import ConfigError
from torchkiln.matrix import select
from torchkiln.oci.manifest import short_digest
from torchkiln.records.migration import copy_old_records
from torchkiln.row import Row
from torchkiln.upkeep.collecting import Collector, Survey, take_survey
from torchkiln.upkeep.garbage import Policy, Stored, former_rows, freed_bytes, matches_id
from torchkiln.upkeep.history import Histories
from torchkiln.wording import count, listed, quoted, size_text

HEADER = ("Repository", "Kind", "Digest", "Row", "Tags")


def collect(
    terminal: Terminal, every_row: Sequence[Row], only: Sequence[str], *, keep: str, grace: str, yes: bool
) -> int:
    recent = datetime.now(timezone.utc) - timedelta(days=_number("--grace", grace))
    kept, histories, progress = _number("--keep", keep), histories_of(every_row), ShownProgress(terminal)
    rows, former = _chosen_rows(histories, only)
    policy = Policy(rows, former, bool(only), kept, recent)
    if yes:
        for records in dict.fromkeys(map(histories.services.records, rows)):
            copy_old_records(records, progress)
    survey = take_survey(histories, policy)
    if survey.unread:
        progress.warn(
            f"{count(len(survey.unread), 'tag')} of history cannot be read, such as {survey.unread[0]}, so what "
            "belongs to no row stays. Upgrade torchkiln, or delete such a tag if it is damaged."
        )
    if survey.garbage and not terminal.json:
        terminal.table(HEADER, [_cells(survey, each) for each in survey.garbage])

    collector = Collector(survey, progress)
    try:
        if yes:
            collector.collect()
    finally:
        terminal.partial_document = _document(collector, yes)
        _say_what_was_done(terminal, collector)
    _say_what_is_left(terminal, collector, yes, only)
    terminal.document(terminal.partial_document)
    return 0


def _chosen_rows(histories: Histories, only: Sequence[str]) -> tuple[list[Row], list[str]]:
    """Return the rows to clean, and the patterns that match rows which were removed from the file."""
    rows, former = [] if only else list(histories.rows), []
    for pattern in only:
        try:
            matching = select(histories.rows, pattern)
        except ConfigError:
            if not any(matches_id(row_id, pattern) for row_id in _former_ids(histories, histories.rows)):
                raise
            former.append(pattern)
            continue
        # The id of a removed row may be the start of another row's id, such as that of its devel flavor.
        if pattern.strip().lower() in map(str.lower, _former_ids(histories, matching)):
            former.append(pattern)
        else:
            rows += matching
    ids = {each.id for row in rows for each in (row, *row.siblings)}  # a multi-platform index keeps all their images
    return [row for row in histories.rows if row.id in ids], former


def _former_ids(histories: Histories, rows: Sequence[Row]) -> set[str]:
    return {
        row_id for records in set(map(histories.services.records, rows)) for row_id in former_rows(histories, records)
    }


def _number(flag: str, typed: str) -> int:
    if not re.fullmatch("[0-9]{1,5}", typed.strip()):
        raise ConfigError(f"{flag} is {quoted(typed)}.", "Give a whole number, from 0 to 99999.")
    return int(typed)


def _say_what_was_done(terminal: Terminal, collector: Collector) -> None:
    survey, deleted = collector.survey, collector.deleted
    if deleted:
        afterwards = f"The registry's own collection then frees up to {size_text(freed_bytes(survey.stored, deleted))}."
        terminal.say(f"Deleted {len(deleted)} of {count(len(survey.garbage), 'manifest')}. {afterwards}")
    if collector.moved:
        terminal.say(f"Removed {count(len(collector.moved), 'tag')} that the repository for records has now.")


def _say_what_is_left(terminal: Terminal, collector: Collector, yes: bool, only: Sequence[str]) -> None:
    survey = collector.survey
    if not survey.garbage or (yes and not collector.deleted):
        terminal.say("There is nothing to delete.")
    elif not yes:
        freed = size_text(freed_bytes(survey.stored, survey.garbage))
        terminal.say(f"Add --yes to delete {count(len(survey.garbage), 'manifest')}, with up to {freed}.")
    if not yes and (old_tags := _old_tags(survey)):
        terminal.say(f"Add --yes to move {count(len(old_tags), 'tag')} of torchkiln's to the repository for records.")
    if not only and (former := sorted(survey.retention.former_rows)):
        terminal.say(
            f"This file has no row {listed(map(quoted, former), 'or')}, whose images stay. If no other branch or "
            "project has it either, delete its tags and run `gc --only ID --keep 0 --yes`."
        )


def _old_tags(survey: Survey) -> list[str]:
    return [f"{repository.name}:{tag}" for repository, tags in survey.old_tags.items() for tag in tags]


def _cells(survey: Survey, stored: Stored) -> tuple[str, ...]:
    row = survey.retention.owners.get(stored.digest, "")
    return stored.repository, stored.kind, short_digest(stored.digest), row, " ".join(stored.tags)


def _document(collector: Collector, yes: bool) -> Document:
    survey, moved = collector.survey, set(collector.moved)
    manifests = [
        {
            "repository": each.repository,
            "kind": each.kind,
            "digest": each.digest,
            "row": survey.retention.owners.get(each.digest),
            "tags": list(each.tags),
            "deleted": each in collector.deleted,
        }
        for each in survey.garbage
    ]
    return {
        "manifests": manifests,
        "bytes": freed_bytes(survey.stored, collector.deleted if yes else survey.garbage),
        "old_tags": [{"tag": tag, "moved": tag in moved} for tag in _old_tags(survey)],
        "former_rows": sorted(survey.retention.former_rows),
    }
