"""Runs that meet at a tag or on an engine, and runs that are cut short while tags move."""

import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from support.in_process import remove_images, run_here, use_doubles
from support.project import digest_in, publish_new_base, registry_get, small_project, unique
from support.registries import proxy
from torchkiln import load
from torchkiln.building.spec import build_spec
from torchkiln.oci import connection
from torchkiln.pipeline.results import Options
from torchkiln.pipeline.run import run

TAGS = ("one", "two")


def two_tag_project(folder, repository):
    project = small_project(folder / unique(), repository)
    project.edit("versions.toml", '"one"', '["one", "two"]')
    return project


@pytest.fixture
def new_project(tmp_path, repository, engine):
    yield lambda: two_tag_project(tmp_path, repository)
    remove_images(engine, os.environ["TORCHKILN_STATE"])


@pytest.fixture(scope="module")
def tested(tmp_path_factory, registry_address, engine):
    """A repository with the tested images of three recipes: their projects, and their digests."""
    folder, repository = tmp_path_factory.mktemp("tested"), f"{registry_address}/{unique()}"
    projects = {name: two_tag_project(folder, repository) for name in ("first", "a", "b")}
    digests = {name: publish(project, TORCHKILN_STATE=str(folder)) for name, project in projects.items()}
    remove_images(engine, folder)
    return repository, projects, digests


def publish(project, **options):
    return run_here(project, "push-all", "--json", **options).expect(0).row["digest"]


def held(repository):
    return [digest_in(repository, tag) for tag in TAGS]


def put_tags(repository, digest):
    manifest = registry_get(repository, f"manifests/{digest}")
    for tag in TAGS:
        headers = {"Content-Type": manifest.headers["Content-Type"]}
        assert registry_get(repository, f"manifests/{tag}", "PUT", data=manifest.content, headers=headers).ok


def test_a_run_that_was_overtaken_moves_no_tag_and_an_old_commit_can_still_be_published(new_project, repository):
    old, new, newer = new_project(), new_project(), []
    second_row = '[[matrix]]\ncuda = "11.8"\ntorch = "2.0.0"\ntags = "later"\n'
    for project in (old, new):
        project.write("versions.toml", (project.root / "versions.toml").read_text() + second_row)

    ran = run_here(old, "push-all", "--json", before_gate=lambda: newer.append(run_here(new, "push-all", "--json")))
    digest = newer[0].expect(0).json["rows"][0]["digest"]
    assert [*held(repository), digest_in(repository, "later")] == [digest] * 3
    for row in ran.expect(4).json["rows"]:
        assert row["moved"] == {}
        assert "Another run has moved" in row["error"]["message"]

    on_purpose = run_here(old, "push-all", "--json").expect(0).json["rows"][0]
    assert held(repository) == [on_purpose["digest"]] * 2 != [digest] * 2


def test_the_same_recipe_on_a_newer_base_is_not_replaced(new_project, repository, tmp_path):
    project, base, newer = new_project(), f"{repository}-base:1", []
    kept = f"{unique()}:kept"
    publish_new_base(project, base)
    project.edit("image/Dockerfile", "scratch", base)

    def overtake():
        # The other run stands for another machine, which would not take this engine's name for the image.
        project.docker("tag", build_spec(load(project.root / "versions.toml")[0], None).local_name, kept)
        publish_new_base(project, base)
        newer.append(publish(project, TORCHKILN_STATE=str(tmp_path / "other-state")))

    run_here(project, "push-all", before_gate=overtake).expect(4)
    assert held(repository) == newer * 2
    project.docker("rmi", kept)


@pytest.mark.parametrize(
    "second", [["build"], ["build", "--prune"], ["clean", "--file", "versions.toml"]], ids=" ".join
)
def test_another_run_in_the_folder_leaves_this_runs_image(new_project, repository, second):
    project = new_project()

    def edit_and_run():
        project.write("image/payload", unique())
        run_here(project, *second).expect(0)

    assert [publish(project, before_gate=edit_and_run)] * 2 == held(repository)


class Turns:
    """Lets two threads make their registry requests one at a time, in the order that `pick` gives."""

    def __init__(self, pick):
        self.pick, self.log = pick, []
        self.waiting, self.live, self.chosen = set(), {"a", "b"}, None
        self.changed, self.local = threading.Condition(), threading.local()

    def run(self, name, rows):
        self.local.name = name
        try:
            return run(rows, Options(no_build=True))[0]
        finally:
            with self.changed:
                self.live.remove(name)
                self._choose()

    def wait(self, request):
        name = self.local.name
        with self.changed:
            self.waiting.add(name)
            self._choose()
            assert self.changed.wait_for(lambda: self.chosen == name, timeout=120)
            self.chosen = None
            self.waiting.remove(name)
            self.log.append((name, request.method, request.url.rpartition("/")[2]))

    def _choose(self):
        if self.waiting and self.waiting == self.live:
            self.chosen = self.pick(self.log) if len(self.live) == 2 else min(self.live)
            self.changed.notify_all()


def test_two_recipes_interleaved_at_every_registry_request(tested, monkeypatch):
    repository, projects, digests = tested
    monkeypatch.setattr(connection, "ca_bundle", lambda *_: "")  # slow, and of no use with plain HTTP
    rows = {name: load(projects[name].root / "versions.toml") for name in "ab"}
    send = requests.Session.send

    def interleave(pick):
        put_tags(repository, digests["first"])
        turns = Turns(pick)

        def send_in_turn(session, request, **options):
            if f"/{repository.partition('/')[2]}/" in request.url:
                turns.wait(request)
            return send(session, request, **options)

        with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(2) as pool:
            use_doubles(patch)
            patch.setattr(requests.Session, "send", send_in_turn)
            results = list(pool.map(turns.run, rows, rows.values()))
        ends = held(repository)
        assert set(ends) <= {digests["a"], digests["b"]}, turns.log
        if len(set(ends)) > 1:
            assert any("on one image" in str(result.error) for result in results), turns.log
        assert all(result.error.exit_code == 4 for result in results if result.error)
        for name, result in zip("ab", results, strict=True):
            assert [tag.rpartition(":")[2] for tag in result.moved] == [
                t for t in TAGS if (name, "PUT", t) in turns.log
            ]
        return turns.log, ends

    alone = [entry[1:] for entry in interleave(lambda log: "a")[0] if entry[0] == "a"]
    paused_at = set()
    for pause in range(len(alone)):
        log, ends = interleave(lambda log, pause=pause: "a" if len(log) < pause else "b")
        # From this log, because the requests before a move depend on the history that earlier rounds left.
        paused_at.add(request := next((entry[1:] for entry in log[pause:] if entry[0] == "a"), None))
        in_window = request in [("PUT", tag) for tag in TAGS]
        assert ends == [digests["b"]] * 2 or pause == 0 or in_window, (pause, request)
    assert paused_at >= {(method, tag) for method in ("HEAD", "PUT") for tag in TAGS}
    for seed in range(8):
        chance = random.Random(seed)

        def level_until_a_put(log, chance=chance):
            """Neither gets far ahead, so that they meet where the tags move."""
            lead = sum(1 if name == "a" else -1 for name, *_ in log)
            return chance.choice("ab") if abs(lead) < 2 else "ba"[lead < 0]

        interleave(level_until_a_put)


@pytest.mark.parametrize("mishap", ["SIGTERM", "replies are lost", "registry dies"])
def test_the_report_has_each_tag_that_moved(tested, tmp_path, mishap):
    repository, projects, digests = tested
    project, old, new = projects["a"], digests["first"], digests["a"]
    (host, _, name), arrived = repository.partition("/"), []
    put_tags(repository, old)

    def fault(handler):
        if handler.command == "PUT" and handler.path.endswith("/two"):
            put_tags(repository, new)
            arrived.append(True)
            if mishap == "SIGTERM":
                os.kill(os.getpid(), signal.SIGTERM)
            return "drop"
        return "drop" if arrived and mishap == "registry dies" else None

    summary = tmp_path / "summary.md"
    with proxy(host, fault) as address:
        settings = {"TORCHKILN_REPOSITORY": f"{address}/{name}", "GITHUB_STEP_SUMMARY": str(summary)}
        ran = run_here(project, "push-all", "--json", **settings)
    ran.expect({"SIGTERM": 130, "replies are lost": 0, "registry dies": 4}[mishap])
    one, two = ({f"{address}/{name}:{tag}": old} for tag in TAGS)
    expected = (one, two) if mishap == "registry dies" else (one | two, {})
    assert (ran.row["moved"], ran.row["maybe_moved"]) == expected
    assert ran.err.count(f"was {old}") == summary.read_text().count(f"was {old}") == 2
