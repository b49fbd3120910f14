"""uv's overrides replace every requirement of a name, the row's own too. A constraint holds in spite of them."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from packaging.requirements import Requirement

from torchkiln.errors import ConfigError
from torchkiln.matrix.dependencies.declared import Selection, pin_in, split_marker
from torchkiln.matrix.dependencies.torch_pins import goes_with_torch
from torchkiln.matrix.requirements import name_of
from torchkiln.wording import quoted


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
