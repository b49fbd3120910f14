"""The rows that differ from another commit: those that a pull request touches."""

import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from torchkiln.errors import ConfigError, KilnError
from torchkiln.files import shipped
from torchkiln.image.blueprint import blueprint_of
from torchkiln.image.git import git
from torchkiln.image.lock import current_lock
from torchkiln.matrix import load
from torchkiln.matrix.row import Row


def changed_rows(file: Path, rows: Sequence[Row], revision: str) -> list[Row]:
    """Those whose recipe or claims differ. Where that cannot be told, a row counts as changed."""
    file = file.resolve()
    top = git(file.parent, "rev-parse", "--show-toplevel")
    commit = git(file.parent, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    if not commit:
        raise ConfigError(
            f"git knows no revision {revision!r} here.", "In CI, fetch it first, as with `fetch-depth: 0`."
        )
    # In torchkiln's own checkout, a change to the tool touches every row.
    tool = [str(Path(__file__).resolve().parent), str(shipped("dockerfiles")), str(shipped("train"))]
    if git(Path(top), "diff", "--name-only", commit, "--", *tool):
        return list(rows)
    with tempfile.TemporaryDirectory(prefix="torchkiln-") as folder:
        for command in (["clone", "--shared", "--no-checkout", top, "."], ["checkout", "--detach", commit]):
            subprocess.run(["git", "-C", folder, *command], capture_output=True)
        before = {}
        with suppress(KilnError):
            before = {row.id: _identity(row) for row in load(Path(folder) / file.relative_to(top))}
    return [row for row in rows if (identity := _identity(row)) is None or identity != before.get(row.id)]


def _identity(row: Row) -> object:
    with suppress(KilnError):
        lock = current_lock(row) if row.has_lock else None
        return blueprint_of(row, lock).recipe, row.claims, row.packages
    return None
