"""Formats the difference between two images, for the terminal and as Markdown."""

from collections.abc import Iterable

from torchkiln.cli.terminal import Terminal, markdown, markdown_table
from torchkiln.lock.file import Move
from torchkiln.oci.manifest import short_digest
from torchkiln.pipeline.differences import Difference

MOST_PINS = 20  # shown after a run; `diff` shows them all


def say_headline(terminal: Terminal, difference: Difference, prefix: str, title: str) -> None:
    terminal.say(prefix, difference.headline)
    for line in _pins(difference):
        terminal.say((f"{prefix}  {line}", "dim"))
    _warn(terminal, difference, prefix, title)


def headline_items(difference: Difference) -> list[str]:
    """Return the lines that describe a difference in a run's Markdown summary."""
    return [difference.headline, *_pins(difference), *(f"warning: {line}" for line in difference.warnings)]


def say_difference(terminal: Terminal, difference: Difference, title: str) -> None:
    terminal.say(difference.headline, indent=2, wrap=True)
    for heading, moves in _sections(difference):
        terminal.say((heading, "dim"), indent=2)
        for move in moves:
            terminal.say(_line(move), indent=4)
    _warn(terminal, difference, "  ", title)


def markdown_difference(difference: Difference) -> str:
    lines = [difference.headline, *(f"Warning: {line}" for line in difference.warnings)]
    text = "".join(f"{markdown(line)}\n\n" for line in lines)
    for heading, moves in _sections(difference):
        text += markdown_table((heading, "From", "To"), map(_cells, moves)) + "\n"
    return text


def _sections(difference: Difference) -> list[tuple[str, Iterable[Move]]]:
    support = [Move(gpu, "no", "yes") for gpu in difference.gpus_added]
    support += [Move(gpu, "yes", "no") for gpu in difference.gpus_dropped]
    if difference.old_driver != difference.new_driver:
        support.append(Move("oldest driver", difference.old_driver, difference.new_driver))
    bases = [Move(each.name, *(one and short_digest(one) for one in (each.old, each.new))) for each in difference.bases]
    sections = {
        "Contents": difference.contents,
        "Python packages": difference.python,
        "System packages": difference.system,
        "Base": bases,
        "Variables": difference.variables,
        "Settings": difference.settings,
        "Runs on": support,
    }
    return [(heading, moves) for heading, moves in sections.items() if moves]


def _pins(difference: Difference) -> list[str]:
    lines = [_line(move) for move in difference.python or ()]
    if len(lines) > MOST_PINS:
        return [*lines[:MOST_PINS], f"and {len(lines) - MOST_PINS} more"]
    return lines


def _warn(terminal: Terminal, difference: Difference, prefix: str, title: str) -> None:
    for line in difference.warnings:
        terminal.say(prefix, (f"! {line}", "yellow"))
        terminal.annotate("warning", line, title)


def _cells(move: Move) -> tuple[str, str, str]:
    return move.name, _value(move.old, "absent"), _value(move.new, "removed")


def _value(text: str | None, if_missing: str) -> str:
    return if_missing if text is None else text or '""'


def _line(move: Move) -> str:
    return "{} {} → {}".format(*_cells(move))
