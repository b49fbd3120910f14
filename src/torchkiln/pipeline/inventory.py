"""What exists already for a row: under its tags, under its working tag, and on the engine."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

from torchkiln.building.command import local_name
from torchkiln.building.labels import Staleness, built_at, same_inputs, staleness
from torchkiln.building.spec import BuildSpec
from torchkiln.building.store import Store
from torchkiln.oci.image import ImageConfig
from torchkiln.oci.manifest import Manifest
from torchkiln.oci.pulling import Remote, platform_image, remote_of
from torchkiln.oci.registry import Repository
from torchkiln.progress import Progress
from torchkiln.records.kinds import WORKING, short
from torchkiln.records.receipts import Receipt, fetch_receipt, local_receipt, merged
from torchkiln.records.store import Records


@dataclass(frozen=True)
class Image:
    """One image, which is in a registry, on the engine, or both."""

    config: ImageConfig = field(repr=False)
    remote: Remote | None = None
    local_id: str | None = None
    receipt: Receipt = field(default_factory=Receipt)
    receipt_needs_upload: bool = False  # some repository's receipt lacks part of this one

    @property
    def digest(self) -> str | None:
        return self.remote.manifest.digest if self.remote else None

    @property
    def ids(self) -> list[str]:
        return self.remote.manifest.image_ids if self.remote else [str(self.local_id)]


@dataclass(frozen=True)
class Inventory:
    tags: Mapping[str, Image | None]  # what each of the row's tags holds for its platform
    current: Sequence[Image]  # those that are up to date, the best first
    stale: Staleness  # why to build, if there is none
    has_registry: bool = True  # not where the embedded one was never started
    for_other_platforms: Collection[str] = ()  # tags that hold more or fewer than the row's and its siblings'
    indexes: Mapping[str, str] = field(default_factory=dict)  # by the digest of each index under a tag, the row's image

    def indexes_of(self, digest: str) -> list[str]:
        return [index for index, own in self.indexes.items() if own == digest]

    def without(self, tags: Collection[str]) -> "Inventory":
        """Leaves out those of these tags that exist, so that they stay where they are."""
        existing = {tag for tag in tags if self.tags.get(tag) or tag in self.for_other_platforms}
        return replace(self, tags={tag: held for tag, held in self.tags.items() if tag not in existing})

    def behind(self, image: Image) -> list[str]:
        """The tags that do not hold this image, or hold it beside the wrong platforms."""
        holding = {tag for tag, held in self.tags.items() if held and held.ids == image.ids}
        return [tag for tag in self.tags if tag not in holding or tag in self.for_other_platforms]


def is_same_build(image: Image, repository: Repository, digest: str) -> bool:
    """Whether the image of that digest was built from the same recipe, on the same bases."""
    return same_inputs(image.config.labels, remote_of(repository, repository.manifest(digest)).config.labels)


def image_in_registry(remote: Remote, records: Records, store: Store | None, progress: Progress) -> Image:
    manifest = remote.manifest
    # Receipts in staging do not count: more people may write there.
    stored = {source: _receipt_in(source, manifest, progress) for source in records.sources}
    receipts = [merged(stored[source] for source in records.sources_of(each)) for each in records.published]
    receipt = merged([*receipts, *map(local_receipt, manifest.image_ids)])
    local_id = next(filter(None, map(store.find_id, manifest.image_ids)), None) if store else None
    return Image(remote.config, remote, local_id, receipt, any(each.passes != receipt.passes for each in receipts))


def take_inventory(
    spec: BuildSpec,
    bases: Mapping[str, str] | None,
    records: Records,
    staging: Repository | None,
    store: Store | None,
    progress: Progress,
) -> Inventory:
    """Find the row's images. Without `bases`, one is up to date by its recipe alone, and only the newest counts."""
    images: dict[str, Image] = {}

    def look(remote: Remote) -> Image:
        if remote.manifest.digest not in images:
            images[remote.manifest.digest] = image_in_registry(remote, records, store, progress)
        return images[remote.manifest.digest]

    row = spec.row
    indexed = {row.platform, *(sibling.platform for sibling in row.siblings)} if row.siblings else set()
    tags, for_other_platforms, indexes = {}, set(), {}
    for where, name in product(records.published, row.tag_names):
        tag, held = f"{where.name}:{name}", where.tagged(name)
        own = platform_image(where, held, row.platform) if held else None
        tags[tag] = look(own) if own else None
        if held and (own is None or held.platforms.keys() != indexed):
            for_other_platforms.add(tag)
        elif held and own and row.siblings:
            indexes[held.digest] = own.manifest.digest
    for where in filter(None, [staging, *records.sources]):
        for manifest in reversed(WORKING.read(where, short(spec.recipe))):
            if manifest.digest not in images:
                look(remote_of(where, manifest))
    if store:
        for config in filter(None, map(store.find_config, [local_name(spec), *store.earlier(spec)])):
            image_id = config.reference
            if not any(image_id in image.ids for image in images.values()):
                images[image_id] = Image(config, None, image_id, local_receipt(image_id))

    judged = [(image, staleness(image.config.labels, spec, bases)) for image in images.values()]
    current = [image for image, stale in judged if stale is None]
    if bases is None and current:
        current = [max(current, key=lambda image: built_at(image.config.labels))]
    current.sort(key=lambda image: bool(image.receipt.failed_at and not image.receipt.passes))
    why_stale = next((stale for _, stale in judged if stale), Staleness("there is no image yet"))
    return Inventory(tags, current, why_stale, bool(records.published), for_other_platforms, indexes)


def _receipt_in(repository: Repository, manifest: Manifest, progress: Progress) -> Receipt:
    receipt = fetch_receipt(repository, manifest.config_digest) if manifest.config_digest else Receipt()
    if receipt is None:
        progress.warn(f"The receipt of {repository.name}@{manifest.digest} is damaged, so it counts for nothing.")
    return receipt or Receipt()
