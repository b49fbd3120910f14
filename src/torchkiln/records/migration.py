"""Moves the records that were written before `records` was set out of the published repositories."""

from collections.abc import Sequence
from functools import partial

from torchkiln.errors import RegistryError
from torchkiln.oci.connection import Refused
from torchkiln.oci.copy import copy_image
from torchkiln.oci.model import Image
from torchkiln.oci.one_file import upload_file
from torchkiln.oci.registry import Repository
from torchkiln.parallel import parallel_map
from torchkiln.progress import Progress
from torchkiln.records.holds import copy_holds
from torchkiln.records.kinds import HISTORY, HOLD, RECEIPT, REFERRERS, STAGED, parse_tag
from torchkiln.records.receipts import merge_receipt
from torchkiln.records.store import Records


def old_tags(records: Records, published: Repository) -> list[str]:
    """Return the record tags in a published repository that now belong in its records repository."""
    if not records.is_separate:
        return []
    parsed = {tag: parse_tag(tag) for tag in records.catalog.tags(published)}
    return sorted(tag for tag, record in parsed.items() if record and record.kind not in (REFERRERS, STAGED))


def copy_old_records(records: Records, progress: Progress) -> None:
    """Copy old records to the records repository, out of reach of retention rules.

    Until then they are read in place.
    """
    if records.was_copied:
        return
    records.was_copied = True
    for published in records.published:
        try:
            if tags := old_tags(records, published):
                records.check_privacy()
                copy_holds(records, published)
                _copy_missing(records, published, tags, progress)
        except RegistryError as error:
            progress.warn(f"The records in {published.name} are not all copied yet. {error.message}")


def remove_old_tags(records: Records, published: Repository, tags: Sequence[str], progress: Progress) -> list[str]:
    """Remove the tags that the records repository has a copy of, and return them. No image or referrer is deleted."""
    home = records.home_of[published]
    copy_holds(records, published)
    present = {tag.lower() for tag in home.tags()}
    copied = [each for each in filter(None, map(parse_tag, tags)) if each.kind is HOLD or each.tag.lower() in present]
    for key in {each.key for each in copied if each.kind is RECEIPT}:  # either copy may have changed since
        merge_receipt(published, home, key)

    on_images = [each.tag for each in copied if each.kind.about in ("recipe", "image")]
    files = [each.tag for each in copied if each.kind.about not in ("recipe", "image")]
    for tag in files:
        if digest := published.digest_of_tag(tag):
            published.delete_with_tags(digest, [tag])
    untagged = _untag(published, on_images, progress) if on_images else []
    return files + untagged


def _copy_missing(records: Records, published: Repository, tags: Sequence[str], progress: Progress) -> None:
    home, unread = records.home_of[published], set(records.catalog.unread(published))
    present = {tag.lower() for tag in records.catalog.tags(home)}
    missing = [tag for tag in tags if not (tag.lower() in present or tag in unread or tag.startswith(HOLD.prefix))]
    if not missing:
        return
    records.check_push()
    history = {tag.lower() for tag in missing if tag.startswith(HISTORY.prefix)}
    others = [tag for tag in missing if tag.lower() not in history]
    for tag, manifest in zip(others, parallel_map(published.tagged, others), strict=True):
        try:
            if manifest:
                copy_image(Image.read(published, manifest), home)
                home.put_once(tag, manifest)
        except Refused as error:  # a record with a missing blob must not stop the others from being copied
            progress.warn(f"{published.name}:{tag} is not copied. {error.message}")
    for entry in records.catalog.entries(published):  # these are rewritten, to name their published repository
        if HISTORY.tag(entry.key) in history:
            records.add_entry(entry, [home])
    progress.note(f"Copied the records of {published.name} to {home.name}. `torchkiln gc --yes` removes the old tags.")


def _untag(repository: Repository, tags: Sequence[str], progress: Progress) -> list[str]:
    """Move the tags to a throwaway manifest and delete that, because deleting a tag by name may take its image."""
    upload = partial(upload_file, repository, "moved.txt", "This record has moved to the repository for records.")
    trial = upload()
    repository.put_manifest(trial.digest, trial)
    repository.delete_manifest(trial.digest)  # so that a registry that deletes nothing says so before a tag moves
    throwaway = upload()  # again, because Gitea deletes the blobs with their manifest
    moved, refusal = [], ""
    for tag in tags:
        try:
            repository.put_manifest(tag, throwaway)
            moved.append(tag)
        except Refused as error:  # tags may be immutable
            refusal = error.message
    repository.delete_with_tags(throwaway.digest, moved)
    if refusal:
        progress.warn(f"Some old tags stay, for you to delete with the registry's own tools. {refusal}")
    return moved
