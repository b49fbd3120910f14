"""What torchkiln keeps on an engine: its images and their build cache. Its layers on this machine go with them."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torchkiln.building.command import LOCAL_REPOSITORY, Built, local_name
from torchkiln.building.image_locks import is_in_use, turn_if_free
from torchkiln.building.records import CacheRecord, editing_notes, read_notes
from torchkiln.building.spec import BuildSpec, stage_label
from torchkiln.engine import buildx, images
from torchkiln.engine.client import Engine
from torchkiln.files import state_dir
from torchkiln.layers.cache import Cache, release, trim
from torchkiln.oci.image import ImageConfig


@dataclass(frozen=True)
class Cleaned:
    images: int
    cache_records: int
    layer_bytes: int


class Store:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._path = state_dir("engines", engine.id) / "notes.json"
        self._names_at_start = set(read_notes(self._path))
        self._layers: dict[str, Cache] = {}

    def layers(self, spec: BuildSpec) -> Cache:
        """The same for the build and the upload, so that each file is checked once."""
        name = local_name(spec)
        return self._layers.setdefault(name, Cache(name))

    def find_id(self, name: str) -> str | None:
        return images.find_id(self.engine, name)

    def find_config(self, name: str) -> ImageConfig | None:
        return images.find_config(self.engine, name)

    def note_build(self, spec: BuildSpec, before: dict[str, str], built: Built | None) -> None:
        """Notes the cache that is new and comes from this build's steps, not from another that ran beside it."""
        steps = []
        if built:
            steps = [_words(step.partition("] ")[2]) for step in built.steps]
        new = {}
        for cache_id, description in buildx.list_cache(self.engine, spec.row.builder).items():
            is_ours = "torchkiln" in description or _words(description) in filter(None, steps)
            if is_ours and cache_id not in before:
                new[cache_id] = description
        with self._editing_record(spec) as record:
            record.cache |= new

    def note_name(self, spec: BuildSpec, name: str) -> None:
        with self._editing_record(spec) as record:
            record.names = sorted({*record.names, name})

    def drop_superseded(self, spec: BuildSpec) -> None:
        """Removes the images of this row's earlier recipes. Their cache may still serve."""
        for name, record in self.earlier(spec).items():
            with turn_if_free(name) as is_free:
                if is_free and name in self._names_at_start:  # any other is a later run's
                    self.remove_names([name, *record.names])

    def drop_working_tags(self, spec: BuildSpec) -> None:
        """A run that was killed has left one on the engine, or the parts of its image."""
        if record := read_notes(self._path).get(local_name(spec)):
            self.remove_names(name for name in record.names if "@" not in name)

    def name_part(self, spec: BuildSpec, purpose: str) -> str:
        """A name for an image that this one is put together from. It is noted first, in case the run is killed."""
        self.note_name(spec, name := f"{local_name(spec)}-{purpose}")
        return name

    def drop_parts(self, spec: BuildSpec, *, may_still_load: bool) -> None:
        """The engine finishes a load that a failed build has left, so those names stay noted."""
        with self._editing_record(spec) as record:
            parts = [name for name in record.names if name.startswith(f"{local_name(spec)}-")]
            self.remove_names(parts)
            if not may_still_load:
                record.names = [name for name in record.names if name not in parts or self.find_id(name)]

    def earlier(self, spec: BuildSpec) -> dict[str, CacheRecord]:
        owner = (spec.row.id, str(spec.row.root))
        notes = read_notes(self._path).items()
        owned = {name: record for name, record in notes if (record.row, record.root) == owner}
        owned.pop(local_name(spec), None)
        return owned

    def prune(self, spec: BuildSpec, later: Iterable[BuildSpec]) -> None:
        """Frees a row's image, and all noted cache that no later row needs."""
        later = list(later)
        if any(other.recipe == spec.recipe for other in later):
            return
        wanted = {stage_label(pin) for other in later for pin in other.pins}
        if later:
            wanted |= {wheel.label for other in later for wheel in other.wheels}
            wanted.add("/run/torchkiln/system.sh")
        with editing_notes(self._path) as notes:
            self.remove_names([local_name(spec)])
            if record := notes.get(local_name(spec)):
                self.remove_names(record.names)
            # Also what earlier prunes kept for this row.
            for name, record in list(notes.items()):
                if name != local_name(spec) and is_in_use(name):
                    continue
                if record.root == str(spec.row.root) and self.find_id(name) is None:
                    self._free_cache(record, keep=wanted)
                    release([name], keep=wanted)
                    if not record.cache and not any(map(self.find_id, record.names)):
                        del notes[name]

    def clean(self, rows: set[tuple[str, str]] | None) -> Cleaned:
        """Removes the images and the cache of these (id, root) pairs, or of all, but not a live run's."""
        with editing_notes(self._path) as notes:
            chosen = {
                name: record for name, record in notes.items() if rows is None or (record.row, record.root) in rows
            }
            chosen = {name: record for name, record in chosen.items() if not is_in_use(name)}
            names = {*chosen, *(name for record in chosen.values() for name in record.names)}
            if rows is None:
                ours = [tag for tag in images.list_tags(self.engine) if tag.startswith(f"{LOCAL_REPOSITORY}:")]
                names |= {tag for tag in ours if not is_in_use(tag.partition("-")[0])}  # a part goes by its whole
            removed = self.remove_names(sorted(names))
            freed = sum(self._free_cache(record, keep=set()) for record in chosen.values())
            # A cache entry is freed only after those that build on it, which may be another row's.
            freed += sum(self._free_cache(record, keep=set()) for record in chosen.values())
            for name, record in chosen.items():
                if not record.cache:
                    del notes[name]
        return Cleaned(removed, freed, trim(is_in_use, 0) if rows is None else release(chosen))

    def remove_names(self, names: Iterable[str]) -> int:
        return images.remove_names(self.engine, names)

    def _free_cache(self, record: CacheRecord, keep: set[str]) -> int:
        doomed = [cache_id for cache_id, description in record.cache.items() if not keep & set(description.split())]
        if not doomed:  # an empty filter would match every entry
            return 0
        buildx.bootstrap_builder(self.engine, record.builder)
        buildx.prune_cache(self.engine, record.builder, doomed)
        left = buildx.list_cache(self.engine, record.builder)
        record.cache = {cache_id: description for cache_id, description in record.cache.items() if cache_id in left}
        return sum(cache_id not in left for cache_id in doomed)

    @contextmanager
    def _editing_record(self, spec: BuildSpec) -> Iterator[CacheRecord]:
        row = spec.row
        with editing_notes(self._path) as notes:
            yield notes.setdefault(local_name(spec), CacheRecord(row=row.id, root=str(row.root), builder=row.builder))


def _words(step: str) -> list[str]:
    """A step's name in the log and its cache entry's description, in one form."""
    text = re.sub(r"^(\[[^\]]*\] |mount / from exec (/bin/sh -c )?|RUN )|--(mount|network)=\S+", "", step)
    return re.findall(r"\w+", text)
