"""Uploads to registries that do what `registry:2` does not: keep an upload that broke off, and let a login expire."""

import random
import ssl
import threading
from contextlib import closing

import pytest
import trustme

from support.registries import CredentialHelper, serving
from torchkiln import retry
from torchkiln.oci.connection import Connection
from torchkiln.oci.copy import Copier
from torchkiln.oci.manifest import digest_of
from torchkiln.oci.registry import Repository
from torchkiln.oci.store import ContentStore

BLOB = random.Random(0).randbytes(3_000_000)


@pytest.mark.parametrize(
    ("resumes", "starts"),
    [("yes", [0, 1_000_000, 2_000_000]), ("gives no status", [0, 0, 0]), ("refuses a range", [0, 0, 0])],
)
def test_an_upload_goes_on_where_the_registry_allows(monkeypatch, tmp_path, resumes, starts):
    monkeypatch.setattr(retry, "PAUSES", (0,) * 6)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    held, seen, stored = bytearray(), [], []

    def answer(handler):
        place = {"Location": "/upload?state=1", "Range": f"0-{max(len(held) - 1, 0)}"}
        if handler.command == "POST":
            held.clear()
            handler.reply(202, headers=place)
        elif handler.command == "PATCH" and "Content-Range" in handler.headers and resumes != "yes":
            handler.body()
            handler.reply(400)
        elif handler.command == "PATCH":
            seen.append(int(handler.headers.get("Content-Range", "0-").partition("-")[0]))
            handler.close_connection = len(seen) < 3
            held.extend(handler.rfile.read(1_000_000) if handler.close_connection else handler.body())
            if not handler.close_connection:
                handler.reply(202, headers=place)
        elif handler.command == "PUT":
            stored.append(bytes(held))
            handler.reply(201)
        elif handler.path.startswith("/upload"):
            handler.reply(405 if resumes == "gives no status" else 204, headers=place)
        else:
            handler.reply(200 if handler.path == "/v2/" else 404)

    cache = ContentStore("image")
    cache.put_blob(BLOB)
    with serving(answer) as address:
        repository = Repository(Connection(f"{address}/a", lambda _: False))
        with closing(Copier(repository)) as copier:
            copier.start(cache, digest_of(BLOB), len(BLOB)).result()
    assert (seen, stored) == (starts, [BLOB])


def test_a_login_that_expires_under_several_uploads_is_renewed_for_all(monkeypatch, tmp_path):
    monkeypatch.setattr(retry, "PAUSES", (0,) * 6)
    helper, stored = CredentialHelper(tmp_path, monkeypatch), set()
    all_sending = threading.Barrier(4, action=lambda: helper.give("second-token"), timeout=60)

    def answer(handler):
        handler.body()
        if handler.command == "PATCH" and helper.token == "first-token":
            all_sending.wait()
        if not helper.is_valid(handler):  # as ECR does
            return handler.reply(401 if handler.path == "/v2/" else 403, headers={"WWW-Authenticate": "Basic"})
        if handler.command == "PUT":
            stored.add(handler.path[-64:])
        return handler.reply({"HEAD": 404, "PUT": 201}.get(handler.command, 202), headers={"Location": "/upload"})

    cache, blobs = ContentStore("image"), [bytes([number]) for number in range(4)]
    for blob in blobs:
        cache.put_blob(blob)
    with serving(answer) as address:
        repository = Repository(Connection(f"{address}/a", lambda _: False))
        repository.check_push()
        with closing(Copier(repository)) as copier:
            for future in [copier.start(cache, digest_of(blob), 1) for blob in blobs]:
                future.result()
    assert stored == {digest_of(blob)[7:] for blob in blobs}


def test_a_bases_layer_arrives_after_a_passing_fault_and_a_refused_mount(monkeypatch, tmp_path):
    monkeypatch.setattr(retry, "PAUSES", (0,) * 6)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    faults, stored = [503], []

    def answer(handler):
        body = handler.body()
        if handler.path.startswith("/v2/base/blobs/"):
            return handler.reply(faults.pop()) if faults else handler.reply(200, BLOB)
        if handler.command == "POST":
            return handler.reply(403 if "mount=" in handler.path else 202, headers={"Location": "/upload"})
        if handler.command in ("PATCH", "PUT"):
            stored.append(body)
            return handler.reply(201)
        return handler.reply(200 if handler.path == "/v2/" else 404)

    with serving(answer) as address:
        ours, base = (Repository(Connection(f"{address}/{name}", lambda _: False)) for name in ("a", "base"))
        with closing(Copier(ours, [base])) as copier:
            copier.start(ContentStore("image"), digest_of(BLOB), len(BLOB)).result()
    assert stored == [BLOB, b""]


def test_an_upload_stays_on_tls_where_the_registry_names_itself_without(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    tls, methods = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))

    def answer(handler):
        handler.body()
        methods.append(handler.command)
        place = {"Location": f"http://{handler.headers['Host']}/upload"}
        handler.reply({"GET": 200, "POST": 202, "PUT": 201}[handler.command], headers=place)

    with serving(answer, tls) as address:
        Repository(Connection(f"{address}/a", lambda _: False)).put_blob(b"a")
    assert methods[-1] == "PUT"
