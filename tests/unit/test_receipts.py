import io
import tarfile
from datetime import datetime, timedelta, timezone
from types import SimpleNamespace

import pytest

from torchkiln.errors import ConfigError
from torchkiln.files import state_dir
from torchkiln.gate.gate import Verdict
from torchkiln.gate.inspection import Contents
from torchkiln.gate.training import Training
from torchkiln.records.receipts import Receipt, fetch_receipt, local_receipt, merged, parse_receipt

FAILED = Verdict(False, Contents(), (), None, ())
ON_CPU, ON_GPU = (Verdict(True, Contents(), (), Training(gpu, "device", 0.97, 1), ()) for gpu in (False, True))


def after(*verdicts, receipt=None, gate="gate"):
    receipt = receipt or Receipt()
    for verdict in verdicts:
        receipt = receipt.after(verdict, gate, True)
    return receipt


def test_a_pass_on_a_gpu_replaces_one_on_a_cpu_and_not_the_other_way():
    for order in ((ON_CPU, ON_GPU), (ON_GPU, ON_CPU)):
        assert [entry.on_gpu for entry in after(*order).passes] == [True]


def test_a_failure_cancels_the_passes_of_every_gate_wherever_they_are_stored():
    stored = after(ON_GPU, receipt=after(ON_GPU, gate="other"))
    assert len(stored.passes) == 2
    assert merged([stored, after(FAILED, receipt=stored)]).passes == ()
    assert [entry.on_gpu for entry in merged([stored, after(FAILED, ON_CPU, receipt=stored)]).passes] == [False]


def test_a_clock_that_is_ahead_elsewhere_changes_nothing():
    ahead = datetime.now(timezone.utc) + timedelta(days=9)
    passed = after(ON_GPU, receipt=Receipt(failed_at=ahead))
    assert passed.best("gate")
    assert after(FAILED, receipt=passed).passes == ()


@pytest.mark.parametrize("document", [None, [], {"image": "other"}, {"image": "this", "passes": [{"gate": "x"}]}])
def test_a_damaged_or_misplaced_receipt_counts_for_nothing(document):
    assert parse_receipt(document, "this") is None


def test_a_newer_format_is_never_taken_for_damage_and_overwritten():
    with pytest.raises(ConfigError, match="newer torchkiln"):
        parse_receipt({"format": 2, "image": "this"}, "this")


class Holding:
    """A repository whose receipt has this layer."""

    def __init__(self, layer):
        self.digest_of_tag = {"torchkiln-receipt-1": "sha256:2"}.get
        self.manifest = lambda digest: SimpleNamespace(blobs=[{}, {"digest": ""}], size=len(layer))
        self.blob = lambda digest: layer


def layer_of(text):
    data, member = io.BytesIO(), tarfile.TarInfo("receipt.json")
    member.size = len(text)
    with tarfile.open(fileobj=data, mode="w:gz") as archive:
        archive.addfile(member, io.BytesIO(text.encode()))
    return data.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        '{"image": "sha256:1", "failed_at": "9999-12-31T23:59:59.999999Z"}',
        '{"image": "sha256:1", "failed_at": "0001-01-01T00:00:00+23:00"}',
        '{"image": "sha256:1", "passes": [{"gate": "a", "at": "9999-01-01T00:00:00Z", "on_gpu": true, "device": ""}]}',
        "[" * 100_000,
        '{"image": "sha256:1"}' + " " * 11_000_000,
    ],
    ids=["late", "early", "late pass", "nested", "huge"],
)
def test_a_receipt_that_no_gate_can_have_written_is_damaged(text):
    assert fetch_receipt(Holding(layer_of('{"image": "sha256:1"}')), "sha256:1") == Receipt(image="sha256:1")
    assert fetch_receipt(Holding(layer_of(text)), "sha256:1") is None
    if len(text) < 1_000_000:
        (state_dir("receipts") / "1.json").write_text(text)
        assert local_receipt("sha256:1") == Receipt()
