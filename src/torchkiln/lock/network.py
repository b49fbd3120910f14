"""Collects the indexes, logins, proxies and CA certificates that uv and a build need from the host and the project.

Local folders and constraints in the host's settings apply only to the host, and are left out.
"""

import os
import posixpath
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from torchkiln import compat
from torchkiln.certificates import ca_bundle
from torchkiln.lock.host_settings import netrc_logins, pip_settings, uv_tables
from torchkiln.masking import add_index_secrets
from torchkiln.matrix.dependencies.declared import is_pypi, is_pytorch_org, is_torch_index
from torchkiln.row import ProjectIndex, Row

TORCH_INDEX = "https://download.pytorch.org/whl"
PROXY_VARIABLES = [case(f"{name}_proxy") for name in ("http", "https", "all", "no") for case in (str.lower, str.upper)]


@dataclass(frozen=True, repr=False)
class Network:
    """Contains the settings with which a row's packages are downloaded. Its URLs may include logins."""

    index: str | None = None
    extra_indexes: tuple[str, ...] = ()
    index_strategy: str = "first-index"
    sources: Mapping[str, str] = field(default_factory=dict)  # the only index that a package may come from, by name
    insecure_hosts: tuple[str, ...] = ()
    timeout: str = "120"
    torch_index: str = TORCH_INDEX
    apt_mirror: str = ""
    ca_bundle: str = ""
    proxies: Mapping[str, str] = field(default_factory=dict)

    @property
    def uv_env(self) -> dict[str, str]:
        env = {
            "UV_DEFAULT_INDEX": self.index or "",
            "UV_INDEX": " ".join(self.extra_indexes),
            "UV_INSECURE_HOST": " ".join(self.insecure_hosts),
            "UV_HTTP_TIMEOUT": self.timeout,
            "UV_NO_WRAP": "1",  # a secret that is broken over two lines could not be masked
        }
        return {name: value for name, value in env.items() if value}

    @property
    def pip_conf(self) -> str:
        """Return a pip.conf with these settings, for a `pip install` in the user's own Dockerfile."""
        settings = {
            "index-url": self.index,
            "extra-index-url": " ".join(self.extra_indexes),
            "trusted-host": " ".join(self.insecure_hosts),
            "cert": "/run/secrets/torchkiln-ca",
        }
        return "[global]\n" + "".join(f"{key} = {value}\n" for key, value in settings.items() if value)

    @property
    def urls(self) -> list[str]:
        indexes = [self.index or "", *self.extra_indexes, *dict.fromkeys(self.sources.values()), self.torch_index]
        return [*indexes, self.apt_mirror, *self.proxies.values()]

    def login_for(self, url: str) -> tuple[str, str] | None:
        """Return the login in the URL, or else that of the index on the same host with the most similar path."""
        wanted = urlsplit(url)
        origin = wanted.scheme, wanted.hostname, wanted.port
        known = map(urlsplit, filter(is_valid_url, [url, *self.urls]))
        logins = [each for each in known if each.username and (each.scheme, each.hostname, each.port) == origin]
        if not logins:
            return None
        nearest = max(logins, key=lambda each: len(posixpath.commonpath([each.path or "/", wanted.path or "/"])))
        return unquote(nearest.username or ""), unquote(nearest.password or "")


def host_network(row: Row) -> Network:
    """Return the download settings for a row on this machine, and register their secrets for masking."""
    pip, asked = pip_settings(), row.dependencies
    indexes = _Indexes(row, pip)
    timeout = os.environ.get("UV_HTTP_TIMEOUT") or pip.get("timeout") or pip.get("default-timeout") or ""
    torch_index = _with_login((row.torch_index or TORCH_INDEX).rstrip("/"))
    network = Network(
        index=indexes.default if _is_remote(indexes.default) else None,
        extra_indexes=tuple(filter(_is_remote, indexes.extras)),
        index_strategy=os.environ.get("UV_INDEX_STRATEGY") or asked.index_strategy or indexes.strategy,
        sources=indexes.sources(f"{torch_index}/{compat.variant(row.cuda)}"),
        insecure_hosts=(*os.environ.get("UV_INSECURE_HOST", "").split(), *pip.get("trusted-host", "").split()),
        timeout=timeout if timeout.isdigit() else Network.timeout,
        torch_index=torch_index,
        apt_mirror=_with_login((row.apt_mirror or "").rstrip("/")),
        ca_bundle=ca_bundle(pip.get("cert")),
        proxies={name: os.environ[name] for name in PROXY_VARIABLES if os.environ.get(name)},
    )
    for url in network.urls:  # register the final URLs, which include the logins that were just added
        add_index_secrets(url)
    return network


class _Indexes:
    """Orders the indexes as uv does: its variables, the project's files, then its settings. pip's come last."""

    def __init__(self, row: Row, pip: Mapping[str, str]) -> None:
        self._asked = asked = row.dependencies
        variables, settings = _in_uv_variables(), _in_uv_settings(row.root)
        pip_default = _with_login(pip.get("index-url", ""))
        pip_extras = [_with_login(url) for url in pip.get("extra-index-url", "").split() if _is_remote(url)]
        self._by_name = {index.name: index.url for index in reversed(variables) if index.name}
        # The machine's spelling of an index wins, as it may have the login.
        urls = [*(index.url for index in [*variables, *settings]), pip_default, *pip_extras]
        self._known = {place_of(url): url for url in reversed(urls) if is_valid_url(url)}
        own_places = {place_of(index.url) for index in asked.project_indexes if is_valid_url(index.url)}
        defaults = [index.url for index in variables if index.default]
        defaults += [index.url for index in settings if index.default and place_of(index.url) not in own_places]
        self._pypi = next(filter(_is_remote, [*self._for_row(defaults), pip_default]), "")

        own = [replace(index, url=self._url_of(index)) for index in asked.project_indexes if not index.is_flat]
        self._known = {place_of(index.url): index.url for index in own if is_valid_url(index.url)} | self._known
        settings = [index for index in settings if place_of(index.url) not in own_places]
        settings = [index for index in settings if index.name not in self._by_name]
        own = [index for index in own if not (index.explicit or is_torch_index(index.url))]
        searched = [index for index in [*variables, *own, *settings] if not index.explicit]
        self.default = next(iter(self._for_row(index.url for index in searched if index.default)), pip_default)
        self.extras = self._for_row(index.url for index in searched if not index.default)
        self.strategy = "first-index"
        if pip_extras and not self.extras and not own:
            self.extras, self.strategy = pip_extras, "unsafe-best-match"  # what pip does with several indexes
        elif pip_extras and all(index in own or index.default for index in searched):
            # uv ignores pip's indexes, so they must come after the project's.
            own_default = [self.default] if any(index.default for index in own) else []
            self.extras = list(dict.fromkeys([*self.extras, *own_default, *pip_extras]))

    def sources(self, torch_folder: str) -> dict[str, str]:
        """Return the only index that each package may come from. It is empty where torchkiln cannot use that index."""
        sources = {}
        for name, url in self._asked.origins.items():
            # The machine may reach PyPI only through a mirror, and with one index there is nothing to choose.
            known = self._known.get(place_of(url)) if is_valid_url(url) and not is_pypi(url) else None
            if known and (self.extras or known != self.default):
                sources[name] = known
        for name, index in self._asked.sources.items():
            url = torch_folder if is_pytorch_org(index.url) else self._url_of(index)
            sources[name] = url if _is_remote(url) and not index.is_flat else ""
        return sources

    def _url_of(self, index: ProjectIndex) -> str:
        """Return the URL at which this machine reaches a project's index, with its login."""
        if index.name in self._by_name:
            return self._by_name[index.name]
        if is_pypi(index.url):
            return self._pypi or index.url
        url = _with_login(index.url, index.name)
        known = self._known.get(place_of(url), url) if is_valid_url(url) else url
        return url if "@" in url and "@" not in known else known

    def _for_row(self, urls: Iterable[str]) -> list[str]:
        """Leave out PyTorch's index where a project names it for one build, as the row chooses the build."""
        return list(dict.fromkeys(url for url in urls if not (self._asked.from_project and is_torch_index(url))))


def place_of(url: str) -> str:
    """Return an index's host, port and path, which identify it whatever its scheme and login."""
    if not is_valid_url(url):
        return url
    parts = urlsplit(url)
    port = "" if parts.port in (None, {"http": 80, "https": 443}.get(parts.scheme)) else f":{parts.port}"
    return f"{parts.hostname}{port}{parts.path.rstrip('/')}"


def is_valid_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _is_remote(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def _in_uv_variables() -> list[ProjectIndex]:
    found = []
    for variable in ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_INDEX", "UV_EXTRA_INDEX_URL"):
        value, is_default = os.environ.get(variable, ""), variable in ("UV_DEFAULT_INDEX", "UV_INDEX_URL")
        for entry in filter(None, [value] if is_default else value.split()):
            named = re.fullmatch(r"([\w.-]+)=(.+)", entry)
            name, url = named.groups() if named else ("", entry)
            found.append(ProjectIndex(_with_login(url, name), name, default=is_default))
    return found


def _in_uv_settings(root: Path) -> list[ProjectIndex]:
    found = []
    for table in uv_tables(root):
        for index in table.index:
            found.append(ProjectIndex(_with_login(index.url, index.name), index.name, index.explicit, index.default))
        found.append(ProjectIndex(_with_login(table.index_url), default=True))
        found += [ProjectIndex(_with_login(url)) for url in table.extra_index_url]
    return [index for index in found if index.url]


def _with_login(url: str, index_name: str = "") -> str:
    """Return the URL with the login that uv's variables or .netrc have for it, if it has none of its own."""
    if not is_valid_url(url):
        return url
    parts = urlsplit(url)
    if parts.username:
        return url
    variable = "UV_INDEX_" + re.sub(r"\W", "_", index_name).upper()
    user, password = os.environ.get(f"{variable}_USERNAME", ""), os.environ.get(f"{variable}_PASSWORD", "")
    if not (user or password):
        user, password = netrc_logins().get(str(parts.hostname), ("", ""))
    if not (user or password):
        return url
    return parts._replace(netloc=f"{quote(user, safe='')}:{quote(password, safe='')}@{parts.netloc}").geturl()
