"""Runs the registry that torchkiln uses when no repository is configured."""

import time
from contextlib import suppress

import requests
from docker.errors import APIError, NotFound
from filelock import FileLock

from torchkiln.engine.client import Engine, engine_errors
from torchkiln.errors import MachineError
from torchkiln.files import state_dir
from torchkiln.oci.references import embedded_repository

IMAGE = "registry:2"
LABEL = "io.torchkiln.registry"
VOLUME = "torchkiln-registry"


def has_embedded_images(engine: Engine) -> bool:
    with engine_errors("list its volumes"), suppress(NotFound):
        return bool(engine.client.volumes.get(VOLUME))
    return False


def start_embedded(engine: Engine) -> None:
    if not engine.is_local:
        raise MachineError(f"The embedded registry needs a local engine, not {engine.host}.", "Set `repository`.")
    address = embedded_repository().partition("/")[0]
    host, _, port = address.partition(":")
    with FileLock(state_dir() / "registry.lock"), engine_errors("start the embedded registry"):
        try:
            container = engine.client.containers.get(f"{VOLUME}-{port}")
        except NotFound:
            if not engine.client.images.list(IMAGE):
                engine.client.images.pull(IMAGE)
            container = engine.client.containers.create(
                IMAGE,
                name=f"{VOLUME}-{port}",
                labels=[LABEL],
                ports={"5000/tcp": (host, int(port))},
                volumes={VOLUME: {"bind": "/var/lib/registry", "mode": "rw"}},
                environment={"REGISTRY_STORAGE_DELETE_ENABLED": "true"},
                restart_policy={"Name": "unless-stopped"},  # type: ignore[arg-type]  # the stubs lack this policy
            )
        if container.status != "running":
            try:
                container.start()
            except APIError as error:
                container.remove(force=True)
                advice = f"If port {port} is taken, set TORCHKILN_REGISTRY_PORT to a free one."
                raise MachineError(f"The embedded registry did not start: {error.explanation}", advice) from error
    with requests.Session() as session:
        session.trust_env = False
        for _ in range(150):
            with suppress(requests.RequestException):
                if session.get(f"http://{address}/v2/", timeout=2).ok:
                    return
            time.sleep(0.1)
    raise MachineError(f"The embedded registry does not answer at {address}.", f"See `docker logs {VOLUME}-{port}`.")


def remove_embedded(engine: Engine) -> int:
    """Remove the registry's containers, and count them. The volume with the published images stays."""
    with engine_errors("remove the embedded registry"):
        containers = engine.client.containers.list(all=True, filters={"label": LABEL})
        for container in containers:
            container.remove(force=True)
    return len(containers)
