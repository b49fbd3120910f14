"""Defines an image's config in one form, whether the image is on an engine or in a registry."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class HealthCheck:
    """Describes the command with which the engine asks a container whether it is healthy."""

    command: tuple[str, ...]  # with the image's shell before it, if it was written in shell form
    timeout: float = 30
    start_period: float = 0


@dataclass(frozen=True)
class ImageConfig:
    reference: str  # an image id on an engine, `repository@digest` in a registry: never a tag
    platform: str  # "linux/amd64"
    user: str = ""
    entrypoint: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    labels: Mapping[str, str] = field(default_factory=dict, repr=False)
    history: tuple[str, ...] = field(default=(), repr=False)
    cmd: tuple[str, ...] = ()
    diff_ids: tuple[str, ...] = field(default=(), repr=False)  # each layer's digest before compression, lowest first
    workdir: str = ""
    healthcheck: HealthCheck | None = None
    ports: tuple[str, ...] = ()  # as "8888/tcp"
    volumes: tuple[str, ...] = ()
    stop_signal: str = "SIGTERM"

    @classmethod
    def of(
        cls, reference: str, platform: str, settings: Mapping[str, Any], history: Iterable[str], diff_ids: Iterable[str]
    ) -> "ImageConfig":
        """Create a config from `settings`, the `Config` object that an engine and a registry give in the same form."""
        return cls(
            reference=reference,
            platform=platform,
            user=settings.get("User") or "",
            entrypoint=tuple(settings.get("Entrypoint") or ()),
            env=dict(entry.partition("=")[::2] for entry in settings.get("Env") or ()),
            labels=settings.get("Labels") or {},
            history=tuple(history),
            cmd=tuple(settings.get("Cmd") or ()),
            diff_ids=tuple(diff_ids),
            workdir=settings.get("WorkingDir") or "",
            healthcheck=_health_check(settings),
            ports=tuple(settings.get("ExposedPorts") or ()),
            volumes=tuple(settings.get("Volumes") or ()),
            stop_signal=settings.get("StopSignal") or "SIGTERM",
        )


def _health_check(settings: Mapping[str, Any]) -> HealthCheck | None:
    declared = settings.get("Healthcheck") or {}
    form, *command = declared.get("Test") or ["NONE"]
    if form == "NONE" or not command:
        return None
    if form == "CMD-SHELL":
        command = [*(settings.get("Shell") or ["/bin/sh", "-c"]), *command]
    timeout, start_period = ((declared.get(name) or 0) / 1e9 for name in ("Timeout", "StartPeriod"))  # nanoseconds
    return HealthCheck(tuple(command), timeout or HealthCheck.timeout, start_period)
