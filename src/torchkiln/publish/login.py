"""Answers a registry's challenge with the login that Docker has for it."""

import base64
import re
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import requests
from docker import auth
from docker.errors import DockerException

from torchkiln.errors import RegistryError
from torchkiln.retry import Transient

TIMEOUT = (15, 120)


@dataclass(frozen=True)
class Login:
    user: str = ""
    password: str = field(default="", repr=False)
    identity_token: str = field(default="", repr=False)

    def __bool__(self) -> bool:
        return bool(self.password or self.identity_token)

    @property
    def for_engine(self) -> dict[str, str]:
        if self.identity_token:
            return {"identitytoken": self.identity_token}
        return {"username": self.user, "password": self.password} if self else {}

    @property
    def basic(self) -> str:
        return "Basic " + base64.b64encode(f"{self.user}:{self.password}".encode()).decode() if self.password else ""


def login_line(host: str) -> str:
    return "docker login" if host == auth.INDEX_NAME else f"docker login {host}"


def docker_login(host: str) -> Login:
    """From Docker's config.json, or the credential helper that it names."""
    try:
        found = auth.load_config().resolve_authconfig(host) or {}
    except (DockerException, RuntimeError, ValueError) as error:  # the helper's output may hold the secret
        advice = f"Check `credsStore` and `credHelpers` in Docker's config.json, then run `{login_line(host)}`."
        raise RegistryError(f"Docker's login for {host} could not be read.", advice) from error
    fields = {key.lower(): value or "" for key, value in found.items()}
    return Login(fields.get("username", ""), fields.get("password", ""), fields.get("identitytoken", ""))


def authorization(session: requests.Session, refusal: requests.Response, login: Login, scopes: list[str]) -> str:
    """The header to try after a 401. Empty if there is none to be had."""
    scheme, _, rest = refusal.headers.get("WWW-Authenticate", "").partition(" ")
    if scheme.lower() != "bearer":
        return login.basic
    challenge = {
        key.lower(): quoted or bare for key, quoted, bare in re.findall(r'(\w+)=(?:"([^"]*)"|([^\s,]+))', rest)
    }
    realm, service = challenge.get("realm", ""), challenge.get("service", "")
    if urlsplit(realm).scheme not in ("https", urlsplit(refusal.url).scheme):
        raise RegistryError(f"{urlsplit(refusal.url).netloc} asks for the login to be sent without TLS.")
    if login.identity_token:
        form = {"grant_type": "refresh_token", "refresh_token": login.identity_token, "client_id": "torchkiln"}
        data = form | {"service": service, "scope": " ".join(scopes)}
        response = session.post(realm, data=data, auth=Header(""), verify=session.verify, timeout=TIMEOUT)
    else:
        query = [("service", service), *(("scope", scope) for scope in scopes)]
        response = session.get(realm, params=query, auth=Header(login.basic), verify=session.verify, timeout=TIMEOUT)
    raise_if_transient(response)
    try:
        token = response.ok and (response.json().get("token") or response.json().get("access_token"))
    except (ValueError, AttributeError):
        return ""
    return f"Bearer {token}" if token else ""


def raise_if_transient(response: requests.Response) -> None:
    if response.status_code in (408, 429, 500, 502, 503, 504) or 520 <= response.status_code < 530:
        wait = response.headers.get("Retry-After", "")
        message = f"{urlsplit(response.url).netloc} keeps answering {response.status_code} {response.reason}."
        raise Transient(
            RegistryError(message, "Run again later: what is done stays done."), int(wait) if wait.isdigit() else 0
        )


@dataclass(frozen=True, repr=False)
class Header(requests.auth.AuthBase):
    """Passed as `auth`, even when empty, so that requests does not put a .netrc login in its place."""

    value: str

    def __call__(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if self.value:
            request.headers["Authorization"] = self.value
        return request
