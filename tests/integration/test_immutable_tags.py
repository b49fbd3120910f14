"""A registry that never overwrites a tag: a real one, behind a proxy that refuses as the hosted ones do."""

import re
from contextlib import ExitStack

import pytest

from support.in_process import remove_images, run_here
from support.project import digest_in, publish_new_base, small_project, tags_in, unique
from support.registries import proxy, refuse
from torchkiln.oci.connection import Connection
from torchkiln.oci.registry import Repository
from torchkiln.records.receipts import fetch_receipt

REFUSALS = {
    "ECR": (400, "TAG_INVALID", "The image tag already exists and cannot be overwritten because the tag is immutable."),
    "Harbor": (412, "PRECONDITION", "Failed to process request due to it being configured as immutable."),
    "Artifact Registry": (400, "MANIFEST_INVALID", "cannot update tag. The repository has enabled tag immutability"),
    "ACR": (405, "REGISTRY_DISALLOWED_OPERATION", "The operation is disallowed on this registry, repository or image."),
    "a plain denial": (403, "DENIED", "requested access to the resource is denied"),
}
DAY = 86_400


class Team:
    """Each run has a new state, as on a CI runner, so what it knows of a gate comes from the registry."""

    def __init__(self, folder, repository):
        self.folder, self.repository, self.day = folder, repository, 0
        self.project = small_project(folder / "project", repository)
        self.project.edit("versions.toml", '"one"', '"{date}-{sha}"')

    def set(self, line):
        self.project.edit("versions.toml", "[[matrix]]", f"{line}\n[[matrix]]")

    def run(self, *arguments, code=0, days_later=1, **env):
        self.day += days_later
        stamps = {"SOURCE_DATE_EPOCH": str(self.day * DAY), "GITHUB_SHA": "abcdef0"}
        state = {"TORCHKILN_STATE": str(self.folder / "states" / unique())}
        return run_here(self.project, *arguments, "--json", **(stamps | state | env)).expect(code).row

    def publish(self, *flags, **options):
        row = self.run("push-all", *flags, **options)
        if row["ok"]:
            assert {digest_in(*tag.rsplit(":", 1)) for tag in row["tags"]} == {row["digest"]}
        return row

    def passes(self, row):
        repository = Repository(Connection(self.repository, lambda host: False))
        return fetch_receipt(repository, repository.manifest(row["digest"]).config_digest).passes


@pytest.fixture
def team_on(tmp_path, registry_address, engine):
    def start(kind):
        def never_overwrite(handler):
            put = re.fullmatch(r"/v2/(.+)/manifests/([\w.-]+)", handler.path) if handler.command == "PUT" else None
            if put and digest_in(f"{registry_address}/{put[1]}", put[2]):
                refuse(handler, *REFUSALS[kind])
                return True
            return None

        address = stack.enter_context(proxy(registry_address, never_overwrite)) if kind else registry_address
        return Team(tmp_path, f"{address}/{unique()}")

    with ExitStack() as stack:
        yield start
    for state in tmp_path.glob("states/*"):
        remove_images(engine, state)


def test_publish_run_again_change_a_test_and_change_the_image(team_on):
    team = team_on("ECR")
    first = team.publish()
    assert team.publish(days_later=0)["action"] == "nothing"
    assert team.publish()["action"] == "retag"

    team.set('test = "true"')
    retested = team.publish(days_later=0)
    assert (retested["action"], retested["digest"]) == ("retest", first["digest"])
    assert team.publish(days_later=0)["action"] == "nothing"

    team.project.write("image/payload", "other")
    rebuilt = team.publish()
    assert rebuilt["action"] == "build" and rebuilt["digest"] != first["digest"]
    assert team.run("status", days_later=0)["state"] == "current"


def test_a_later_pass_on_a_gpu_and_a_later_failure_reach_other_machines(team_on):
    team = team_on("Harbor")
    team.set("allow_cpu = true")
    on_cpu = team.project.run("push-all", "--json", DOUBLE_GPU="", GITHUB_SHA="0000000").expect(0).row
    assert [entry.on_gpu for entry in team.passes(on_cpu)] == [False]
    assert team.publish()["reason"] == "it has trained only on a CPU"
    assert [entry.on_gpu for entry in team.passes(on_cpu)] == [True]

    team.set('test = "false"')
    team.publish(code=1, DOUBLE_FAIL="1")
    team.project.edit("versions.toml", 'test = "false"', "")
    assert team.publish()["reason"] == "it failed its last gate"
    assert team.publish(days_later=0)["action"] == "nothing"
    team.project.run("clean", "--file", "versions.toml")


@pytest.mark.parametrize("kind", ["ACR", "a plain denial"])
def test_a_tag_that_would_have_to_move_is_named_and_the_image_waits_for_a_free_one(team_on, kind):
    team = team_on(kind)
    first = team.publish()
    team.project.edit("versions.toml", '"{date}-{sha}"', '["new-{date}", "{date}-{sha}"]')
    refused = team.publish("--force", days_later=0, code=4)
    assert refused["error"]["message"].startswith(f"{first['tags'][0]} holds another image")
    assert REFUSALS[kind][2] in refused["error"]["message"]
    assert not refused["moved"] and not refused["maybe_moved"]
    assert not [tag for tag in tags_in(team.repository) if tag.startswith("new-")]

    next_day = team.publish()
    assert next_day["action"] == "retag" and next_day["digest"] != first["digest"]


def test_one_recipe_is_staged_and_published_again_and_again(team_on, repository, second_engine):
    team, base = team_on("Artifact Registry"), f"{repository}-base:1"
    team.set(f'staging = "{team.repository}-staging"')
    team.project.edit("image/Dockerfile", "scratch", base)
    digests = set()
    for flags in ([], [], ["--force"]):
        if not flags:
            publish_new_base(team.project, base)
        staged = team.run("stage", "--prune", *flags, **second_engine)
        assert staged["action"] == "build"
        assert team.publish("--no-build", days_later=0)["digest"] == staged["digest"]
        digests.add(staged["digest"])
    assert len(digests) == 3
    assert team.run("stage", **second_engine)["action"] == "nothing"


def test_where_tags_move_none_is_numbered(team_on):
    """Earlier releases read only the first tag of a series."""
    team = team_on(None)
    team.publish()
    team.set('test = "true"')
    team.publish()
    team.publish("--force")
    own = [tag for tag in tags_in(team.repository) if re.match("torchkiln-(receipt-)?[0-9a-f]{32}", tag)]
    assert len(own) == 3 and all(re.fullmatch("torchkiln-(receipt-)?[0-9a-f]{32}", tag) for tag in own)
