import os
import signal
import time

import pytest

from torchkiln.gate.probe.isolation import Child, attempt

# Other tests leave threads in this process, which the children never touch.
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")


def test_what_a_child_found_outlives_its_crash():
    def work():
        yield {"first": "x" * 200_000}
        os.write(2, b"noise\n" * 50_000 + b"last words\n")
        os.kill(os.getpid(), signal.SIGTERM)

    result = Child(work).wait()
    assert result.facts == {"first": "x" * 200_000}
    assert result.error == "it died of SIGTERM: noise last words"


def test_a_hang_is_a_fact():
    assert Child(lambda: time.sleep(600)).wait(time.monotonic()).error == "it hung"


def test_a_silent_exit_is_no_success():
    assert attempt(lambda: os._exit(0)) == "it exited with code 0"
    assert attempt(lambda: None) is None


def test_an_exception_is_told_without_credentials(monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "made-up-value")
    assert attempt(lambda: int("made-up-value")) == "ValueError: invalid literal for int() with base 10: '***'"
