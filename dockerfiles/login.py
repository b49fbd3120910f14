"""Runs last in a build: gives the image's variables to login shells, ssh and `su -`, which start without them.

On a notebook base it also makes Jupyter's Python kernel the image's own Python.

login.py [NAME ...]   the names are those of the row's `env`
"""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

# By name, as a build's environment also holds its proxies, with their passwords.
NAMES = (
    *("VIRTUAL_ENV", "PIP_CONSTRAINT", "UV_CONSTRAINT", "LD_LIBRARY_PATH", "LIBRARY_PATH"),
    *("CUDA_HOME", "TORCH_CUDA_ARCH_LIST"),
)
OF_THE_USER = ("HOME", "USER", "LOGNAME", "SHELL")
# The base's packages, such as ipykernel and pandas, come after the image's own.
START_KERNEL = "import site; site.addsitedir({!r}); from ipykernel.kernelapp import main; main()"


def write_profile(path: str, variables: dict[str, str]) -> None:
    """/etc/profile resets PATH. Any other variable that is still set was meant, as with `docker run --env`."""
    lines = [f'case ":$PATH:" in *:{sys.prefix}/bin:*) ;; *) export PATH={shlex.quote(path)}:"$PATH" ;; esac']
    for name, value in variables.items():
        lines.append(f'[ -n "${{{name}+set}}" ] || export {name}={shlex.quote(value)}')
    Path("/etc/profile.d").mkdir(exist_ok=True)
    Path("/etc/profile.d/torchkiln.sh").write_text("\n".join(lines) + "\n", "utf-8")


def follow_conda() -> None:
    """Put the image's Python first again in each user's shell that activates conda after the profile."""
    for bashrc in [Path("/root/.bashrc"), Path("/etc/skel/.bashrc"), *Path("/home").glob("*/.bashrc")]:
        if bashrc.is_file() and b"conda" in bashrc.read_bytes():
            with bashrc.open("a") as file:
                file.write(f'\nexport PATH={sys.prefix}/bin:"$PATH"\n')


def redirect_kernel() -> None:
    """Make the default kernel of the base's Jupyter run the Python that has torch."""
    others = [folder for folder in os.get_exec_path() if not folder.startswith(f"{sys.prefix}/")]
    jupyter = shutil.which("jupyter", path=os.pathsep.join(others))
    if jupyter is None:
        return
    prefix = Path(jupyter).resolve().parents[1]
    kernel = prefix / "share/jupyter/kernels/python3/kernel.json"
    if not kernel.is_file():
        return
    # Another Python's packages cannot be borrowed, so the row must then bring ipykernel.
    borrowed = sorted(prefix.glob(f"lib/python3.{sys.version_info.minor}/*-packages"))
    start = ["-c", START_KERNEL.format(str(borrowed[0]))] if borrowed else ["-m", "ipykernel_launcher"]
    settings = {**json.loads(kernel.read_bytes()), "argv": [sys.executable, *start, "-f", "{connection_file}"]}
    kernel.write_text(json.dumps(settings, indent=1), "utf-8")


def write_environment(variables: dict[str, str]) -> None:
    """`ssh HOST COMMAND` reads no profile, only this file of PAM's. It has no way to escape a character."""
    with open("/etc/environment", "a", encoding="utf-8") as file:
        for name, value in variables.items():
            if not re.search(r'["#\\\n]', value):
                file.write(f'{name}="{value}"\n')


if __name__ == "__main__":
    names = [name for name in (*NAMES, *sys.argv[1:]) if name.isidentifier() and name not in ("PATH", *OF_THE_USER)]
    variables = {name: os.environ[name] for name in names if name in os.environ}
    write_profile(os.environ["PATH"], variables)
    follow_conda()
    redirect_kernel()
    write_environment({"PATH": os.environ["PATH"], **variables})
