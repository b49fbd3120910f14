"""Labels with a short hash of each path in an image's context, so that any machine can say which one changed."""

import json
from collections import defaultdict
from collections.abc import Mapping
from itertools import count, takewhile

from pydantic import BaseModel, Field, ValidationError

from torchkiln.fingerprint import digest
from torchkiln.wording import listed, printable

PREFIX = "io.torchkiln.context."
LABEL_LENGTH = 4000  # containerd takes no label of more than 4,096 bytes
MOST_LABELS = 8
DEEPEST = 16
MOST_NAMED = 3


class _Listing(BaseModel):
    depth: int = Field(ge=1)  # a folder at this depth stands for all that it holds
    paths: dict[str, str]


def context_labels(digests: Mapping[str, str]) -> dict[str, str]:
    """As deep a listing as fits, cut into numbered labels."""
    text = ""
    for depth in range(1, DEEPEST + 1):
        paths = _grouped(digests, depth)
        deeper = json.dumps({"depth": depth, "paths": paths}, separators=(",", ":"))
        if len(deeper) > LABEL_LENGTH * MOST_LABELS:
            break
        text = deeper
        if len(paths) == len(digests):
            break
    pieces = [text[start : start + LABEL_LENGTH] for start in range(0, len(text), LABEL_LENGTH)]
    # The empty one ends the listing: an image inherits the labels of its base, which may have had more.
    return {f"{PREFIX}{number}": piece for number, piece in enumerate([*pieces, ""])}


def changed_paths(labels: Mapping[str, str], digests: Mapping[str, str]) -> str:
    """The first few that were edited, added or removed. Empty if the labels do not tell."""
    pieces = takewhile(bool, (labels.get(f"{PREFIX}{number}", "") for number in count()))
    try:
        before = _Listing.model_validate_json("".join(pieces))
    except ValidationError:
        return ""
    now = _grouped(digests, before.depth)
    changed = sorted(path for path in before.paths | now if before.paths.get(path) != now.get(path))
    named = [printable(path) for path in changed[:MOST_NAMED]]
    if len(changed) > MOST_NAMED:
        named.append(f"{len(changed) - MOST_NAMED} more")
    return listed(named) if named else ""


def _grouped(digests: Mapping[str, str], depth: int) -> dict[str, str]:
    groups = defaultdict(list)
    for path, value in digests.items():
        groups[printable("/".join(path.split("/", depth)[:depth]))].append((path, value))
    return {path: digest(members)[:6] for path, members in groups.items()}
