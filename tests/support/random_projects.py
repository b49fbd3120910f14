"""Random projects on three loopback indexes whose packages have the same names, locked by uv and by torchkiln."""

import hashlib
import json
import os
import random
import subprocess
import sys
from contextlib import closing

import pytest
import uv

from support.index import only_index, small_index
from support.project import Project
from support.versus_uv import differences, uv_choice
from torchkiln import load
from torchkiln.layers.download import Downloader
from torchkiln.layers.python import Python
from torchkiln.lock.network import host_network
from torchkiln.lock.resolve import write_lock

NAMES = [f"lib-{letter}" for letter in "abcdef"]
PRIVATE = ("one", "two")
ROW = '[[matrix]]\ncuda = "11.7"\ntorch = "2.0.0"\n'


def fill(index, chance):
    """Add each name to the public index and to some private ones. Return the private indexes that have each."""
    having = {}
    for number, name in enumerate(NAMES):
        having[name] = [folder for folder in PRIVATE if chance.random() < 0.7]
        for folder in ["simple", *having[name]]:
            with_hash = folder == "simple" or chance.random() < 0.7
            for version in chance.sample(["1.0", "2.0", "9.0"], chance.randint(1, 2)):
                requires = [other for other in NAMES[number + 1 :] if chance.random() < 0.35]
                files = {f"{name}.txt": folder}
                index.add(name, version, folder=folder, requires=requires, files=files, with_hash=with_hash)
    return having


def pyproject(index, having, chance):
    direct, for_development = chance.sample(NAMES[:4], 2), chance.sample(NAMES, 2)
    text = f'[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.10"\ndependencies = {json.dumps(direct)}\n'
    text += f"[dependency-groups]\ndev = {json.dumps(for_development)}\n[tool.uv]\n"
    if chance.random() < 0.3:
        text += f'override-dependencies = ["{chance.choice(NAMES)}>=1"]\n'
    for name in NAMES:
        if having[name] and chance.random() < 0.6:
            text += f'sources.{name}.index = "{chance.choice(having[name])}"\n'
    for folder in chance.sample(PRIVATE, 2):
        explicit = json.dumps(chance.random() < 0.7)
        text += f'[[tool.uv.index]]\nname = "{folder}"\nurl = "{index.url}/{folder}"\nexplicit = {explicit}\n'
    return text


def check_against_uv(seed, folder):
    """Assert that a row locks and downloads the files that `uv lock` chooses, from each kind of file."""
    chance = random.Random(seed)
    with small_index() as index, pytest.MonkeyPatch.context() as patch:
        having = fill(index, chance)
        searched = [f"{index.url}/{each}" for each in chance.sample(["simple", *PRIVATE], chance.choice([0, 0, 2, 3]))]
        env = only_index(index.url, os.environ) | {"UV_DEFAULT_INDEX": f"{index.url}/simple"}
        for name, value in {**env, "UV_INDEX": " ".join(searched)}.items():
            patch.setenv(name, value)
        project = Project(folder).write("app/pyproject.toml", pyproject(index, having, chance))
        for command in (["lock"], ["export", "--frozen", "--no-dev", "--output-file=pylock.toml"]):
            command = [uv.find_uv_bin(), *command, "--quiet", "--python", sys.executable]
            subprocess.run(command, cwd=folder / "app", env={**os.environ, "UV_NO_CONFIG": "0"}, check=True)

        for name in ("pyproject.toml", "uv.lock", "pylock.toml"):
            if name == "pylock.toml":  # it declares no index, so the machine has to know them
                patch.setenv("UV_INDEX", " ".join(f"{index.url}/{each}" for each in ["simple", *PRIVATE]))
            (row,) = load(project.write("versions.toml", f'requirements = "app/{name}"\n{ROW}').root / "versions.toml")
            chosen, lock = uv_choice(row, "app/uv.lock"), write_lock(row, upgrade=True)
            assert differences(chosen, lock) == [], name
            assert {pin.name for pin in lock.pins}.intersection(NAMES) == chosen.keys(), name
            with closing(Downloader(host_network(row), folder)) as downloader:
                for pin in (pin for pin in lock.pins if pin.name in NAMES):
                    path = downloader.find(pin, Python(10, "", 36, "x86_64")).url.removeprefix(index.url)
                    assert {hashlib.sha256(index.files[path]).hexdigest()} == chosen[pin.name][1], name
