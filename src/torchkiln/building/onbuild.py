"""A base image's ONBUILD steps can read the context too, and only a build's log tells of them."""

import re
from collections.abc import Sequence

from torchkiln.building.spec import BuildSpec
from torchkiln.dockerfile.context_paths import EVERYTHING, context_paths

_STEP = re.compile(r"\[(?P<stage>[^\]]*?) *(?P<number>\d+)/(?P<total>\d+)\] (?P<text>.*)")
_JSON_FORM = re.compile(r"(COPY|ADD) +(--\S+ +)*\[")  # the log drops its quotes, so its paths cannot be read back


class NeedsWholeContext(Exception):
    """A step has asked for files that the build was not given."""


def check_steps(spec: BuildSpec, log_steps: Sequence[str], *, failed: bool) -> None:
    if spec.context is None or EVERYTHING in spec.context.sources:
        return
    steps = [step for step in map(_STEP.fullmatch, log_steps) if step]
    suspects = _inherited(steps)
    if failed:  # a build that stops early does not show which of its steps are inherited
        suspects += [step for step in steps if not _JSON_FORM.match(step["text"])]
    for step in suspects:
        if set(context_paths(step["text"].removeprefix("ONBUILD "), {})) - set(spec.context.sources):
            raise NeedsWholeContext


def _inherited(steps: Sequence[re.Match[str]]) -> list[re.Match[str]]:
    """Newer builders mark them. Older ones number them after FROM, and leave them out of the stage's total."""
    surplus: dict[str, int] = {}
    for step in steps:
        surplus[step["stage"]] = max(surplus.get(step["stage"], 0), int(step["number"]) - int(step["total"]))
    return [
        step
        for step in steps
        if step["text"].startswith("ONBUILD ") or int(step["number"]) <= 1 + surplus[step["stage"]]
    ]
