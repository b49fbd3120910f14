"""The labels that torchkiln gives an image, and what they later tell of it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone

from pydantic import AwareDatetime, BaseModel, ValidationError

from torchkiln.building.choices import choices_of
from torchkiln.building.context_labels import changed_paths, context_labels
from torchkiln.building.source.trust import is_pull_request
from torchkiln.building.spec import TEMPLATE, BuildSpec, with_whole_context
from torchkiln.git import revision, source_url

RECIPE = "io.torchkiln.recipe"
INPUTS = "io.torchkiln.inputs"
WHEELS = "io.torchkiln.wheels"
STAND_IN = "io.torchkiln.stand-in"
OCI = "org.opencontainers.image."


class Inputs(BaseModel):
    """Says what an image was built from, and when."""

    built: AwareDatetime
    parts: dict[str, str]
    bases: dict[str, str]
    choices: str = ""  # see choices.py; an image of an earlier release has none
    whole_context: str = ""  # its hash, if a base's ONBUILD steps have read more of it than the recipe holds
    local_bases: list[str] = []  # those that no registry gave, whose ids differ from engine to engine
    pull_request: bool = False  # it may hold wheels that a pull request's run compiled


@dataclass(frozen=True)
class Staleness:
    reason: str
    expired: bool = False


def labels_for(spec: BuildSpec, bases: Mapping[str, str], local_bases: Sequence[str] = ()) -> dict[str, str]:
    row = spec.row
    now = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
    parts = {name: digest[:12] for name, digest in spec.parts.items()}
    inputs: dict[str, object] = {"built": now, "parts": parts, "bases": dict(bases), "choices": choices_of(spec)}
    if spec.context and spec.context.digest != spec.parts["context"]:
        inputs["whole_context"] = spec.context.digest
    if local_bases:
        inputs["local_bases"] = list(local_bases)
    if spec.wheels and is_pull_request():
        inputs["pull_request"] = True
    oci = {"created": now, "revision": revision(row.root), "source": source_url(row.root)}
    if row.base:
        oci |= {"base.name": row.base, "base.digest": bases[row.base]}
    if row.has_lock:
        description = f"PyTorch {row.torch} for {row.target.description}, with Python {row.python} ({row.flavor})"
        oci |= {"title": "PyTorch", "version": str(row.torch), "description": description}
    return {
        RECIPE: spec.recipe,
        INPUTS: json.dumps(inputs),
        **({WHEELS: ",".join(wheel.key for wheel in spec.wheels)} if spec.wheels else {}),
        **(context_labels(spec.context.digests) if spec.context else {}),
        # A label of the user's own Dockerfile wins.
        **{OCI + key: value for key, value in oci.items() if value and OCI + key not in spec.dockerfile},
        **row.labels,
    }


def inputs_of(labels: Mapping[str, str]) -> Inputs | None:
    """Return None for an image that torchkiln did not build."""
    try:
        return Inputs.model_validate_json(labels.get(INPUTS, ""))
    except ValidationError:
        return None


def hold_key(labels: Mapping[str, str]) -> str:
    """Return the hash under which a rollback of this image is stored."""
    inputs = inputs_of(labels)
    return (inputs.choices if inputs else "") or labels.get(RECIPE, "")


def built_at(labels: Mapping[str, str]) -> datetime:
    """Of an image that `staleness` has accepted."""
    return Inputs.model_validate_json(labels[INPUTS]).built


def same_inputs(one: Mapping[str, str], other: Mapping[str, str]) -> bool:
    """Whether two images differ only in when they were built."""
    first, second = inputs_of(one), inputs_of(other)
    if first is None or second is None:
        return False
    ignored = {"built", "local_bases", "choices"}
    return first.model_dump(exclude=ignored) == second.model_dump(exclude=ignored)


def same_recipe(one: Mapping[str, str], other: Mapping[str, str]) -> bool:
    return RECIPE in one and INPUTS in other and one[RECIPE] == other.get(RECIPE)


def why_outdated(older: Mapping[str, str], newer: Mapping[str, str], max_age: int | None) -> str:
    """Why one image was due for a rebuild by the time that the other was built. Empty if it was not."""
    old, new = (Inputs.model_validate_json(labels[INPUTS]) for labels in (older, newer))
    if old.built >= new.built:
        return ""
    for name in old.bases.keys() - {*old.local_bases, *new.local_bases}:
        if new.bases.get(name, old.bases[name]) != old.bases[name]:
            return f"{name} has a new digest"
    return f"max_age is {max_age}" if is_too_old(older, max_age, new.built) else ""


def is_too_old(labels: Mapping[str, str], max_age: int | None, at: datetime) -> bool:
    """To share an index. It gets at least a day, or with max_age = 0 no two images would ever go together."""
    return max_age is not None and at - built_at(labels) >= timedelta(days=max(max_age, 1))


def staleness(labels: Mapping[str, str], spec: BuildSpec, bases: Mapping[str, str] | None) -> Staleness | None:
    """Why an image is not up to date. Without `bases`, for a run that may not build, only the recipe counts."""
    inputs = inputs_of(labels)
    if inputs is None:
        return Staleness("the image was not built by torchkiln")
    age = datetime.now(timezone.utc) - inputs.built
    changed = [name for name, digest in spec.parts.items() if inputs.parts.get(name) != digest[:12]]
    context = with_whole_context(spec).context if inputs.whole_context else spec.context
    if context and inputs.whole_context not in ("", context.digest) and "context" not in changed:
        changed.append("context")
    moved = [name for name, digest in (bases or {}).items() if inputs.bases.get(name) != digest]
    max_age = spec.row.max_age
    expired = bases is not None and max_age is not None and age >= timedelta(days=max_age)
    if labels.get(RECIPE) != spec.recipe or changed:
        if TEMPLATE in changed:
            return Staleness("torchkiln's own build steps have changed since it was built", expired)
        reason = _what_changed(changed or ["recipe"])
        if "context" in changed and context and (paths := changed_paths(labels, context.digests)):
            reason += f" ({paths})"
        return Staleness(reason, expired)
    if inputs.pull_request and not is_pull_request():
        return Staleness("a pull request's run built the image", expired)
    if moved:
        return Staleness(f"the base {moved[0]} has a new digest", expired)
    if expired:
        return Staleness(f"the image is {age.days} days old, and max_age is {max_age}", expired)
    return None


def why_built(before: Mapping[str, str] | None, labels: Mapping[str, str]) -> str:
    """Say why another run, such as `stage`, built an image. `before` are the labels of the image that it replaces."""
    if before is None:
        return "there is no image yet"
    old, new = inputs_of(before), inputs_of(labels)
    if not old or not new:
        return "the image before it was not built by torchkiln"
    changed = [name for name in new.parts | old.parts if old.parts.get(name) != new.parts.get(name)]
    if TEMPLATE in changed:
        return "torchkiln's own build steps changed"
    if changed:
        return _what_changed(changed)
    if moved := [name for name, digest in new.bases.items() if old.bases.get(name) != digest]:
        return f"the base {moved[0]} has a new digest"
    return "the same recipe was built again, for max_age or --force"


def _what_changed(parts: Sequence[str]) -> str:
    return f"the {' and the '.join(parts)} changed"
