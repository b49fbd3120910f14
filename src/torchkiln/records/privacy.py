"""Keeps a repository for records, which holds every image, from being more public than the published ones."""

import json
from collections.abc import Sequence

from torchkiln.errors import ConfigError
from torchkiln.oci.connection import Denied, Refused
from torchkiln.oci.references import is_on_docker_hub
from torchkiln.oci.registry import Repository
from torchkiln.records.kinds import MARKER

KEY = "records"
ABOUT = {"about": "torchkiln keeps its records here: earlier images, receipts, history, holds and cached wheels."}


def require_no_exposure(home: Repository, published: Sequence[Repository]) -> None:
    """Raise ConfigError if the records repository is public and the published ones are private.

    A records repository contains every image. To test it, this writes a harmless file and reads it without a login.
    """
    require_no_public_creation(home)
    if not MARKER.exists(home, KEY):
        MARKER.write_file(home, KEY, json.dumps(ABOUT))
    if _is_public(home) and all(map(_is_private, published)):
        raise ConfigError(
            f"Anyone can read {home.name}, but not {published[0].name}. No image was put there.",
            f"Make {home.name} private, or name another repository in `records`.",
        )


def require_no_public_creation(home: Repository) -> None:
    if is_on_docker_hub(home.name) and not _exists(home):
        raise ConfigError(
            f"{home.name} does not exist, and a push to Docker Hub would create it as a public repository.",
            "Create it first: private, unless your images are public. If it exists but is empty, push any tag to it.",
        )


def _exists(repository: Repository) -> bool:
    """Return whether the repository exists.

    Docker Hub and GHCR deny access, even with a login, to one that does not.
    """
    try:
        return repository.exists()
    except Denied:
        return False


def _is_public(home: Repository) -> bool:
    try:
        return MARKER.exists(Repository(home.connection.without_login()), KEY)
    except Refused:
        return False


def _is_private(published: Repository) -> bool:
    """Return whether a repository needs a login. One that does not exist yet counts if the registry demands a login."""
    try:
        is_visible = Repository(published.connection.without_login()).exists()
    except Denied:
        return True
    return not is_visible and _exists(published)
