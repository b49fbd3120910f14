"""Knows in which repositories a row's records are written, and in which they are looked for."""

import threading
from collections.abc import Sequence

from torchkiln.oci.copy import copy_image
from torchkiln.oci.model import Image, find_image
from torchkiln.oci.references import normalised
from torchkiln.oci.registry import Repository
from torchkiln.records.catalog import Catalog
from torchkiln.records.entries import Entry
from torchkiln.records.kinds import IMAGE, short
from torchkiln.records.privacy import require_no_exposure


class Records:
    """Gives each published repository a home for its records: the one that `records` names, or else itself.

    Records are read from the published repositories too, which hold all that was written before `records` was set.
    """

    def __init__(self, published: Sequence[Repository], homes: Sequence[Repository], catalog: Catalog) -> None:
        self.published = list(published)
        self.home_of = dict(zip(published, homes or published, strict=True))
        self.homes = list(dict.fromkeys(self.home_of.values()))
        self.sources = list(dict.fromkeys([*self.homes, *published]))
        self.is_separate = bool(homes)
        self.catalog = catalog
        self.was_copied = False  # whether this run has looked for records from before `records` was set
        self._is_checked = not self.is_separate
        self._checking = threading.Lock()

    def sources_of(self, published: Repository) -> list[Repository]:
        return list(dict.fromkeys([self.home_of[published], published]))

    def published_with(self, home: Repository) -> list[Repository]:
        return [repository for repository in self.published if self.home_of[repository] is home]

    def check_privacy(self) -> None:
        """Refuse a home that would make a private image public. Call this before the first write."""
        with self._checking:
            if not self._is_checked:
                for home in self.homes:
                    require_no_exposure(home, self.published_with(home))
                self._is_checked = True

    def check_push(self) -> None:
        self.check_privacy()  # first, because an upload that only starts can create a repository
        for repository in self.sources:
            repository.check_push()

    def find_image(self, digest: str) -> Image | None:
        return find_image(self.sources, digest)

    def keep_image(self, image: Image) -> None:
        """Tag an image or an index in every home, so that no collection of untagged manifests takes it."""
        for home in self.homes:
            if not IMAGE.exists(home, short(image.manifest.digest)):
                if home is not image.source:
                    copy_image(image, home)
                IMAGE.write(home, short(image.manifest.digest), image.manifest)

    def entries(self) -> list[Entry]:
        """Return the history of all tags of the published repositories, the oldest first."""
        found = {}
        for source in self.sources:
            names = {name_in(source, repository) for repository in self.published}
            for entry in self.catalog.entries(source):
                if source in self.published or not names.isdisjoint(entry.repositories):
                    found[entry.row, entry.at] = entry
        return sorted(found.values(), key=lambda entry: entry.at)

    def add_entry(self, entry: Entry, homes: Sequence[Repository] = ()) -> None:
        for home in homes or self.homes:
            names = [name_in(home, repository) for repository in self.published_with(home) if repository is not home]
            self.catalog.add_entry(home, entry.model_copy(update={"repositories": tuple(names), "is_recorded": True}))


def name_in(home: Repository, published: Repository) -> str:
    """Leave out the host where it is the home's own, so that a registry may be reached under several names."""
    if published.connection.host == home.connection.host:
        return f"/{published.connection.path}"
    return normalised(published.name)
