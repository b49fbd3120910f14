"""Caches the tags and the history of each repository, so that the rows of a run read them once."""

from collections.abc import Iterable
from contextlib import suppress

from torchkiln.errors import RegistryError
from torchkiln.oci.registry import Repository
from torchkiln.parallel import parallel_map
from torchkiln.records.entries import Entry, entries_in, file_text
from torchkiln.records.kinds import HISTORY, Kind, RecordTag, parse_tag


class Catalog:
    """Caches the tags and the history of each repository, so that the rows of a run read them only once."""

    def __init__(self) -> None:
        self._unlisted: dict[Repository, RegistryError] = {}
        self._digests: dict[tuple[Repository, str], str | None] = {}
        self._entries: dict[Repository, dict[str, Entry | None]] = {}  # by key; None where the file is damaged

    def tags(self, repository: Repository) -> set[str]:
        """Return the repository's tags, including those that this run wrote. A failed listing is not retried."""
        if repository not in self._unlisted:
            try:
                return repository.known_tags()
            except RegistryError as error:
                self._unlisted[repository] = error
        raise self._unlisted[repository]

    def record_tags(self, repository: Repository, kind: Kind) -> list[RecordTag]:
        parsed = (parse_tag(tag) for tag in self.tags(repository) if tag.startswith(kind.prefix))
        return [each for each in parsed if each and each.kind is kind]

    def digests(self, repository: Repository, references: Iterable[str]) -> dict[str, str]:
        """Return the digest of each tag that exists, as it was when this run first asked."""
        references = list(references)
        unknown = [each for each in references if (repository, each) not in self._digests]
        for reference, digest in zip(unknown, parallel_map(repository.digest_of_tag, unknown), strict=True):
            self._digests[repository, reference] = digest
        return {each: digest for each in references if (digest := self._digests[repository, each])}

    def entries(self, repository: Repository) -> list[Entry]:
        """Return the entries of every row, the oldest first."""
        known = self._entries.setdefault(repository, {})
        keys = sorted((tag.key for tag in self.record_tags(repository, HISTORY)), key=_by_time)
        for key in reversed(keys):
            if key.lower() not in known:
                for document in HISTORY.read_files(repository, key):
                    for entry in entries_in(document):
                        known[entry.key] = known.get(entry.key) or entry
                known.setdefault(key.lower(), None)
        return list(filter(None, (known[key.lower()] for key in keys)))

    def add_entry(self, repository: Repository, entry: Entry) -> None:
        earlier = []
        with suppress(RegistryError):  # a login may be allowed to push but not to list tags
            earlier = self.entries(repository)
        HISTORY.write_file(repository, entry.key, file_text(earlier, entry))
        self._entries.setdefault(repository, {})[entry.key] = entry

    def unread(self, repository: Repository) -> list[str]:
        """Return the history tags whose entry could not be read."""
        read = {HISTORY.tag(entry.key) for entry in self.entries(repository)}
        return sorted(
            tag for tag in self.tags(repository) if tag.startswith(HISTORY.prefix) and tag.lower() not in read
        )


def _by_time(key: str) -> list[str]:
    return key.lower().split("-")[::-1]
