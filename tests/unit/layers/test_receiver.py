"""The receiver of the engine's push keeps the missing layers as they arrive, and pauses the uploads of the others."""

import gzip
import random
import threading
from contextlib import suppress

import pytest

from torchkiln.engine.top_layers import _Receiver
from torchkiln.oci.manifest import digest_of
from torchkiln.oci.model import Layer
from torchkiln.oci.store import ContentStore, store_folder

STORED, NEW = (random.Random(seed).randbytes(4_000_000) for seed in (1, 2))
LOOKS_STORED = STORED + b"more"


def chunks_of(tar):
    packed = gzip.compress(tar, 1, mtime=0)
    return [packed[start : start + 50_000] for start in range(0, len(packed), 50_000)]


@pytest.fixture
def receiver():
    store = ContentStore("test")
    stored = store.put_layer(lambda layer: layer.compress(STORED))
    with _Receiver(store, {stored.diff_id: stored, digest_of(NEW): None, digest_of(LOOKS_STORED): None}) as receiver:
        yield receiver


@pytest.mark.parametrize("tar", [NEW, LOOKS_STORED], ids=["new", "looks stored"])
def test_a_missing_layer_is_not_compressed_again(receiver, tar):
    receiver.receive(chunks := chunks_of(tar))
    packed = b"".join(chunks)
    expected = Layer(digest_of(tar), digest_of(packed), len(packed), len(tar))
    assert receiver.layers[digest_of(tar)] == ContentStore("later").find_layer(digest_of(tar)) == expected


@pytest.mark.parametrize("tar", [STORED, b"of another image"], ids=["stored", "unknown"])
def test_any_other_upload_is_dropped(receiver, tar):
    before = dict(receiver.layers), set(store_folder().glob("blobs/*"))
    receiver.receive(chunks_of(tar))
    assert (receiver.layers, set(store_folder().glob("blobs/*"))) == before


@pytest.mark.parametrize("breaks_off", [False, True])
def test_a_stored_layer_waits_until_the_missing_one_ends(receiver, breaks_off):
    unread, unread_meanwhile = chunks_of(STORED), []
    other = threading.Thread(target=receiver.receive, args=[(unread.pop(0) for _ in unread[:])], daemon=True)

    def upload():
        *chunks, last = chunks_of(NEW)
        yield from chunks
        other.start()
        other.join(0.3)
        unread_meanwhile.extend(unread)
        if not breaks_off:
            yield last

    with suppress(EOFError):
        receiver.receive(upload())
    other.join(30)
    assert len(unread_meanwhile) > len(chunks_of(STORED)) / 2 and not unread
    assert bool(receiver.layers[digest_of(NEW)]) != breaks_off
