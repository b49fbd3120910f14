"""Runs random operations on a real registry, and checks each against a simple model of the rules for tags."""

import random
from collections import defaultdict

from support.project import digest_in, tags_in, unique
from support.published import is_whole

KEEP = 2
WEIGHTS = {
    "publish": 10,
    "publish_old_content": 3,
    "rollback": 6,
    "switch_branch": 4,
    "retag": 3,
    "rename": 2,
    "gc": 2,
    "release": 1,
}


class Model:
    def __init__(self, team, seed):
        self.team, self.random = team, random.Random(seed)
        self.version, self.shared_tags = 1, ["latest"]
        self.held = defaultdict(list)  # for each tag, the images that it has held, the last one now
        self.published = defaultdict(list)  # the same without rollbacks
        self.content_of, self.withdrawn, self.deleted = {}, set(), set()
        self.was_rolled_back = set()  # the branches whose last event was a rollback
        self.configure()

    @property
    def tags(self):
        return [self.team.branch, *(tag.format(version=self.version) for tag in self.shared_tags)]

    def configure(self):
        self.team.row.update(tags=["{branch}", *self.shared_tags], vars={"version": str(self.version)})

    def step(self):
        (name,) = self.random.choices(list(WEIGHTS), list(WEIGHTS.values()))
        print(name, "on", self.tags)
        getattr(self, name)()
        self.configure()
        assert self.live() == {tag: images[-1] for tag, images in self.held.items() if images}

    def live(self):
        users = [tag for tag in tags_in(self.team.repository) if not tag.startswith(("torchkiln-", "sha256-"))]
        return {tag: digest_in(self.team.repository, tag) for tag in users}

    def publish(self, content=None):
        content = content or unique()
        digest = self.team.stage(content=content)
        row = self.team.push().expect(0).row
        if content in {self.content_of[each] for each in self.withdrawn}:
            return  # and `step` checks that no tag has moved
        assert (row["digest"], row["hold"]) == (digest, None)
        self.content_of[digest] = content
        self.was_rolled_back.discard(self.team.branch)
        for tag in self.tags:
            self.held[tag].append(digest)
            self.published[tag].append(digest)
        listed = {digest for digest, _ in self.team.history()}
        assert listed >= {each for tag in self.tags for each in self.held[tag]} - self.deleted

    def publish_old_content(self):
        contents = [self.content_of[each] for each in self.content_of if each in self.withdrawn]
        if contents:
            self.publish(self.random.choice(contents))

    def rollback(self):
        branch, before = self.team.branch, self.live()
        current = before.get(branch)
        leaving = [tag for tag in self.tags if current and before.get(tag) == current]
        ways_back = {tag: self.earlier(tag, current) for tag in leaving}
        ran = self.team.rollback()
        if branch in self.was_rolled_back and current not in self.published[branch][-1:]:
            assert "--to" in ran.expect(2).err
            return
        if ran.code:
            assert not any(ways_back.values()), ran.text
            ran.expect(2)
            return

        assert ran.row["withdrawn"] == [current]
        self.withdrawn.add(current)
        self.was_rolled_back.add(branch)
        after = self.live()
        for tag in leaving:
            assert after[tag] in (ways_back[tag] or [current])
        if ways_back[branch]:
            assert after[branch] == ways_back[branch][-1]
        for tag in self.tags:
            if after.get(tag) != before.get(tag):
                assert before[tag] in self.withdrawn and after[tag] in set(self.held[tag]) - self.withdrawn
                self.held[tag].append(after[tag])

    def earlier(self, tag, current):
        """Return the usable images that the tag held before it first held this one."""
        before = self.held[tag][: self.held[tag].index(current)]
        return [each for each in before if each not in self.withdrawn | self.deleted]

    def release(self):
        released = set(self.team.rollback("--release").expect(0).row["released"])
        own = self.withdrawn & set(self.held[self.team.branch])
        assert own - self.deleted <= released <= self.withdrawn
        contents = {self.content_of[each] for each in released - own}
        assert contents <= {(self.team.project.root / "image/payload").read_text()}, "only the checkout's own hold"
        self.withdrawn -= released

    def gc(self):
        gone = self.team.garbage("--keep", str(KEEP), "--grace", "0", "--yes")
        self.deleted |= gone
        for tag, images in self.held.items():
            usable = images if tag in self.tags else [each for each in images if each not in self.withdrawn]
            assert gone.isdisjoint(list(dict.fromkeys(reversed(usable)))[:KEEP]), tag
            assert not images or is_whole(self.team.repository, tag)

    def switch_branch(self):
        self.team.branch = self.random.choice(["main", "feature"])

    def retag(self):
        self.version += 1
        self.shared_tags = self.random.choice([[], ["latest"], ["latest", "v{version}"], ["v{version}", "latest"]])

    def rename(self):
        self.team.row["name"] = unique("row")


def check_random_operations(team, seed, steps):
    """A third of the seeds have `records` from the start, and a third get it halfway."""
    model = Model(team, seed)
    for step in range(steps):
        if step == (None, 0, steps // 2)[seed % 3]:
            team.top["records"] = "{repository}-records"
        model.step()
