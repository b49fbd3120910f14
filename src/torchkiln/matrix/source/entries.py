"""An entry of `source_packages` as it is written, before its templates are filled in."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields

from torchkiln.errors import ConfigError
from torchkiln.matrix import templates, values
from torchkiln.wording import did_you_mean, listed, quoted

_OTHER_WORDS = {
    **dict.fromkeys(["name", "url", "git", "path", "source"], "package"),
    **dict.fromkeys(["dependencies", "install_requires"], "requires"),
    **dict.fromkeys(["build_dependencies", "setup_requires"], "build_requires"),
    "environment": "env",
}


@dataclass(frozen=True)
class SourceEntry:
    """Describes an entry of `source_packages` as it is written, before its templates are filled in."""

    package: str
    env: Mapping[str, str] = field(default_factory=dict)
    requires: tuple[str, ...] | None = None
    build_requires: tuple[str, ...] = ()
    apt: tuple[str, ...] = ()
    config_settings: tuple[str, ...] = ()
    kernels: bool | None = None
    network: bool = False

    def templates(self) -> Iterator[str]:
        yield from (self.package, *self.env.values(), *(self.requires or ()), *self.build_requires)
        yield from self.config_settings


def source_entry(value: object) -> SourceEntry:
    table = _normalised_keys(value) if isinstance(value, dict) else {"package": value}
    if "package" not in table:
        raise ConfigError("An entry has no package.", 'Write it as { package = "flash-attn", env = { ... } }.')
    entry = SourceEntry(
        package=values.text(table["package"]),
        env=_variables(table.get("env", {})),
        requires=_each(values.text, table["requires"]) if "requires" in table else None,
        build_requires=_each(values.text, table.get("build_requires", [])),
        apt=_each(values.apt_package, table.get("apt", [])),
        config_settings=_config_settings(table.get("config_settings", {})),
        kernels=values.switch(table["kernels"]) if "kernels" in table else None,
        network=values.switch(table.get("network", False)),
    )
    for template in entry.templates():
        templates.parse(template)
    return entry


def entry_line(package: str, **keys: object) -> str:
    """Format an entry as a TOML inline table, for a message that the user can paste into versions.toml."""
    pairs = (f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in {"package": package, **keys}.items())
    return f"{{ {', '.join(pairs)} }}"


def _normalised_keys(table: Mapping[str, object]) -> dict[str, object]:
    keys = [each.name for each in fields(SourceEntry)]
    result = {}
    for typed, value in table.items():
        key = templates.field_name(typed)
        if key not in keys:
            hint = did_you_mean(_OTHER_WORDS.get(key, key), keys, f"Its keys are {listed(keys)}.")
            raise ConfigError(f"An entry has no key {quoted(typed)}.", hint)
        if key in result:
            raise ConfigError(f"An entry sets {key} twice.", "Keep one.")
        result[key] = value
    return result


def _each(read: Callable[[object], str], value: object) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(read, value if isinstance(value, list) else [value])))


def _config_settings(table: object) -> tuple[str, ...]:
    if not isinstance(table, dict):
        example = 'Write it as config_settings = { "--build-option" = ["--cpp_ext", "--cuda_ext"] }.'
        raise ConfigError("An entry's config_settings must be a table.", example)
    return tuple(f"{values.text(key)}={each}" for key, value in table.items() for each in _each(values.line, value))


def _variables(table: object) -> dict[str, str]:
    if not isinstance(table, dict):
        raise ConfigError("An entry's env must be a table.", 'Write it as env = { FORCE_CUDA = "1" }.')
    if any(isinstance(value, bool) for value in table.values()):
        raise ConfigError("A variable cannot be true or false.", 'Write the text that setup.py looks for, such as "1".')
    return {values.variable_name(name): values.line(value) for name, value in table.items()}
