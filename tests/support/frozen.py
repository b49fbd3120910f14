"""The repository that commit 85512cd wrote, from tests/fixtures/registry-85512cd.tar.gz.

Its rows are `plain` (signed, and rolled back), `cuda11.7-torch2.0.0` (`FROM torchkiln`, and rolled back), `both` (two
platforms) and `released` (rolled back, and released). It also has one cached wheel.
"""

import json
import tarfile

from support.published import client
from support.sandbox import ROOT
from support.staged import Team
from torchkiln.oci.answers import descriptors_in
from torchkiln.oci.manifest import Manifest


def frozen_team(folder, repository):
    """Write the contents into an empty repository, and return its project, with what is known of it as `facts`."""
    with tarfile.open(ROOT / "tests/fixtures/registry-85512cd.tar.gz") as archive:
        files = {each.name: archive.extractfile(each).read() for each in archive if each.isfile()}
    team, where = Team(folder, repository), client(repository)
    team.facts = json.loads(files["contents.json"].decode().replace("REPOSITORY", repository))
    team.rows = team.facts["rows"]
    for name, content in files.items():
        if name.startswith("project/"):
            team.project.write(name.removeprefix("project/"), content.decode())
        elif name.startswith("blobs/") and f"sha256:{name[6:]}" not in team.facts["media_types"]:
            where.put_blob(content)

    def put(reference, digest):
        manifest = Manifest(files[f"blobs/{digest[7:]}"], team.facts["media_types"][digest])
        for child in descriptors_in(manifest.body):
            put(child["digest"], child["digest"])
        where.put_manifest(reference, manifest)

    for tag, digest in team.facts["tags"].items():
        put(tag, digest)
    return team
