"""`rollback` and `gc` where a repository has other versions, branches and releases. The images have no layer."""

import json
from datetime import datetime, timedelta, timezone

import pytest

from support.in_process import run_here
from support.project import Project, digest_in, tags_in
from support.published import NO_ENGINE, client
from support.registries import proxy
from torchkiln.building.labels import INPUTS, RECIPE, WHEELS
from torchkiln.fingerprint import digest
from torchkiln.gate.inspection import Contents
from torchkiln.oci.manifest import OCI_MANIFEST, Manifest
from torchkiln.oci.one_file import upload_file
from torchkiln.records.entries import Entry
from torchkiln.records.kinds import HISTORY, IMAGE, name_hash, short, timed_key
from torchkiln.records.receipts import Pass, Receipt, store_receipt
from torchkiln.records.store import Catalog

ROLLBACK = ("rollback", "--only", "prod")


class Team:
    def __init__(self, folder, repository):
        self.project, self.name = Project(folder, NO_ENGINE), repository
        self.at = datetime.now(timezone.utc) - timedelta(days=30)

    def image(self, *tags, torch="2.8.0", on_gpu=True, wheels=""):
        """Puts it under these tags, and gives the entry that would record it."""
        where, self.at = client(self.name), self.at + timedelta(hours=1)
        recipe = digest([str(self.at)])
        labels = {RECIPE: recipe, INPUTS: json.dumps({"built": self.at.isoformat(), "parts": {}, "bases": {}})}
        labels |= {WHEELS: wheels} if wheels else {}
        config = json.dumps({"os": "linux", "architecture": "amd64", "config": {"Labels": labels}}).encode()
        described = {"mediaType": "application/vnd.oci.image.config.v1+json", **where.put_blob(config)}
        body = {"schemaVersion": 2, "mediaType": OCI_MANIFEST, "config": described, "layers": []}
        manifest = Manifest(json.dumps(body).encode(), OCI_MANIFEST)
        IMAGE.write(where, short(manifest.digest), manifest)
        for tag in tags:
            where.put_manifest(tag, manifest)
        contents = Contents(torch=torch, cuda="12.8", python="3.12.1")
        passed = Pass(gate="", at=self.at, on_gpu=on_gpu, device="H100" if on_gpu else "CPU", contents=contents)
        store_receipt(where, manifest.config_digest, Receipt(passes=(passed,)))
        return Entry(row="prod", at=self.at, digest=manifest.digest, recipe=recipe, tags=tags, tested=passed)

    def publish(self, *tags, **image):
        entry, where = self.image(*tags, **image), client(self.name)
        Catalog().add_entry(where, entry)
        return entry.digest

    def run(self, tags, *arguments, torch="2.8.0"):
        table = f'name = "prod"\ncuda = "12.8"\ntorch = "{torch}"\npython = "3.12"\ntags = {tags!r}'
        self.project.write("versions.toml", f'repository = "{self.name}"\n[[matrix]]\n{table}\n')
        return run_here(self.project, *arguments, "--json")

    def garbage(self, tags, *flags):
        listed = self.run(tags, "gc", *flags).expect(0).json["manifests"]
        return {each["digest"] for each in listed if each["kind"] == "image"}


@pytest.fixture
def team(tmp_path, repository):
    return Team(tmp_path, repository)


@pytest.mark.parametrize(("torch", "by_name"), [("2.8.0", False), ("2.8.0", True), ("2.7.1", True)])
def test_a_rollback_puts_no_other_torch_under_a_tag_that_names_it(team, torch, by_name):
    old, new = team.publish("2.7.1", "latest", torch="2.7.1"), team.publish("2.8.0", "latest")
    team.run(["{torch}", "latest"], *ROLLBACK, *["--to", old] * by_name, torch=torch).expect(0)
    assert [digest_in(team.name, tag) for tag in ("2.8.0", "2.7.1", "latest")] == [new, old, old]


def test_an_image_that_met_no_gpu_comes_back_only_by_name(team):
    tested, on_cpu, _ = team.publish("one"), team.publish("one", on_gpu=False), team.publish("one")
    ran = team.run("one", *ROLLBACK, "--dry-run").expect(0)
    assert (ran.row["digest"], ran.row["tested"]["device"]) == (tested, "H100")
    assert f"Passed over {on_cpu[:19]}" in ran.err
    ran = team.run("one", *ROLLBACK, "--to", on_cpu).expect(0)
    assert "not tested on a GPU" in ran.err and ran.row["tested"]["on_gpu"] is False


@pytest.mark.parametrize("shared", [[], ["latest"]])
def test_another_branch_pushes_no_image_out(team, shared):
    main = [team.publish("main", *shared) for _ in range(3)]
    feature = [team.publish("feature", *shared) for _ in range(3)]
    assert team.garbage(["main", *shared], "--keep", "2") == {main[0], *feature[: len(shared)]}


def test_a_release_leaves_the_holds_of_another_branch(team):
    withdrawn = {}
    for branch in ("main", "feature"):
        _, withdrawn[branch] = team.publish(branch), team.publish(branch)
        team.run(branch, *ROLLBACK).expect(0)
    for branch, image in withdrawn.items():
        assert team.run(branch, *ROLLBACK, "--release").expect(0).row["released"] == [image]


def test_gc_leaves_what_history_that_it_cannot_read_may_tell_of(team):
    where, abandoned = client(team.name), team.image().digest
    theirs = team.image().model_copy(update={"row": "other", "event": "of a later release"})
    text = json.dumps({"entries": [{"row": None}, theirs.model_dump(mode="json")]})
    where.put_manifest(HISTORY.tag(theirs.key), upload_file(where, "history.json", text))
    assert team.garbage("one") == {abandoned}

    where.put_manifest(
        damaged := HISTORY.tag(timed_key(name_hash("third"), team.at)), upload_file(where, "history.json", "{")
    )
    ran = team.run("one", "gc").expect(0)
    assert ran.json["manifests"] == [] and damaged in ran.err


def test_gc_keeps_what_a_tag_holds_that_the_list_lacks(team, registry_address):
    old, _ = team.publish("one"), team.publish("one")
    listed = json.dumps({"tags": sorted(tags_in(team.name) - {"one"})}).encode()

    def lag(handler):
        if "/tags/list" in handler.path:
            handler.reply(200, listed)
            return True
        return None

    with proxy(registry_address, lag) as address:
        team.name = team.name.replace(registry_address, address)
        assert team.garbage("one", "--keep", "0") == {old}


def test_diff_sees_a_source_package_that_keeps_its_version(team):
    for key, is_said in [("a", None), ("b", True), ("b", False)]:
        team.publish("one", wheels=key * 32)
        if is_said is not None:
            assert ("compiled from source" in team.run(["one"], "diff").expect(0).out) == is_said
