"""The digits, and the example that ships them."""

import ast
import gzip
import re
import struct
from collections import Counter

import pytest
import yaml

from torchkiln.files import shipped
from torchkiln.matrix import load

TRAIN = shipped("train")
EXAMPLE = TRAIN.parent / "examples" / "mnist"


def digits(part):
    pixels = gzip.decompress((TRAIN / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((TRAIN / f"{part}-labels-idx1-ubyte.gz").read_bytes())[8:]
    assert struct.unpack_from(">4I", pixels) == (0x803, len(labels), 28, 28)
    return dict(zip((pixels[start : start + 784] for start in range(16, len(pixels), 784)), labels, strict=True))


def test_the_digits_are_balanced_and_none_is_both_trained_on_and_tested():
    training, test = digits("train"), digits("t10k")
    assert Counter(training.values()) == dict.fromkeys(range(10), 400)
    assert Counter(test.values()) == dict.fromkeys(range(10), 100)
    assert not training.keys() & test.keys()


def test_the_script_and_its_digits_fit_in_a_configmap():
    assert sum(path.stat().st_size for path in [TRAIN / "mnist.py", *TRAIN.glob("*.gz")]) < 1024 * 1024


def test_the_manual_has_every_flag():
    script = ast.parse((TRAIN / "mnist.py").read_text(), feature_version=(3, 7))
    calls = [node for node in ast.walk(script) if isinstance(node, ast.Call) and ast.unparse(node.func) == "add"]
    documented = re.findall(r"^\| `(--[\w-]+)", (TRAIN.parent / "docs" / "mnist.md").read_text(), re.MULTILINE)
    assert sorted(documented) == sorted(call.args[0].value for call in calls)


@pytest.mark.parametrize("manifest", ["pytorchjob.yaml", "trainjob.yaml"])
def test_the_examples_manifests_run_the_image_that_it_publishes(manifest, monkeypatch):
    monkeypatch.setenv("TORCHKILN_REPOSITORY", "ghcr.io/acme/mnist")
    [row] = load(EXAMPLE / "versions.toml")
    assert row.dockerfile.on_torchkiln
    text = yaml.safe_dump(yaml.safe_load((EXAMPLE / manifest).read_text()))
    assert set(re.findall(r"image: (\S+)", text)) == set(row.tags)
