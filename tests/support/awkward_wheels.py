"""Provides a row with overlapping wheels, a respelled .data folder and signed URLs, and checks its image."""

import gzip
import json
import os
from contextlib import contextmanager

from support.contents import files_in_image
from support.index import LARGE, only_index, sdist, small_index, wheel
from support.project import Project, registry_get, tags_in
from support.wheels import DATA, EVERY_KIND, FILENAME, make_wheel

ROW = '[[matrix]]\ncuda = "11.3"\ntorch = "1.12.0"\ntags = "one"\n'
SIGNATURE = "Zq7madeUpXk9w"
# For each module, the packages that contain it. The last must win. All sources of a module have one size, so that
# Python would accept the bytecode of the wrong one.
OVERLAPS = {
    "among_small": [f"small-{letter}" for letter in "abcdefgh"],
    "large_wins": ["runtime", "runtime-gpu"],
    "small_wins": ["runtime-gpu", "small-a"],
    "nvidia_loses": ["nvidia-small", "early"],
    "torch_wins": ["zzz", "torchaudio"],
    "wheel_wins": ["signed-source", "small-b"],
    "sdist_wins": ["runtime", "signed-source"],
}
NAMES = sorted({name for names in OVERLAPS.values() for name in names})


def files_of(name):
    files = {f"{module}.py": f"OWNER = {name!r}".ljust(40) for module, names in OVERLAPS.items() if name in names}
    return files | {"identical.py": ""} | ({"weights": LARGE} if name == "runtime-gpu" else {})


def published_bytes(repository):
    """Yield every manifest and config, and every small blob unpacked. The base's layers are larger."""
    for tag in tags_in(repository):
        manifest = registry_get(repository, f"manifests/{tag}")
        yield manifest.content
        for blob in [manifest.json().get("config"), *manifest.json().get("layers", [])]:
            if blob and blob["size"] < 5_000_000:
                data = registry_get(repository, f"blobs/{blob['digest']}").content
                yield gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data


@contextmanager
def awkward_project(root, repository):
    with small_index() as index:
        for name in set(NAMES) - {"signed-source", "torchaudio"}:
            index.add(name, "1.0", files=files_of(name))
        index.add("torchaudio", "0.12.0+cu113", folder="cu113", files=files_of("torchaudio"))
        respelled = {name.replace(DATA, DATA.lower()): entry for name, entry in EVERY_KIND.items()}
        index.add_file("my-pkg", FILENAME, make_wheel(respelled))
        packages = ["my-pkg", *(name for name in NAMES if name != "signed-source")]
        for name, (filename, data) in {
            "signed": wheel("signed", "1.0"),
            "signed-source": sdist("signed-source", files=files_of("signed-source")),
        }.items():
            path = f"/files/{filename}?sp=r&sig={SIGNATURE}"
            index.files[path] = data
            packages.append(f"{name} @ {index.url}{path}")
        env = {"DOUBLE_GATE": "1", "DOUBLE_GPU": "1", "TORCHKILN_NETWORK": "host", "TORCHKILN_TORCH_INDEX": index.url}
        project = Project(root, {**only_index(index.url, os.environ), **env})
        yield project.write("versions.toml", f'repository = "{repository}"\npackages = {json.dumps(packages)}\n{ROW}')
    project.run("clean", "--file=versions.toml")


def publish_and_check(project, repository, where):
    """Publish the row with the layers of the "host" or the "engine". Return the run's output and the image's files."""
    output = project.run("push-all", "--force", TORCHKILN_LAYERS=where).expect(0).text
    assert ("The builder installs the wheels" in output) == (where == "engine")
    project.docker("pull", image := f"{repository}:one")
    code = f"for module in {list(OVERLAPS)}: print(__import__(module).OWNER)"
    owners = project.docker("run", "--rm", image, "python", "-c", code).split()
    files = files_in_image(project, image, "/opt/torchkiln")
    project.docker("rmi", image)

    assert owners == [names[-1] for names in OVERLAPS.values()], owners
    assert {"bin/rewritten", "share/one.txt"} <= files.keys()
    published = b"".join(published_bytes(repository))
    assert b'signed-1.0-py3-none-any.whl"' in published and b'signed-source-1.0.tar.gz"' in published
    assert b"CycloneDX" in published
    assert SIGNATURE.encode() not in published
    return output, files
