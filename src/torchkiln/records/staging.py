"""Records when an image was staged, which its labels do not show: it may have been built long before."""

import json
from datetime import datetime, timezone

from torchkiln.oci.model import Image
from torchkiln.oci.registry import Repository
from torchkiln.records.kinds import STAGED, short, timed_key


def mark_staged(staging: Repository, image: Image) -> None:
    """Write a tag that names the image and the time. `gc` then spares the image, in any repository, for `--grace`."""
    key = timed_key(short(image.manifest.digest), datetime.now(timezone.utc))
    if image.source is staging:
        STAGED.write(staging, key, image.manifest)
    else:
        STAGED.write_file(staging, key, json.dumps({"staged": key}))
