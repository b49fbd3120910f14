"""Which of another platform's images may share an index with this one."""

import json
from dataclasses import replace
from datetime import datetime, timedelta, timezone

import pytest

from torchkiln.building.labels import INPUTS, Staleness
from torchkiln.oci.image import ImageConfig
from torchkiln.pipeline.inventory import Candidate, Inventory
from torchkiln.pipeline.siblings import Wanted, choose_sibling
from torchkiln.records.receipts import Pass, Receipt

START = datetime(2026, 1, 1, tzinfo=timezone.utc)


def image(day=0, base="old", gate="gate", on_gpu=True, has_news=False, is_local=False):
    inputs = {"built": (START + timedelta(days=day)).isoformat(), "parts": {}, "bases": {"python:3": base}}
    labels = {INPUTS: json.dumps(inputs | {"local_bases": ["python:3"] * is_local})}
    receipt = Receipt(passes=(Pass(gate=gate, at=START, on_gpu=on_gpu, device="card"),))
    return Candidate(ImageConfig("id", "linux/arm64", labels=labels), None, f"day {day}", receipt, has_news)


@pytest.mark.parametrize(
    ("own", "theirs", "settings", "chosen"),
    [
        (image(), [], {}, "no image of the recipe that this checkout gives it, recipe, has passed yet"),
        (image(), [image(1), image(2)], {}, "day 2"),
        (image(), [image(1), image(2, gate="other")], {}, "day 1"),
        (image(), [image(1, gate="other")], {}, "the gate or the row's claims changed"),
        (image(), [image(1, has_news=True)], {}, "its pass is not in every repository yet"),
        (image(), [image(1), image(2, on_gpu=False)], {}, "day 1"),
        (image(), [image(1, on_gpu=False)], {}, "day 1"),
        (image(), [image(1, on_gpu=False)], {"needs_complete_pass": True}, "it has trained only on a CPU"),
        (image(2, "new"), [image(1)], {}, "it is due to be rebuilt too, as python:3 has a new digest"),
        (image(1), [image(2, "new")], {}, "it has been rebuilt, as python:3 has a new digest, and this row has not"),
        (image(1), [image(0), image(2, "new")], {}, "day 0"),
        (image(2, "new", is_local=True), [image(1, is_local=True)], {}, "day 1"),
        (image(7), [image(0)], {"max_age": 7}, "it is due to be rebuilt too, as max_age is 7"),
        (image(7), [image(1)], {"max_age": 7}, "day 1"),
        (image(7), [image(1)], {"max_age": 7, "now": START + timedelta(8)}, "it is due to be rebuilt, as max_age is 7"),
        (image(7), [image(1)], {"max_age": 7, "now": START + timedelta(14)}, "day 1"),
        (image(0.5), [image(0)], {"max_age": 0}, "day 0"),
    ],
)
def test_choice(own, theirs, settings, chosen):
    wanted = replace(Wanted("recipe", "gate", max_age=None, needs_complete_pass=False, now=START), **settings)
    # No tag holds any of them, as where every tag names a date or a commit.
    found = choose_sibling(Inventory({}, theirs, Staleness("")), own, wanted)
    assert (found if isinstance(found, str) else found.local_id) == chosen
