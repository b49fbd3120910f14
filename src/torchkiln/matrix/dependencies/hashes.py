"""Looks a pin up among the hashes of a project's files."""

from collections.abc import Mapping
from contextlib import suppress

from packaging.specifiers import SpecifierSet


def hashes_of(hashes: Mapping[str, frozenset[str]], pin: str) -> frozenset[str] | None:
    """Return a project's hashes for "name==version" or "name @ URL".

    As in PEP 440, `==1.0` covers 1.0.0 and 1.0+local.
    """
    if pin in hashes:
        return hashes[pin]
    if "://" in pin:
        address = pin.partition("#")[0]
        return next((found for other, found in hashes.items() if other.partition("#")[0] == address), None)
    name, _, version = pin.partition("==")
    for other, found in hashes.items():
        with suppress(ValueError):
            if other.startswith(f"{name}==") and SpecifierSet(other[len(name) :]).contains(version, prereleases=True):
                return found
    return None
