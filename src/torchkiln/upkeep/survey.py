"""Reads the registries for `gc`: every manifest that a tag leads to, and what of that is garbage."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from pydantic import AwareDatetime, TypeAdapter, ValidationError

from torchkiln.building.bases import base_names
from torchkiln.building.labels import WHEELS, inputs_of
from torchkiln.oci.answers import config_in
from torchkiln.oci.references import split_image
from torchkiln.oci.registry import Repository
from torchkiln.records.catalog import Catalog, parallel_map
from torchkiln.records.kinds import HISTORY, short
from torchkiln.records.migration import old_tags
from torchkiln.records.store import Records
from torchkiln.row import Row
from torchkiln.upkeep.garbage import Needs, Stored, garbage
from torchkiln.upkeep.history import Histories, present_spec
from torchkiln.upkeep.retention import Policy, Retention, retention_for


@dataclass(frozen=True)
class Survey:
    groups: Sequence[Records]
    repositories: Mapping[str, Repository]  # by name, with those for staging
    stored: Sequence[Stored]
    needs: Needs
    garbage: Sequence[Stored]  # in the order of deletion
    retention: Retention
    tags_of_rows: Mapping[str, Sequence[str]]  # by id, the names of each cleaned row's tags
    unread: Sequence[str]  # each `repository:tag` of history that gave no entry
    old_tags: Mapping[Repository, Sequence[str]]  # in each published repository, those that now belong in `records`


def take_survey(histories: Histories, policy: Policy) -> Survey:
    catalog, services = histories.catalog, histories.services
    specs = list(filter(None, map(present_spec, histories.rows)))
    retention = retention_for(histories, policy, specs)
    rows = histories.rows if policy.former_rows else policy.rows
    groups = list(dict.fromkeys(map(services.records, rows)))
    lasting = list(dict.fromkeys(source for records in groups for source in records.sources))
    staging = list(dict.fromkeys(services.repository(row.staging) for row in rows if row.staging))
    unread = [f"{source.name}:{tag}" for source in lasting for tag in catalog.unread(source)]

    pins = _pins(histories.rows)
    pinned = {where: set(catalog.digests(where, pins).values()) for where in (*lasting, *staging)}
    stored = [each for where, digests in pinned.items() for each in _manifests(where, catalog, digests)]
    repositories = {where.name: where for where in pinned}
    has_wheels = any(each.kind == "wheel" for each in stored)
    stored = parallel_map(lambda each: _with_config(repositories[each.repository], each, has_wheels), stored)
    entries = sorted(retention.cleaned, key=lambda entry: entry.at)
    needs = Needs(
        kept=retention.kept,
        owned=retention.owners,
        recorded={HISTORY.tag(entry.key): entry.digest for entry in entries},
        recipes={short(spec.recipe) for spec in specs},
        wheels={wheel.key for spec in specs for wheel in spec.wheels},
        current=retention.current,
        staging={repository.name for repository in staging},
        recent=policy.recent,
        takes_unowned=not (policy.is_partial or unread),
        pinned=set().union(*pinned.values()),
        last_published={short(entry.digest): entry.at for entry in entries},
    )
    doomed = _with_untagged_copies(garbage(stored, needs), groups)
    without_records = {name for row in histories.rows if not row.records for name in row.repositories}
    movable = {
        published: _movable_tags(records, published, stored, doomed, needs, retention)
        for records in groups
        for published in records.published
        if published.name not in without_records
    }
    tags_of_rows = {row.id: row.tag_names for row in policy.rows}
    return Survey(groups, repositories, stored, needs, doomed, retention, tags_of_rows, unread, movable)


def _pins(rows: Sequence[Row]) -> set[str]:
    """Return the digests, and the tags of torchkiln's own, by which the rows name an image to build on."""
    names = {name for row in rows for name in (*base_names(row), row.toolkit) if name}
    pins = {digest or tag for _, tag, digest in map(split_image, names)}
    return {pin for pin in pins if re.fullmatch(r"sha256:[0-9a-f]{64}|torchkiln-[\w.-]+", pin)}


def _manifests(repository: Repository, catalog: Catalog, pinned: Iterable[str]) -> list[Stored]:
    """Return those that are under tags or pinned, and all that they lead to."""
    tags: dict[str, list[str]] = {digest: [] for digest in pinned}
    for tag, digest in catalog.digests(repository, sorted(catalog.tags(repository))).items():
        tags.setdefault(digest, []).append(tag)
    found: dict[str, Stored] = {}
    waiting = [Stored(repository.name, digest, tuple(names)) for digest, names in tags.items()]
    while waiting:
        batch = list(filter(None, parallel_map(lambda each: _with_manifest(repository, each), waiting)))
        found |= {each.digest: each for each in batch}
        children = {digest for each in batch for digest in each.children} - found.keys()
        waiting = [Stored(repository.name, digest) for digest in children]
    return list(found.values())


def _with_manifest(repository: Repository, stored: Stored) -> Stored | None:
    """Read the manifest if it may be an image or an index. Return None for a child that its index has lost."""
    if stored.kind not in ("image", "staged", "foreign", "wheel", "referrers"):
        return stored
    manifest = repository.manifest(stored.digest) if stored.tags else repository.find_manifest(stored.digest)
    if manifest is None:
        return None
    # Not by the rules of an index: what another tool wrote keeps its images even if it breaks them.
    named = () if manifest.blobs else re.findall("sha256:[0-9a-f]{64}", manifest.body.decode(errors="replace"))
    blobs = {blob["digest"]: blob["size"] for blob in manifest.blobs}
    return replace(stored, children=tuple(named), config=manifest.config_digest, blobs=blobs)


def _with_config(repository: Repository, stored: Stored, for_wheels: bool) -> Stored:
    if not stored.config or not (for_wheels or stored.kind in ("image", "staged")):
        return stored
    config = config_in(repository.config_blob(repository.manifest(stored.digest)))
    labels = (config.get("config") or {}).get("Labels") or {}
    inputs = inputs_of(labels)
    built = inputs.built if inputs else None
    if stored.kind == "wheel":
        with suppress(ValidationError):
            built = TypeAdapter(AwareDatetime).validate_python(config.get("created"))
    return replace(stored, built=built, wheels=tuple(labels.get(WHEELS, "").split(",")))


def _with_untagged_copies(doomed: Sequence[Stored], groups: Sequence[Records]) -> list[Stored]:
    """Put before each record its untagged copies in the published repositories, which only the record leads to."""
    served: dict[str, set[Repository]] = {}
    for records in groups:
        for published, home in records.home_of.items():
            served.setdefault(home.name, set()).update({published} - {home})
    listed = {(each.repository, each.digest) for each in doomed}
    result = []
    for each in doomed:
        has_copies = each.kind in ("index", "image", "sbom", "signature")
        for published in sorted(served.get(each.repository, ()) if has_copies else (), key=lambda where: where.name):
            if (published.name, each.digest) not in listed and published.digest_of_tag(each.digest):
                result.append(replace(each, repository=published.name, tags=(), copy_of=each))
        result.append(each)
    return result


def _movable_tags(
    records: Records,
    published: Repository,
    stored: Sequence[Stored],
    doomed: Collection[Stored],
    needs: Needs,
    retention: Retention,
) -> list[str]:
    """Return the old tags that can go. Another project or branch may have no `records`, and still need its own."""
    here = [each for each in stored if each.repository == published.name]
    deleted = {tag for each in doomed if each.repository == published.name for tag in each.tags}
    of_pinned = {tag for each in here if each.digest in needs.pinned for tag in each.tags}
    tags = [tag for tag in old_tags(records, published) if tag not in deleted | of_pinned]
    keys = {entry.key for entry in records.catalog.entries(published)}
    theirs = [entry for entry in retention.of_others if entry.key in keys]
    if not theirs and needs.takes_unowned:
        return tags

    digests = retention.owners.keys() - {digest for entry in theirs for digest in (entry.digest, entry.tagged_digest)}
    images = [each for each in here if each.digest in digests]
    subjects = {short(digest) for each in images for digest in (each.digest, each.config or "")}
    ours = {tag for each in images for tag in each.tags}
    ours |= {tag.tag for each in here for tag in each.record_tags if tag.subject in subjects}
    entries = needs.recorded.keys() - {HISTORY.tag(entry.key) for entry in theirs}
    return [tag for tag in tags if tag in ours or tag.lower() in entries]
