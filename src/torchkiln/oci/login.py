"""Answers a registry's challenge with the login that Docker has for it at that moment."""

import base64
import re
from dataclasses import dataclass, field
from functools import partial
from urllib.parse import urlsplit

import requests
from docker import auth
from docker.errors import DockerException

from torchkiln.errors import RegistryError
from torchkiln.masking import add_secrets, login_secrets
from torchkiln.oci.answers import token_in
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
    """Return the login for this host from Docker's config.json, or from the credential helper that it names."""
    try:
        found = auth.load_config().resolve_authconfig(host) or {}
    except (DockerException, RuntimeError, ValueError):  # the helper's output may hold the secret
        advice = f"Check `credsStore` and `credHelpers` in Docker's config.json, then run `{login_line(host)}`."
        raise RegistryError(f"Docker's login for {host} could not be read.", advice) from None
    fields = {key.lower(): str(value or "") for key, value in found.items()}
    login = Login(fields.get("username", ""), fields.get("password", ""), fields.get("identitytoken", ""))
    add_secrets([login.identity_token])
    if login.password:
        add_secrets(login_secrets(login.user, login.password))
    return login


class Authorizer:
    """Keeps the Authorization header for one repository.

    A credential helper's token may last less than a build, so each new header starts from Docker's login of the moment.
    """

    def __init__(self, session: requests.Session, host: str, path: str, *, anonymous: bool = False) -> None:
        self.challenge: requests.Response | None = None  # the registry's last 401
        self.header = ""
        self.login = Login()
        self.read_scope = f"repository:{path}:pull"
        # Asking for push rights even to read: to a mere reader, Docker Hub and GHCR refuse a repository that is new.
        self._scopes = [f"repository:{path}:pull,push"]
        self._session = session
        self._find_login = Login if anonymous else partial(docker_login, host)

    def add_scope(self, scope: str) -> None:
        if scope not in self._scopes:
            self._scopes.append(scope)
            self.header = ""

    def remove_scope(self, scope: str) -> None:
        if scope in self._scopes:
            self._scopes.remove(scope)
            self.header = ""

    def authorize(self, method: str) -> None:
        self.login = self._find_login()
        self._set_header(method)

    def renew(self, refusal: requests.Response, method: str, *, was_new: bool) -> bool:
        """Renew the header after a 401, or the 403 of an expired login on ECR. Return whether there is one to try."""
        refused = self.login
        self.login = self._find_login()
        if refusal.status_code == 401 and ("WWW-Authenticate" in refusal.headers or self.challenge is None):
            self.challenge = refusal
        token_may_have_expired = refusal.status_code == 401 and not was_new
        if self.login == refused and not token_may_have_expired:
            return False
        self._set_header(method)
        return bool(self.header)

    def header_for(self, scopes: list[str]) -> str:
        if self.challenge is None:
            return ""
        return authorization(self._session, self.challenge, self.login, scopes)

    def _set_header(self, method: str) -> None:
        header = self.header_for(self._scopes)
        if not header and method in ("GET", "HEAD"):  # GHCR grants all that is asked, or nothing
            header = self.header_for([self.read_scope])
        self.header = header


def authorization(session: requests.Session, refusal: requests.Response, login: Login, scopes: list[str]) -> str:
    """Return the header to try after a 401, or an empty string if there is none."""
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
    token = token_in(response.content) if response.ok else ""
    add_secrets([token])
    return f"Bearer {token}" if token else ""


def raise_if_transient(response: requests.Response) -> None:
    if response.status_code in (408, 429, 500, 502, 503, 504) or 520 <= response.status_code < 530:
        wait = response.headers.get("Retry-After", "")
        message = f"{urlsplit(response.url).netloc} keeps answering {response.status_code} {response.reason}."
        seconds = int(wait) if re.fullmatch("[0-9]{1,9}", wait) else 0
        raise Transient(RegistryError(message, "Run again later: what is done stays done."), seconds)


@dataclass(frozen=True, repr=False)
class Header(requests.auth.AuthBase):
    """Sets the Authorization header. It is passed even when empty, so that requests does not use a .netrc login."""

    value: str

    def __call__(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if self.value:
            request.headers["Authorization"] = self.value
        return request
