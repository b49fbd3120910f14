"""More and longer sequences than tests/integration/test_random_operations.py has time for."""

import pytest

from support.staged import Team
from support.tag_model import check_random_operations


@pytest.mark.parametrize("seed", range(3, 33))
def test_every_tag_follows_the_model(tmp_path, repository, seed):
    check_random_operations(Team(tmp_path, repository), seed, steps=50)
