"""The little of the OCI distribution API that torchkiln needs. Manifests stay bytes, so digests never change."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import urljoin

import requests

from torchkiln.errors import RegistryError
from torchkiln.oci.answers import DIGEST, config_in, tags_in
from torchkiln.oci.connection import Connection, Denied, Refused
from torchkiln.oci.manifest import OCI_INDEX, OCI_MANIFEST, Manifest, digest_of
from torchkiln.retry import Transient, retrying

# urllib3 also allows only the first for each stall while it sends. Before it answers, a registry may move gigabytes.
UPLOAD_TIMEOUT = (300, 900)
PAGE = 1000  # tags; ECR gives no more at once
ACCEPT = {
    "Accept": ", ".join(
        [
            OCI_MANIFEST,
            OCI_INDEX,
            "application/vnd.docker.distribution.manifest.v2+json",
            "application/vnd.docker.distribution.manifest.list.v2+json",
        ]
    )
}


class Repository:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.name = connection.name
        self._manifests: dict[str, Manifest] = {}
        self._configs: dict[str, dict[str, Any]] = {}
        self._listed: list[str] | None = None
        self._written: set[str] = set()
        self.pages_in_list = 1  # how many requests the last list of tags took
        self.last_written: str | None = None  # the last tag that this client has put

    def tagged(self, tag: str) -> Manifest | None:
        digest = self.digest_of_tag(tag)
        return self.manifest(digest) if digest else None

    def digest_of_tag(self, tag: str, *, retry: bool = True) -> str | None:
        """None only if the registry says that there is no such tag, or no such repository.

        Without `retry`, for a run that is ending, it does not wait long either.
        """
        request = self.connection.request if retry else partial(self.connection.request_once, timeout=3)
        # Docker Hub counts a GET against its pull limit, and a HEAD not.
        try:
            response = request("HEAD", f"manifests/{tag}", 200, 404, headers=ACCEPT)
        except Denied:
            if self.connection.denial_means_missing():
                return None
            raise
        if response.status_code == 404:
            return None
        digest = response.headers.get("Docker-Content-Digest", "")
        return digest if re.fullmatch(DIGEST, digest) else self.manifest(tag).digest

    def manifest(self, reference: str) -> Manifest:
        """One that must exist. Some registries show a new manifest only after a moment."""

        def fetch() -> Manifest:
            response = self.connection.request_once("GET", f"manifests/{reference}", 200, 404, headers=ACCEPT)
            if response.status_code == 404:
                raise Transient(RegistryError(f"{self.name} has lost the manifest {reference}.", "Run again."))
            media_type = response.headers.get("Content-Type", "").partition(";")[0].strip()
            return Manifest(response.content, media_type or OCI_MANIFEST)

        manifest = self._manifests.get(reference) or retrying(fetch)
        if reference.startswith("sha256:") and manifest.digest != reference:
            raise RegistryError(f"{self.name} gave other bytes than {reference}.", "Check its storage, and any proxy.")
        return self._manifests.setdefault(manifest.digest, manifest)

    def find_manifest(self, digest: str) -> Manifest | None:
        """One that may have been deleted."""
        return self.manifest(digest) if self.digest_of_tag(digest) else None

    def tags(self) -> list[str]:
        try:
            pages = self._pages_of_tags(f"tags/list?n={PAGE}", absent=(404,))
        except Denied:
            if self.connection.denial_means_missing():
                return []
            raise
        # A registry need not send `Link`. One that ignores `last` gives the same page again.
        while pages and len(pages[-1]) == PAGE and pages[-1] not in pages[:-1]:
            pages += self._pages_of_tags(f"tags/list?n={PAGE}&last={pages[-1][-1]}", absent=())
        self.pages_in_list = max(len(pages), 1)
        self._listed = list(dict.fromkeys(tag for page in pages for tag in page))
        return self._listed

    def exists(self) -> bool:
        """Return whether the registry knows the repository. Some raise Denied for one that they do not know."""
        return self.connection.request("GET", "tags/list?n=1", 200, 404).status_code == 200

    def known_tags(self) -> set[str]:
        """The last list, and what this client has put since: so the rows of a run share one list."""
        return self._written.union(self.tags() if self._listed is None else self._listed)

    def _pages_of_tags(self, url: str, *, absent: tuple[int, ...]) -> list[list[str]]:
        pages = []
        for page in map(tags_in, self.pages(url, absent=absent)):
            if page is None:
                raise self.connection.malformed("a list of tags that is not valid")
            pages.append(page)
        return pages

    def pages(self, url: str, *, absent: tuple[int, ...]) -> list[bytes]:
        """None if the first has one of these statuses. A list that breaks off is an error."""
        pages: dict[str, bytes] = {}
        while url not in pages:
            response = self.connection.request("GET", url, 200, *(() if pages else absent))
            if response.status_code != 200:
                return []
            pages[url] = response.content
            if "next" not in response.links:
                return list(pages.values())
            url = urljoin(response.url, response.links["next"]["url"])
        raise self.connection.malformed("pages that lead in a circle")

    def delete_manifest(self, reference: str) -> None:
        """By its digest, it takes all its tags with it. By a tag it may too, as on GHCR."""
        self.connection.allow_deleting()
        response = self.connection.request("DELETE", f"manifests/{reference}", 202, 200, 204, 404)
        if response.status_code == 404 and self.digest_of_tag(reference):
            raise Refused(f"Cannot delete from {self.name}: 404 Not Found, though it has {reference}.")

    def delete_with_tags(self, digest: str, tags: Iterable[str]) -> None:
        """Delete a manifest, even in Artifact Registry, which deletes only one that has no tag left."""
        with suppress(Refused):
            self.delete_manifest(digest)
            return
        taken = []
        try:
            for tag in tags:
                if self.digest_of_tag(tag) == digest:  # else another run has moved it
                    self.delete_manifest(tag)
                    taken.append(tag)
            self.delete_manifest(digest)
        except Refused:
            if taken and (manifest := self.find_manifest(digest)):  # one that stays gets its tags back
                for tag in taken:
                    self.put_once(tag, manifest)
            raise

    def blob(self, digest: str) -> bytes | None:
        """A small one. None if it is missing or damaged."""
        content = self.connection.request("GET", f"blobs/{digest}", 200, 404).content
        return content if digest_of(content) == digest else None

    def config_of(self, manifest: Manifest) -> dict[str, Any]:
        """Empty for anything but one whole image."""
        digest = manifest.config_digest
        if digest and not self._configs.get(digest):
            self._configs[digest] = config_in(self.blob(digest) or b"")
        return self._configs[digest] if digest else {}

    def put_manifest(self, reference: str, manifest: Manifest, *, retry: bool = True) -> bool:
        """True if it has a subject, and the registry has listed it among that one's referrers."""
        request = self.connection.request if retry else self.connection.request_once
        headers = {"Content-Type": manifest.media_type}
        response = request("PUT", f"manifests/{reference}", 201, 200, data=manifest.body, headers=headers)
        if response.headers.get("Docker-Content-Digest", manifest.digest) != manifest.digest:
            raise RegistryError(f"{self.name} stored other bytes than {manifest.digest} under {reference}.")
        if reference != manifest.digest:
            self._written.add(reference)
            self.last_written = reference
        return "OCI-Subject" in response.headers

    def put_once(self, reference: str, manifest: Manifest) -> None:
        """Write a tag that never moves. Where tags are immutable, another run may have been first."""
        if self.digest_of_tag(reference):
            return
        try:
            self.put_manifest(reference, manifest)
        except Refused:
            if not self.digest_of_tag(reference):
                raise

    def put_blob(self, data: bytes) -> dict[str, Any]:
        retrying(lambda: self._finish_upload(self.start_upload(), digest_of(data), data))
        return {"digest": digest_of(data), "size": len(data)}

    def check_push(self) -> None:
        """Fails now where a push would fail after the build."""
        location = retrying(self.start_upload)
        with suppress(RegistryError, Transient):
            self.connection.request_once("DELETE", str(location), 204)

    def has_blob(self, digest: str) -> bool:
        """One try."""
        return self.connection.request_once("HEAD", f"blobs/{digest}", 200, 404).status_code == 200

    def copy_blobs(self, source: "Repository", manifest: Manifest) -> Iterator[int]:
        """Gives this repository the blobs of an image. Yields each one's size once it is here."""
        for blob in manifest.blobs:
            retrying(partial(self.copy_blob, source, **blob))
            yield blob["size"]

    def copy_contents(self, source: "Repository", manifest: Manifest) -> None:
        """Give this repository all that a manifest names, so that the manifest can then be put under a tag."""
        for digest in manifest.platforms.values():
            if not self.digest_of_tag(digest):
                child = source.manifest(digest)
                self.copy_contents(source, child)
                self.put_manifest(digest, child)
        for _ in self.copy_blobs(source, manifest):
            pass

    def copy_blob(self, source: "Repository", digest: str, size: int) -> None:
        """One try."""
        if not self.has_blob(digest) and (location := self.start_upload(digest, source)):
            with source.connection.request_once("GET", f"blobs/{digest}", 200, stream=True) as download:
                self._finish_upload(location, digest, _Stream(download, size))

    def start_upload(self, digest: str = "", source: "Repository | None" = None) -> str | None:
        """Where to send a blob. None if the registry mounted it instead, from a `source` that has it."""
        if source and source.connection.host == self.connection.host:
            self.connection.allow_mounts_from(source.connection)
            query = {"mount": digest, "from": source.connection.path}
            try:
                response = self.connection.request_once("POST", "blobs/uploads/", 201, 202, params=query)
                return None if response.status_code == 201 else self.location_in(response)
            except Refused:  # it may still take the blob itself
                self.connection.forgo_mounts_from(source.connection)
        return self.location_in(self.connection.request_once("POST", "blobs/uploads/", 202))

    def location_in(self, response: requests.Response) -> str:
        with suppress(ValueError):
            location = response.headers.get("Location", "")
            url = urljoin(response.url, location)
            if location and url.startswith(("http://", "https://")):
                return url
        raise self.connection.malformed("202 to an upload, and no valid Location to send it to")

    def _finish_upload(self, location: str | None, digest: str, data: "bytes | _Stream") -> None:
        headers = {"Content-Type": "application/octet-stream"}
        options = {"params": {"digest": digest}, "data": data, "headers": headers, "timeout": UPLOAD_TIMEOUT}
        self.connection.request_once("PUT", str(location), 201, **options)


@dataclass(frozen=True)
class _Stream:
    """A download of known length, which requests sends on without holding it in memory."""

    download: requests.Response
    size: int

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.download.raw.stream(1 << 20, decode_content=False))
