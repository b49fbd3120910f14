"""What `gc` deletes, from what a repository holds: as a table."""

from dataclasses import replace
from datetime import datetime, timedelta, timezone

import pytest

from torchkiln.upkeep.garbage import KeepRules, Stored, freed_bytes, garbage

NOW = datetime(2026, 1, 1, tzinfo=timezone.utc)
OLD = NOW - timedelta(days=30)
A, B, C, X = (f"sha256:{digit * 64}" for digit in "abc1")
RECIPE, KEY = "e" * 32, "f" * 32
NEEDS = KeepRules((), (), {}, (), (), (), {"host/staging"}, NOW - timedelta(days=7), takes_unowned=True)


def image(digest, *tags, built=OLD, repository="host/app", **rest):
    tags = tags or (f"torchkiln-image-{digest[7:39]}",)
    return Stored(
        repository, digest, tags, config=digest.replace(digest[-1] * 64, "0" + digest[8:]), built=built, **rest
    )


def staged(digest, number="", **rest):
    return image(digest, f"torchkiln-{RECIPE}{number}", repository="host/staging", **rest)


def other(tag, digest=X, **rest):
    return Stored("host/app", digest, (tag,), **rest)


def wheel(built=OLD):
    return other(f"torchkiln-wheel-{KEY}", built=built)


RECEIPT = other(f"torchkiln-receipt-0{'a' * 31}-2")
OWN_INDEX = other(f"torchkiln-image-{X[7:39]}", children=(A, B))


@pytest.mark.parametrize(
    ("stored", "needs", "doomed"),
    [
        ([image(A, built=NOW), image(B)], {"owned": {A, B}, "kept": {B}}, [A]),
        ([image(A, f"torchkiln-{RECIPE}", "theirs")], {"owned": {A}}, []),
        ([image(A, "torchkiln-of-a-later-release")], {"owned": {A}}, []),
        ([image(A), Stored("host/app", B, children=(A,)), other("theirs", children=(B,))], {"owned": {A}}, []),
        ([image(A), image(B), OWN_INDEX], {"owned": {A, B}, "kept": {X}}, []),
        ([image(A), image(B), OWN_INDEX], {"owned": {A, B}, "kept": {B}}, [X, A]),
        ([image(A, built=NOW), image(B, built=NOW), OWN_INDEX], {}, []),
        ([staged(A)], {}, [A]),
        ([staged(A)], {"takes_unowned": False}, []),
        ([staged(A, built=NOW)], {}, []),
        ([staged(A, built=None)], {}, []),
        ([staged(A), staged(B, "-2")], {"recipes": {RECIPE}, "owned": {A}, "current": {A}}, []),
        ([staged(A), staged(B, "-2")], {"recipes": {RECIPE}, "owned": {A, B}, "current": {B}, "kept": {B}}, [A, B]),
        ([image(A), RECEIPT], {}, [A, X]),
        ([RECEIPT], {}, [X]),
        ([RECEIPT], {"takes_unowned": False}, []),
        ([staged(A, built=NOW), RECEIPT], {}, []),
        ([Stored("host/app", A, config=image(A).config), other("both", B, children=(A,)), RECEIPT], {}, []),
        ([image(A), other(f"sha256-{A[7:]}.sig")], {}, [A, X]),
        ([other(f"sha256-{A[7:]}.sig")], {}, []),
        ([other(f"torchkiln-hold-{'0' * 16}-{RECIPE}")], {}, []),
        ([other(f"torchkiln-history-{'0' * 16}-20260101T000000.000000")], {}, []),
        ([other(f"torchkiln-sbom-{A[7:39]}")], {"takes_unowned": False, "owned": {A}}, [X]),
        ([other(f"torchkiln-sbom-{A[7:39]}")], {"takes_unowned": False, "owned": {B}}, []),
        ([wheel()], {}, [X]),
        ([wheel(NOW)], {}, []),
        ([wheel()], {"wheels": {KEY}}, []),
        ([wheel()], {"takes_unowned": False}, []),
        ([wheel(), staged(A, built=NOW, wheels=(KEY,))], {}, []),
        ([wheel(), image(A, "theirs", wheels=(KEY,))], {}, []),
        ([wheel(), image(A, wheels=(KEY,))], {}, [A, X]),
    ],
)
def test_what_goes_and_in_which_order(stored, needs, doomed):
    assert [each.digest for each in garbage(stored, replace(NEEDS, **needs))] == doomed


def test_a_layer_that_an_image_which_stays_has_too_is_not_freed():
    old, new = image(A, blobs={"base": 100, "old": 7}), image(C, blobs={"base": 100, "new": 9})
    assert freed_bytes([old, new, staged(A, blobs=old.blobs)], [old]) == 0
    assert freed_bytes([old, new], [old]) == 7
