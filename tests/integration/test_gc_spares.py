"""What `gc --yes` must not delete, even while other runs publish."""

import pytest

from support.project import tags_in, unique
from support.published import broken_tags, client, is_whole
from support.registries import proxy
from support.staged import ROW, Team
from torchkiln.oci.copy import copy_image
from torchkiln.oci.model import Image

EVERYTHING = ("--keep", "0", "--yes")


@pytest.fixture(params=[None, "{repository}-records"], ids=["plain", "records"])
def team(request, tmp_path, repository):
    return Team(tmp_path, repository, records=request.param)


def test_another_branchs_only_earlier_image(team):
    team.row["tags"], team.branch = ["{branch}", "latest"], "feature"
    theirs = [team.publish(), team.publish()]
    team.branch = "main"
    ours = [team.publish(), team.publish()]
    assert team.garbage("--keep", "1", "--yes") == {ours[0]}
    team.branch = "feature"
    assert team.rollback().expect(0).row["digest"] == theirs[0] and is_whole(team.repository, "feature")


@pytest.mark.parametrize("how", ["base", "FROM"])
def test_an_image_that_the_matrix_pins(team, how):
    pinned, unpinned, _ = (team.publish() for _ in range(3))
    reference = f"{team.repository}@{pinned}"
    team.project.write("app/Dockerfile", f"FROM {reference}\n")
    app = {"base": reference, "dockerfile": None} if how == "base" else {"dockerfile": "app/Dockerfile"}
    team.rows.append(ROW | {"name": "app", "tags": ["app"], **app})
    assert team.garbage(*EVERYTHING) == {unpinned} and is_whole(team.repository, pinned)


@pytest.mark.parametrize("was_published", [False, True])
def test_an_old_image_that_was_staged_a_minute_ago(team, engine, was_published):
    old = team.stage(content="old", days_old=30)
    if was_published:
        team.push().expect(0)
        team.publish()
    team.project.write("image/payload", "old").env.clear()  # `stage` needs an engine, though it builds nothing
    assert team.ask("stage")["digest"] == old
    abandoned = team.stage(content="abandoned", days_old=30)
    team.project.write("image/payload", "another checkout")

    def deleted(*flags):
        return {each["digest"] for each in team.run("gc", *EVERYTHING, *flags).expect(0).json["manifests"]}

    assert deleted() & {old, abandoned} == {abandoned} and is_whole(team.top["staging"], old)
    assert old in deleted("--grace", "0")


def test_the_images_of_a_project_whose_repository_is_our_staging(team, tmp_path):
    other = Team(tmp_path, team.top["staging"])
    for _ in range(2):
        other.publish(days_old=30)
    in_flight = other.stage(content="in flight", days_old=30)
    where = client(other.repository)
    staging = client(other.top["staging"])
    copy_image(Image.read(staging, manifest := staging.manifest(in_flight)), where)
    where.put_manifest(f"torchkiln-{'a' * 32}", manifest)
    before = tags_in(other.repository)
    team.publish()
    team.run("gc", *EVERYTHING, "--grace", "0").expect(0)
    assert tags_in(other.repository) == before and not broken_tags(other.repository)


def test_a_row_that_has_left_the_file_is_freed_on_request(team):
    team.rows = [ROW | {"name": "old", "tags": ["old"]}, ROW | {"name": "old-devel", "build_args": {"A": "1"}}]
    earlier, last = team.publish("old"), team.publish("old")
    others = [team.publish("old-devel"), team.publish("old-devel")]
    del team.rows[0]
    assert team.run("gc").json["former_rows"] == ["old"] and team.garbage("--keep", "0") == {others[0]}
    assert "No row matches" in team.run("gc", "--only", "never").expect(2).err
    assert team.garbage("--only", "old", *EVERYTHING) == {earlier} and team.holds("old") == [last]
    assert is_whole(team.repository, others[0])


@pytest.mark.parametrize("records", [None, "{repository}-records"])
@pytest.mark.parametrize("claims", ["a later image", "the image that is being deleted"])
def test_a_tag_that_another_run_publishes_meanwhile(tmp_path, registry_address, records, claims):
    path = unique()
    direct = Team(tmp_path, f"{registry_address}/{path}", records=records)
    contents = {direct.publish(content=content): content for content in ("a", "b", "c", "d")}
    current, claimed = direct.holds("latest")[0], []

    def publish_at_first_deletion(handler):
        if handler.command == "DELETE" and "/manifests/" in handler.path and not claimed:
            deleted = handler.path.rpartition("/")[2]
            claimed.append(deleted if "being" in claims else min(contents.keys() - {deleted, current}))
            direct.row["tags"] = ["stable"]
            direct.project.write("image/payload", contents[claimed[0]])
            assert direct.push().expect(0).row["digest"] == claimed[0]

    with proxy(registry_address, publish_at_first_deletion) as address:
        cleaner = Team(tmp_path, f"{address}/{path}", records=records)
        ran = cleaner.project.run("gc", "--keep", "1", "--yes", "--json", **cleaner.environment()).expect(0)
    deleted = [each for each in ran.json["manifests"] if each["deleted"] and "staging" not in each["repository"]]
    gone = {each["digest"] for each in deleted if each["kind"] == "image"}
    assert gone == contents.keys() - {current, claimed[0]}
    assert direct.holds("stable") == claimed and not broken_tags(direct.repository)
    assert direct.ask("status")["state"] == "current" and direct.run("sbom").expect(0).json["components"]


def test_a_tag_that_is_moved_by_hand_in_the_last_moment_is_an_error(tmp_path, registry_address):
    path = unique()
    direct = Team(tmp_path, f"{registry_address}/{path}")
    old, new = direct.publish(), direct.publish()
    where = client(direct.repository)
    where.put_manifest("stable", where.manifest(new))

    def retag(handler):
        if handler.command == "DELETE" and handler.path.endswith(old):
            where.put_manifest("stable", where.manifest(old))

    with proxy(registry_address, retag) as address:
        ran = Team(tmp_path, f"{address}/{path}").run("gc", "--keep", "1", "--yes")
    assert "stable disappeared" in ran.expect(4).err and is_whole(direct.repository, old)
