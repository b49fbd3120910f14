"""Implements `diff`, which compares two published images of a row."""

from collections.abc import Sequence
from functools import partial

from torchkiln.cli.changes import markdown_difference, say_difference
from torchkiln.cli.documents import changes_document
from torchkiln.cli.each_row import ask_each, histories_of, report_errors, require_one
from torchkiln.cli.terminal import Terminal, markdown
from torchkiln.oci.manifest import short_digest
from torchkiln.row import Row
from torchkiln.upkeep.queries import difference_in


def show_diff(
    terminal: Terminal, every_row: Sequence[Row], rows: Sequence[Row], old: str, new: str, as_markdown: bool
) -> int:
    if old or new:
        require_one(rows, "--from" if old else "--to")
    answers = ask_each(histories_of(every_row), rows, partial(difference_in, old=old, new=new))
    report = ""
    for answer in answers:
        title, difference = answer.row.id, answer.value
        if difference:
            title += f": {short_digest(difference.old)} → {short_digest(difference.new)}"
            report += f"### {markdown(title)}\n\n{markdown_difference(difference)}"
        if answer.error or as_markdown or terminal.json:
            continue
        terminal.say((title, "bold"))
        if difference:
            say_difference(terminal, difference, answer.row.id)
        else:
            terminal.say("There is no earlier image to compare with.", indent=2)
        terminal.say("")
    terminal.summarise(report)
    if as_markdown:
        terminal.raw(f"{report.strip() or 'There is no earlier image to compare with.'}\n")
    terminal.document({"rows": [answer.document(changes=changes_document(answer.value)) for answer in answers]})
    return report_errors(terminal, (answer.error for answer in answers))
