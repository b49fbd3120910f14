"""Two machines: one with the classic image store, one with containerd's."""

import json

import pytest

from support.project import digest_in, publish_new_base, registry_get, small_project, tags_in, unique


@pytest.fixture(params=["classic to containerd", "containerd to classic"])
def machines(request, tmp_path, repository, second_engine):
    """A builder with no GPU and a tester with one, and a staging repository in another registry."""
    staging = f"{second_engine['SANDBOX_REGISTRY']}/{unique()}"
    first, second = ({}, second_engine) if request.param.startswith("classic") else (second_engine, {})
    source = small_project(tmp_path / "source", repository, f'staging = "{staging}"')
    pair = source.clone(tmp_path / "builder", {**first, "DOUBLE_GPU": ""}), source.clone(tmp_path / "tester", second)
    yield *pair, staging
    for project in pair:
        project.run("clean", "--file", "versions.toml")


def test_the_staged_bytes_are_the_published_bytes_though_the_base_moves(machines, repository):
    builder, tester, staging = machines
    base = f"{repository}-base:1"

    for project in (builder, tester):
        project.edit("image/Dockerfile", "scratch", base)
    publish_new_base(builder, base)
    staged = builder.run("stage", "--json").expect(0).row["digest"]
    assert tags_in(repository) == set()
    publish_new_base(builder, base)

    published = tester.run("push-all", "--no-build", "--json").expect(0).row
    assert (published["action"], published["tested"]["on_gpu"]) == ("retest", True)
    assert published["digest"] == digest_in(repository, "one") == staged
    assert registry_get(staging, f"manifests/{staged}").ok
    tester.docker("pull", f"{repository}:one")
    tester.docker("rmi", f"{repository}:one")

    # The next week: the same recipe, on the new base.
    restaged = builder.run("stage", "--json").expect(0).row["digest"]
    assert restaged != staged
    assert tester.run("push-all", "--no-build", "--json").expect(0).row["digest"] == restaged
    assert builder.run("push-all", "--json").expect(0).row["action"] == "nothing"


def test_an_image_swapped_under_its_working_tag_is_never_published_as_tested(machines, repository):
    builder, tester, staging = machines
    staged = builder.run("stage", "--json").expect(0).row
    (working,) = tags_in(staging)
    builder.write("swap/Dockerfile", f"FROM {staged['image']}\nENV BROKEN=yes\n")  # inherits the labels
    builder.docker("buildx", "build", "--provenance=false", "--load", "--tag", f"{staging}:swap", "swap")
    builder.docker("push", f"{staging}:swap")
    builder.docker("rmi", f"{staging}:swap")
    swap = registry_get(staging, "manifests/swap")
    (tester.root / "swap.json").write_bytes(swap.content)
    url = f"http://{staging.replace('/', '/v2/', 1)}/manifests/{working}"
    kind = json.loads(swap.content)["mediaType"]
    put = f"curl -fsS --noproxy '*' -X PUT -H 'Content-Type: {kind}' --data-binary @swap.json {url}"

    tester.run("push-all", "--no-build", hooks={"after:run_gate": put}).expect(0)
    assert digest_in(staging, working) == digest_in(staging, "swap")
    assert digest_in(repository, "one") == staged["digest"]

    # Swapped before the gate, it is gated as what it is.
    tester.run("push-all", "--no-build", TORCHKILN_REPOSITORY=f"{repository}-next").expect(1)
    assert tags_in(f"{repository}-next") == set()
