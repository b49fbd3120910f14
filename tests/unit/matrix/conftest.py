import os

import pytest

from torchkiln.errors import ConfigError
from torchkiln.matrix import load


@pytest.fixture(autouse=True)
def no_outside_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("TORCHKILN_", "GITHUB_", "CI_", "GIT_", "SOURCE_DATE")) and name != "TORCHKILN_STATE":
            monkeypatch.delenv(name)


@pytest.fixture
def rows(tmp_path):
    """Loads this text as a versions.toml, with these files beside it."""

    def load_text(text, files=None):
        for name, content in {"versions.toml": text, **(files or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(tmp_path / "versions.toml")

    return load_text


@pytest.fixture
def refusal(rows):
    """What a user reads when this text is their versions.toml."""

    def message(text, files=None):
        with pytest.raises(ConfigError) as caught:
            rows(text, files)
        return str(caught.value)

    return message


def _usual_table_with(lines):
    return f'cuda = "11.7"\ntorch = "2.0.0"\n[[matrix]]\n{lines}\n'


@pytest.fixture
def row_with(rows):
    """The row of torch 2.0.0 on CUDA 11.7, with these lines in its table."""

    def only_row(lines="", files=None):
        (row,) = rows(_usual_table_with(lines), files)
        return row

    return only_row


@pytest.fixture
def refusal_of(refusal):
    """The message for torch 2.0.0 on CUDA 11.7, with these lines in its table."""
    return lambda lines, files=None: refusal(_usual_table_with(lines), files)
