"""What a row needs, from what exists: as a table."""

import json
from datetime import datetime, timezone

import pytest

from torchkiln.building.labels import Staleness
from torchkiln.oci.manifest import OCI_MANIFEST, Manifest, digest_of
from torchkiln.oci.model import Image
from torchkiln.pipeline.decide import Held, Observation, cpu_tested_image, decide
from torchkiln.pipeline.inventory import Candidate, Inventory
from torchkiln.pipeline.results import Options
from torchkiln.records.holds import Hold
from torchkiln.records.receipts import Pass, Receipt

GATE = "this gate"
NOW = datetime(2026, 1, 1, tzinfo=timezone.utc)
STALE = Staleness("its base has moved")


def image(name, *, pushed=True, failed=False, **passed):
    passes = (Pass(**{"gate": GATE, "at": NOW, "device": "a device", **passed}),) if passed else ()
    receipt = Receipt(passes=passes, failed_at=NOW if failed else None)
    if not pushed:
        return Candidate(None, None, name, receipt)
    body = json.dumps({"config": {"digest": digest_of(name.encode()), "size": 1}, "layers": []}).encode()
    return Candidate(None, Image(None, Manifest(body, OCI_MANIFEST)), None, receipt)


OLD = image("old", on_gpu=True)
ON_GPU = image("gpu", on_gpu=True)
ON_CPU = image("cpu", on_gpu=False)
CPU_ROW = image("cpu row", on_gpu=False, needs_gpu=False)
OTHER_GATE = image("other", on_gpu=True, gate="another gate")
UNTESTED = image("untested")
FAILED = image("failed", failed=True)
LOCAL = image("local", pushed=False, on_gpu=True)

BEHIND = "a tested image is not under every tag"


def inventory(tags, current, **rest):
    return Inventory(dict(zip(("one", "two"), tags, strict=False)), current, **{"stale": STALE, **rest})


@pytest.mark.parametrize(
    ("tags", "current", "options", "cpu_suffices", "action", "reason", "chosen"),
    [
        ([None], [], {}, False, "build", STALE.reason, None),
        ([OLD], [], {}, False, "build", STALE.reason, None),
        ([ON_GPU], [ON_GPU], {"force": True}, False, "build", "--force was given", None),
        ([ON_GPU, ON_GPU], [ON_GPU], {}, False, "nothing", "up to date", ON_GPU),
        ([ON_GPU, None], [ON_GPU], {}, False, "retag", BEHIND, ON_GPU),
        ([ON_GPU, OLD], [ON_GPU], {}, False, "retag", BEHIND, ON_GPU),
        ([None], [LOCAL], {}, False, "retag", BEHIND, LOCAL),
        ([], [LOCAL], {"goal": "test"}, False, "nothing", "up to date", LOCAL),
        ([None], [UNTESTED], {}, True, "retest", "it has not passed the gate yet", UNTESTED),
        ([FAILED], [FAILED], {}, True, "retest", "it failed its last gate", FAILED),
        ([OTHER_GATE], [OTHER_GATE], {}, True, "retest", "the gate or the row's claims changed", OTHER_GATE),
        ([ON_CPU], [ON_CPU], {}, False, "retest", "it has trained only on a CPU", ON_CPU),
        ([ON_CPU], [ON_CPU], {}, True, "nothing", "up to date", ON_CPU),
        ([CPU_ROW], [CPU_ROW], {}, False, "nothing", "up to date", CPU_ROW),
        ([ON_CPU], [ON_CPU, ON_GPU], {}, True, "retag", BEHIND, ON_GPU),
        ([UNTESTED], [UNTESTED, ON_CPU], {}, True, "retag", BEHIND, ON_CPU),
        ([UNTESTED], [UNTESTED, ON_CPU], {}, False, "retest", "it has not passed the gate yet", UNTESTED),
        ([], [LOCAL], {"goal": "stage"}, True, "retest", "it is not staged yet", LOCAL),
        ([], [LOCAL, UNTESTED], {"goal": "stage"}, True, "nothing", "up to date", UNTESTED),
        ([], [], {"goal": "stage"}, True, "build", STALE.reason, None),
    ],
)
def test_the_first_step(tags, current, options, cpu_suffices, action, reason, chosen):
    plan = decide(Observation(inventory(tags, current), GATE), Options(**options), cpu_suffices=cpu_suffices)
    assert (plan.action, plan.reason) == (action, reason)
    assert plan.image is chosen
    if options.get("goal") != "stage":
        assert bool(plan.passed) == (action in ("nothing", "retag"))


def test_a_registry_that_was_never_started_holds_no_tag():
    assert (
        decide(Observation(inventory([], [LOCAL], has_registry=False), GATE), Options(), cpu_suffices=False).action
        == "retag"
    )


@pytest.mark.parametrize("force", [False, True])
def test_an_expired_image_is_built_without_the_cache(force):
    found = inventory([OLD], [], stale=Staleness("it is too old", expired=True))
    assert decide(Observation(found, GATE), Options(force=force), cpu_suffices=False).expired


@pytest.mark.parametrize(
    ("second", "current", "action", "tags", "kept"),
    [
        (None, [ON_GPU], "retag", ("one", "two"), ()),
        (OLD, [ON_GPU], "nothing", ("one",), ("two",)),
        (ON_GPU, [ON_GPU], "nothing", ("one",), ()),
        (ON_GPU, [], "build", ("one",), ("two",)),
    ],
)
def test_a_fixed_tag_is_made_but_never_moved(second, current, action, tags, kept):
    plan = decide(
        Observation(inventory([ON_GPU, second], current), GATE, fixed_tags=["two"]), Options(), cpu_suffices=False
    )
    assert (plan.action, plan.tags, plan.kept) == (action, tags, kept)


@pytest.mark.parametrize(
    ("current", "force", "asked_about"),
    [
        ([UNTESTED, ON_CPU], False, ON_CPU),
        ([ON_CPU], True, None),
        ([ON_CPU, ON_GPU], False, None),
        ([CPU_ROW], False, None),
        ([UNTESTED], False, None),
        ([], False, None),
    ],
)
def test_a_gpu_is_looked_for_only_where_it_bears_on_the_plan(current, force, asked_about):
    assert cpu_tested_image(Observation(inventory([], current), GATE), Options(force=force)) is asked_about


@pytest.mark.parametrize("options", [{}, {"force": True}, {"goal": "stage"}])
@pytest.mark.parametrize(("stays_on", "signs"), [(OLD, True), (UNTESTED, False), (ON_GPU, False), (None, False)])
def test_a_held_row_only_ever_gets_a_signature_on_a_good_image(options, stays_on, signs):
    hold = Hold(row="row", recipe="", at=NOW, withdrawn=(ON_GPU.digest,))
    unsigned = {each.digest for each in (OLD, UNTESTED, ON_GPU)}
    seen = Observation(inventory([stays_on], [ON_GPU]), GATE, Held(hold, stays_on, ()), unsigned=unsigned)
    plan = decide(seen, Options(**options), cpu_suffices=False)
    assert (plan.action, plan.hold, plan.signs) == ("nothing", hold, signs)


@pytest.mark.parametrize(
    ("tags", "current", "facts", "outdated"),
    [
        ([ON_GPU], [ON_GPU], {}, ""),
        ([None], [UNTESTED], {}, "an image awaits its gate"),
        ([OLD], [], {"stale": "the lock changed"}, "the lock changed"),
        ([OTHER_GATE], [OTHER_GATE], {}, "the gate or the row's claims changed"),
        ([ON_GPU, None], [ON_GPU], {}, "two does not hold it"),
        ([ON_GPU], [ON_GPU], {"unsigned": {ON_GPU.digest}}, "it is not signed yet"),
    ],
)
def test_why_the_published_image_is_outdated(tags, current, facts, outdated):
    seen = Observation(inventory(tags, current), GATE, **facts)
    assert decide(seen, Options(no_build=True), cpu_suffices=False).outdated == outdated
