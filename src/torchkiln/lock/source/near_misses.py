"""Refuses a package that would be compiled apart from the row's torch, and says where it belongs."""

import json
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import urlsplit

from torchkiln.errors import ConfigError, KilnError
from torchkiln.lock.index import Index
from torchkiln.lock.source.reading import download_tree
from torchkiln.matrix.requirements import name_of
from torchkiln.matrix.source.locations import ARCHIVES
from torchkiln.matrix.source.metadata import read_metadata
from torchkiln.row import Row


def refuse_extensions(row: Row, index: Index, releases: Iterable[Mapping[str, Any]]) -> None:
    """Raise ConfigError for a release that has no wheel and needs torch to build, as it belongs in `source_packages`.

    `releases` are package entries in pylock.toml form.
    """
    for release in releases:
        name, file = release["name"], release.get("sdist") or release.get("archive")
        if release.get("wheels") or not file or not urlsplit(file.get("url", "")).path.endswith(ARCHIVES):
            continue
        if _needs_torch(name, index, file):
            asked = next((line for line in row.packages if name_of(line) == name), name)
            raise ConfigError(
                f"{name} has no wheel for this row, and needs torch to build.",
                f"Have it compiled against the row's torch: source_packages = [{json.dumps(asked)}]",
            )


def _needs_torch(name: str, index: Index, file: Mapping[str, Any]) -> bool:
    try:
        return read_metadata(download_tree(name, index, file)[1]).needs_torch_to_build
    except KilnError:  # the build may still succeed, and otherwise reports why not
        return False
