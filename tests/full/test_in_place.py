"""The zipapp in each broken image, and scripts/gpu-trial as far as it goes without a GPU."""

import shutil

import pytest
from faults import BROKEN, built_target

from support.gate_doubles import derived
from support.in_place import BARE, ZIPAPP, carried_folder, run_in
from support.nvcc import CUDA, nvcc_base
from support.sandbox import ROOT

# The first ends Python before the zipapp starts. The second's faults come from an entrypoint, which is not run here.
TARGETS = [target for target in BROKEN if target not in ("start-up-exits", "entrypoint-in-the-way")]


@pytest.fixture(scope="module")
def carried():
    with carried_folder() as folder:
        yield folder


@pytest.mark.parametrize("target", TARGETS)
def test_it_finds_what_the_images_inspection_finds(engine, torch_image, carried, target):
    with built_target(engine, torch_image, target) as image:
        found = run_in(image, carried, ZIPAPP, "--json", "--cuda=11.7", "--torch=2.0.0", options=BARE[1:]).json
    judged = {name: level for name, level in BROKEN[target].items() if name not in found["not_judged"]}
    assert {each["check"]: each["level"] for each in found["findings"]} == judged


def test_gpu_trial_makes_the_faults_that_need_no_card(engine, torch_image, carried):
    shutil.copy(ROOT / "scripts/gpu-trial", carried)
    trial = ("/carried/gpu-trial", f"--bundle={ZIPAPP}")
    base = nvcc_base(engine, "gate-test:nvcc", math_headers=False)
    with derived(engine, torch_image, f"COPY --from={base} /usr/local/cuda-{CUDA} /usr/local/cuda") as image:
        assert "no NVIDIA card" in run_in(image.reference, carried, *trial, options=()).expect(3).err
        ran = run_in(image.reference, carried, *trial, "--allow-cpu", options=()).expect(1)  # torch is for CUDA 11.7
    engine.client.images.remove(base)
    print(ran.out)
    rows = [[cell.strip() for cell in line.split("|")] for line in ran.out.splitlines()[4:]]
    assert rows[0][1] == "None"
    assert {row[1]: row[3] for row in rows} == {
        "None": "0",
        "None, with a CUDA extension": "1",
        "Hidden devices": "",
        "A stub driver": "1",
        "A kernel for another GPU": "1",
        "A full card": "",
    }
    assert "nvcc is from CUDA 12.4" in " ".join(ran.err.split())
