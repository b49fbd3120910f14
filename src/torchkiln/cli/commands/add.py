"""Implements `add`, which appends a table to versions.toml and locks it. The file changes only if all steps succeed."""

import codecs
import re
import stat
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from torchkiln import compat
from torchkiln.cli.guard import add_row_secrets
from torchkiln.cli.terminal import Terminal
from torchkiln.errors import ConfigError
from torchkiln.files import read_bytes, read_text, write_atomically
from torchkiln.lock.file import current_lock
from torchkiln.lock.resolve import write_lock
from torchkiln.matrix import claims_from, load
from torchkiln.matrix.tables import read_toml
from torchkiln.matrix.templates import field_name
from torchkiln.row import Claims, Row
from torchkiln.wording import count, listed

AXES = ("cuda", "torch", "python")
_HEADER = re.compile(r"""^[ \t]*\[\[[ \t"']*matrix[ \t"']*\]\]""", re.IGNORECASE | re.MULTILINE)


def add_table(terminal: Terminal, file: Path, torch: str, cuda: str, python: str, dry_run: bool) -> int:
    if not torch.strip():
        raise ConfigError("--torch is missing.", "Name the release, as in `torchkiln add --torch 2.8.0`.")
    asked, before, document = claims_from(cuda or None, torch, python or None), load(file), read_toml(file)
    table = ""
    rows = [row for row in before if _is_asked_for(row, asked)]
    if rows:
        terminal.say(f"{file} has {listed(row.id for row in rows)} already.")
    else:
        keys = _keys(asked, {field_name(key) for key in document})
        table = "[[matrix]]\n" + "".join(f'{key} = "{value}"\n' for key, value in keys.items())
        _require_tables(file, document)
        rows = _load_beside(file, _appended(read_bytes(file), table))[len(before) :]
        if not rows:
            raise ConfigError(f"`exclude` in {file} drops the new row, so nothing was added.")
    if not dry_run:
        _lock(terminal, rows)
    if table:
        if not dry_run:
            content = _appended(read_bytes(file), table)  # it may have been edited while the locks were written
            _load_beside(file, content)
            write_atomically(file.resolve(), content, stat.S_IMODE(file.stat().st_mode))
        terminal.say(f"{'Would add' if dry_run else 'Added'} to {file}:")
        terminal.say(table.rstrip(), indent=2)
        if others := _own_keys_of_the_last(document):
            terminal.say(("! ", "yellow"), f"The table above it also sets {listed(others)}, which this one does not.")
    terminal.document({"table": table or None, "rows": [{"id": row.id, "tags": list(row.tags)} for row in rows]})
    return 0


def _is_asked_for(row: Row, asked: Claims) -> bool:
    has_python = not asked.python or f"{row.python}.".startswith(f"{asked.python}.")
    return row.torch == asked.torch and asked.cuda in (None, row.cuda) and has_python


def _require_tables(file: Path, document: Mapping[str, object]) -> None:
    if "matrix" in map(field_name, document) and not _HEADER.search(read_text(file)):
        raise ConfigError(
            f"{file.name} has `matrix = ...` or a single [matrix], to which TOML lets no table be added.",
            "Write each table under a line [[matrix]], in double brackets, and run this again.",
        )


def _keys(asked: Claims, defaults: set[str]) -> dict[str, str]:
    """Return the keys of the new table. An unknown torch release gets the defaults of the newest known one."""
    known = compat.release(str(asked.torch))
    like = known or compat.releases()[compat.newest_release()]
    keys = {
        "cuda": asked.cuda or ("cuda" not in defaults and like.pypi_cuda),
        "torch": asked.torch,
        "python": asked.python or (not known and "python" not in defaults and like.default_python),
    }
    return {key: str(value) for key, value in keys.items() if value}


def _appended(content: bytes, table: str) -> bytes:
    """Return the file's content with the table appended, in the file's own encoding and line endings."""
    encoding = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}.get(content[:2], "utf-8")
    text = content.decode(encoding)
    if re.search(r"\n\r?\n\Z", text):
        gap = ""
    elif text.endswith("\n"):
        gap = "\n"
    else:
        gap = "\n\n"
    return content + (gap + table).replace("\n", "\r\n" if "\r\n" in text else "\n").encode(encoding)


def _load_beside(file: Path, content: bytes) -> list[Row]:
    """Load new content from a temporary file in the same folder, so that its relative paths still work."""
    handle, name = tempfile.mkstemp(dir=file.parent, prefix=".torchkiln-", suffix=".toml")
    trial = Path(name)
    try:
        with open(handle, "wb") as opened:
            opened.write(content)
        return load(trial)
    except ConfigError as error:
        message = error.message.replace(trial.name, f"With the new table, {file.name}")
        hint = re.sub(r'(cuda|torch|python) = "(.+?)"', r"--\1 \2", error.hint)
        raise ConfigError(message, f"{hint}\nNothing was added.".strip()) from None
    finally:
        trial.unlink()


def _lock(terminal: Terminal, rows: Sequence[Row]) -> None:
    """Write the lock of each row. If one fails, delete the locks that this call created."""
    add_row_secrets(rows)
    absent = [row.lock_file for row in rows if not row.lock_file.exists()]
    try:
        for row in rows:
            if row.has_lock and not current_lock(row):
                pins = write_lock(row).pins
                terminal.say(("✓ ", "green"), f"{row.id}: {count(len(pins), 'package')} in locks/{row.id}.txt")
    except BaseException as error:
        for path in absent:
            path.unlink(missing_ok=True)
        if isinstance(error, ConfigError):
            error.hint = f"{error.hint}\nNothing was added. --cuda and --python choose another build.".strip()
        raise


def _own_keys_of_the_last(document: Mapping[str, object]) -> list[str]:
    tables = document.get("matrix")
    last = tables[-1] if isinstance(tables, list) else {}
    return [key for key in last if field_name(key) not in AXES]
