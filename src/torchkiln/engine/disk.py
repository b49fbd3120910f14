"""Measures the free space on an engine's disk."""

import shutil
from contextlib import suppress
from pathlib import Path

from docker.errors import APIError

from torchkiln.engine.client import Engine, engine_errors
from torchkiln.engine.images import find_id


def free_bytes(engine: Engine, image: str | None, platform: str | None = None) -> int | None:
    """Return the free bytes, measured from this host or else in a container of `image`. Return None if both fail."""
    with suppress(OSError):
        if engine.is_local and "Docker Desktop" not in engine.info["OperatingSystem"]:
            return shutil.disk_usage(engine.layers_folder).free
    if image is None:
        return None
    with engine_errors("measure its disk"), suppress(APIError, ValueError, IndexError):
        if find_id(engine, image) is None:
            engine.client.images.pull(image, platform=platform)
        container = engine.client.containers.create(image, ["-Pk", "/"], entrypoint="df", network_mode="none")
        try:
            container.start()
            container.wait()
            return int(container.logs().split()[-3]) * 1024
        finally:
            container.remove(force=True, v=True)
    return None


def bytes_to_store(engine: Engine, compressed: float, unpacked: float) -> float:
    """Return the disk space that layers of these sizes take. The containerd store keeps both forms."""
    return unpacked + compressed if engine.has_containerd_store else unpacked


def shares_disk(engine: Engine, folder: Path) -> bool:
    with suppress(OSError):
        return engine.is_local and Path(engine.layers_folder).stat().st_dev == folder.stat().st_dev
    return False
