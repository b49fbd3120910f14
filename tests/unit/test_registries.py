"""The registry client against loopback servers that behave as Harbor, Artifact Registry, ECR and GHCR do."""

import io
from contextlib import contextmanager
from urllib.parse import parse_qs, urlsplit

import pytest
import requests

from support.registries import CredentialHelper, refuse, serving
from torchkiln import retry
from torchkiln.errors import RegistryError
from torchkiln.oci.connection import Connection
from torchkiln.oci.copy import copy_image
from torchkiln.oci.login import Login
from torchkiln.oci.manifest import OCI_MANIFEST, Manifest, digest_of
from torchkiln.oci.model import Image
from torchkiln.oci.registry import Repository

BLOB = b"layer"
MANIFEST = Manifest(b'{"config": {"digest": "%s", "size": 5}, "layers": []}' % digest_of(BLOB).encode(), OCI_MANIFEST)


@pytest.fixture(autouse=True)
def helper(tmp_path, monkeypatch):
    monkeypatch.setattr(retry, "PAUSES", (0,) * len(retry.PAUSES))
    return CredentialHelper(tmp_path, monkeypatch)


@contextmanager
def repository_behind(guard, stored=None):
    """An empty repository. `guard(handler)` answers a request itself, or calls `handler.pass_on(headers)`."""

    def answer(handler):
        body = handler.body()

        def pass_on(headers=None):
            if body and stored is not None:
                stored.append(body)
            status = (
                200 if handler.path == "/v2/" else {"POST": 202, "PATCH": 202, "PUT": 201}.get(handler.command, 404)
            )
            handler.reply(status, headers={"Location": "/v2/team/torch/blobs/uploads/1", **(headers or {})})

        handler.pass_on = pass_on
        guard(handler)

    with serving(answer) as address:
        yield Repository(Connection(f"{address}/team/torch", lambda _: False))


def bearer(handler):
    return {"WWW-Authenticate": f'Bearer realm="http://{handler.headers["Host"]}/token",service="tests"'}


@pytest.mark.parametrize("redirects", [False, True])
def test_harbor_gets_no_cookie_back(redirects):
    """It sets `sid` on every answer, and checks for a CSRF token wherever a request carries it."""
    cookie, cookies, stored = {"Set-Cookie": "sid=1; Path=/; HttpOnly"}, [], []

    def harbor(handler):
        cookies.extend(handler.headers.get_all("Cookie", []))
        if "Cookie" in handler.headers and handler.command not in ("GET", "HEAD"):
            refuse(handler, 403, "FORBIDDEN", "CSRF token invalid")
        elif redirects and handler.path != "/v2/" and not handler.path.startswith("/moved"):
            handler.reply(307, headers={"Location": f"/moved{handler.path}", **cookie})
        elif "/token" in handler.path:
            handler.reply(200, b'{"token": "granted"}', cookie)
        elif handler.headers.get("Authorization") != "Bearer granted":
            handler.reply(401, headers=bearer(handler) | cookie)
        else:
            handler.pass_on(cookie)

    with repository_behind(harbor, stored) as repository:
        repository.put_blob(BLOB)
        repository.put_manifest("tag", MANIFEST)
    assert (stored, cookies) == ([BLOB, MANIFEST.body], [])


def artifact_registry(helper):
    def guard(handler):
        if handler.path.startswith("/token") and helper.is_valid(handler):
            handler.reply(200, b'{"token": "for-%s"}' % helper.token.encode())
        elif handler.headers.get("Authorization") == f"Bearer for-{helper.token}":
            handler.pass_on()
        else:
            refuse(handler, 401, "UNAUTHORIZED", "authentication failed", bearer(handler))

    return guard


def ecr(helper):
    def guard(handler):
        if helper.is_valid(handler):
            handler.pass_on()
        elif "Authorization" in handler.headers:
            refuse(handler, 403, "DENIED", "Your authorization token has expired. Reauthenticate and try again.")
        else:
            handler.reply(401, headers={"WWW-Authenticate": 'Basic realm="ecr"'})

    return guard


@pytest.mark.parametrize("service", [artifact_registry, ecr])
def test_a_login_that_has_expired_is_asked_for_again(helper, service):
    stored = []
    with repository_behind(service(helper), stored) as repository:
        assert repository.tagged("tag") is None
        helper.give("second-token")
        repository.put_blob(BLOB)
        helper.give("third-token")
        repository.put_manifest("tag", MANIFEST)
        helper.give("fourth-token")
        assert repository.tagged("other") is None
    assert stored == [BLOB, MANIFEST.body]


@pytest.mark.parametrize("service", [artifact_registry, ecr])
def test_a_copy_starts_again_if_the_login_expires_under_it(helper, service):
    stored = []

    def expiring(handler):
        if handler.command == "PATCH":
            helper.give("second-token")
        service(helper)(handler)

    with (
        repository_behind(lambda handler: handler.reply(200, BLOB)) as source,
        repository_behind(expiring, stored) as repository,
    ):
        copy_image(Image(source, MANIFEST), repository)
    assert (stored, helper.token) == ([BLOB], "second-token")


def test_a_refusal_that_a_new_login_does_not_cure_shows_neither_token(helper):
    tries = []

    def guard(handler):
        if handler.command == "POST":
            tries.append(handler.path)
            helper.give("second-token")
        refuse(handler, 401, "UNAUTHORIZED", "not first-token, nor second-token", {"WWW-Authenticate": "Basic"})

    with repository_behind(guard) as repository, pytest.raises(RegistryError, match=r"ada: not \*\*\*, nor \*\*\*"):
        repository.check_push()
    assert len(tries) == 2


def ghcr(*, denies_at, knows_login=True):
    """To a job that can only read, for a package that does not exist."""

    def guard(handler):
        url = urlsplit(handler.path)
        if url.path == "/token":
            scopes = parse_qs(url.query).get("scope", [])
            if not knows_login or "push" in str(scopes) or (scopes and denies_at == "token"):
                refuse(handler, 403, "DENIED", "requested access to the resource is denied")
            else:
                handler.reply(200, b'{"token": "granted"}')
        elif "Authorization" not in handler.headers:
            refuse(handler, 401, "UNAUTHORIZED", "authentication required", bearer(handler))
        elif handler.command == "POST" or (url.path != "/v2/" and denies_at == "manifest"):
            refuse(handler, 403, "DENIED", "denied")
        else:
            handler.pass_on()

    return guard


@pytest.mark.parametrize("denies_at", ["token", "manifest", None])
def test_a_job_that_only_reads_finds_a_new_package_empty(helper, denies_at):
    helper.give("ghs_of-the-tests")
    with repository_behind(ghcr(denies_at=denies_at)) as repository:
        assert (repository.tagged("one"), repository.tagged("two")) == (None, None)
        with pytest.raises(RegistryError, match="Cannot push"):
            repository.check_push()


@pytest.mark.parametrize(("token", "knows_login"), [("ghs_of-the-tests", False), ("ghp_of-a-person", True)])
def test_any_other_denial_is_an_error(helper, token, knows_login):
    helper.give(token)
    guard = ghcr(denies_at="manifest", knows_login=knows_login)
    with repository_behind(guard) as repository, pytest.raises(RegistryError, match="Cannot read"):
        repository.tagged("one")


def test_a_package_that_was_read_once_is_never_taken_for_new(helper):
    helper.give("ghs_of-the-tests")
    with repository_behind(
        lambda handler: ghcr(denies_at="manifest" if "two" in handler.path else None)(handler)
    ) as repository:
        assert repository.tagged("one") is None
        with pytest.raises(RegistryError, match="Cannot read"):
            repository.tagged("two")


def test_the_login_does_not_go_to_a_host_that_the_registry_redirects_to(helper):
    asked = []

    def storage(handler):
        asked.append((handler.path, handler.headers.get("Authorization")))
        handler.reply(401, headers=bearer(handler))

    with serving(storage) as elsewhere:

        def redirecting(handler):
            if "/blobs/" in handler.path:
                handler.reply(307, headers={"Location": f"http://{elsewhere}/blob"})
            else:
                handler.pass_on()

        with repository_behind(redirecting) as repository, pytest.raises(RegistryError):
            repository.has_blob(digest_of(BLOB))
    assert asked == [("/blob", None)]


@pytest.mark.parametrize(
    ("host", "location", "has_login"),
    [
        ("reg.example", "https://reg.example:443/upload", True),
        ("reg.example:443", "https://REG.example/upload", True),
        ("reg.example", "http://reg.example:80/upload", True),
        ("reg.example", "https://reg.example:5000/upload", False),
        ("reg.example", "https://storage.example/upload", False),
    ],
)
def test_a_standard_port_in_a_location_names_the_same_registry(monkeypatch, host, location, has_login):
    sent = []

    def send(adapter, request, **options):  # the standard ports cannot be had on loopback
        sent.append(request)
        response = requests.Response()
        response.status_code, response.url, response.raw = 401 if len(sent) == 1 else 201, request.url, io.BytesIO()
        return response

    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", send)
    monkeypatch.setattr("torchkiln.oci.login.docker_login", lambda _: Login("ada", "secret"))
    Connection(f"{host}/a", lambda _: False).request("PUT", location, 201)
    assert sent[-1].url.startswith("https:") and ("Authorization" in sent[-1].headers) == has_login
