import importlib.util

import pytest

from torchkiln.gate.probe import tools


@pytest.fixture
def pip_with(monkeypatch):
    def look(listing):
        monkeypatch.setattr(importlib.util, "find_spec", lambda name: object())
        monkeypatch.setattr(tools, "_run", lambda command: (listing, None))
        return tools.pip()

    return look


def test_settings_that_only_the_build_could_use(pip_with):
    listing = "a banner:env:.cert='/run/gone'\nglobal.cert='/'\nglobal.index-url='http://me:made-up@127.0.0.1:3141/x'\n"
    assert pip_with(listing)["dangling_settings"] == ["cert = /run/gone", "index-url is on localhost"]


def test_settings_that_a_derived_image_can_use(pip_with):
    listing = f":env:.constraint='{__file__}'\nglobal.index-url='https://mirror.invalid/simple'\n"
    assert pip_with(listing)["dangling_settings"] == []


def test_a_compiler_must_be_there_and_work(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    assert "no g++ on PATH" in tools.compiler_error()
    monkeypatch.setenv("CXX", "/bin/sh -c 'echo fatal error: no Python.h >&2; echo stopped >&2; exit 1'")
    assert tools.compiler_error() == "/bin/sh says: fatal error: no Python.h"
