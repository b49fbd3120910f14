import json

import pytest

from torchkiln.gate.host_faults import Evidence, SeenCard
from torchkiln.gate.launcher import read_report
from torchkiln.gate.trials import Trial

CARD = {"name": "A100", "capability": [8, 0]}


def read(kind, value):
    return read_report(kind, f"noise\nMARK {json.dumps(value)}\n", "MARK")


def test_lists_become_tuples_and_tables_dataclasses():
    assert read(Evidence, {"cards": [CARD], "driver": None}) == Evidence(cards=(SeenCard("A100", (8, 0)),))


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Evidence, []),
        (Evidence, None),
        (Evidence, {"unknown": 1}),
        (Evidence, {"lacks_link": 1}),
        (Evidence, {"compat_error": True}),
        (Evidence, {"device_files": "/dev/nvidia0"}),
        (Evidence, {"cards": [{**CARD, "capability": [8]}]}),
        (Evidence, {"cards": [{"name": "A100"}]}),
        (Trial, {"name": "a", "result": "fine"}),
    ],
)
def test_what_does_not_fit_is_no_report(kind, value):
    assert read(kind, value) is None


@pytest.mark.parametrize("line", ["", "MARK {", "MARK " + "[" * 100_000], ids=["none", "cut", "deep"])
def test_what_is_not_json_is_no_report(line):
    assert read_report(Evidence, line, "MARK") is None
