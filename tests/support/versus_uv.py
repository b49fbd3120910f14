"""Compares torchkiln's locks with what uv chooses for the same files.

    python tests/support/versus_uv.py FOLDER

Each folder in FOLDER is a project, with a versions.toml of one row whose `requirements` names one file.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import tomli
import uv
from packaging.markers import Marker

from torchkiln import KilnError, compat, load
from torchkiln.compat.markers import marker_environment
from torchkiln.lock.resolve import write_lock
from torchkiln.matrix.dependencies.torch_pins import goes_with_torch


def uv_choice(row, name):
    """Return the version and the hashes of each package that uv installs in this row, from that file of its project."""
    python, path = f"{row.python}.99", row.root / name
    with tempfile.TemporaryDirectory() as folder:
        command = ["export", "--frozen", "--no-default-groups"]
        if path.name != "uv.lock":
            pins = Path(folder, "torch.txt")
            partners = {"torch": row.torch, **compat.partners(row.torch, row.cuda)}
            pins.write_text("".join(f"{package}=={version}\n" for package, version in partners.items()))
            command = ["pip", "compile", path.name, f"--constraint={pins}", f"--python-version={python}"]
            command += [
                "--python-platform=x86_64-manylinux_2_36",
                *(f"--no-sources-package={each}" for each in [*partners, "triton"]),
            ]
        command = [uv.find_uv_bin(), *command, "--format=pylock.toml", "--python", sys.executable]
        env = {**os.environ, "UV_NO_CONFIG": "0"}
        text = subprocess.run(command, cwd=path.parent, env=env, stdout=subprocess.PIPE, check=True, text=True).stdout
    chosen = {}
    for package in tomli.loads(text)["packages"]:
        if "marker" not in package or Marker(package["marker"]).evaluate(marker_environment(python)):
            files = [*package.get("wheels", ()), *(package[kind] for kind in ("sdist", "archive") if kind in package)]
            if files and not goes_with_torch(package["name"]):
                chosen[package["name"]] = package.get("version"), {file["hashes"]["sha256"] for file in files}
    return chosen


def differences(chosen, lock):
    """Return a line for each of uv's packages that the lock lacks, or has none of uv's files of."""
    pins = {pin.name: pin for pin in lock.pins}
    lines = []
    for name, (version, hashes) in chosen.items():
        if name not in pins or hashes.isdisjoint(pins[name].hashes):
            lines.append(f"{name}: uv has {version}, and torchkiln {pins[name].version if name in pins else 'none'}")
    return lines


def main(folder):
    failed = False
    for matrix in sorted(Path(folder).glob("*/versions.toml")):
        name = tomli.loads(matrix.read_text())["requirements"]
        try:
            (row,) = load(matrix)
            chosen = uv_choice(row, name)
            lines = differences(chosen, write_lock(row, upgrade=True))
            print(f"{matrix.parent.name}, {name}: {len(chosen)} packages, {len(lines)} differ")
        except (KilnError, subprocess.CalledProcessError) as error:
            lines = [f"{matrix.parent.name}, {name}: {error}"]
        print("".join(f"  {line}\n" for line in lines), end="", flush=True)
        failed |= bool(lines)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
