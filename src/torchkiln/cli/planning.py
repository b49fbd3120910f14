"""`plan`."""

from collections.abc import Sequence
from pathlib import Path

from torchkiln.cli.documents import row_document
from torchkiln.cli.terminal import Terminal
from torchkiln.cli.text import count
from torchkiln.errors import ConfigError
from torchkiln.matrix.row import Row

MOST_JOBS = 256  # in one matrix of GitHub Actions


def show_plan(terminal: Terminal, file: Path, rows: Sequence[Row], since: str, github: bool) -> int:
    if since:
        from torchkiln.changes import changed_rows

        rows = changed_rows(file, rows, since)
    if github:
        terminal.set_output("rows", _jobs(rows, publishing=not since))
    terminal.document({"rows": [row_document(row) for row in rows]})
    if not terminal.json:
        terminal.table(("Row", "Tags"), [(row.id, " ".join(row.tags)) for row in rows])
        embedded = " With no repository set, images go to a registry on this machine." * any(r.embedded for r in rows)
        terminal.say(f"\n{count(len(rows), 'row')}.{embedded}", wrap=True)
    return 0


def publishes_without_gpu_runner(row: Row) -> bool:
    return not row.claims.needs_gpu or (row.allow_cpu and not row.gpu_runner)


def _jobs(rows: Sequence[Row], *, publishing: bool) -> list[dict[str, str]]:
    """The job for each row on a hosted runner."""
    if len(rows) > MOST_JOBS:
        raise ConfigError(
            f"GitHub Actions takes {MOST_JOBS} jobs in a matrix, not {len(rows)}.", "Split it with --only."
        )
    jobs = [{"id": row.id, "task": "push-all" if publishes_without_gpu_runner(row) else "stage"} for row in rows]
    for row, job in zip(rows, jobs, strict=True) if publishing else ():
        if row.embedded:
            advice = "Set `repository` in versions.toml, or the variable TORCHKILN_REPOSITORY."
            raise ConfigError(f"{row.id} has no repository, and CI never uses the embedded registry.", advice)
        if job["task"] == "stage" and not row.staging:
            advice = "Set `staging` in versions.toml, or the variable TORCHKILN_STAGING."
            raise ConfigError(f"{row.id} needs a repository in which to await the GPU.", advice)
    return jobs
