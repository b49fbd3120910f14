"""`sbom`, and `status --package`."""

import json
from collections.abc import Sequence

from torchkiln.cli.documents import Document
from torchkiln.cli.each_row import ask_each, histories_of, report_errors, require_one
from torchkiln.cli.terminal import Terminal
from torchkiln.cli.text import markdown_table
from torchkiln.oci.manifest import short_digest
from torchkiln.row import Row
from torchkiln.upkeep.queries import PackageMatches, find_package, package_pattern, sbom_in
from torchkiln.wording import count

HEADER = ("Row", "Digest", "State", "Package", "Version", "Tags")


def show_sbom(every_row: Sequence[Row], rows: Sequence[Row], image: str) -> int:
    require_one(rows, "An SBOM")
    _, sbom = sbom_in(histories_of(every_row).of(rows[0]), image)
    Terminal(json=True).document(json.loads(sbom))
    return 0


def show_package_search(
    terminal: Terminal, every_row: Sequence[Row], rows: Sequence[Row], package: str, as_markdown: bool
) -> int:
    pattern, histories = package_pattern(package), histories_of(every_row)
    answers = ask_each(histories, rows, lambda history: find_package(histories, history, pattern))
    images = [(answer.row, image) for answer in answers for image in answer.value or ()]
    lines = [
        (row.id, short_digest(each.digest), _state(each), found.name, found.version, " ".join(each.tags))
        for row, each in images
        for found in each.packages or ()
    ]
    unknown = [f"{row.id} {short_digest(each.digest)}" for row, each in images if each.packages is None]
    if as_markdown:
        terminal.raw(markdown_table(HEADER, lines))
    elif lines and not terminal.json:
        terminal.table(HEADER, lines)
    elif not lines:
        terminal.say(f"Searched {count(len(images) - len(unknown), 'image')}, and none contains {package.strip()}.")
    if unknown:
        terminal.say((f"! Not searched, for lack of an SBOM: {', '.join(unknown)}.", "yellow"), to_errors=True)
    documents = [
        answer.document(
            images=[_document(each) for each in answer.value or () if each.packages],
            without_sbom=[each.digest for each in answer.value or () if each.packages is None],
        )
        for answer in answers
    ]
    terminal.document({"package": package.strip(), "rows": documents})
    return report_errors(terminal, (answer.error for answer in answers))


def _state(image: PackageMatches) -> str:
    return "current" if image.is_current else "earlier"


def _document(image: PackageMatches) -> Document:
    packages = [{"name": each.name, "version": each.version, "type": each.kind} for each in image.packages or ()]
    return {"digest": image.digest, "state": _state(image), "tags": list(image.tags), "packages": packages}
