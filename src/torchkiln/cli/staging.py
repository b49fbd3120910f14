"""Chooses the staging repository, where images wait for a GPU in CI, if the matrix names none."""

from collections.abc import Sequence

from torchkiln.cli.registries import DOCKER_HUB, host_of
from torchkiln.row import Row


def default_staging(rows: Sequence[Row], default: str, *, is_old_workflow: bool = False) -> str | None:
    """Return the staging repository to use, or None if the user has to choose one.

    `default` is the repository that the CI service offers, if any. Images for a team's own registry are staged only in
    that registry. None is staged on Docker Hub, where a push creates a public repository; an old workflow, which lists
    no logins, stages those in `default`.
    """
    if any(row.embedded for row in rows):
        return None
    if default:
        host = host_of(default)
        if host == common_host(rows) or (is_old_workflow and _hosts(rows) <= {host}):
            return f"{default}-staging"
    for name in rows[0].repositories:
        is_for_all = all(_namespace(name) in map(_namespace, row.repositories) for row in rows)
        if is_for_all and host_of(name) != DOCKER_HUB:
            return f"{name}-staging"
    return None


def common_host(rows: Sequence[Row]) -> str | None:
    """Return the one host other than Docker Hub that every row publishes to, or None if there is not exactly one."""
    hosts = _hosts(rows)
    return min(hosts) if len(hosts) == 1 and all(_hosts([row]) for row in rows) else None


def _hosts(rows: Sequence[Row]) -> set[str]:
    """Return the hosts that these rows publish to, apart from Docker Hub."""
    return {host_of(name).lower() for row in rows for name in row.repositories} - {DOCKER_HUB}


def _namespace(repository: str) -> str:
    return repository.rpartition("/")[0]
