"""Rewrites one of torchkiln's own tags, even in a registry whose tags are immutable.

Where the registry will not move NAME, the next write goes to NAME-2, then to NAME-3. Readers take them all.
"""

from collections.abc import Callable
from typing import TypeVar

from torchkiln.errors import RegistryError
from torchkiln.oci.connection import Refused
from torchkiln.oci.manifest import Manifest
from torchkiln.oci.registry import Repository

T = TypeVar("T")

LONGEST = 1000
RIVALS = 3  # other runs that may each take the next number first


def read_series(repository: Repository, name: str) -> list[Manifest]:
    """Return the manifest of each version of a tag, the oldest first."""
    return [repository.manifest(digest) for digest in _digests(repository, name)]


def write_series(repository: Repository, name: str, put: Callable[[str], T]) -> T:
    """Call `put` with the last tag of the series, and with the next tag if that is refused.

    No two registries refuse alike, so the sign of an immutable tag is any refusal of one that exists.
    """
    last = max(len(_digests(repository, name)), 1)
    *tags, final = (_numbered(name, number) for number in range(last, last + RIVALS + 2))
    for tag in tags:
        try:
            return put(tag)
        except Refused:
            if not repository.digest_of_tag(tag):
                raise
    return put(final)


def _digests(repository: Repository, name: str) -> list[str]:
    digests: list[str] = []
    while digest := repository.digest_of_tag(_numbered(name, len(digests) + 1)):
        digests.append(digest)
        if len(digests) > LONGEST:
            advice = "Delete that tag and all its numbered ones. At worst, the row is built and gated again."
            raise RegistryError(f"{repository.name}:{name} has over {LONGEST} successors.", advice)
    return digests


def _numbered(name: str, number: int) -> str:
    return name if number == 1 else f"{name}-{number}"
