"""Collects the mistakes in a configuration, so that one run reports them all."""

from collections.abc import Iterator
from contextlib import contextmanager

from torchkiln.errors import ConfigError

_MOST_SHOWN = 50
MOST_MISTAKES = 500  # stop here, as finding more would only keep the user waiting


class Mistakes:
    """Collects the mistakes in a configuration, so that one run reports them all."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._found: dict[tuple[str, str], None] = {}  # an ordered set: the rows of a table tend to repeat a mistake

    def add(self, error: ConfigError, *place: str) -> None:
        """Record a mistake. `place` names its table and its key, where those are known."""
        if len(self._found) >= MOST_MISTAKES:
            self.raise_any()
        where = ", ".join(filter(None, [self.source, *place]))
        self._found[f"{where}: {error.message}" if where else error.message, error.hint] = None

    @contextmanager
    def at(self, *place: str) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            self.add(error, *place)

    def raise_any(self) -> None:
        found = list(self._found)
        if len(found) == 1:
            raise ConfigError(*found[0])
        if found:
            lines = [f"{message}\n  {hint}" if hint else message for message, hint in found[:_MOST_SHOWN]]
            if len(found) > _MOST_SHOWN:
                lines.append(f"... and {len(found) - _MOST_SHOWN} more.")
            number = f"at least {len(found)}" if len(found) >= MOST_MISTAKES else len(found)
            raise ConfigError("\n".join([f"There are {number} mistakes.", *lines]))
