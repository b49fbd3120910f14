"""Receipts in a repository whose tags cannot be overwritten."""

from datetime import datetime, timedelta, timezone

import pytest

from torchkiln.errors import RegistryError
from torchkiln.oci.connection import Refused
from torchkiln.oci.manifest import OCI_MANIFEST, Manifest, digest_of
from torchkiln.oci.series import read_series
from torchkiln.records.kinds import RECEIPT, short
from torchkiln.records.receipts import Pass, Receipt, fetch_receipt, store_receipt

IMAGE = f"sha256:{'a' * 64}"
TAG = RECEIPT.tag(short(IMAGE))
NOW = datetime.now(timezone.utc)


class WriteOnce:
    name = "registry.example.com/app"

    def __init__(self):
        self.tags, self.stored, self.before_put = {}, {}, []
        self.digest_of_tag = self.tags.get
        self.manifest = self.blob = self.stored.get

    def put_blob(self, data):
        self.stored[digest_of(data)] = data
        return {"digest": digest_of(data), "size": len(data)}

    def put_manifest(self, tag, manifest):
        if self.before_put:
            self.before_put.pop()()
        if tag in self.tags:
            raise Refused("Immutable.")
        self.tags[tag], self.stored[manifest.digest] = manifest.digest, manifest


def passed(gate, minute):
    return Receipt(passes=(Pass(gate=gate, at=NOW + timedelta(minutes=minute), on_gpu=True, device="card"),))


def gates(repository):
    return {entry.gate for entry in fetch_receipt(repository, IMAGE).passes}


def test_a_failure_that_another_run_stores_first_is_not_lost():
    repository = WriteOnce()
    store_receipt(repository, IMAGE, passed("a", 0))
    failure = Receipt(failed_at=NOW + timedelta(minutes=1))
    repository.before_put.append(lambda: store_receipt(repository, IMAGE, failure))
    store_receipt(repository, IMAGE, passed("b", 2))
    assert list(repository.tags) == [TAG, f"{TAG}-2", f"{TAG}-3"]
    assert gates(repository) == {"b"}


def test_a_damaged_receipt_voids_the_earlier_ones_and_not_the_later():
    repository = WriteOnce()
    store_receipt(repository, IMAGE, passed("a", 0))
    repository.put_manifest(f"{TAG}-2", Manifest(b"{}", OCI_MANIFEST))
    assert fetch_receipt(repository, IMAGE) is None
    store_receipt(repository, IMAGE, passed("b", 1))
    assert gates(repository) == {"b"}


@pytest.mark.parametrize(("error", "tried"), [(Refused("No."), [TAG, f"{TAG}-2"]), (RegistryError("Down."), [TAG])])
def test_only_the_refusal_of_a_tag_that_exists_leads_to_the_next(error, tried):
    repository, seen = WriteOnce(), []
    store_receipt(repository, IMAGE, passed("a", 0))

    def fail(tag, manifest):
        seen.append(tag)
        raise error

    repository.put_manifest = fail
    with pytest.raises(type(error)):
        store_receipt(repository, IMAGE, passed("b", 1))
    assert seen == tried


def test_a_registry_that_has_every_tag_is_not_read_for_ever():
    repository = WriteOnce()
    repository.digest_of_tag = lambda tag: IMAGE
    with pytest.raises(RegistryError, match="successors"):
        read_series(repository, TAG)
