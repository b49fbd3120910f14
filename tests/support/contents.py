"""What an image holds, in a form that two builds can be compared by."""

import json

# Two compilations of one source can differ in which strings they share, so bytecode goes by its header and its code.
LISTING = """
import hashlib, json, marshal, os, stat, sys

def content(path, mode):
    if not stat.S_ISREG(mode):
        return os.readlink(path) if stat.S_ISLNK(mode) else ""
    hasher = hashlib.sha256()
    with open(path, "rb") as file:
        if path.endswith(f".{sys.implementation.cache_tag}.pyc"):
            header, code = file.read(16), marshal.loads(file.read())
            hasher.update(header + code.co_filename.encode() + code.co_code)
        for chunk in iter(lambda: file.read(1 << 20), b""):
            hasher.update(chunk)
    return hasher.hexdigest()

found = {}
for folder, folders, files in os.walk(sys.argv[1]):
    folders[:] = [name for name in folders if not os.path.ismount(os.path.join(folder, name))]
    for path in (os.path.join(folder, name) for name in folders + files):
        status = os.lstat(path)
        if path not in ("/etc/hostname", "/etc/hosts", "/etc/resolv.conf"):
            fields = [stat.filemode(status.st_mode), status.st_uid, status.st_gid, content(path, status.st_mode)]
            found[os.path.relpath(path, sys.argv[1])] = fields
print(json.dumps(found))
"""


def files_in_image(project, image, folder="/"):
    """Each path's mode, owner, group and hash."""
    options = ["--rm", "--network=none", "--user=0", "--entrypoint=python"]
    return json.loads(project.docker("run", *options, image, "-IBc", LISTING, folder))


def settings_of(project, image):
    """Its config, less the labels that tell when and how its base was looked up."""
    config = json.loads(project.docker("inspect", "--format={{json .Config}}", image))
    for name in ("io.torchkiln.inputs", "org.opencontainers.image.created", "org.opencontainers.image.base.digest"):
        config["Labels"].pop(name, None)
    return config


def wheel_layers(project, image):
    """The diff id of each layer of wheels, by the names of its packages."""
    history = project.docker("history", "--no-trunc", "--format={{.CreatedBy}}", image).splitlines()
    steps = [
        step.split() for step in history if step.startswith(("COPY", "RUN", "WHEELS", "BYTECODE", "SDISTS", "FINISH"))
    ]
    diff_ids = json.loads(project.docker("inspect", "--format={{json .RootFS.Layers}}", image))
    last_first = zip(steps, reversed(diff_ids), strict=False)
    return {
        " ".join(pin.partition("==")[0] for pin in pins): diff_id
        for (keyword, *pins), diff_id in last_first
        if keyword == "WHEELS"
    }
