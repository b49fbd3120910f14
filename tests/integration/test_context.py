"""What of a context reaches an image, on a real engine."""

import io
import os
import subprocess
import tarfile

import pytest

from support.project import small_project, unique
from torchkiln import load
from torchkiln.building.bases import Base
from torchkiln.building.build import Build, build_image
from torchkiln.building.labels import staleness
from torchkiln.building.local_images import LocalImages
from torchkiln.building.spec import build_spec
from torchkiln.engine.images import remove_names
from torchkiln.oci.store import ContentStore
from torchkiln.progress import Progress


@pytest.fixture
def project(tmp_path, engine):
    project = small_project(tmp_path, None)
    yield project
    last = spec(project)
    remove_names(engine, [*LocalImages(engine).earlier(last), last.local_name])


def spec(project):
    return build_spec(load(project.root / "versions.toml")[0], None)


def files_in(project, image):
    """Those under /app, with their contents."""
    container = project.docker("create", image, "none")
    copied = subprocess.run(["docker", "cp", f"{container}:/app/.", "-"], capture_output=True)
    project.docker("rm", container)
    with tarfile.open(fileobj=io.BytesIO(copied.stdout)) as archive:
        files = [each for each in archive if each.isfile()]
        return {os.path.normpath(each.name): archive.extractfile(each).read().decode() for each in files}


def test_the_image_has_what_was_hashed_and_no_secret(project):
    project.write("image/Dockerfile", "FROM scratch\nCOPY . /app\n").write("image/token", "hunter22")
    project.write("image/.dockerignore", "*").write("image/Dockerfile.dockerignore", "*ocker*\n!token")
    project.edit("versions.toml", "[[matrix]]", 'secrets = "id=image/token"\n[[matrix]]')
    for payload in (unique(), unique()):
        project.write("image/payload", payload)
        os.utime(project.root / "image/payload", (1e9, 1e9))  # the same size and time, as after `cp -p`
        ran = project.run("build", "--json", hooks={"after:prepare": "echo edited >image/payload"})
        assert files_in(project, ran.expect(0).row["image"]) == {"payload": payload}


@pytest.mark.parametrize("source", [".", "payload"])
def test_what_a_bases_onbuild_step_reads_is_built_and_watched(project, engine, source):
    base = f"{unique()}:1"
    project.write("base/Dockerfile", f"FROM scratch\nCOPY Dockerfile /\nONBUILD COPY {source} /app/\n")
    project.docker("buildx", "build", "--load", "--tag", base, "base")
    project.write("image/Dockerfile", f"FROM {base}\nWORKDIR /{unique()}\n").write("image/payload", "old")
    with Progress().step("build") as step:
        image = build_image(
            Build(spec(project), {base: Base("", base)}, LocalImages(engine), ContentStore("test")), step
        )
    assert files_in(project, image.reference)["payload"] == "old"
    labels = image.labels
    assert staleness(labels, spec(project), None) is None
    project.write("image/payload", "new")
    assert staleness(labels, spec(project), None).reason == "the context changed (payload)"
    project.docker("rmi", base)
