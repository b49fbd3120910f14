"""The registry client's lists, deletions and referrers, against answers that registry:2 does not give."""

import json
from contextlib import ExitStack, nullcontext

import pytest

from support.published import client
from support.registries import serving
from torchkiln.errors import RegistryError
from torchkiln.oci.manifest import OCI_MANIFEST, Manifest
from torchkiln.oci.referrers import referrers
from torchkiln.records.kinds import SBOM, short
from torchkiln.records.sboms import attach_sbom
from torchkiln.records.store import Catalog

IMAGE = Manifest(b"{}", OCI_MANIFEST)


@pytest.fixture
def answering():
    def start(answer):
        def with_ping(handler):
            handler.body()
            handler.reply(*((200,) if handler.path == "/v2/" else answer(handler.command, handler.path[8:])))

        return client(f"{stack.enter_context(serving(with_ping))}/app")

    with ExitStack() as stack:
        yield start


def page(*tags, then=None):
    return 200, json.dumps({"tags": tags}).encode(), {"Link": f'</v2/app/{then}>; rel="next"'} if then else {}


def test_every_page_is_read(answering):
    pages = {"tags/list?n=1000": page("a", "b", then="two"), "two": page(then="three"), "three": page("c")}
    assert answering(lambda _, path: pages[path]).tags() == ["a", "b", "c"]


@pytest.mark.parametrize("second", [(404,), (200, b"<html>"), (200, b"{}"), page("b", then="two")])
def test_a_list_that_is_not_whole_is_an_error(answering, second):
    """`gc` would take a tag that it does not see for one that does not exist."""
    with pytest.raises(RegistryError):
        answering(lambda _, path: second if path == "two" else page("a", then="two")).tags()


@pytest.mark.parametrize("answer", [(404,), (200, b'{"name": "app", "tags": null}')])
def test_a_repository_with_no_tag(answering, answer):
    assert answering(lambda *_: answer).tags() == []


def test_a_404_to_a_deletion_counts_only_if_the_manifest_is_gone(answering):
    answering(lambda *_: (404,)).delete_manifest(IMAGE.digest)
    there = (200, b"", {"Docker-Content-Digest": IMAGE.digest})
    with pytest.raises(RegistryError, match="Cannot delete"):
        answering(lambda method, _: (404,) if method == "DELETE" else there).delete_manifest(IMAGE.digest)


def test_with_the_referrers_api_no_fallback_tag_is_written(answering):
    written = []

    def answer(method, path):
        if path == f"referrers/{IMAGE.digest}":
            return 200, json.dumps({"manifests": [{"digest": written[0], "size": 1}]}).encode()
        if method == "PUT" and path.startswith("manifests/"):
            written.append(path.removeprefix("manifests/"))
        return {"POST": 202, "PUT": 201}.get(method, 404), b"", {"Location": "/v2/app/up", "OCI-Subject": IMAGE.digest}

    repository = answering(answer)
    attach_sbom(repository, repository, IMAGE, b"{}")
    assert written == [*referrers(repository, IMAGE.digest), SBOM.tag(short(IMAGE.digest))]


@pytest.mark.parametrize("knows_last", [True, False])
def test_a_full_page_with_no_link_is_not_taken_for_the_last(answering, knows_last):
    full = [f"t{number:04}" for number in range(1000)]
    pages = {"tags/list?n=1000": page(*full), "tags/list?n=1000&last=t0999": page(*(["v1"] if knows_last else full))}
    assert answering(lambda _, path: pages[path]).tags() == full + ["v1"] * knows_last


def test_the_rows_of_a_run_share_one_list(answering):
    lists = [page("a")]
    repository = answering(lambda method, _: (201,) if method == "PUT" else lists.pop())
    catalog = Catalog()
    assert catalog.entries(repository) == catalog.entries(repository) == []
    repository.put_manifest("b", IMAGE)
    assert repository.known_tags() == {"a", "b"}


@pytest.mark.parametrize("is_protected", [False, True])
def test_deleting_by_name_spares_a_tag_that_has_moved_and_a_manifest_that_is_protected(answering, is_protected):
    before = {"ours": IMAGE.digest, "moved": f"sha256:{'1' * 64}"}
    tags = dict(before)

    def answer(method, path):
        reference = path.removeprefix("manifests/")
        if method == "PUT":
            tags[reference] = IMAGE.digest
            return (201,)
        if method == "DELETE":
            is_refused = reference == IMAGE.digest and (is_protected or reference in tags.values())
            tags.pop(reference, None)
            return (400 if is_refused else 202,)
        digest = reference if reference == IMAGE.digest else tags.get(reference)
        return (200, IMAGE.body * (method == "GET"), {"Docker-Content-Digest": digest}) if digest else (404,)

    with pytest.raises(RegistryError) if is_protected else nullcontext():
        answering(answer).delete_with_tags(IMAGE.digest, before)
    assert tags == (before if is_protected else {"moved": before["moved"]})
