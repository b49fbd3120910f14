"""Takes a row's tags back to earlier images, and holds the row there. Rows that share their tags go together.

The holds are written before any tag moves, and they list the moves. So a rollback that was cut short is safe, and the
next one can finish it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone

from torchkiln.oci.manifest import short_digest
from torchkiln.pipeline.publish import Publication, publish
from torchkiln.pipeline.recording import keep_images
from torchkiln.pipeline.tags import Tag, TagMove
from torchkiln.progress import Progress
from torchkiln.records.entries import Entry, after
from torchkiln.records.holds import Hold, store_hold
from torchkiln.records.kinds import short
from torchkiln.records.migration import copy_old_records
from torchkiln.upkeep.rollback_plan import Destination, RollbackPlan


@dataclass(frozen=True)
class MovedTags:
    """Records each tag as it moves, so that a failed rollback can still report what it changed."""

    moved: dict[str, str | None] = field(default_factory=dict)
    maybe_moved: dict[str, str | None] = field(default_factory=dict)


def roll_back(plan: RollbackPlan, reason: str, moves: MovedTags, progress: Progress) -> list[Hold]:
    """Carry out the plan, and return the holds that it wrote."""
    records = plan.family[0].records
    records.check_push()
    copy_old_records(records, progress)
    digests = [entry.digest for entries in plan.withdrawn.values() for entry in entries]
    if plan.unfinished:
        reason, digests = reason or plan.unfinished.reason, digests or [*plan.unfinished.withdrawn]
    withdrawn = ", ".join(map(short_digest, digests))
    why = ": ".join(filter(None, [f"rollback from {withdrawn}" if withdrawn else "rollback", reason]))
    holds = list(_holds(plan, reason))

    def hold_rows() -> None:
        for entry in _unrecorded(plan):
            keep_images(records, entry)
            records.add_entry(entry)
        for hold in holds:
            store_hold(records, hold)

    # The rows' own target comes last, so that its entry is the newest.
    others = {each.manifest: each for each in plan.moves.values() if each.manifest != plan.target.manifest}
    publications = [_publication(plan, target, why, moves) for target in (*others.values(), plan.target)]
    with progress.step("retag") as step:
        publish(records, publications, "rollback", hold_rows, step, progress)
        tags = ", ".join(str(tag) for each in publications for tag in each.move.tags)
        step.summary = f"{tags or 'no tag moves'}; withdrew {withdrawn or 'nothing'}"
    return holds


def _publication(plan: RollbackPlan, target: Destination, why: str, moves: MovedTags) -> Publication:
    history = plan.family[0]
    names = [name for name, each in plan.moves.items() if each.manifest == target.manifest]
    tags = [
        Tag(repository, name, history.tagged.get(f"{repository.name}:{name}"))
        for repository in history.records.published
        for name in names
    ]
    move = TagMove(tags, target.manifest, lambda *_: False, moves.moved, moves.maybe_moved)
    images = [replace(each, reason=why) for each in target.images.values()]
    return Publication(move, images, fixed_tags=() if history.row_tags.moving else target.entry.tags)


def _unrecorded(plan: RollbackPlan) -> Sequence[Entry]:
    """Return the affected images' entries that were reconstructed from tags and receipts, and are not stored yet."""
    digests = {entry.digest for entries in plan.withdrawn.values() for entry in entries}
    digests.update(*(target.digests for target in (plan.target, *plan.moves.values())))
    entries = (entry for history in plan.family for entry in history.entries)
    return [entry for entry in entries if entry.digest in digests and not entry.is_recorded]


def _holds(plan: RollbackPlan, reason: str) -> Iterator[Hold]:
    """Yield one hold for each withdrawn set of choices. It also lists the images that earlier rollbacks withdrew."""
    first = plan.family[0]
    at = after([*first.records.entries(), *first.entries], datetime.now(timezone.utc))
    moves = {tag: target.manifest.digest for tag, target in plan.moves.items()}
    index = plan.target.manifest.digest if plan.target.manifest.platforms else None
    for row_id, entries in plan.withdrawn.items():
        for key in dict.fromkeys(map(_hold_key, entries)):
            concerned = [entry for entry in entries if _hold_key(entry) == key]
            earlier = [hold for hold in first.every_hold if hold.subject == key]
            digests = [*(digest for hold in earlier for digest in hold.withdrawn), *(each.digest for each in concerned)]
            yield Hold(
                subject=key,
                row=row_id,
                recipe=concerned[-1].recipe,
                at=at,
                withdrawn=tuple(dict.fromkeys(digests)),
                to=plan.target.images[row_id].image.manifest.digest,
                to_index=index,
                reason=reason,
                tags=tuple(dict.fromkeys([*(tag for hold in earlier for tag in hold.tags), *first.row.tag_names])),
                moves=moves,
            )


def _hold_key(entry: Entry) -> str:
    return short(entry.choices or entry.recipe)
