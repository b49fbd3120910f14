"""`exclude`, as an index from each value to the entries that list it: no row is compared with every entry."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from torchkiln.compat import major_minor
from torchkiln.errors import ConfigError
from torchkiln.matrix.platforms import platform


class Exclusions:
    """Indexes the entries of `exclude` by value, so that a row is not compared with every entry.

    A set of entries is stored as an integer with one bit for each entry.
    """

    def __init__(self, entries: Sequence[Mapping[str, Sequence[str]]]) -> None:
        self._all = (1 << len(entries)) - 1
        self._naming: dict[str, int] = defaultdict(int)
        self._listing: dict[tuple[str, str], int] = defaultdict(int)
        self._listing_longer: dict[tuple[str, str], int] = defaultdict(int)
        for number, entry in enumerate(entries):
            for axis, values in entry.items():
                self._naming[axis] |= 1 << number
                for value in values:
                    self._listing[axis, value] |= 1 << number
                    self._listing_longer[axis, _shorter(axis, value)] |= 1 << number

    def within(self, axes: Collection[str]) -> int:
        """Return the set of entries that use only these axes."""
        entries = self._all
        for axis in self._naming.keys() - axes:
            entries &= ~self._naming[axis]
        return entries

    def match(self, entries: int, point: Mapping[str, str | None]) -> bool:
        """Return whether one of these entries matches the point on every axis that the entry names."""
        for axis, value in point.items():
            entries &= ~self._naming.get(axis, 0) | self._matching(axis, value)
        return bool(entries)

    def _matching(self, axis: str, value: str | None) -> int:
        """Return the entries that list this value.

        A patch number or a local part is compared only if both sides have one, so 11.7 matches 11.7.1 but not 11.70.
        """
        if value is None:
            return 0
        return (
            self._listing.get((axis, value), 0)
            | self._listing.get((axis, _shorter(axis, value)), 0)
            | self._listing_longer.get((axis, value), 0)
        )


def _shorter(axis: str, value: str) -> str:
    if axis == "platform":
        with suppress(ConfigError):  # a user's var named "platform" may have any value
            return platform(value)
    if axis == "torch":
        return value.partition("+")[0]
    return major_minor(value) if axis in ("cuda", "python") else value
