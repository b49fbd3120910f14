"""`scan`."""

from collections.abc import Sequence
from functools import partial

from torchkiln.cli.documents import Document
from torchkiln.cli.each_row import Answer, ask_each, histories_of, report_errors, require_one
from torchkiln.cli.terminal import Terminal
from torchkiln.cli.text import markdown, markdown_table
from torchkiln.errors import ConfigError, ImageError
from torchkiln.oci.manifest import short_digest
from torchkiln.row import Row
from torchkiln.sbom.scanners import LEVELS, Remedy, Vulnerability, find_scanner
from torchkiln.upkeep.queries import Scanned, scan_in
from torchkiln.wording import count, listed, quoted

HEADER = ("Severity", "Id", "Package", "Version", "Fixed in", "Fix")
MOST_IN_SUMMARY = 50  # for each row: GitHub drops a summary of over 1 MB


def scan_rows(
    terminal: Terminal,
    every_row: Sequence[Row],
    rows: Sequence[Row],
    *,
    scanner: str,
    fail_on: str,
    only_fixed: bool,
    image: str,
) -> int:
    level = fail_on.strip().lower()
    if fail_on and level not in LEVELS[1:]:
        raise ConfigError(f"--fail-on is {quoted(fail_on)}.", f"Give {listed(LEVELS[1:], 'or')}.")
    if image:
        require_one(rows, "--digest")
    scanner = find_scanner(scanner)
    answers = ask_each(histories_of(every_row), rows, partial(scan_in, scanner=scanner, image=image))

    documents, errors = [], []
    for answer in answers:
        findings = answer.value.findings if answer.value else ()
        shown = [(found, fix) for found, fix in findings if found.fixed_in or not only_fixed]
        failing = [found for found, _ in shown if level and LEVELS.index(found.severity) >= LEVELS.index(level)]
        error = answer.error
        if failing:
            error = ImageError(f"{answer.row.id} has {count(len(failing), 'finding')} of severity {level} or worse.")
        if not answer.error:
            _say(terminal, answer, shown)
        digest = answer.value.digest if answer.value else None
        fields = {"digest": digest, "findings": [_document(*each) for each in shown]}
        documents.append(Answer(answer.row, None, error).document(**fields))
        errors.append(error)
    terminal.document({"scanner": scanner, "rows": documents})
    return report_errors(terminal, errors)


def _say(terminal: Terminal, answer: Answer[Scanned | None], findings: Sequence[tuple[Vulnerability, Remedy]]) -> None:
    title = f"{answer.row.id}: not published"
    if answer.value:
        title = f"{answer.row.id} {short_digest(answer.value.digest)}: {count(len(findings), 'finding')}"
    lines = [
        (found.severity, found.id, found.package, found.version, ", ".join(found.fixed_in), fix.advice)
        for found, fix in findings
    ]
    terminal.say((title, "bold"))
    terminal.summarise(f"### {markdown(title)}\n")
    if lines:
        terminal.summarise(markdown_table(HEADER, lines[:MOST_IN_SUMMARY]))
    if len(lines) > MOST_IN_SUMMARY:
        terminal.summarise(f"The log has the other {len(lines) - MOST_IN_SUMMARY}.\n")
    if lines and not terminal.json:
        terminal.table(HEADER, lines)
        terminal.say("")


def _document(found: Vulnerability, fix: Remedy) -> Document:
    return {
        "id": found.id,
        "severity": found.severity,
        "package": found.package,
        "type": found.kind,
        "version": found.version,
        "fixed_in": list(found.fixed_in),
        "fix": fix.action,
        "advice": fix.advice,
    }
