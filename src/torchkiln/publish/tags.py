"""The one way in which a published tag moves."""

from collections.abc import Callable, Sequence

from torchkiln.progress import Step
from torchkiln.publish.receipts import Receipt, store_receipt
from torchkiln.publish.registry import Manifest, Repository


def move_tags(
    manifest: Manifest,
    source: Repository,
    receipt: Receipt,
    repositories: Sequence[Repository],
    names: Sequence[str],
    step: Step,
    moved: Callable[[str, str | None], None],
) -> None:
    """Blobs and receipts go everywhere first. Then each tag moves in one request, and `moved` hears what it was."""
    for repository in repositories:
        done = 0
        for size in repository.copy_blobs(source, manifest) if repository is not source else ():
            done += size
            step.advance(done, manifest.size)
        store_receipt(repository, str(manifest.config_digest), receipt)
    for repository in repositories:
        for name in names:
            old = repository.tagged(name)
            if old is None or old.digest != manifest.digest:
                repository.put_manifest(name, manifest)
                moved(f"{repository.name}:{name}", old.digest if old else None)
