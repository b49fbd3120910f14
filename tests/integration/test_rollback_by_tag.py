"""A tag only goes back to an image that it held itself, and a hold outlasts a rename and an upgrade."""

import shutil
from itertools import count

import pytest

from support.project import Project, tags_in, unique
from support.published import client
from support.registries import proxy, refuse
from support.sandbox import ROOT
from support.staged import ROW, Team
from torchkiln.building import dockerfile

LOCK = (ROOT / "tests/fixtures/lock-format-1.txt").read_text()
TORCH_ROW = {"cuda": "11.7", "torch": "2.0.0", "python": "3.10", "packages": ["torchvision"], "tags": ["latest"]}


@pytest.fixture
def team(tmp_path, repository):
    return Team(tmp_path, repository)


def release(team, version):
    team.row.update(tags=["latest", "{version}"], vars={"version": version})
    return team.publish()


def on_branch(team, branch):
    team.branch, team.row["tags"] = branch, ["{branch}", "latest"]
    return team.publish()


def test_a_version_tag_stays_and_the_report_says_so(team):
    old, new = release(team, "1.0"), release(team, "1.1")
    assert team.ask("diff", "--from", "1.0", "--to", f"{team.repository}:1.1")["changes"]["old"] == old
    ran = team.rollback().expect(0)
    assert team.holds("latest", "1.0", "1.1") == [old, old, new]
    assert ran.row["stayed"] == [f"{team.repository}:1.1"] and f"{team.repository}:1.1 stays" in ran.err
    status = team.ask("status")
    assert (status["state"], status["digest"]) == ("held", old) and "rollback` again" not in status["reason"]
    assert "is done already" in team.rollback().expect(2).err


def test_each_tag_goes_back_to_its_own_image(team):
    first, second, _ = release(team, "1.0"), release(team, "1.1"), release(team, "1.1")
    for _ in range(2):  # the second time changes nothing
        team.rollback("--to", "1.0").expect(0)
        assert team.holds("latest", "1.1") == [first, second]


def test_a_branch_goes_back_to_its_own_image(team):
    first, theirs, _ = on_branch(team, "main"), on_branch(team, "feature"), on_branch(team, "main")
    team.rollback().expect(0)
    assert team.holds("main", "latest", "feature") == [first, first, theirs]


def test_a_rollback_on_one_branch_does_not_hold_the_other(team):
    first, second, theirs = on_branch(team, "main"), on_branch(team, "main"), on_branch(team, "feature")
    team.branch = "main"
    assert team.rollback().expect(0).row["withdrawn"] == [second]
    assert team.holds("main", "latest", "feature") == [first, theirs, theirs]
    team.branch = "feature"
    assert team.ask("status")["state"] == "current"
    team.branch = "never-published"
    team.rollback().expect(2)


def test_a_branch_that_has_published_the_same_image_keeps_it(team):
    team.row["tags"] = ["{branch}"]
    team.publish()
    shared = team.publish()
    team.branch = "feature"
    team.push().expect(0)
    team.branch = "main"
    team.rollback().expect(0)
    team.branch = "feature"
    assert (team.ask("status")["state"], team.holds("feature")) == ("current", [shared])
    team.branch = "new"
    assert team.push().expect(0).row["hold"] and team.holds("new") == [None]


def test_a_tag_that_moves_to_another_row_brings_no_image_along(team):
    train = ROW | {"name": "train", "tags": ["train", "latest"], "build_args": {"FOR": "training"}}
    team.rows = [train, serve := ROW | {"name": "serve", "tags": ["serve"]}]
    old_serve, old_train = team.publish("serve"), team.publish("train")
    train["tags"], serve["tags"] = ["train"], ["serve", "latest"]
    team.publish("serve")
    assert team.rollback(only="serve").expect(0).row["digest"] == old_serve
    assert team.holds("serve", "train", "latest") == [old_serve, old_train, old_train]
    assert team.ask("status", "--only", "train")["hold"] is None


def test_an_image_that_no_tag_of_the_row_has_held_is_refused(team):
    team.row["tags"] = ["1.0"]
    old = team.publish()
    team.row["tags"] = ["1.1"]
    new = team.publish()
    assert "has ever pointed to it" in team.rollback("--to", old).expect(2).err
    assert "no earlier image" in team.rollback().expect(2).err and team.holds("1.1") == [new]


@pytest.mark.parametrize("change", ["python becomes a list", "torchkiln's build steps differ", "the tags differ"])
def test_a_hold_stands(team, tmp_path, monkeypatch, change):
    team.rows = [TORCH_ROW | {"env": {"STEP": "1"}}]
    for name in ("cuda11.7-torch2.0.0", "cuda11.7-torch2.0.0-py3.10"):
        team.project.write(f"locks/{name}.txt", LOCK)
    good = team.publish()
    team.row["env"]["STEP"] = "2"
    bad = team.publish()
    team.rollback().expect(0)

    if change == "python becomes a list":
        team.row["python"] = ["3.10"]
    elif change == "the tags differ":
        team.row["tags"] = ["latest", "stable"]
    else:
        steps = Project(shutil.copytree(ROOT / "dockerfiles", tmp_path / "steps"))
        steps.edit("image.Dockerfile", "USER root\n", "USER root\nENV NEW=1\n")
        monkeypatch.setattr(dockerfile, "shipped", lambda name: steps.root)
    team.stage()
    assert team.push().expect(0).row["hold"]["withdrawn"] == [bad] and team.holds("latest") == [good]
    assert team.rollback("--release").expect(0).row["released"] == [bad]
    assert team.push().expect(0).row["hold"] is None and team.holds("latest") != [good]


def test_history_follows_a_tag_through_a_new_torch(team):
    team.row.update(name=None, cuda="12.4", torch="2.5.0")
    old = team.publish()
    team.row["torch"] = "2.6.0"
    assert team.history() == [(old, "current")] and team.ask("history")["images"][0]["reason"] != "not recorded"
    new = team.publish()
    assert team.history() == [(new, "current"), (old, "earlier")]
    assert team.rollback().expect(0).row["digest"] == old


def test_a_rollback_that_stops_at_any_write_goes_back_one_image(tmp_path, registry_address):
    writes_left = [None]

    def fail_later(handler):
        if writes_left[0] is not None:
            if writes_left[0] == 0:
                return 503
            writes_left[0] -= handler.command == "PUT" and "/manifests/" in handler.path
        return None

    with proxy(registry_address, fail_later) as address:
        for allowed in count(1):
            team = Team(tmp_path, f"{address}/{unique()}")
            team.row["tags"] = ["one", "two"]
            _, second, third = (team.publish() for _ in range(3))
            writes_left[0] = allowed
            team.rollback().expect(4)
            writes_left[0] = None
            was_done = team.holds("one", "two") == [second, second]
            again = team.rollback().expect(2 if was_done else 0)
            assert team.holds("one", "two") == [second, second]
            assert [each for each, state in team.history() if state == "withdrawn"] == [third]
            if was_done:
                break
    assert "is done already" in again.err and "--to" in again.err
    assert allowed == 4  # the hold, the entry and two tags


def test_an_image_whose_tag_was_refused_is_not_in_the_tags_history(tmp_path, registry_address):
    is_frozen = [False]

    def freeze(handler):
        if is_frozen[0] and handler.command == "PUT" and handler.path.endswith("/manifests/latest"):
            refuse(handler, 400, "TAG_INVALID", "The tag is immutable.")
            return True
        return None

    with proxy(registry_address, freeze) as address:
        team = Team(tmp_path, f"{address}/{unique()}")
        first, is_frozen[0] = team.publish(), True
        team.stage(content="refused")
        team.push().expect(4)
        assert team.history() == [(first, "current")]
        is_frozen[0] = False
        last = team.publish()
        assert team.history() == [(last, "current"), (first, "earlier")]
        assert team.rollback().expect(0).row["digest"] == first


def test_a_tag_that_was_moved_by_hand_keeps_that_image_in_its_history(team):
    by_hand = release(team, "1.0")
    team.row["tags"] = ["stable"]
    team.publish()
    client(team.repository).put_manifest("stable", client(team.repository).manifest(by_hand))
    team.publish()
    team.rollback().expect(0)
    assert team.holds("stable") == [by_hand] and "1.0" in tags_in(team.repository)


def test_a_release_leaves_another_branchs_hold_on_an_image_that_both_had(team):
    team.row["tags"] = ["{branch}", "latest"]
    team.publish()
    shared = team.publish()
    team.branch = "feature"
    team.push().expect(0)
    team.publish()
    own = team.publish(content="own")
    for team.branch in ("main", "feature"):
        team.rollback().expect(0)
    assert team.rollback("--release").expect(0).row["released"] == [own]
    team.branch = "main"
    assert (shared, "withdrawn") in team.history()


def test_with_only_a_commit_in_the_tag_it_is_this_commits_image_that_is_withdrawn(team):
    team.row["tags"] = ["{sha}"]
    first, second, _ = (team.publish(CI_COMMIT_SHA=digit * 40) for digit in "abc")
    rollback = ("rollback", "--only", "prod")
    row = team.ask(*rollback, CI_COMMIT_SHA="b" * 40)
    assert (row["digest"], row["withdrawn"], row["stayed"]) == (first, [second], [f"{team.repository}:bbbbbbb"])
    assert "is done already" in team.run(*rollback, CI_COMMIT_SHA="b" * 40).expect(2).err


def test_the_current_image_is_what_the_tags_give_whoever_published_it(team):
    first, second = on_branch(team, "main"), on_branch(team, "main")
    team.row["tags"] = ["{branch}-gpu", "latest"]
    assert team.history()[0] == (second, "current") and team.ask("diff")["changes"]["old"] == first
    assert "name an image with --to" in team.rollback().expect(2).err

    only = team.publish()
    team.rollback().expect(0)
    assert team.history()[:2] == [(second, "current"), (only, "withdrawn")]
