"""Looks up the digest that each base image has now, and the variables that it passes on."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from torchkiln.dockerfile.parser import read_dockerfile
from torchkiln.engine.client import Engine
from torchkiln.engine.images import NoDigest, digest_in_registry, find_own_id, pulled_config
from torchkiln.errors import ConfigError, KilnError, MachineError
from torchkiln.retry import Transient, is_transient, retrying
from torchkiln.row import Row

GONE = re.compile(r"not found|manifest unknown|name unknown|denied|unauthorized|no basic auth", re.IGNORECASE)
OWN_REQUIREMENTS = re.compile(r"NVIDIA_(DISABLE_)?REQUIRE|\bscratch\b")


@dataclass(frozen=True)
class Base:
    digest: str
    reference: str  # what to build from
    local_only: bool = False


def base_names(row: Row) -> tuple[str, ...]:
    """Return every image that the row's build starts from."""
    names = [row.base] if row.base else []
    if row.dockerfile:
        names += row.dockerfile.images
    return tuple(dict.fromkeys(names))


def find_base(engine: Engine, name: str) -> Base:
    """Return the registry's image, or one that was built on the engine. A copy that was once pulled does not count.

    Such a copy may be older than the base of what is published.
    """
    return retrying(lambda: _find_base_once(engine, name))


def inherited_env(engine: Engine, row: Row, bases: Mapping[str, Base]) -> dict[str, str]:
    """Return the variables that will tell NVIDIA's toolkit which driver the image requires, before it is built.

    This pulls the base, which the build needs anyway. The result is empty if the row's Dockerfile may change them.
    """
    if len(bases) != 1:
        return {}
    if row.dockerfile and OWN_REQUIREMENTS.search(read_dockerfile(row.dockerfile.path)):
        return {}
    [base] = bases.values()
    return {**pulled_config(engine, base.reference, row.platform).env, **row.env}


def _find_base_once(engine: Engine, name: str) -> Base:
    pinned = name.partition("@")[2]
    answer = digest_in_registry(engine, name)
    if not isinstance(answer, NoDigest):
        return Base(pinned, name) if pinned else Base(answer, f"{name}@{answer}")

    failure: KilnError
    if GONE.search(answer.said):
        advice = "If its tag was deleted, name another. If it is private, run `docker login`."
        failure = ConfigError(f"The base image {name} is gone, or needs a login: {answer.said}", advice)
    else:
        advice = "Check that its tag still exists, and that the engine reaches its registry or a mirror."
        failure = MachineError(f"The base image {name} could not be found: {answer.said}", advice)
        if is_transient(answer.said):
            raise Transient(failure)
    if own_id := find_own_id(engine, name):
        return Base(pinned or own_id, name, local_only=True)
    raise failure
