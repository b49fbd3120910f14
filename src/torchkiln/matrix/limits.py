"""Limits on what a file multiplies out to, checked before any row is made."""

from torchkiln.errors import ConfigError, Mistakes
from torchkiln.matrix import expansion, templates
from torchkiln.matrix.schema import Table

MAX_ROWS = 10_000
MAX_VALUES = 2_000_000
MAX_CHARACTERS = 100_000_000

_LIST_KEYS = (
    *("vars", "requirements", "constraints", "apt", "secrets"),
    *("target_gpus", "waive", "test", "gpu_test", "test_files", "gpu", "gpu_runner"),
)
_STAMP_LENGTH = 64


class Totals:
    """Adds up the size of all rows before they are created, and refuses a file that exceeds a limit."""

    def __init__(self, mistakes: Mistakes) -> None:
        self.mistakes = mistakes
        self.rows = self.values = self.characters = 0

    def add_table(self, table: Table) -> None:
        rows = expansion.size(table)
        self.add(rows=rows)
        axes = {"cuda": table.cuda, "torch": table.torch, "python": table.python, "flavor": table.flavor, **table.vars}
        # Each value of an axis is in equally many rows.
        lengths = {name: sum(map(len, values)) // (len(values) or 1) for name, values in axes.items()}
        values = sum(len(getattr(table, key)) for key in _LIST_KEYS) + len(table.tags) * len(table.repository)
        characters = sum(len(name) + lengths[name] for name in table.vars)
        for key in templates.KEYS:
            for template in table.templates_in(key):
                values += 1
                characters += len(template)
                for field in templates.fields(template):
                    values += 1 + len(field.formats)
                    characters += lengths.get(field.name, _STAMP_LENGTH) * (1 + len(field.formats))
        self.add(values=rows * values, characters=rows * characters)

    def add(self, *, rows: int = 0, values: int = 0, characters: int = 0) -> None:
        self.rows += rows
        self.values += values
        self.characters += characters
        if self.rows > MAX_ROWS:
            message = f"It gives more than {MAX_ROWS:,} rows, before exclude."
        elif self.values > MAX_VALUES:
            message = f"Its rows together have more than {MAX_VALUES:,} values and template fields, before exclude."
        elif self.characters > MAX_CHARACTERS:
            message = f"Filled in for every row, its values are longer than {MAX_CHARACTERS:,} characters."
        else:
            return
        self.mistakes.add(ConfigError(message, "Shorten its lists, or split the file."))
        self.mistakes.raise_any()
