"""Images are really started and stopped. Most of that is waiting, so they all run at once."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from support.gate_doubles import derived
from support.starting import SERVER, levels, start
from torchkiln.oci.image import HealthCheck
from torchkiln.runners.docker.runner import DockerRunner

STOPS = "import signal, sys; signal.signal(signal.SIGINT, lambda *_: sys.exit())"
ASKS = "import urllib.request as u; u.urlopen('http://localhost:{}/')"
BASE = (
    "EXPOSE 8000",
    "VOLUME /data",
    "STOPSIGNAL SIGINT",
    f'HEALTHCHECK --timeout=20s CMD python -c "{ASKS.format(8000)}"',
    "WORKDIR /etc",
    f"CMD {json.dumps(SERVER)}",
)
FAILS = {"start-fails": "error"}
IS_KILLED = {"stop-signal-ignored": "warning"}
NO_SERVER = {"ports": (), "healthcheck": None}


def python(program, **changes):
    return {"cmd": ("python", "-c", program), **changes}


# What differs from the healthy server, the findings, and words of the summary or of a finding.
CASES = {
    "healthy": ({}, {}, "healthy"),
    "listening": ({"healthcheck": None}, {}, "listening"),
    "no handler": ({"stop_signal": "SIGTERM"}, IS_KILLED, "python is process 1"),
    "a shell in between": ({"cmd": ("sh", "-c", "python -m http.server; :"), "stop_signal": "15"}, IS_KILLED, "shell"),
    "no curl": (
        {"healthcheck": HealthCheck(("/bin/sh", "-c", "curl -f localhost:8000 2>/dev/null || exit 1"))},
        {"healthcheck-broken": "warning"},
        "curl: not found",
    ),
    "on localhost": ({"cmd": (*SERVER, "--bind=127.0.0.1")}, {"port-unreachable": "warning"}, "only at localhost"),
    "no such program": ({"cmd": ("gunicorn", "app:app")}, FAILS, "gunicorn: No such file"),
    "no such module": (python("import settings", **NO_SERVER), FAILS, "No module named 'settings'"),
    "in the background": ({"cmd": ("sh", "-c", "python -m http.server &")}, FAILS, "foreground"),
    "a file that was not copied": (python("open('settings.yaml')"), FAILS, "settings.yaml"),
    "a file of a mount": (python("open('/mnt/model.pt')"), {}, "needs a mounted folder"),
    "a download": (python("import urllib.request as u; u.urlopen('http://models.invalid')"), {}, "needs a network"),
    "a shell behind an entrypoint": ({"entrypoint": ("env",), "cmd": ("bash",)}, {}, "a shell or a REPL"),
    "a job": (python("import os; assert os.getpid() == 1", **NO_SERVER), {}, "ran to its end"),
    "a worker": (python(f"{STOPS}; signal.pause()", **NO_SERVER), {}, "still running"),
}


@pytest.fixture(scope="module")
def started(engine):
    with derived(engine, "python:3.10-slim-bookworm", *BASE) as image, ThreadPoolExecutor(6) as pool:

        def start_changed(changes):
            changed = replace(image, **changes)
            return start(DockerRunner(engine), changed)

        results = pool.map(start_changed, [changes for changes, _, _ in CASES.values()])
        yield dict(zip(CASES, results, strict=True))


@pytest.mark.parametrize("name", CASES)
def test_what_starting_an_image_shows(started, name):
    _, findings, words = CASES[name]
    assert levels(started[name]) == findings, started[name]
    assert words in started[name].summary + repr(started[name].findings)
