"""Implements `clean`, which removes the images, containers and caches that torchkiln made."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from torchkiln.building.builder import remove_dead_folders
from torchkiln.building.local_images import LocalImages
from torchkiln.cli.terminal import Terminal
from torchkiln.engine.client import connect
from torchkiln.engine.embedded import VOLUME, has_embedded_images, remove_embedded
from torchkiln.engine.leftovers import remove_leftovers
from torchkiln.errors import MachineError
from torchkiln.files import remove_folder, state_dir
from torchkiln.row import Row
from torchkiln.runners.apptainer.folders import own_folder
from torchkiln.runners.table import RUNNERS
from torchkiln.source_packages.wheel_cache import remove_wheels
from torchkiln.wording import count, size_text


def clean_up(terminal: Terminal, rows: Sequence[Row] | None) -> int:
    """Remove what torchkiln made for these rows, or for every project on this engine if `rows` is None."""
    converted = _remove_converted_images(rows)
    if converted is not None:
        terminal.say(f"Removed {count(converted, 'image')} of Apptainer's.")
    try:
        engine = connect()
    except MachineError:
        if converted is None:
            raise
        terminal.document({"images": converted, "containers": 0, "cache_records": 0})  # as on a cluster
        return 0
    containers = remove_leftovers(engine) + (remove_embedded(engine) if rows is None else 0)
    wheels = remove_wheels() if rows is None else 0
    cleaned = LocalImages(engine).clean(None if rows is None else {(row.id, str(row.root)) for row in rows})
    images, records = cleaned.images, cleaned.cache_records
    remove_dead_folders()
    remove_folder(state_dir("shown"))
    if rows is None:
        remove_folder(state_dir("logs"))
    terminal.say(
        f"Removed {count(images, 'image')}, {count(containers, 'container')} and {count(records, 'cache record')}."
    )
    if cleaned.layer_bytes >= 1e6:
        terminal.say(f"Freed {size_text(cleaned.layer_bytes)} of layers on this machine.")
    if wheels:
        terminal.say(f"Removed {count(wheels, 'compiled wheel')} from this machine.")
    if rows is None and has_embedded_images(engine):
        terminal.say(f"The embedded registry's images are kept. To delete them too: docker volume rm {VOLUME}")
    terminal.document({"images": images + (converted or 0), "containers": containers, "cache_records": records})
    return 0


def _remove_converted_images(rows: Sequence[Row] | None) -> int | None:
    """Remove all of Apptainer's converted images, and return how many. Return None if Apptainer has never run here."""
    if rows is not None:
        rows = [row for row in rows if RUNNERS[row.runner].image_from == "registry"]
    folders = set()
    for setting in [None] if rows is None else {row.slurm.shared_folder for row in rows}:
        with suppress(MachineError):  # another machine's
            folders.add(own_folder(setting))
    if not any(map(Path.is_dir, folders)):
        return None
    from torchkiln.runners.apptainer.images import Images  # it needs fcntl, which Windows lacks

    return sum(Images(folder).remove() for folder in folders)
