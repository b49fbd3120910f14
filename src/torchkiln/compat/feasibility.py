"""Finds rows for which no torch wheel exists, and suggests the nearest that work. Unverified facts refuse no row."""

from collections.abc import Callable, Iterator, Sequence

from torchkiln import compat
from torchkiln.compat import Release, numbers
from torchkiln.errors import ConfigError
from torchkiln.target import AMD64, Architecture, Target
from torchkiln.wording import listed


def obstacles(
    torch: str, cuda: str, python: str | None, target_gpus: Sequence[str], architecture: Architecture = AMD64
) -> Iterator[ConfigError]:
    """Yield an error for each reason why this torch cannot be installed. `cuda` is "major.minor" or "cpu"."""
    if architecture != AMD64 and (jetsons := list(filter(compat.is_jetson, target_gpus))):
        yield ConfigError(f"The compute capability {jetsons[0]} is a Jetson's. {compat.JETSON}", "Leave it out.")
        return
    release = compat.release(torch, architecture)
    if release is None:
        if was_never_released(torch):
            yield _no_release(torch, cuda, architecture)
        return
    if not _may_have_build(release, cuda):
        yield _no_build(release, cuda)
    if python and not _may_have_python(release, cuda, python):
        yield _no_python(release, cuda, compat.major_minor(python))
    unsupported = [
        gpu for gpu in target_gpus if compat.can_run(torch, cuda, compat.capability(gpu), architecture) is False
    ]
    if unsupported:
        yield _no_kernels(release, cuda, unsupported, target_gpus)


def was_never_released(torch: str) -> bool:
    """Return whether this is a final version within the range of known releases that is not one of them."""
    known = list(compat.releases())
    is_final = torch.replace(".", "").isdigit()
    return is_final and torch not in known and numbers(known[0]) < numbers(torch) < numbers(known[-1])


def _has_build(release: Release, cuda: str) -> bool:
    """Return whether the release has a build for this CUDA. Every release has one for the CPU."""
    return not Target.parse(cuda).has_cuda or cuda in release.builds


def _may_have_build(release: Release, cuda: str) -> bool:
    return _has_build(release, cuda) or "builds" in release.unverified


def _has_python(release: Release, python: str) -> bool:
    return numbers(release.oldest_python) <= numbers(python)[:2] <= numbers(release.newest_python)


def _may_have_python(release: Release, cuda: str, python: str) -> bool:
    # PyTorch's index has had wheels for a new Python before PyPI, but never for an older one.
    index_may_be_ahead = cuda != release.pypi_cuda and "index_python" in release.unverified
    return _has_python(release, python) or (index_may_be_ahead and numbers(python) >= numbers(release.oldest_python))


def _nearest(release: Release, fits: Callable[[Release], bool]) -> tuple[str, Release] | None:
    """Return the closest release that satisfies `fits`, after the word for it: "first", "last" or "nearest"."""
    ordered = list(compat.releases(release.architecture).values())
    fitting = [index for index, each in enumerate(ordered) if fits(each)]
    if not fitting:
        return None
    here = ordered.index(release)
    best = min(fitting, key=lambda index: (abs(index - here), -index))
    if here < fitting[0]:
        return "first", ordered[best]
    if here > fitting[-1]:
        return "last", ordered[best]
    return "nearest", ordered[best]


def _name(release: Release) -> str:
    where = "" if release.architecture == AMD64 else f" on {release.architecture.name}"
    return f"torch {release.version}{where}"


def _no_release(torch: str, cuda: str, architecture: Architecture) -> ConfigError:
    fitting = [each.version for each in compat.releases(architecture).values() if cuda in each.builds]
    known = fitting or list(compat.releases())
    older = [each for each in known if numbers(each) < numbers(torch)][-1:]
    newer = [each for each in known if numbers(each) > numbers(torch)][:1]
    for_cuda = f" for CUDA {cuda}" if fitting else ""
    verb = "are" if older and newer else "is"
    return ConfigError(f"There is no torch {torch}.", f"The nearest{for_cuda} {verb} {listed(older + newer)}.")


def _no_build(release: Release, cuda: str) -> ConfigError:
    if near := _nearest(release, lambda each: cuda in each.builds):
        other = f"The {near[0]} release for CUDA {cuda} is {near[1].version}."
    else:
        other = "cuda is what torch was built for, which may be older than the driver's or the base's CUDA."
    builds = f"It has builds for {listed(release.builds)}." if release.builds else 'It has one only for "cpu".'
    return ConfigError(f"{_name(release)} has no build for CUDA {cuda}.", f"{builds} {other}")


def _no_python(release: Release, cuda: str, python: str) -> ConfigError:
    hint = f"It has wheels for Python {release.oldest_python} to {release.newest_python}."
    if near := _nearest(release, lambda each: _has_python(each, python)):
        which, other = near
        builds = "" if _has_build(other, cuda) else f", on CUDA {listed(other.builds, 'or')}"
        hint += f" The {which} release for Python {python} is {other.version}{builds}."
    return ConfigError(f"torch {release.version} has no wheel for Python {python}.", hint)


def _no_kernels(release: Release, cuda: str, unsupported: Sequence[str], target_gpus: Sequence[str]) -> ConfigError:
    wanted = [compat.capability(gpu) for gpu in target_gpus]

    def usable_builds(each: Release) -> list[str]:
        return [build for build, archs in each.builds.items() if all(compat.runs_on(archs, gpu) for gpu in wanted)]

    if near := _nearest(release, lambda each: bool(usable_builds(each))):
        builds = listed(usable_builds(near[1]), "or")
        other = f"The nearest row for {listed(target_gpus)} is torch {near[1].version} on CUDA {builds}."
    else:
        other = "No known wheel runs on all of target_gpus."
    if release.architecture != AMD64:
        other += f" If that GPU is only for amd64, give {release.architecture.name} a table of its own."
    return ConfigError(
        f"{_name(release)} for CUDA {cuda} cannot run on {listed(unsupported, 'or')}, which target_gpus names.",
        f"It has kernels for {listed(release.builds[cuda])}. {other}",
    )
