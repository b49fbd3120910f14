"""Many random projects on indexes with colliding names, against uv. The unit tests run one."""

import pytest

from support.random_projects import check_against_uv


@pytest.mark.parametrize("seed", range(40))
def test_a_random_project_gets_the_files_that_uv_chooses(seed, tmp_path):
    check_against_uv(seed, tmp_path)
