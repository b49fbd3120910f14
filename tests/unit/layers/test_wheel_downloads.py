"""From pins to layers: the index, the download and the cache."""

import hashlib
import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from support.index import Index, wheel
from support.registries import serving
from support.wheels import files_in_blob
from torchkiln import retry
from torchkiln.building.build import host_bytes
from torchkiln.errors import ConfigError
from torchkiln.layers.download import Downloader, NotDownloaded
from torchkiln.layers.groups import Group
from torchkiln.layers.python import Python
from torchkiln.layers.wheels import WheelLayers, last_layer_of
from torchkiln.lock import index as index_client
from torchkiln.lock.file import Pin
from torchkiln.lock.network import Network
from torchkiln.oci.manifest import digest_of
from torchkiln.oci.store import ContentStore, evict, locked, release, store_folder
from torchkiln.settings import size_limit
from torchkiln.target import AMD64, ARM64

BOOKWORM = Python(10, "", 36, "x86_64")
NOISE = random.Random(0).randbytes(3_000_000)


class Server(Index):
    """With ranges, and with `faults`: for each download in turn, a status or the bytes after which it breaks off."""

    def __init__(self):
        super().__init__("ada:secret")
        self.faults, self.ranges, self.has_ranges = [], [], True

    def answer(self, handler):
        if handler.path not in self.files or "Authorization" not in handler.headers:
            return super().answer(handler)
        self.ranges.append(start := int(handler.headers.get("Range", "bytes=0-")[6:-1]))
        start *= self.has_ranges
        data, fault = self.files[handler.path][start:], self.faults.pop(0) if self.faults else None
        if not data or (fault and fault < 600):
            return handler.reply(fault or 416)
        handler.close_connection = bool(fault)
        return handler.reply(206 if start else 200, data[:fault], {"Content-Length": len(data)})

    def pin(self, name, *tags, **details):
        hashes = []
        for tag in tags or ["py3-none-any"]:
            filename, data = wheel(name, "1.0", tag=tag, **details)
            self.add_file(name, filename, data)
            hashes.append(hashlib.sha256(data).hexdigest())
        return Pin(name, "1.0", tuple(hashes), len(data))


@pytest.fixture
def index(monkeypatch):
    monkeypatch.setattr(retry, "PAUSES", (0, 0, 0))
    index = Server()
    with serving(index.answer) as address:
        index.url = f"http://ada:secret@{address}"
        yield index


def make(index, *pins, python=BOOKWORM, image="image", is_large=False, for_other_pythons=()):
    network = Network(index=f"{index.url}/simple", extra_indexes=(f"{index.url}/empty",))
    with closing(Downloader(network, store_folder())) as downloader:
        layers = WheelLayers(ContentStore(image), downloader, lambda *_: None, for_other_pythons)
        return layers.make(Group(pins, is_large), python)


def text_of(made, name):
    files = files_in_blob(ContentStore("reader").path(made.layer.digest).read_bytes())
    return files[f"opt/torchkiln/lib/python3.10/site-packages/{name}"][1]


def cached_files():
    return [path for folder in ("blobs", "notes", "downloads") for path in store_folder().glob(f"{folder}/*")]


def test_the_wheel_is_the_best_that_the_base_takes_and_the_lock_has(index):
    tags = ["py3-none-any", "cp310-cp310-manylinux2014_x86_64", "cp310-cp310-manylinux_2_34_x86_64"]
    pin = index.pin("a", *tags, "cp311-cp311-manylinux_2_35_x86_64", "cp310-cp310-musllinux_1_2_x86_64")
    index.pin("a", "cp310-cp310-manylinux_2_36_x86_64")
    for glibc, tag in zip((12, 31, 36), tags, strict=True):
        made = make(index, pin, python=replace(BOOKWORM, glibc_minor=glibc))
        assert tag.encode() in text_of(made, "a-1.0.dist-info/WHEEL")
    assert make(index, pin, python=replace(BOOKWORM, glibc_minor=39)).was_cached


@pytest.mark.parametrize(("glibc", "tag", "downloads"), [(35, "manylinux_2_34", 1), (31, "manylinux2014", 2)])
def test_a_layer_for_a_guessed_python_is_used_only_if_the_base_takes_the_same_file(index, glibc, tag, downloads):
    group = Group((index.pin("a", "cp310-cp310-manylinux2014_x86_64", "cp310-cp310-manylinux_2_34_x86_64"),), True)
    with closing(Downloader(Network(index=f"{index.url}/simple"), store_folder())) as downloader:
        layers = WheelLayers(ContentStore("image"), downloader, lambda *_: None)
        layers.make(group, BOOKWORM)
        made = layers.make(group, replace(BOOKWORM, glibc_minor=glibc))
    assert tag.encode() in text_of(made, "a-1.0.dist-info/WHEEL")
    assert len(index.ranges) == downloads and not made.was_cached


def test_an_sdist_is_left_to_the_builder_and_so_is_a_pin_with_no_file(index):
    index.add_file("source", "source-1.0.tar.gz", b"sdist")
    source = Pin("source", "1.0", (hashlib.sha256(b"sdist").hexdigest(),))
    assert make(index, index.pin("a"), source).sdists == (source,)
    with pytest.raises(NotDownloaded, match="no index"):
        make(index, index.pin("b", "cp310-cp310-win_amd64"))


def test_each_wheel_is_downloaded_once(index):
    a, b, large = index.pin("a"), index.pin("b"), index.pin("large")
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda image: make(index, large, image=image, is_large=True).layer, "wxyz"))) == 1
    assert not list(store_folder().glob("downloads/*"))
    make(index, a)
    assert not make(index, a, b).was_cached
    assert len(index.ranges) == 3
    index.requests.clear()
    assert make(index, a, b).was_cached
    assert index.requests == []
    assert not any(b"secret" in path.read_bytes() for path in store_folder().rglob("*") if path.is_file())


def test_a_large_wheel_that_a_later_row_wants_for_another_python_is_downloaded_once(index):
    any_python, compiled = index.pin("any"), index.pin("compiled", "cp310-cp310-linux_x86_64")
    for pin in (any_python, compiled):
        make(index, pin, is_large=True, for_other_pythons=[any_python, compiled])
    assert not make(index, any_python, python=replace(BOOKWORM, minor=11), is_large=True).was_cached
    assert len(index.ranges) == 2
    assert [ContentStore("reader").has_blob(f"sha256:{pin.hashes[0]}") for pin in (any_python, compiled)] == [
        True,
        False,
    ]


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_download_that_breaks_off_goes_on_in_this_run_or_the_next(index, has_ranges):
    pin = index.pin("a", files={"noise": NOISE})
    index.has_ranges, index.faults = has_ranges, [1_200_000, 503, 1_200_000, 403]
    with pytest.raises(NotDownloaded, match="403"):
        make(index, pin)
    assert text_of(make(index, pin), "noise") == NOISE
    assert index.ranges[-1] >= 2_000_000 if has_ranges else len(index.ranges) == 5


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_file_that_is_downloaded_to_hash_it_is_retried_and_resumed(index, tmp_path, has_ranges):
    index.add("a", "1.0", files={"noise": NOISE}, with_hash=False)
    [(path, data)] = index.files.items()
    index.has_ranges, index.faults = has_ranges, [503, 1_200_000]
    client = index_client.Index(Network(index=f"{index.url}/simple"), tmp_path)
    assert client.hash_and_size({"url": index.url + path}) == (hashlib.sha256(data).hexdigest(), len(data))
    assert index.ranges[-1] >= 1_000_000


def test_a_namesake_with_no_hash_on_an_earlier_index_is_passed_over(index):
    index.add("a", "1.0", folder="empty", with_hash=False, files={"planted": ""})
    assert text_of(make(index, index.pin("a", files={"own": "yes"})), "own") == b"yes"


@pytest.mark.parametrize("left", [b"damage", NOISE * 2], ids=["short", "too long"])
def test_a_damaged_part_of_a_download_is_dropped(index, left):
    pin = index.pin("a", files={"noise": NOISE})
    index.faults = [403]
    with pytest.raises(NotDownloaded):
        make(index, pin)
    next(store_folder().glob("downloads/*")).write_bytes(left)
    assert text_of(make(index, pin), "noise") == NOISE


def test_a_file_without_the_locks_hash_is_not_used(index):
    pin = index.pin("a")
    index.files["/simple/a-1.0-py3-none-any.whl"] = wheel("a", "1.0", files={"planted": ""})[1]
    with pytest.raises(NotDownloaded, match="lock's hash"):
        make(index, pin)
    assert not [path for path in cached_files() if path.parent.name != "notes"]


def test_any_damaged_or_exchanged_file_in_the_cache_is_made_again(index):
    pin = index.pin("a")
    first, _ = make(index, pin), make(index, index.pin("b"))
    paths = [*cached_files(), *store_folder().glob("leases/*")]
    for path, other in zip(paths, [*paths[1:], paths[0]], strict=True):
        good = path.read_bytes()
        for bad in (b"", good[:-2] + bytes([good[-2] ^ 1]) + good[-1:], b"\xff" + good, other.read_bytes()):
            path.write_bytes(bad)
            again = make(index, pin)
            assert (again.layer, again.sources) == (first.layer, first.sources)
            for layer in (again.layer, again.sources):
                assert digest_of(ContentStore("reader").path(layer.digest).read_bytes()) == layer.digest
            evict(1e9)
        path.write_bytes(good)


def test_a_layer_that_was_cached_with_the_query_of_its_url_is_made_again(index, monkeypatch):
    filename, data = wheel("a", "1.0")
    index.files[path := f"/{filename}?sig=Zq7"] = data
    pin = Pin("a", index.url + path, (hashlib.sha256(data).hexdigest(),))
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("torchkiln.layers.wheels.code_id", lambda: "of an earlier release")
        earlier_release.setattr("torchkiln.layers.wheel._direct_url", str)
        assert b"Zq7" in text_of(make(index, pin), "a-1.0.dist-info/direct_url.json")
    assert b"Zq7" not in text_of(make(index, pin), "a-1.0.dist-info/direct_url.json")


def test_the_cache_loses_what_was_unused_longest_and_nothing_that_a_live_run_uses():
    for age, name in enumerate(["new", "old", "live"]):
        ContentStore(name).put_blob(data := name.encode().ljust(1000))
        os.utime(ContentStore(name).path(digest_of(data)), (0, 1000 - age))

    def left(limit):
        with locked("live"):
            evict(limit)
        return sorted(path.read_text().strip() for path in cached_files())

    assert (left(3000), left(2999), left(0)) == (["live", "new", "old"], ["live", "new"], ["live"])


@pytest.mark.parametrize(("days", "is_kept"), [(90, True), (-1, False)])
def test_an_extended_lease_keeps_its_files_until_it_ends(days, is_kept):
    store = ContentStore("wheel")
    store.put_blob(b"hours of work")
    store.extend_lease(days)
    evict(0)
    assert bool(cached_files()) == is_kept


def test_a_release_keeps_what_other_images_and_later_rows_need(index):
    pins = {name: index.pin(name) for name in ("own", "shared", "later")}
    for pin in pins.values():
        make(index, pin, image="one", is_large=True)
    make(index, pins["shared"], image="two", is_large=True)
    assert release(["one"], keep=["later==1.0"]) > 0
    assert [name for name, pin in pins.items() if last_layer_of(pin, "3.10", "x86_64")] == ["shared", "later"]
    assert [make(index, pin, image="one", is_large=True).was_cached for pin in pins.values()] == [False, True, True]
    release(["one", "two"])
    assert cached_files() == []


@pytest.mark.parametrize("text", ["20GB", "-1", "nan", "inf"])
def test_a_limit_that_is_no_size_is_refused(monkeypatch, text):
    monkeypatch.setenv("TORCHKILN_CACHE_GB", text)
    with pytest.raises(ConfigError, match="TORCHKILN_CACHE_GB"):
        size_limit()


def test_the_disk_estimate_counts_a_wheel_again_for_another_python_or_cpu(index):
    pin = index.pin("large")
    network = Network(index=f"{index.url}/simple")
    with closing(Downloader(network, store_folder())) as downloader:
        layers = WheelLayers(ContentStore("image"), downloader, lambda *_: None)
        layers.make(Group((pin,), is_large=True), BOOKWORM)

    def estimate(python, architecture):
        row = SimpleNamespace(python=python, target=SimpleNamespace(architecture=architecture))
        return host_bytes(SimpleNamespace(row=row, pins=[pin]))

    assert estimate("3.10", AMD64) == 0
    assert estimate("3.11", AMD64) == estimate("3.10", ARM64) == 2 * pin.size
