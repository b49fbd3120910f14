"""Loads an image layer by layer, on both image stores."""

import json
import os
import threading
from functools import partial

import pytest

from support.project import unique
from torchkiln.engine.archives import Loader
from torchkiln.engine.client import connect
from torchkiln.engine.images import find_id, read_config
from torchkiln.errors import MachineError
from torchkiln.layers.tar import File, write_tar
from torchkiln.oci.manifest import DOCKER_MANIFEST
from torchkiln.oci.model import Image
from torchkiln.oci.store import ContentStore

LABEL = "test-of-loading"


@pytest.fixture(params=["classic", "containerd"])
def engine(request, monkeypatch):
    if request.param == "containerd":
        monkeypatch.setenv("DOCKER_HOST", request.getfixturevalue("second_engine")["DOCKER_HOST"])
    yield (engine := connect())
    for image in engine.client.api.images(filters={"label": LABEL}):
        engine.client.api.remove_image(image["Id"], force=True)


def growing(store, contents):
    """Return an image and a name for each content. Each image has one layer more than the one before."""
    config = {"os": "linux", "architecture": "amd64", "config": {"Labels": {LABEL: ""}}, "history": []}
    config["rootfs"] = {"type": "layers", "diff_ids": []}
    image, images = Image.create(store, json.dumps(config).encode(), [], DOCKER_MANIFEST), []
    for content in contents:
        layer = store.put_layer(partial(write_tar, [File("file", content)]))
        image = image.append("WHEELS", "2000-01-01T00:00:00Z", layer)
        images.append((image, f"test.local/{unique()}:1"))
    return images


def watch_loads(engine, see):
    """Call `see` with each chunk before it is sent, and return a list that gains an item with each load."""
    load, started = engine.client.api.load_image, []

    def watched(chunks, **options):
        started.append(chunks)
        return load((see(chunk) or chunk for chunk in chunks), **options)

    engine.client.api.load_image = watched
    return started


def test_a_layer_is_sent_while_the_one_below_is_unpacked_and_each_is_sent_once(engine):
    store, contents = ContentStore("image"), [os.urandom(100) for _ in range(3)]
    images, sent, second_was_sent = growing(store, contents), [], threading.Event()

    def see(chunk):
        found = [content for content in contents if content in chunk]
        if found == contents[:1]:  # the second load would reach the engine first, if nothing held it back
            assert second_was_sent.wait(60)
        sent.extend(found)
        if found == contents[1:2]:
            second_was_sent.set()

    loads = watch_loads(engine, see)
    Loader(engine, store, LABEL).load_growing(images)
    assert sent == [contents[1], contents[0], contents[2]] and len(loads) == 3
    assert list(read_config(engine, images[-1][1]).diff_ids) == [layer.diff_id for layer in images[-1][0].layers]

    Loader(engine, store, LABEL).load_growing(images)
    assert len(loads) == 3


def test_a_layer_that_comes_twice_is_loaded_at_both_places(engine):
    store, twice = ContentStore("image"), os.urandom(100)
    images = growing(store, [twice, twice, os.urandom(100)])
    Loader(engine, store, LABEL).load_growing(images)
    assert len(read_config(engine, images[-1][1]).diff_ids) == 3


def test_a_failed_load_stops_those_above_it_and_a_later_load_sends_what_is_missing(engine):
    store, contents = ContentStore("image"), [os.urandom(100) for _ in range(4)]
    images, failing = growing(store, contents), contents[1:2]

    def see(chunk):
        if any(content in chunk for content in failing):
            raise ConnectionError

    watch_loads(engine, see)
    loader = Loader(engine, store, LABEL)
    with pytest.raises(MachineError, match="stopped answering"):
        loader.load_growing(images)
    assert [bool(find_id(engine, name)) for _, name in images] == [True, False, False, False]
    failing.clear()
    loader.load(*images[-1])
    assert len(read_config(engine, images[-1][1]).diff_ids) == 4
