"""Implements `history`, which lists the images that each row has published."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timezone
from functools import partial

from torchkiln.cli.documents import Document, hold_document, pass_document
from torchkiln.cli.each_row import ask_each, histories_of, report_errors
from torchkiln.cli.terminal import Terminal
from torchkiln.matrix.templates import SHORT_SHA
from torchkiln.oci.manifest import short_digest
from torchkiln.records.entries import Entry
from torchkiln.row import Row
from torchkiln.upkeep.history import Histories, History, collapsed
from torchkiln.wording import size_text

HEADER = ("When (UTC)", "Digest", "State", "Commit", "Size", "Tested on", "Why")


@dataclass(frozen=True)
class _Listing:
    history: History
    states: Sequence[tuple[Entry, str]]  # the newest first


def show_history(terminal: Terminal, every_row: Sequence[Row], rows: Sequence[Row]) -> int:
    histories = histories_of(every_row)
    answers = ask_each(histories, rows, partial(_listing, histories))
    documents = []
    for answer in answers:
        listing = answer.value
        if listing and not terminal.json:
            _say(terminal, listing)
        images = [_document(listing.history, *each) for each in listing.states] if listing else []
        holds = list(map(hold_document, listing.history.holds)) if listing else []
        documents.append(answer.document(images=images, holds=holds))
    terminal.document({"rows": documents})
    return report_errors(terminal, (answer.error for answer in answers))


def _listing(histories: Histories, history: History) -> _Listing:
    current, withdrawn, states = history.current, history.withdrawn, []
    for entry in reversed(collapsed(history.entries)):
        if current and entry.digest == current.digest:
            state, current = "current", None  # older entries of the same image count as earlier
        elif not histories.exists(history, entry.digest):
            state = "deleted"
        else:
            state = "withdrawn" if entry.digest in withdrawn else "earlier"
        states.append((entry, state))
    return _Listing(history, states)


def _say(terminal: Terminal, listing: _Listing) -> None:
    terminal.say((listing.history.row.id, "bold"))
    if listing.states:
        terminal.table(HEADER, [_cells(*each) for each in listing.states])
    else:
        terminal.say("Nothing has been published.")
    terminal.say("")


def _cells(entry: Entry, state: str) -> tuple[str, ...]:
    commit = entry.commit[:SHORT_SHA]
    if entry.commit.endswith("-dirty"):
        commit += "-dirty"
    tested = entry.tested.summary if entry.tested else "no receipt"
    when = f"{entry.at.astimezone(timezone.utc):%Y-%m-%d %H:%M}"
    return when, short_digest(entry.digest), state, commit, size_text(entry.size), tested, entry.reason


def _document(history: History, entry: Entry, state: str) -> Document:
    return {
        "at": entry.at.isoformat(),
        "event": entry.event,
        "digest": entry.digest,
        "index": entry.index,
        "state": state,
        "commit": entry.commit or None,
        "reason": entry.reason,
        "size": entry.size,
        "tested": pass_document(entry.tested),
        "tags": history.tags_of(entry.digest),
    }
