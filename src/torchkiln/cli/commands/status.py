"""Implements `status`, which shows what is published and whether it is up to date."""

from collections.abc import Sequence

from torchkiln import compat
from torchkiln.cli.commands.plan import is_handed_over, job_id
from torchkiln.cli.documents import status_document
from torchkiln.cli.steps import ShownProgress
from torchkiln.cli.terminal import Terminal, markdown_error, markdown_table
from torchkiln.errors import KilnError, MachineError
from torchkiln.matrix.chains import chains_of
from torchkiln.pipeline.results import exit_code
from torchkiln.pipeline.status import Status, statuses
from torchkiln.row import Row
from torchkiln.target import AMD64
from torchkiln.wording import size_text

FACTS = ("Size", "Tested on", "When", "Built for", "Driver")
# One well-known card for each generation: first those of servers, then the GeForce cards.
GENERATIONS = (
    *("K80", "M60", "P100", "V100", "T4", "A100", "L4", "H100", "GH200", "B200", "DGX Spark"),
    *("GTX 1080", "RTX 2080", "RTX 3090", "RTX 4090", "RTX 5090"),
)
PICK = """
Each GPU stands for its generation, so "RTX 4090" covers the RTX 4060 too. To get the best tag for your GPU and driver:

```sh
{}```
"""


def show_status(terminal: Terminal, rows: Sequence[Row], as_markdown: bool, github: bool) -> int:
    found = statuses(rows, ShownProgress(Terminal(json=True) if as_markdown else terminal))
    lines = [(each.row.id, ": ".join(filter(None, [each.state, each.reason])), *_facts(each)) for each in found]
    if as_markdown:
        published = [(_tags(each.row), *_contents(each), *_facts(each)) for each in found if each.digest]
        terminal.raw(markdown_table(("Tag", "torch", "CUDA", "Python", *FACTS), published))
        if repositories := dict.fromkeys(each.row.repositories[0] for each in found if each.digest):
            terminal.raw(PICK.format("".join(f"torchkiln pick {name}\n" for name in repositories)))
    elif not terminal.json:
        terminal.table(("Row", "State", *FACTS), lines)
    terminal.summarise(markdown_table(("Row", "State", *FACTS), lines))
    errors = list({str(each.error): each.error for each in found if each.error}.values())
    if github and (missing := _hand_over(terminal, found)):
        errors.append(missing)
    for error in errors:
        terminal.error(error)
        terminal.summarise(markdown_error(error))
    terminal.document({"rows": [status_document(each) for each in found]})
    return exit_code(errors)


def _hand_over(terminal: Terminal, found: Sequence[Status]) -> KilnError | None:
    """Output the GPU jobs for the workflow to start. Return an error if a row needs a GPU runner and has none."""
    pending, runners = {each.row.id: each.pending for each in found if each.pending != "nothing"}, {}
    for chain in filter(is_handed_over, chains_of([each.row for each in found])):
        if waiting := [row for row in chain if row.id in pending]:
            gpu_runner = next((row.gpu_runner for row in (*waiting, *chain) if row.gpu_runner), ())
            only_retags = all(pending[row.id] == "retag" for row in waiting)  # tags take no GPU
            runners[job_id(waiting)] = waiting[0].ci_runner if only_retags else gpu_runner
    terminal.set_output("rows", [{"id": row, "runner": runner} for row, runner in runners.items() if runner])
    if unpublished := [row for row, runner in runners.items() if not runner]:
        return MachineError(
            f"Staged, but not published, as no `gpu_runner` is set: {', '.join(unpublished)}.",
            'Name a runner with a GPU in versions.toml, as in gpu_runner = ["self-hosted", "gpu"],\n'
            "or run `torchkiln push-all --no-build` on a machine that has one.",
        )
    return None


def _tags(row: Row) -> str:
    says_platform = row.siblings or row.target.architecture != AMD64
    return " ".join([*row.tags, f"({row.target.architecture.name})"] if says_platform else row.tags)


def _contents(status: Status) -> tuple[str, ...]:
    if not status.passed:
        return "", "", ""
    contents = status.passed.contents
    return contents.torch or "", contents.cuda or contents.nvcc or "", contents.python or ""


def _facts(status: Status) -> tuple[str, ...]:
    size, passed = size_text(status.size) if status.size else "", status.passed
    if passed is None:
        return size, "no receipt" if status.digest else "", "", "", ""
    archs, driver = passed.contents.archs, passed.contents.oldest_driver
    for_platform = [gpu for gpu in GENERATIONS if compat.exists_on(gpu, status.row.target.architecture)]
    gpus = [gpu for gpu in for_platform if compat.runs_on(archs, compat.capability(gpu))]
    tested = f"{passed.summary} ({passed.runner})" if passed.runner else passed.summary
    return size, tested, passed.at.strftime("%Y-%m-%d"), ", ".join(gpus), f"{driver}+" if driver else ""
