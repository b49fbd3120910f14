"""Deletes what a survey found to be garbage, while other runs may publish.

A registry deletes a manifest with all its tags, and cannot do so on a condition. So the tags are read again before and
after an image is deleted. An image that a run has claimed meanwhile is spared, or is put back with that run's tags.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from torchkiln.errors import RegistryError
from torchkiln.oci.connection import Refused
from torchkiln.oci.manifest import Manifest, short_digest
from torchkiln.oci.registry import Repository
from torchkiln.parallel import parallel_map
from torchkiln.pipeline.recording import keep_images
from torchkiln.progress import Progress
from torchkiln.records.kinds import STAGED, is_users_tag, parse_tag, short
from torchkiln.records.migration import remove_old_tags
from torchkiln.records.store import Records
from torchkiln.upkeep.garbage import Stored, garbage
from torchkiln.upkeep.survey import Survey

CANNOT_DELETE = (
    "Let this login delete, or give registry:2 REGISTRY_STORAGE_DELETE_ENABLED=true.\n"
    "GHCR and Docker Hub delete only through their own APIs: `torchkiln gc --json` lists the digests."
)
FEW_TAGS = 2  # with this many user tags, all are read before each image; with more, about one for each image


class Collector:
    """Deletes the garbage that a survey found, while other runs may be publishing.

    A registry deletes a manifest with all its tags, and has no conditional delete. So the tags are read again before
    and after an image is deleted. An image that a run has tagged meanwhile is spared, or is restored with that run's
    tags.
    """

    def __init__(self, survey: Survey, progress: Progress) -> None:
        self.survey = survey
        self.progress = progress
        self.deleted: dict[Stored, Manifest] = {}
        self.moved: list[str] = []  # each `repository:tag` that is now only in the repository for records
        self._to_delete = set(survey.garbage)
        self._claimed: set[str] = set()
        self._unchecked: list[Stored] = []  # the images that were deleted since the tags were last read
        self._entries = {entry.key for records in survey.groups for entry in records.entries()}
        self._tags: dict[Repository, dict[str, str]] = {where: {} for where in survey.repositories.values()}
        for each in survey.stored:
            self._tags[survey.repositories[each.repository]] |= dict.fromkeys(each.tags, each.digest)

    def collect(self) -> None:
        try:
            self._delete_all()
        except BaseException:
            with suppress(RegistryError):
                self._check()
            raise
        if self.deleted:
            self._check()
        for records in self.survey.groups:
            self._remove_old_tags(records)

    def _remove_old_tags(self, records: Records) -> None:
        old_tags = {each: tags for each in records.published if (tags := self.survey.old_tags.get(each))}
        # An old working tag may be the only trace of these images, so they get a history entry first.
        for entry in self.survey.retention.unrecorded.get(records, ()) if old_tags else ():
            if records.find_image(entry.digest):
                keep_images(records, entry)
                records.add_entry(entry)
        for published, tags in old_tags.items():
            with _explaining_refusal():
                removed = remove_old_tags(records, published, tags, self.progress)
            self.moved += [f"{published.name}:{tag}" for tag in removed]

    def _delete_all(self) -> None:
        """Delete the garbage in order.

        With more tags, more images are deleted between two checks, so the cost stays linear.
        """
        users_tags = sum(is_users_tag(tag) for tags in self._tags.values() for tag in tags)
        per_read = 1 if users_tags <= FEW_TAGS else users_tags
        per_list = max((repository.pages_in_list for repository in self._tags), default=1)
        for position, each in enumerate(self.survey.garbage):
            is_image = each.kind in ("index", "image")
            if position == 0 or (self._unchecked and not is_image):
                self._check()
            elif is_image:
                of_row = self.survey.tags_of_rows.get(self.survey.retention.owners.get(each.digest, ""), ())
                self._check(of_row if position % per_read else None, with_lists=position % per_list == 0)
            repository = self.survey.repositories[each.repository]
            if each in self._to_delete and (manifest := repository.find_manifest(each.digest)):
                if is_image:
                    self._unchecked.append(each)
                with _explaining_refusal():
                    repository.delete_with_tags(each.digest, each.tags)
                self.deleted[each] = manifest

    def _check(self, only: Collection[str] | None = None, *, with_lists: bool = True) -> None:
        """Read the user's tags again, or `only` some.

        Spare each newly tagged image, and restore it if it was deleted.
        """
        claims, missing = len(self._claimed), []
        for repository, known in self._tags.items():
            names = [tag for tag in known if is_users_tag(tag) and (only is None or tag in only)]
            missing += [(repository, tag) for tag in self._read_tags(repository, names)]
        for repository, known in self._tags.items() if with_lists or missing else ():
            self._read_tags(repository, [tag for tag in repository.tags() if tag not in known])
        wanted = self._tags_of_new_entries() if with_lists or missing else {}

        # A missing tag that no entry accounts for was moved by hand, and went with an image that was just deleted.
        suspects = self._unchecked
        if only is None:
            self._unchecked = []
        affected = {each.repository for each in suspects}
        lost = [(where, tag) for where, tag in missing if where.name in affected and (where, tag) not in wanted]
        if lost:
            self._claimed.update(each.digest for each in suspects)
        if len(self._claimed) > claims:
            self._spare_claimed(wanted)
        if lost:
            (where, tag), images = lost[0], ", ".join(short_digest(each.digest) for each in suspects)
            raise RegistryError(
                f"{where.name}:{tag} disappeared while gc deleted {images}, so gc put that back and stopped.",
                "If the tag had just been moved to such an image, push the tag again.",
            )

    def _read_tags(self, repository: Repository, names: Sequence[str]) -> list[str]:
        """Read these tags, and protect the image of each new or moved one. Return the tags that no longer exist."""
        known, missing = self._tags[repository], []
        for tag, digest in zip(names, parallel_map(repository.digest_of_tag, names), strict=True):
            if digest is None and tag in known:
                del known[tag]
                missing.append(tag)
            elif digest and digest != known.get(tag):
                known[tag] = digest
                self._claim(repository, tag, digest)
        return missing

    def _claim(self, repository: Repository, tag: str, digest: str) -> None:
        self._claimed.add(digest)
        if manifest := repository.find_manifest(digest):
            self._claimed.update(manifest.platforms.values())
        if (record := parse_tag(tag)) and record.kind is STAGED:
            self._claimed.update(each.digest for each in self._to_delete if short(each.digest) == record.subject)

    def _tags_of_new_entries(self) -> dict[tuple[Repository, str], str]:
        """Protect the images that other runs have published meanwhile, and return each tag's new digest."""
        wanted: dict[tuple[Repository, str], str] = {}
        seen = set(self._entries)
        for records in self.survey.groups:
            for entry in records.entries():
                if entry.key not in seen:
                    self._entries.add(entry.key)
                    self._claimed |= {entry.digest, entry.tagged_digest}
                    wanted |= {(where, tag): entry.tagged_digest for where in records.published for tag in entry.tags}
        return wanted

    def _spare_claimed(self, wanted: dict[tuple[Repository, str], str]) -> None:
        needs = self.survey.needs
        still = set(garbage(self.survey.stored, replace(needs, pinned={*needs.pinned, *self._claimed})))
        self._to_delete = {each for each in self._to_delete if (each.copy_of or each) in still}
        for each in reversed(
            [each for each in self.deleted if each not in self._to_delete]
        ):  # an index after its images
            repository = self.survey.repositories[each.repository]
            new_tags = [tag for (where, tag), digest in wanted.items() if where is repository and digest == each.digest]
            _restore(repository, self.deleted.pop(each), [*each.tags, *new_tags])


def _restore(repository: Repository, manifest: Manifest, tags: Sequence[str]) -> None:
    for reference in (manifest.digest, *tags):
        repository.put_once(reference, manifest)


@contextmanager
def _explaining_refusal() -> Iterator[None]:
    try:
        yield
    except Refused as error:
        raise RegistryError(error.message, CANNOT_DELETE) from None
