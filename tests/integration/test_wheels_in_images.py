"""Builds a row of awkward wheels, and reads the published image."""

import re

from support.awkward_wheels import OVERLAPS, awkward_project, publish_and_check


def test_the_later_package_wins_an_overlap_and_no_query_is_published(tmp_path, repository):
    with awkward_project(tmp_path, repository) as project:
        output, _ = publish_and_check(project, repository, "host")
    told = re.findall(r"(\S+) is installed after (\S+), and overwrites 1 file", " ".join(output.split()))
    between_wheels = [names for names in OVERLAPS.values() if "signed-source" not in names]
    assert sorted(told) == sorted((names[-1], loser) for names in between_wheels for loser in names[:-1])
