"""The digest that each base image has now."""

import re
from dataclasses import dataclass

from docker.errors import APIError, ImageNotFound

from torchkiln.engine import Engine, engine_errors
from torchkiln.errors import ConfigError, MachineError
from torchkiln.matrix.row import Row
from torchkiln.retry import Transient, is_transient, retrying

GONE = re.compile(r"not found|manifest unknown|name unknown|denied|unauthorized|no basic auth", re.IGNORECASE)


@dataclass(frozen=True)
class Base:
    digest: str
    reference: str  # what to build from
    local_only: bool = False


def base_names(row: Row) -> tuple[str, ...]:
    """Every image that the row's build starts from."""
    return tuple(dict.fromkeys(filter(None, [row.base, *(row.dockerfile.images if row.dockerfile else ())])))


def find_base(engine: Engine, name: str) -> Base:
    """Asks through the engine, which knows its mirrors and logins. An image that only the engine has will do too."""
    if "@" in name:
        digest = name.partition("@")[2]
        return Base(digest, name)

    def ask() -> str:
        try:
            return str(engine.client.api.inspect_distribution(name)["Descriptor"]["digest"])
        except APIError as error:
            said = str(error.explanation)
            if GONE.search(said):
                advice = "If its tag was deleted, name another. If it is private, run `docker login`."
                raise ConfigError(f"The base image {name} is gone, or needs a login: {said}", advice) from error
            advice = "Check that its tag still exists, and that the engine reaches its registry or a mirror."
            failure = MachineError(f"The base image {name} could not be found: {said}", advice)
            raise (Transient(failure) if is_transient(said) and "proxyconnect" not in said else failure) from error

    with engine_errors(f"look up {name}"):
        try:
            digest = retrying(ask)
        except (ConfigError, MachineError) as error:
            try:
                local = engine.client.api.inspect_image(name)
            except ImageNotFound:
                raise error from None
            pulled = next(iter(local.get("RepoDigests") or []), "").partition("@")[2]
            return Base(pulled or local["Id"], name, local_only=True)
    return Base(digest, f"{name}@{digest}")
