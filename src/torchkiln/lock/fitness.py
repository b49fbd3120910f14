"""Finds releases that would install in a row but not work there. It is used to resolve locks and to check them."""

from collections.abc import Iterator, Mapping

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from torchkiln import compat
from torchkiln.compat.cuda_packages import CudaPackages
from torchkiln.compat.torch_extra import requirements_on_linux
from torchkiln.errors import ConfigError
from torchkiln.matrix.dependencies.declared import is_pypi
from torchkiln.matrix.requirements import name_of
from torchkiln.row import Row

CUDA_WAIVER = "two-cuda-majors"
TORCH_WAIVER = "torch-too-old"


def fitting_releases(row: Row) -> dict[str, str]:
    """Return a constraint for each package of which only some releases work in this row."""
    limits = [*_torch_limits(row).items(), *_cuda_limits(row).items()]
    return {name: name + releases for name, releases in limits if releases}


def unfit_pins(row: Row, versions: Mapping[str, str]) -> Iterator[ConfigError]:
    """Yield an error for each pin that cannot work in this row. `versions` has each pin's version or URL."""
    for name, releases in _torch_limits(row).items():
        if _is_outside(versions.get(name), releases):
            yield ConfigError(
                f"{name} {versions[name]} does not work with torch {row.torch}, though its metadata allows it.",
                f'Write "{name}{releases}" wherever the row or its files ask for {name}, or use a newer torch. '
                + _waiver(TORCH_WAIVER),
            )
    if CUDA_WAIVER in row.claims.waive or not row.target.has_cuda:
        return
    cuda = CudaPackages(str(row.torch), row.target)
    for name, limit in _cuda_limits(row).items():
        if _is_outside(versions.get(name), limit):
            seen = f"{name} {versions[name]} is not built for the row's {cuda.description}, so it cannot use the GPU."
            advice = f'Write "{name}{limit}" wherever the row or its files ask for {name}.'
            if limit is None:
                advice = f"No release on PyPI is. {_replace(cuda, name)} Or give the URL of a wheel that is."
            elif other := cuda.replacement(name):
                advice += f' If that has no wheel for Python {row.python}, write "{other}".'
            yield ConfigError(seen, f"{advice} {_waiver(CUDA_WAIVER)}")
    for name in versions:
        if major := cuda.other_major(name):
            seen = f"{name} is built for CUDA {major}, and the row has CUDA {row.cuda}."
            yield ConfigError(seen, f"{_replace(cuda, name)} {_waiver(CUDA_WAIVER)}")
    yield from _jax_without_cuda(row, cuda, versions)


def _jax_without_cuda(row: Row, cuda: CudaPackages, versions: Mapping[str, str]) -> Iterator[ConfigError]:
    """Yield an error if jax was requested with a CUDA extra that its release lacks. uv only warns about that."""
    lines = [line for line in [*row.packages, *row.dependencies.test_packages] if name_of(line) == "jax"]
    asked = requirements_on_linux(lines, str(row.python), architecture=row.target.architecture)
    extras = sorted(extra for each in asked for extra in each.extras if extra.startswith("cuda"))
    has_build = any(cuda.is_build_of("jax", name) for name in versions) or _is_own_build(versions.get("jaxlib", ""))
    if extras and "jax" in versions and not has_build:
        advice = f'Write "{cuda.replacement("jax")}", or give the URL of a CUDA build of jaxlib.'
        if f"jax[{extras[0]}]" == cuda.replacement("jax"):
            advice = 'Set a newer `python`, or allow a newer jax. For the CPU, write "jax".'
        yield ConfigError(f"jax {versions['jax']} has no extra {extras[0]}, so it would run only on the CPU.", advice)


def _torch_limits(row: Row) -> dict[str, str]:
    if TORCH_WAIVER in row.claims.waive:
        return {}
    limits = compat.working_releases(str(row.torch))
    return {name: releases for name, releases in limits.items() if _is_from_pypi(row, name)}


def _cuda_limits(row: Row) -> dict[str, str | None]:
    if CUDA_WAIVER in row.claims.waive:
        return {}
    limits = CudaPackages(str(row.torch), row.target).limits()
    return {name: releases for name, releases in limits.items() if _is_from_pypi(row, name)}


def _is_from_pypi(row: Row, name: str) -> bool:
    """Return whether the row takes PyPI's builds of this package, which are the ones that the tables describe."""
    asked = row.dependencies
    lines = [*row.packages, *asked.constraints, *asked.overrides, *asked.test_packages]
    if any(Requirement(line).url for line in lines if name_of(line) == name):
        return False
    if any(package.name == name for package in row.source_packages):
        return False
    return name not in asked.sources or is_pypi(asked.sources[name].url)


def _is_own_build(version: str) -> bool:
    return "://" in version or "+" in version


def _is_outside(version: str | None, releases: str | None) -> bool:
    if version is None or _is_own_build(version):
        return False
    try:
        return releases is None or not SpecifierSet(releases).contains(version, prereleases=True)
    except ValueError:  # a lock may have been edited by hand
        return True


def _replace(cuda: CudaPackages, name: str) -> str:
    other = cuda.replacement(name)
    instead = f'Write "{other}" in its place.' if other else "Take it out of the row."
    return f'{instead} If another package brings it, also set leave_out = ["{name}"].'


def _waiver(check: str) -> str:
    return f'If it works anyway, set waive = ["{check}"].'
