"""`history` and `gc` on 50 rows of 20 images, behind a proxy that counts requests and gives 100 tags a page."""

import json
from collections import Counter
from datetime import datetime, timedelta, timezone
from functools import partial
from urllib.parse import parse_qs, urlsplit

import torchkiln
from support.in_process import run_here
from support.project import Project, registry_get, tags_in, unique
from support.published import NO_ENGINE, client
from support.registries import proxy
from torchkiln.building.labels import INPUTS, RECIPE
from torchkiln.fingerprint import digest
from torchkiln.oci.manifest import OCI_MANIFEST, Manifest
from torchkiln.oci.model import Image
from torchkiln.oci.referrers import EMPTY
from torchkiln.parallel import parallel_map
from torchkiln.records.entries import entry_for, file_text
from torchkiln.records.kinds import HISTORY, IMAGE, WORKING, short
from torchkiln.records.receipts import Pass, Receipt, store_receipt
from torchkiln.records.sboms import attach_sbom

IMAGES, KEEP, PAGE = 20, 5, 100
START = datetime(2026, 1, 1, tzinfo=timezone.utc)


def publish_many(repository, row):
    """Writes all that `push-all` does, for images that have no layer."""
    entries = []
    for week in range(IMAGES):
        at, recipe = START + timedelta(weeks=week), digest([row.id, week])
        labels = {RECIPE: recipe, INPUTS: json.dumps({"built": at.isoformat(), "parts": {}, "bases": {}})}
        config = json.dumps({"os": "linux", "architecture": "amd64", "config": {"Labels": labels}}).encode()
        described = {"mediaType": "application/vnd.oci.image.config.v1+json", **repository.put_blob(config)}
        body = {"schemaVersion": 2, "mediaType": OCI_MANIFEST, "config": described, "layers": []}
        manifest, passed = (
            Manifest(json.dumps(body).encode(), OCI_MANIFEST),
            Pass(gate="", at=at, on_gpu=True, device=""),
        )
        WORKING.write(repository, short(recipe), manifest)
        IMAGE.write(repository, short(manifest.digest), manifest)
        attach_sbom(
            repository, repository, manifest, json.dumps({"bomFormat": "CycloneDX", "serialNumber": recipe}).encode()
        )
        store_receipt(repository, manifest.config_digest, Receipt(passes=(passed,)))
        entry = entry_for(row.id, Image.read(repository, manifest), passed, row.tag_names, None)
        HISTORY.write_file(repository, entry.key, file_text(entries, entry))
        entries.append(entry)
    repository.put_manifest(row.tag_names[0], manifest)


def requests_for(folder, registry_address, rows, *, deletes):
    path, seen, listing = unique(), Counter(), []
    real = f"{registry_address}/{path}"

    def page(handler):
        """registry:2 gives all its tags at once."""
        url = urlsplit(handler.path)
        seen["pages" if url.path.endswith("/tags/list") else handler.command] += 1
        if not url.path.endswith("/tags/list"):
            return None
        last = parse_qs(url.query).get("last", [""])[0]
        if not last:
            listing[:] = sorted(registry_get(real, "tags/list").json()["tags"])
        rest = [tag for tag in listing if tag > last]
        link = {"Link": f'<{url.path}?n={PAGE}&last={rest[PAGE - 1]}>; rel="next"'} if rest[PAGE:] else {}
        handler.reply(200, json.dumps({"tags": rest[:PAGE]}).encode(), link)
        return True

    def counted(*arguments):
        seen.clear()
        document = run_here(project, *arguments, "--json").expect(0).json
        print(rows, "rows:", *arguments, dict(seen))
        return document, seen.copy()

    with proxy(registry_address, page) as address:
        project = Project(folder / path, NO_ENGINE).write("Dockerfile", "FROM scratch\n")
        table = f'cuda = "11.7"\ntorch = "2.0.0"\ndockerfile = "Dockerfile"\nvars.n = {list(map(str, range(rows)))}'
        project.write("versions.toml", f'repository = "{address}/{path}"\n[[matrix]]\n{table}\n')
        client(real).put_blob(EMPTY)
        parallel_map(partial(publish_many, client(real)), torchkiln.load(project.root / "versions.toml"))
        tags = len(tags_in(real))

        history, for_history = counted("history")
        assert [len(row["images"]) for row in history["rows"]] == [IMAGES] * rows
        assert for_history["pages"] == -(-tags // PAGE)
        assert for_history.total() - for_history["pages"] <= 1 + 4 * rows, "none for each image"
        listed, for_gc = counted("gc")
        assert sum(each["kind"] == "image" for each in listed["manifests"]) == rows * (IMAGES - KEEP)
        if not deletes:
            return [for_history.total(), for_gc.total()]
        _, for_deleting = counted("gc", "--yes")
        assert [len(row["images"]) for row in counted("history")[0]["rows"]] == [KEEP] * rows
        assert len(tags_in(real)) == rows * (1 + 6 * KEEP)
    return [each.total() for each in (for_history, for_gc, for_deleting)]


def test_requests_grow_linearly(tmp_path, registry_address):
    # registry:2 reads every tag for each deletion, so the largest repository is only listed.
    few, some, many = (requests_for(tmp_path, registry_address, rows, deletes=rows < 50) for rows in (2, 4, 50))
    assert all(large <= 2 * small for small, large in zip(few, some, strict=True))
    assert all(large <= 25 * small for small, large in zip(few[:2], many, strict=True))
