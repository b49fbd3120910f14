"""From a row to its lock, through uv."""

import hashlib
import json
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import requests
import tomli
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchkiln.errors import ConfigError, KilnError, MachineError
from torchkiln.files import write_atomically
from torchkiln.image.lock import Lock, Pin, has_toolkit_wheels, lock_path, read_lock, request_of
from torchkiln.image.network import Network, host_network
from torchkiln.image.uv import INDEX_ADVICE, run_uv
from torchkiln.matrix import compat
from torchkiln.matrix.row import Row

# Each is built once for each CUDA version, and all of a row's must come from the same place.
TORCH_FAMILY = ("torch", "torchvision", "torchaudio")


def write_lock(row: Row, *, upgrade: bool = False) -> Lock:
    """Resolves the row. Without `upgrade`, it moves as few pins as it can."""
    earlier = None if upgrade else read_lock(lock_path(row)) or _neighbouring_lock(row)
    with tempfile.TemporaryDirectory(prefix="torchkiln-") as folder:
        lock = Lock(request_of(row), _resolve(row, earlier, host_network(row), Path(folder)))
    write_atomically(lock_path(row), str(lock))
    return lock


def newest_torch(row: Row) -> str | None:
    """The newest release on the row's usual index, for a recent Python. None if the index does not say."""
    with tempfile.TemporaryDirectory(prefix="torchkiln-") as name, suppress(KilnError):
        Path(name, "torch.in").write_text("torch")
        python = compat.releases()[compat.newest_release()].newest_python
        target = ["--python-version", python, "--python-platform", "x86_64-manylinux_2_40"]
        options = ["--no-deps", "--no-header", "--no-annotate", *target]
        return (
            run_uv(["pip", "compile", "torch.in", *options], host_network(row), Path(name)).partition("==")[2].strip()
        )
    return None


def _neighbouring_lock(row: Row) -> Lock | None:
    """A new row starts from the pins of a row like it, so that the two share layers."""
    request = request_of(row)
    for path in sorted(lock_path(row).parent.glob("*.txt")):
        with suppress(ConfigError):
            lock = read_lock(path)
            if lock and all(lock.request.get(key) == request[key] for key in ("cuda", "python")):
                return lock
    return None


def _variant(row: Row) -> str | None:
    """The folder of the torch index to take torch from; None for the user's usual index."""
    release = compat.release(str(row.torch))
    if release and release.pypi_cuda == row.cuda and not row.torch_index:
        return None
    return compat.variant(row.cuda)


def _requirements(row: Row) -> list[str]:
    wanted = [f"torch=={row.torch}", "numpy", "pip", "setuptools", "wheel", *row.packages]
    if row.flavor == "devel":
        wanted.append("ninja")
    if has_toolkit_wheels(row):
        wanted.append(f"cuda-toolkit[nvcc,cccl,crt,nvvm,curand,profiler]=={row.cuda}.*")
    return wanted


def _constraints(row: Row) -> list[str]:
    """Names the partners of this torch, unless the user has: uv would download release after release to find them."""
    chosen = {canonicalize_name(r.name) for r in map(Requirement, row.packages) if r.specifier or r.url}
    release = compat.release(str(row.torch))
    partners = {"torchvision": release.torchvision, "torchaudio": release.torchaudio} if release else {}
    pins = [f"{name}=={version}" for name, version in partners.items() if version and name not in chosen]
    return [*compat.limits(str(row.torch)).values(), *pins]


def _resolve(row: Row, earlier: Lock | None, network: Network, folder: Path) -> tuple[Pin, ...]:
    variant = _variant(row)
    urls = {canonicalize_name(r.name): r.url for r in map(Requirement, row.packages) if r.url}
    from_torch_index = [name for name in TORCH_FAMILY if variant and name not in urls]

    def compile_(requirements: list[str], glibc: str, *options: str) -> str:
        project = f'[project]\nname = "row"\nversion = "0"\ndependencies = {json.dumps(requirements)}\n'
        if variant:
            url = json.dumps(f"{network.torch_index}/{variant}")
            project += f'[[tool.uv.index]]\nname = "torch"\nurl = {url}\nexplicit = true\n[tool.uv.sources]\n'
            project += "".join(f'{name} = {{ index = "torch" }}\n' for name in from_torch_index)
        (folder / "pyproject.toml").write_text(project, encoding="utf-8")
        target = ["--python-version", _newest_patch(row), "--python-platform", f"x86_64-manylinux_{glibc}"]
        return run_uv(["pip", "compile", "pyproject.toml", "--no-header", *target, *options], network, folder)

    def versions(requirements: list[str]) -> list[str]:
        # uv prefers the versions that its output file already has.
        kept = [pin.requirement for pin in earlier.pins] if earlier else []
        (folder / "pins.txt").write_text("\n".join(kept), encoding="utf-8")
        options = ["--no-annotate", "--constraint", "constraints.txt", "--output-file", "pins.txt"]
        try:
            return compile_(requirements, "2_28", *options).splitlines()  # suits every base that torch itself does
        except ConfigError:
            return compile_(requirements, "2_36", *options).splitlines()  # the default base's

    (folder / "constraints.txt").write_text("\n".join(_constraints(row)))
    wanted = _requirements(row)
    pinned = versions(wanted)
    # uv applies a source only to direct requirements, and a package such as timm brings torchvision by itself.
    direct, resolved = ({canonicalize_name(Requirement(line).name) for line in lines} for lines in (wanted, pinned))
    if indirect := [name for name in from_torch_index if name in resolved - direct]:
        pinned = versions(wanted + indirect)
    # The newest glibc, so that the lock has the hash of whichever file a base picks.
    files = tomli.loads(compile_(pinned, "2_40", "--no-deps", "--format", "pylock.toml"))
    return tuple(
        _pin(
            package,
            urls.get(package["name"]),
            variant if package["name"] in from_torch_index else None,
            network,
            folder,
        )
        for package in files["packages"]
    )


def _newest_patch(row: Row) -> str:
    """uv reads 3.10 as 3.10.0, and would pass over packages that exclude an early patch release."""
    python = str(row.python)
    return python if python.count(".") == 2 else f"{python}.99"


def _pin(package: dict[str, Any], url: str | None, variant: str | None, network: Network, folder: Path) -> Pin:
    files = package.get("wheels") or [package[kind] for kind in ("archive", "sdist") if kind in package]
    if not files:
        raise ConfigError(
            f"{package['name']} comes from a source that has no hash to lock.",
            "Name a release or a wheel's URL, or install it in a `FROM torchkiln` Dockerfile.",
        )
    facts = [_hash_and_size(file, network, folder / "ca.pem") for file in files]
    hashes = tuple(sorted({digest for digest, _ in facts}))
    return Pin(package["name"], url or package["version"], hashes, max(size for _, size in facts), variant)


def _hash_and_size(file: dict[str, Any], network: Network, ca: Path) -> tuple[str, int]:
    """Asks the server for what the index left out. PyTorch's gives no sizes, and for old files no hash."""
    digest, size, url = file.get("hashes", {}).get("sha256"), file.get("size", 0), file["url"]
    if digest and size:
        return digest, size
    insecure = any(f"//{host}" in url for host in network.insecure_hosts)
    try:
        login, verify = network.login_for(url), not insecure and str(ca)
        with requests.get(url, stream=True, auth=login, verify=verify, timeout=int(network.timeout)) as response:
            response.raise_for_status()
            if digest:
                return digest, int(response.headers.get("Content-Length", 0))
            hasher, size = hashlib.sha256(), 0
            for chunk in response.iter_content(1 << 20):
                hasher.update(chunk)
                size += len(chunk)
            return hasher.hexdigest(), size
    except requests.RequestException as error:
        if digest:
            return digest, 0
        raise MachineError(network.redact(f"Could not download {url} to hash it: {error}"), INDEX_ADVICE) from None
