"""From an entry to a row's source package, and what that means for the row's other packages."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from torchkiln import compat
from torchkiln.compat.source_packages import needs_of
from torchkiln.errors import ConfigError
from torchkiln.matrix.dependencies import pyproject
from torchkiln.matrix.dependencies.declared import Selection, split_marker
from torchkiln.matrix.dependencies.merging import Merged, as_constraints, bound_by_project
from torchkiln.matrix.dependencies.torch_pins import goes_with_torch
from torchkiln.matrix.requirements import name_of, requirement
from torchkiln.matrix.source.entries import SourceEntry
from torchkiln.matrix.source.locations import locate
from torchkiln.row import SourcePackage
from torchkiln.target import Target
from torchkiln.wording import listed


def source_package(
    entry: SourceEntry, render: Callable[[str], str], root: Path, selection: Selection
) -> SourcePackage | None:
    """Return the source package that an entry gives for one row, or None if its marker excludes that row."""

    def requirements(templates: Iterable[str]) -> tuple[str, ...]:
        return tuple(requirement(render(template)) for template in templates)

    typed, marker = split_marker(render(entry.package))
    if not selection.marker_applies(marker):
        return None
    located = locate(typed, root)
    if goes_with_torch(located.name):
        raise ConfigError(f"{located.name} goes with the row's torch.", "Take it out of the list.")
    if located.kind == "index" and (repository := needs_of(located.name).repository):
        advice = f'Write "{located.name} @ git+{repository}@TAG".'
        raise ConfigError(f"The index's {located.name} is another project.", advice)
    return replace(
        located,
        env={name: render(template) for name, template in entry.env.items()},
        requires=None if entry.requires is None else requirements(entry.requires),
        build_requires=requirements(entry.build_requires),
        apt=entry.apt,
        config_settings=tuple(map(render, entry.config_settings)),
        kernels=entry.kernels,
        network=entry.network,
    )


def check_target(package: SourcePackage, target: Target, target_gpus: Sequence[str], version: str = "") -> None:
    """Raise ConfigError if a known package cannot be compiled for the row's GPUs, before hours are spent on trying."""
    needs = needs_of(package.name)
    if needs.needs_cuda and not target.has_cuda:
        raise ConfigError(f"{package.name} cannot be compiled for the CPU.", "Give that row a table without it.")
    unsupported = [gpu for gpu in target_gpus if not needs.supports(compat.capability(gpu), version)]
    if unsupported and target.has_cuda:
        raise ConfigError(
            f"{package.name} has no kernels for {listed(unsupported, 'or')}, which target_gpus names.",
            f"It needs compute capability {needs.oldest_gpu} or later. Give older GPUs a row without it.",
        )


def refuse_wheels_of(sources: Sequence[SourcePackage], packages: Iterable[str]) -> None:
    by_url = {name_of(line) for line in packages if "://" in line}
    if both := by_url.intersection(source.name for source in sources):
        raise ConfigError(f"{min(both)} has a URL here, and is in source_packages too.", "Keep one.")


def named_by(sources: Sequence[SourcePackage]) -> list[str]:
    """Return the source packages' names, and the requirements that their entries list."""
    return [line for each in sources for line in (each.name, *each.build_requires, *(each.requires or ()))]


def with_source_packages(merged: Merged, sources: Sequence[SourcePackage], selection: Selection) -> Merged:
    """Return `merged` with each other requirement of a source package turned into a constraint on its version."""
    names = [source.name for source in sources]
    limits = [line for line in merged.packages if name_of(line) in names and "://" not in line]
    reworded = {f"{name} is in `leave_out`.": f"{name} is in `source_packages`." for name in names}
    bound = dict(merged.dependencies.sources)
    for source in sources:
        if source.kind == "folder":
            path = Path(source.location, source.subdirectory, pyproject.NAME)
            bound = bound_by_project(pyproject.read_sources(path, selection)) | bound
    dependencies = replace(
        merged.dependencies,
        sources=bound,
        constraints=(*merged.dependencies.constraints, *as_constraints(limits)),
        left_out=tuple(reworded.get(note, note) for note in merged.dependencies.left_out),
    )
    packages = tuple(line for line in merged.packages if name_of(line) not in names)
    return Merged(packages, tuple(dict.fromkeys([*merged.direct, *names])), dependencies)
