"""Reads a SIF file that a user gives to `check`."""

import hashlib
import re
from pathlib import Path

from torchkiln.errors import ConfigError
from torchkiln.oci.answers import settings_in
from torchkiln.oci.image import ImageConfig
from torchkiln.runners.apptainer.program import Apptainer


def read_sif(apptainer: Apptainer, path: Path) -> ImageConfig:
    """Return the config of the image that a SIF file was converted from. One from a definition file has no settings."""
    if not path.is_file():
        raise ConfigError(f"There is no file {path}.")
    with path.open("rb") as file:
        if b"SIF_MAGIC" not in file.read(64):
            raise ConfigError(f"{path} is not a SIF file.", "Make one with `apptainer build`, or name an image.")
    architecture = re.search(r"Primary Architecture: *(\S+)", apptainer.output("sif", "header", str(path)))
    settings = {}
    for part in re.findall(r"(?m)^(\d+) .*\|JSON", apptainer.output("sif", "list", str(path))):
        if "oci-config.json" in apptainer.output("sif", "info", part, str(path)):
            settings = settings_in(apptainer.output("sif", "dump", part, str(path)).encode())
    return ImageConfig.of(str(path), f"linux/{architecture[1] if architecture else 'unknown'}", settings, (), ())


def digest_of_file(path: Path) -> str:
    hasher = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            hasher.update(chunk)
    return f"sha256:{hasher.hexdigest()}"
