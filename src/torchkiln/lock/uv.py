"""Runs uv on the host, with the host's indexes and none of its other settings."""

import os
import platform
import re
import subprocess
import sys
import tempfile
from functools import cache
from importlib.metadata import version
from pathlib import Path

import uv
from filelock import FileLock

from torchkiln.errors import ConfigError, MachineError, is_disk_full
from torchkiln.files import state_dir
from torchkiln.lock.network import Network, is_valid_url
from torchkiln.target import Architecture

KEPT_SETTINGS = ("UV_CACHE_DIR", "UV_NO_CACHE", "UV_HTTP_RETRIES", "UV_KEYRING_PROVIDER", "UV_OFFLINE")
UNREACHABLE = re.compile(
    r"error sending request|dns error|invalid peer certificate|tcp connect error|operation timed out|network timeout"
    r"|Request failed after|HTTP status (server error|client error \((401|403|407|429))|could not be queried"
    r"|401 Unauthorized|403 Forbidden|Missing credentials|network was disabled",
    re.IGNORECASE,
)
INDEX_ADVICE = (
    "Check the network, and the index, login, proxy and CA in your pip or uv settings.\n"
    "PyTorch's own index needs download.pytorch.org and download-r2.pytorch.org. `torch_index` names a mirror of it."
)
NO_SUCH_PACKAGE = re.compile(r"Because (\S+) was not found in the package registry")
NO_SUCH_RELEASE = re.compile(
    r"Because (?:there is no version of (\S+)|only (?:the following versions of )?([\w.-]+)\S* (?:is|are) available"
    r"|there are no versions of (\S+))"
)
NO_WHEEL = re.compile(r"Because (?:all versions of )?(\S+) ha(?:s|ve) no (?:usable )?wheels")
OTHER_PYTHON = re.compile(r"the requested Python version \S+ does not satisfy")
INVALID_OPTION = re.compile(r"invalid value '.*?' for '--([a-z-]+)")
BUILD_FAILED = re.compile(r"Failed to (?:download and )?build `([^`\s]+)")


class Conflict(ConfigError):
    """Every package exists, but their requirements cannot all be satisfied together."""


@cache
def default_index() -> str:
    """Return the URL of the index that uv uses when no setting names one."""
    command = [uv.find_uv_bin(), "pip", "compile", "-", "--emit-index-url", "--no-header", "--python", sys.executable]
    env = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
    options = ["--no-config", "--no-cache", "--offline"]
    done = subprocess.run([*command, *options], input="", env=env, capture_output=True, text=True, check=True)
    return done.stdout.split()[1]


def run_uv(arguments: list[str], network: Network, folder: Path) -> str:
    """Run uv and return its standard output.

    Raise MachineError if an index is unreachable or the disk is full, and ConfigError for any other failure.
    """
    if not all(map(is_valid_url, filter(None, [network.index, *network.extra_indexes]))):
        advice = "In a login, percent-encode characters such as / ? # and [, or move the login to .netrc."
        raise ConfigError("An index in your pip or uv settings is not a valid URL.", advice)
    env = {name: value for name, value in os.environ.items() if not name.startswith("UV_") or name in KEPT_SETTINGS}
    ca = folder / "ca.pem"
    ca.write_text(network.ca_bundle)
    env |= network.uv_env | {"SSL_CERT_FILE": str(ca), "UV_INDEX_STRATEGY": network.index_strategy}
    command = [uv.find_uv_bin(), *arguments, "--python", sys.executable, "--no-config", "--color", "never"]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode == 0:
        return done.stdout
    output = re.sub(r"(?m)^warning: The requested Python version.*\n", "", done.stderr).strip()
    if is_disk_full(output):
        raise MachineError("This machine's disk is full.", "Free some, for instance with `uv cache clean`.")
    if UNREACHABLE.search(" ".join(output.split())):
        raise MachineError("A package index did not answer, or refused the login.", INDEX_ADVICE, output=output)
    raise _explained(output)


def _explained(output: str) -> ConfigError:
    flat = " ".join(output.split())
    other_index = "If another index has it, add that to your pip or uv settings, as with UV_INDEX."
    if found := INVALID_OPTION.search(flat):
        return ConfigError(
            f"uv does not accept the value of {found[1]}.", "Correct it in your uv settings.", output=output
        )
    if found := NO_SUCH_PACKAGE.search(flat):
        return ConfigError(f"The index has no package {found[1]}.", f"Check its spelling. {other_index}", output=output)
    if found := BUILD_FAILED.search(flat):
        advice = (
            "Name a release that has a wheel for the row's Python, or a wheel's URL.\n"
            f'If it must be compiled against torch, write: source_packages = ["{found[1]}"]'
        )
        return ConfigError(
            f"{found[1]} has no wheel for this row, and its source does not build.", advice, output=output
        )
    if OTHER_PYTHON.search(flat):
        advice = "Set another `python`, or allow another release of it."
        return ConfigError("A package does not support this row's Python.", advice, output=output)
    if found := NO_WHEEL.search(flat):
        advice = "Set another `python`, or allow another release. Give one for another system a marker."
        return ConfigError(f"{found[1]} has no wheel for this row's Python on Linux.", advice, output=output)
    # uv also lists the available releases when it explains a real conflict, but that takes several "because" steps.
    if (found := NO_SUCH_RELEASE.search(flat)) and flat.lower().count("because") == 1:
        name = next(filter(None, found.groups())).partition("=")[0]
        advice = f"Check its version. {other_index}"
        return ConfigError(f"The index has no such release of {name}.", advice, output=output)
    advice = "Loosen or change one of the versions that uv names, in `packages`, `requirements` or `constraints`."
    return Conflict("This row's packages cannot be installed together.", advice, output=output)


def uv_for_images(network: Network, architecture: Architecture) -> Path:
    """Return a Linux uv binary for this architecture, for use inside a build.

    It is downloaded if the host's differs.
    """
    if sys.platform == "linux" and platform.machine() == architecture.uname:
        return Path(uv.find_uv_bin())
    target = state_dir("uv", f"{version('uv')}-{architecture.name}")
    with FileLock(target.with_name("lock")), tempfile.TemporaryDirectory() as folder:
        if not (target / "bin" / "uv").exists():
            wheel = [
                "--python-platform",
                f"{architecture.uname}-manylinux2014",
                "--only-binary",
                ":all:",
                f"uv=={version('uv')}",
            ]
            run_uv(["pip", "install", "--target", str(target), *wheel], network, Path(folder))
    return target / "bin" / "uv"
