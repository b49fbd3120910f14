import pytest

from torchkiln.engine import connect


@pytest.fixture(scope="session")
def engine():
    """The engine that the tests were given. Without one they fail: a skipped test would prove nothing."""
    return connect()


@pytest.fixture(autouse=True)
def private_state(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TORCHKILN_STATE", str(tmp_path_factory.mktemp("state")))
    for name in ("REPOSITORY", "STAGING", "GPU", "TORCH_INDEX"):
        monkeypatch.delenv(f"TORCHKILN_{name}", raising=False)
    for name in ("GITHUB_ACTIONS", "GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def torch_image(engine):
    """The local name of the one real image that the tests share: torch 2.0.0, CUDA 11.7, with torchvision."""
    return "fault:healthy"
