"""Downloads pages and files from package indexes, with retries and resumption, for both locking and building."""

import hashlib
import io
import re
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from html.parser import HTMLParser
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote, urldefrag, urljoin, urlsplit

import requests
import urllib3
from packaging.utils import parse_sdist_filename, parse_wheel_filename
from packaging.version import Version

from torchkiln.errors import ConfigError, MachineError
from torchkiln.lock.network import Network
from torchkiln.lock.uv import INDEX_ADVICE, default_index
from torchkiln.masking import add_secrets, url_secrets
from torchkiln.retry import Transient, retrying

CHUNK = 1 << 20
LARGEST_WHEEL_TO_READ = 20_000_000
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)


class NotDownloaded(MachineError):
    """A page or a file could not be downloaded. The message is a clause, so that a build can give it as a reason."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message, INDEX_ADVICE)
        self.status = status


@dataclass(frozen=True)
class Link:
    url: str = field(repr=False)  # it may be signed
    sha256: str = ""  # PyTorch's index has none for some files

    @property
    def filename(self) -> str:
        return unquote(urlsplit(self.url).path.rpartition("/")[2])

    def is_of_release(self, version: str) -> bool:
        """Return whether this is a wheel or an sdist of that version."""
        parse = parse_wheel_filename if self.filename.endswith(".whl") else parse_sdist_filename
        try:
            return parse(self.filename)[1] == Version(version)
        except ValueError:
            return False


class Transfer:
    """Tracks how much of a file has arrived, and its hash so far. Without `file`, the content is not kept."""

    def __init__(self, file: BinaryIO | None = None, advance: Callable[[int], None] = lambda size: None) -> None:
        self._file, self._advance = file, advance
        self._hasher, self.size = hashlib.sha256(), 0
        if file:
            file.seek(0)
            while chunk := file.read(CHUNK):
                self._hasher.update(chunk)
                self.size += len(chunk)

    @property
    def sha256(self) -> str:
        return self._hasher.hexdigest()

    def append(self, chunk: bytes) -> None:
        if self._file:
            self._file.write(chunk)
        self._hasher.update(chunk)
        self.size += len(chunk)
        self._advance(self.size)

    def restart(self) -> None:
        self._hasher, self.size = hashlib.sha256(), 0
        if self._file:
            self._file.truncate(0)
            self._file.seek(0)


class Index:
    """Reads pages and files from the indexes of a `Network`. Its methods may run in several threads."""

    def __init__(self, network: Network, ca: Path) -> None:
        self._network, self._ca = network, ca
        self._session = requests.Session()
        self._session.headers["User-Agent"] = "torchkiln"

    def close(self) -> None:
        self._session.close()

    def indexes_for(self, name: str) -> list[str]:
        """Return the indexes that this package may come from, in the order to try them."""
        network = self._network
        if name in network.sources:
            return list(filter(None, [network.sources[name]]))
        return list(dict.fromkeys([*network.extra_indexes, network.index or default_index()]))

    def links(self, index: str, name: str) -> list[Link]:
        """Return the files that the index lists for this package."""

        def fetch() -> list[Link]:
            parts = urlsplit(index)
            url = parts._replace(path=f"{parts.path.rstrip('/')}/{name}/").geturl()
            # PyTorch's index answers 403 for a package that it lacks.
            with self._get(url, {"Accept": "text/html"}, 403, 404) as response:
                page = _Page(response.url)
                page.feed(response.content.decode(errors="replace") if response.ok else "")
            return page.links

        try:
            return retrying(fetch)
        except ValueError:
            raise NotDownloaded("an index in this machine's settings is not a valid URL") from None

    def has_file(self, links: Collection[Link], version: str, hashes: Collection[str]) -> bool:
        """Return whether one of these files has one of the hashes. Those listed without a hash are downloaded."""
        if any(link.sha256 in hashes for link in links):
            return True
        unhashed = (link for link in links if not link.sha256 and link.is_of_release(version))
        return any(self.fetch(link.url, Transfer()).sha256 in hashes for link in unhashed)

    def index_with(self, name: str, version: str, hashes: Collection[str]) -> str | None:
        """Return the first index that this package may come from and that has one of these files."""
        having = (url for url in self.indexes_for(name) if self.has_file(self.links(url, name), version, hashes))
        return next(having, None)

    def fetch(self, url: str, transfer: Transfer) -> Transfer:
        """Download the rest of a file into `transfer`, and return that."""

        def fetch_rest() -> None:
            headers = {"Accept-Encoding": "identity"}
            if transfer.size:
                headers["Range"] = f"bytes={transfer.size}-"
            with self._get(url, headers, *([416] if transfer.size else [])) as response:
                if response.status_code != 206:
                    transfer.restart()
                if response.status_code != 416:
                    for chunk in response.iter_content(CHUNK):
                        transfer.append(chunk)
                    return
            fetch_rest()  # the partial download was longer than the file, so start again

        retrying(fetch_rest)
        return transfer

    def hash_and_size(self, file: Mapping[str, Any]) -> tuple[str, int]:
        """Return the hash and size of a file in a pylock.toml. PyTorch's index gives no sizes, and not all hashes."""
        digest, size, url = file.get("hashes", {}).get("sha256"), file.get("size", 0), file["url"]
        if not digest:
            transfer = self.fetch(url, Transfer())
            return transfer.sha256, transfer.size

        def ask_size() -> int:
            with self._get(url, {"Accept-Encoding": "identity"}) as response:
                return int(response.headers.get("Content-Length", 0))

        with suppress(NotDownloaded):
            size = size or retrying(ask_size)
        return digest, size

    def download(self, file: Mapping[str, Any], path: Path) -> str:
        """Download a file of a pylock.toml to `path`, and return its hash."""
        url = file["url"]
        try:
            with path.open("w+b") as target:
                digest = self.fetch(url, Transfer(target)).sha256
        except NotDownloaded as error:
            if error.status == 404:
                raise ConfigError(f"There is no file at {url}.", "Check the URL.") from None
            raise
        if file.get("hashes", {}).get("sha256") not in (None, digest):
            raise MachineError(f"{url} does not have the hash that its index gives.", INDEX_ADVICE)
        return digest

    def metadata(self, url: str, size: int) -> bytes:
        """Return a wheel's METADATA.

        It is empty for a large wheel whose index does not serve it separately (PEP 658).
        """
        parts = urlsplit(url)
        try:
            content = self._content(parts._replace(path=f"{parts.path}.metadata").geturl())
            if content.startswith(b"Metadata-Version"):
                return content
        except NotDownloaded as error:
            if error.status is None:
                raise
        if size > LARGEST_WHEEL_TO_READ:
            return b""
        try:
            wheel = zipfile.ZipFile(io.BytesIO(self._content(url)))
            found = [name for name in wheel.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name)]
            return wheel.read(found[0]) if found else b""
        except zipfile.BadZipFile as error:
            raise MachineError(f"Could not read the metadata of {url}: {error}", INDEX_ADVICE) from None

    def _content(self, url: str) -> bytes:
        self.fetch(url, Transfer(content := io.BytesIO()))
        return content.getvalue()

    @contextmanager
    def _get(self, url: str, headers: dict[str, str], *tolerated: int) -> Iterator[requests.Response]:
        """Make one request. A failure that is worth another try raises Transient."""
        add_secrets(url_secrets(url))  # an index may sign its links
        network, parts = self._network, urlsplit(url)
        host = parts.netloc.rpartition("@")[2]
        # The rest of the URL may contain a token.
        failure = f"this machine could not download {unquote(parts.path.rstrip('/').rpartition('/')[2])} from {host}"
        is_insecure = bool({parts.hostname, host} & set(network.insecure_hosts))
        has_answered = False
        try:
            with self._session.get(
                url,
                headers=headers,
                stream=True,
                auth=network.login_for(url),
                verify=False if is_insecure else str(self._ca),
                timeout=(15, int(network.timeout) or None),
            ) as response:
                has_answered, status = True, response.status_code
                if not response.ok and status not in tolerated:
                    refusal = NotDownloaded(f"{failure} ({status})", status)
                    if status not in TRANSIENT_STATUSES:
                        raise refusal
                    wait = response.headers.get("Retry-After", "")
                    raise Transient(refusal, int(wait) if re.fullmatch("[0-9]{1,6}", wait) else 0)
                yield response
        except (requests.RequestException, urllib3.exceptions.HTTPError, ValueError) as error:
            refusal = NotDownloaded(f"{failure} ({type(error).__name__})")
            # A host that cannot be reached is not retried, so that a build falls back to the builder at once.
            if has_answered or isinstance(error, requests.ReadTimeout) or "aborted" in str(error):
                raise Transient(refusal) from None
            raise refusal from None


@contextmanager
def open_index(network: Network, folder: Path) -> Iterator[Index]:
    """Yield an index client for work that has no fallback. A failed download becomes a MachineError."""
    (folder / "ca.pem").write_text(network.ca_bundle)
    index = Index(network, folder / "ca.pem")
    try:
        yield index
    except NotDownloaded as error:
        raise MachineError(f"{error.message[0].upper()}{error.message[1:]}.", error.hint) from None
    finally:
        index.close()


class _Page(HTMLParser):
    """Collects the links on a package's page in an index (PEP 503)."""

    def __init__(self, url: str) -> None:
        super().__init__()
        self.links: list[Link] = []
        self._base = url

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        href = dict(attrs).get("href")
        with suppress(ValueError):
            if href and tag == "base":
                self._base = urljoin(self._base, href)
            if href and tag == "a":
                url, fragment = urldefrag(urljoin(self._base, href))
                digest = re.fullmatch("sha256=([0-9a-f]{64})", fragment.lower())
                self.links.append(Link(url, digest[1] if digest else ""))
