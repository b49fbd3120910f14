"""Checks how long a compiled wheel stays on this machine, and which runs may take it."""

from types import SimpleNamespace

import pytest

from torchkiln.files import state_dir
from torchkiln.oci.manifest import digest_of
from torchkiln.oci.store import ContentStore, evict, locked
from torchkiln.source_packages.wheel_cache import find_wheel, remove_wheels

WHEEL = SimpleNamespace(name="ops", label="ops==0", key="0" * 32)
FILENAME, CONTENT = "ops-1.0-py3-none-any.whl", b"hours of work"


def keep_as_earlier_releases_did(trust, content=CONTENT):
    folder = state_dir("wheels", trust, WHEEL.key)
    (folder / FILENAME).write_bytes(content)
    (folder / "digest").write_text(digest_of(CONTENT))


def test_a_wheel_of_an_earlier_release_is_found_and_outlasts_the_size_limit_but_not_clean():
    keep_as_earlier_releases_did("kept")
    for _ in range(2):
        found = find_wheel(WHEEL)
        assert (found.filename, found.path.read_bytes()) == (FILENAME, CONTENT)
        evict(0)
    assert (remove_wheels(), find_wheel(WHEEL), remove_wheels()) == (1, None, 0)


@pytest.mark.parametrize("is_moved", [False, True])
def test_a_damaged_wheel_counts_as_missing(is_moved):
    keep_as_earlier_releases_did("kept", CONTENT if is_moved else b"damage")
    if is_moved:
        find_wheel(WHEEL).path.write_bytes(b"damage")
    assert find_wheel(WHEEL) is None


def test_a_lookup_that_misses_does_not_end_a_wheels_lease(monkeypatch):
    keep_as_earlier_releases_did("pull-requests")
    monkeypatch.setenv("GITHUB_EVENT_NAME", "pull_request")
    path = find_wheel(WHEEL).path
    monkeypatch.setenv("GITHUB_EVENT_NAME", "push")
    assert find_wheel(WHEEL) is None
    evict(0)
    assert path.read_bytes() == CONTENT


def test_compiled_wheels_leave_the_whole_size_limit_to_the_layers():
    keep_as_earlier_releases_did("kept")
    find_wheel(WHEEL)
    store = ContentStore("a row")
    store.put_blob(b"layer")
    assert evict(len(b"layer")) == 0 and store.has_blob(digest_of(b"layer"))


def test_clean_leaves_a_wheel_that_a_running_build_needs():
    keep_as_earlier_releases_did("kept")
    found = find_wheel(WHEEL)
    with locked("a row"):
        ContentStore("a row").lease_blob(found.digest)
        remove_wheels()
        evict(0)
        assert found.path.read_bytes() == CONTENT


def test_only_a_pull_request_takes_a_pull_requests_wheel(monkeypatch):
    keep_as_earlier_releases_did("pull-requests")
    for event in ("push", "pull_request", "push", "pull_request"):
        monkeypatch.setenv("GITHUB_EVENT_NAME", event)
        assert bool(find_wheel(WHEEL)) == (event == "pull_request")
