"""A build that fails for the machine's reasons is not reported as a fault of the image."""

import pytest

from support.project import small_project
from torchkiln import ImageError, MachineError, load
from torchkiln.building.builder import _failure
from torchkiln.building.spec import build_spec


@pytest.mark.parametrize(
    ("step", "output", "kind"),
    [
        ("", "ERROR: failed to solve: error from receiver: context canceled", MachineError),
        ("exporting to client directory", "ERROR: error from receiver: write a.tar: file too large", MachineError),
        ("[stage-0 2/2] RUN ./selftest", "selftest: error from receiver", ImageError),
    ],
)
def test_files_that_buildx_cannot_write_are_the_machines_fault(tmp_path, step, output, kind):
    (row,) = load(small_project(tmp_path, None).root / "versions.toml")
    assert type(_failure(build_spec(row, None), step, output)) is kind
