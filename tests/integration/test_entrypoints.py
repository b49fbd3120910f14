"""Entrypoints that cannot start, and healthy ones that fail on the gate's arguments, on the real runtime."""

import json

import pytest

from support.gate_doubles import derived
from torchkiln.gate import entrypoint
from torchkiln.gate.launcher import Launcher
from torchkiln.runners.docker.runner import DockerRunner

SCRIPTS = {
    "good": '#!/bin/sh\\nexec "$@"',
    "crlf": '#!/bin/sh\\r\\nexec "$@"',
    "crlf-env": '#!/usr/bin/env bash\\r\\nexec "$@"',
    "activate": '#!/bin/bash\\nset -e\\nsource /build/activate\\nexec "$@"',
    "dot": '#!/bin/sh\\n. /build/activate\\nexec "$@"',
    "driver": "#!/bin/sh\\necho error while loading shared libraries: libcuda.so.1: No such file; exit 127",
    "headless": 'exec "$@"',
    "conda": '#!/bin/bash\\nset -e\\nconda activate x\\nexec "$@"',
    "smi": '#!/bin/sh\\nset -e\\nnvidia-smi\\nexec "$@"',
    "usage": "#!/bin/sh\\necho subcommand $1 not found; exit 2",
}
BROKEN = [
    ["/closed.sh"],
    ["/gone.sh"],
    ["/crlf.sh"],
    ["/headless.sh"],
    ["/conda.sh"],
    ["/crlf-env.sh"],
    ["/activate.sh"],
    ["/dot.sh"],
    ["python", "-m", "app"],
    ["sh", "/gone.sh"],
    ["bash", "/gone.sh"],
    ["/bin/sh", "-c", "/closed.sh"],
    ["python", "app.py"],
    ["/bin/sh", "-c", "python2 app.py"],
    ["env", "PATH=/nowhere", "/bin/sh", "-c", "python app.py"],
]
HEALTHY = [
    ["/good.sh"],
    ["sh", "/closed.sh"],
    ["/smi.sh"],
    ["/driver.sh"],
    ["/usage.sh"],
    ["/bin/bash"],
    ["python"],
    ["sleep"],
    ["env", "PATH=/nowhere", "/good.sh"],
]


@pytest.fixture(scope="module")
def base(engine):
    written = [f"printf '{text}' >/{name}.sh" for name, text in SCRIPTS.items()]
    step = "RUN " + " && ".join([*written, "chmod +x /*.sh", "install -m 644 /good.sh /closed.sh"])
    with derived(engine, "python:3.10-slim-bookworm", step) as image:
        yield image


@pytest.mark.parametrize("command", BROKEN + HEALTHY, ids=" ".join)
def test_only_an_entrypoint_that_cannot_start_is_a_finding(engine, base, command):
    with derived(engine, base.reference, f"ENTRYPOINT {json.dumps(command)}") as image:
        outcome = entrypoint.run_briefly(Launcher(DockerRunner(engine), image, 60), 60)
    found = [finding.check for finding in entrypoint.findings(image, outcome)]
    assert found == (["entrypoint-broken"] if command in BROKEN else []), outcome
