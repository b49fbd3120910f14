"""Identifies the registries that a matrix pushes to, and what CI needs to log in to each."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torchkiln.oci.references import is_on_docker_hub
from torchkiln.row import Row

DOCKER_HUB = "docker.io"
GHCR = "ghcr.io"

Kind = Literal["ghcr", "ecr", "google", "acr", "password"]
# `place` is ECR's region, or the name that Azure knows the registry by.
HOSTS: dict[Kind, str] = {
    "ghcr": r"ghcr\.io",
    "ecr": r"\d{12}\.dkr\.ecr\.(?P<place>[a-z0-9-]+)\.amazonaws\.com|public\.ecr\.aws",
    "google": r"[a-z0-9-]+-docker\.pkg\.dev|([a-z]+\.)?gcr\.io",
    "acr": r"(?P<place>[a-z0-9]+)(-[a-z0-9]+)?\.azurecr\.io",
}
PUBLIC_ECR_REGION = "us-east-1"
OIDC_SETTINGS: dict[Kind, tuple[str, ...]] = {
    "ecr": ("AWS_ROLE_ARN",),
    "google": ("GCP_WORKLOAD_IDENTITY_PROVIDER", "GCP_SERVICE_ACCOUNT"),
    "acr": ("AZURE_CLIENT_ID", "AZURE_TENANT_ID", "AZURE_SUBSCRIPTION_ID"),
}


@dataclass(frozen=True)
class Registry:
    host: str
    kind: Kind
    place: str = ""
    user: str = ""  # `user` and `password` are the names of CI secrets, not their values
    password: str = ""


def host_of(repository: str) -> str:
    """Return a repository's host as the user spelled it, because Docker looks up logins by that spelling."""
    return DOCKER_HUB if is_on_docker_hub(repository) else repository.partition("/")[0]


def hosts_of(rows: Sequence[Row]) -> list[str]:
    published = [name for row in rows if not row.embedded for name in (*row.repositories, *row.records)]
    return list(dict.fromkeys(map(host_of, [*published, *(row.staging for row in rows if row.staging)])))


def registries(hosts: Sequence[str], kinds: Sequence[Kind] = tuple(HOSTS)) -> list[Registry]:
    """Return how CI logs in to each host. A host that is none of these `kinds` uses a user name and a password."""
    known = {host: _recognised(host, kinds) for host in hosts}
    others = [host for host in hosts if not known[host]]
    found = []
    for host in hosts:
        # Each host gets its own secrets, so that one registry's password is never sent to another.
        prefix = "REGISTRY" if len(others) == 1 else "_".join(["REGISTRY", *re.findall("[A-Z0-9]+", host.upper())])
        found.append(known[host] or Registry(host, "password", "", f"{prefix}_USERNAME", f"{prefix}_PASSWORD"))
    return found


def _recognised(host: str, kinds: Sequence[Kind]) -> Registry | None:
    if host == DOCKER_HUB:
        return Registry(host, "password", "", "DOCKERHUB_USERNAME", "DOCKERHUB_TOKEN")
    for kind in kinds:
        if match := re.fullmatch(HOSTS[kind], host.lower().removesuffix(":443")):
            default_place = PUBLIC_ECR_REGION if kind == "ecr" else ""
            return Registry(host, kind, match.groupdict().get("place") or default_place)
    return None
