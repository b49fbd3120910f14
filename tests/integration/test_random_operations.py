"""Random sequences of publish, rename, retag, branch, rollback, release and gc. `nox -s full` tries many more."""

import pytest

from support.staged import Team
from support.tag_model import check_random_operations


@pytest.mark.parametrize("seed", range(3))
def test_every_tag_follows_the_model(tmp_path, repository, seed):
    check_random_operations(Team(tmp_path, repository), seed, steps=30)
