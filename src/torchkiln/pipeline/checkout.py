"""Finds out whether the checkout is the commit that a `{sha}` tag names."""

from collections.abc import Sequence
from pathlib import Path

from torchkiln.git import uncommitted
from torchkiln.matrix.templates import SHORT_SHA, sha_of
from torchkiln.row import Row


class Checkout:
    """Remembers the commit from the start of a run, as the files and the commit may change before a row's turn."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.commit = sha_of(root)
        self.written: list[str] = []  # by this run, for where there is no git to tell

    def changes(self) -> str:
        """Say how the checkout differs from its commit. The result is empty if it does not, or there is no commit."""
        if not self.commit:
            return ""
        if sha_of(self.root) != self.commit:
            return "another commit was checked out during the run"
        files = uncommitted(self.root) or self.written
        if len(files) > 1:
            return f"{files[0]} and {len(files) - 1} more are not committed"
        return f"{files[0]} is not committed" if files else ""

    def sha_tags(self, row: Row) -> list[str]:
        """Return the row's tags that contain the commit's hash."""
        return [tag for tag in row.tags if self.commit and self.commit[:SHORT_SHA] in tag]


def checkouts_of(rows: Sequence[Row]) -> dict[Path, Checkout]:
    return {root: Checkout(root) for root in {row.root for row in rows}}
