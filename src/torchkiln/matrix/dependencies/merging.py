"""Merges a row's own keys with what its files declare, to give the inputs of its lock."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from packaging.requirements import Requirement

from torchkiln.errors import ConfigError
from torchkiln.matrix.dependencies.declared import NEVER, Declared, Selection, pin_in, split_marker
from torchkiln.matrix.dependencies.torch_pins import PARTNERS, TorchPins, goes_with_torch
from torchkiln.matrix.requirements import name_of, reconcile_with_torch
from torchkiln.row import Dependencies, ProjectIndex
from torchkiln.wording import did_you_mean, listed, quoted


@dataclass(frozen=True)
class Requested:
    """Lists a row's requirements before merging: those of its own keys, and those of the files that it names."""

    packages: Sequence[str]
    constraints: Sequence[str]
    test_packages: Sequence[str]
    files: Sequence[Declared]
    constraint_files: Sequence[Declared]
    for_sources: Sequence[str] = ()  # the source packages, and the requirements that their entries list


@dataclass(frozen=True)
class Merged:
    packages: tuple[str, ...] = ()
    direct: tuple[str, ...] = ()  # the names of the packages that were asked for directly
    dependencies: Dependencies = field(default_factory=Dependencies)


def merge(requested: Requested, pins: TorchPins, report: Callable[[ConfigError, str], None]) -> Merged:
    """Merge a row's keys and files into the inputs of its lock. `report` is called with each mistake and its key."""

    def kept(key: str, lines: Iterable[str], transform: Callable[[str], str | None]) -> list[str]:
        results = []
        for line in lines:
            try:
                results.append(transform(line))
            except ConfigError as error:
                report(error, key)
        return list(dict.fromkeys(filter(None, results)))

    def own(line: str) -> str | None:
        return reconcile_with_torch(line, pins.torch, pins.cuda, pins.selection.python, pins.selection.architecture)

    files, every_file = requested.files, [*requested.files, *requested.constraint_files]
    selection, named = pins.selection, set(map(name_of, requested.packages))
    overrides = Overrides(selection)
    overrides.add((line for file in files for line in file.overrides), named)
    # A lock's pins of these follow an override, and not what torch needs.
    unpinned = overrides.refused - {"torch", *PARTNERS}
    required = [line for file in files for line in file.requirements if name_of(line) not in unpinned]
    limits = [line for file in every_file for line in file.constraints]
    limits += [
        line for file in requested.constraint_files for line in file.requirements if name_of(line) not in unpinned
    ]
    kept("requirements", [*limits, *required], pins.look_for_torch)
    own_packages, from_files = kept("packages", requested.packages, own), kept("requirements", required, pins.adapt)
    packages = own_packages + from_files
    constraints = kept("constraints", requested.constraints, own) + kept("constraints", limits, pins.adapt)

    firm = {line for file in files for line in file.requirements if line not in file.overridable}
    overrides.apply_to(own_packages, own_packages, lambda error: report(error, "packages"))
    overrides.apply_to(from_files, firm, lambda error: report(error, "requirements"))
    constraints += overrides.constraints
    # Exclude the left-out packages with overrides, or a package that depends on one would install it again.
    excluded = [f"{name} ; {NEVER}" for name in selection.leave_out if name not in named]
    for name in filter(goes_with_torch, selection.leave_out):
        report(ConfigError(f"{name} goes with the row's torch.", "Take it out of the list."), "leave_out")
    _check_offered("extras", selection.extras, {name for file in files for name in file.extras}, files, report)
    _check_offered("groups", selection.groups, {name for file in files for name in file.groups}, files, report)

    indirect = {name for file in files for name in file.indirect} - named
    left_out = [pins.note, *(note for file in every_file for note in file.left_out), *overrides.left_out]
    direct = [name for name in map(name_of, packages) if name not in indirect]
    places = Declared(selection)
    for file in every_file:
        places.add_indexes_of(file)
    by_name = {*direct, *map(name_of, [*requested.test_packages, *requested.for_sources])}
    sources = {name: index for name, index in places.unlisted_sources.items() if name in by_name} | places.sources
    for name in places.unlisted_sources:
        if name not in sources and not goes_with_torch(name):
            left_out.append(f"The source of {name} is not used, as in uv: add {name} to the project's dependencies")
    indexes = places.indexes
    for file in every_file:
        for name in _needed([*packages, *requested.test_packages], file):
            if name in file.unhashed:
                indexes.setdefault(file.unhashed[name], f"the project's lock takes {name} from it, with no hash")
            if name in file.forked and name not in file.locked:
                left_out.append(f"uv.lock's pins of {name} differ by extra or group, and the row chooses none of those")
    dependencies = Dependencies(
        constraints=tuple(line for line in constraints if name_of(line) not in (line, "torch")),
        overrides=(*overrides.lines, *excluded),
        preferred=tuple(pins.preferred),
        test_packages=tuple(kept("test_packages", requested.test_packages, own)),
        test_preferred=tuple(pin for file in files for pin in _locked_for(requested.test_packages, file)),
        hashes={pin: frozenset(hashes) for file in reversed(every_file) for pin, hashes in file.hashes.items()},
        other_hashes={pin: frozenset(hashes) for file in every_file for pin, hashes in file.other_hashes.items()},
        indexes=indexes,
        origins={name: url for file in reversed(every_file) for name, url in file.origins.items()},
        sources=bound_by_project(sources),
        project_indexes=tuple(dict.fromkeys(places.project_indexes)),
        index_strategy=places.index_strategy,
        uv_options=tuple(places.uv_options),
        from_project=any(file.is_project for file in files),
        left_out=tuple(f"{note}." for note in dict.fromkeys(left_out) if note),
    )
    return Merged(tuple(dict.fromkeys(packages)), tuple(dict.fromkeys(direct)), dependencies)


def bound_by_project(sources: Mapping[str, ProjectIndex]) -> dict[str, ProjectIndex]:
    """Return the sources without those of torch and its wheels, whose index the row chooses."""
    return {name: index for name, index in sources.items() if not goes_with_torch(name)}


def _with_dependencies(requirements: Iterable[str], file: Declared) -> list[str]:
    """Return the names of these packages and their dependencies in the lock, without torch and its wheels."""
    names = list(map(name_of, requirements))
    for name in names:  # grows with each dependency
        names += sorted(file.needs.get(name, set()).difference(names))
    return [name for name in names if not goes_with_torch(name)]


def _locked_for(requirements: Iterable[str], file: Declared) -> list[str]:
    return [file.locked[name] for name in _with_dependencies(requirements, file) if name in file.locked]


def _needed(requirements: Sequence[str], file: Declared) -> list[str]:
    """Return the names of the packages that the row downloads from an index, according to the project's lock."""
    skipped = set(file.selection.leave_out).difference(map(name_of, requirements))
    skipped |= {name_of(line) for line in requirements if "://" in line}
    return [name for name in _with_dependencies(requirements, file) if name not in skipped]


def _check_offered(
    key: str,
    chosen: Iterable[str],
    offered: set[str],
    files: Sequence[Declared],
    report: Callable[[ConfigError, str], None],
) -> None:
    """Report each chosen extra or group that none of the files defines."""
    if any(file.mistakes for file in files):
        return
    if offered:
        otherwise = f"They have {listed(sorted(offered))}."
    else:
        otherwise = "Name a pyproject.toml or a uv.lock that has it."
    for name in chosen:
        if name not in offered:
            message = f"The files in `requirements` have no {key[:-1]} {quoted(name)}."
            report(ConfigError(message, did_you_mean(name, offered, otherwise)), key)


@dataclass
class Overrides:
    """Collects a project's uv overrides, and keeps them from silently replacing the row's own requirements.

    An override replaces every requirement of the same name. Constraints still apply, so the row's requirements are
    repeated as constraints.
    """

    selection: Selection
    lines: list[str] = field(default_factory=list)
    refused: set[str] = field(default_factory=set)  # the names of ignored overrides: torch and its wheels
    constraints: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)

    def add(self, lines: Iterable[str], named: Collection[str]) -> None:
        """Add overrides. One that would exclude a package `named` in the row's `packages` is dropped."""
        for line in lines:
            name = name_of(line)
            if goes_with_torch(name):
                self.refused.add(name)
                self.left_out.append(f"The override of {name} does not apply: the row chooses torch and its wheels")
            elif name not in named or self._applies(line):
                self.lines.append(line)

    def apply_to(self, lines: Iterable[str], firm: Collection[str], report: Callable[[ConfigError], None]) -> None:
        """Turn each overridden requirement into a constraint, or report that it conflicts with the override.

        A requirement that is not `firm` comes from a pyproject.toml, and the override wins, as it does in uv.
        """
        overridden = set(map(name_of, self.lines))
        for line in lines:
            name = name_of(line)
            if name not in overridden or not self._applies(line):
                continue
            wanted = Requirement(line)
            rules = [Requirement(each) for each in self.lines if name_of(each) == name and self._applies(each)]
            pin = pin_in(wanted)
            against = [rule for rule in rules if pin and not rule.specifier.contains(pin, prereleases=True)]
            if not rules:
                self.left_out.append(f"{name} is excluded in [tool.uv]")
            elif line in firm and against:
                advice = f'Change one of them, or set leave_out = ["{name}"] and give the pin in `packages`.'
                report(ConfigError(f"{quoted(line)} contradicts the override {quoted(str(against[0]))}.", advice))
            elif line in firm or (pin and not against and not any(rule.url for rule in rules)):
                self.constraints += as_constraints([line])
            elif wanted.specifier or wanted.url:
                self.left_out.append(f"{quoted(line)} gives way to the override {quoted(str(rules[0]))}")

    def _applies(self, line: str) -> bool:
        return self.selection.marker_applies(split_marker(line)[1])


def as_constraints(lines: Iterable[str]) -> list[str]:
    """Return the requirements that limit a version, without their extras, which constraints may not have."""
    limits = [each for each in map(Requirement, lines) if each.specifier or each.url]
    for limit in limits:
        limit.extras = set()
    return list(map(str, limits))
