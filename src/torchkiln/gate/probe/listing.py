"""Lists every package in the image for its SBOM, each as kind|name|version|architecture|source|source version."""

from __future__ import annotations

import glob
import os
import re
import subprocess
import sys
from contextlib import suppress
from typing import Iterable

from .distributions import Distribution, text_of

# In shell, as a manylinux image is gated without Python. It never fails.
SYSTEM_SCRIPT = r"""
(. /etc/os-release && echo "os|$ID|$VERSION_ID|||") 2>/dev/null || true
dpkg-query -Wf '${db:Status-Status} deb|${Package}|${Version}|${Architecture}|${source:Package}|${source:Version}\n' \
  2>/dev/null | grep -Ev '^(not-installed|config-files) ' | cut -d ' ' -f 2- || true
rpm -qa --qf 'rpm|%{NAME}|%{EPOCHNUM}:%{VERSION}-%{RELEASE}|%{ARCH}|%{SOURCERPM}|\n' 2>/dev/null || true
"""


def entries(installed: Iterable[Distribution]) -> list[str]:
    return [*(f"pypi|{each.name}|{_version(each)}|||" for each in installed), *_conda(), *_system()]


def _version(distribution: Distribution) -> str:
    """Return the version in a distribution's metadata, as its folder's name may lack it or spell it differently."""
    folder = distribution.folder
    metadata = text_of(f"{folder}/METADATA") or text_of(f"{folder}/PKG-INFO") or text_of(folder)
    declared = re.search(r"(?m)^Version: *(\S+)", metadata)
    return declared.group(1) if declared else distribution.version


def _conda() -> list[str]:
    files = glob.glob(f"{glob.escape(sys.base_prefix)}/conda-meta/*-*-*.json")
    return ["conda|{}|{}|||".format(*os.path.basename(file).rsplit("-", 2)) for file in files]


def _system() -> list[str]:
    with suppress(OSError, subprocess.TimeoutExpired):
        done = subprocess.run(SYSTEM_SCRIPT, shell=True, capture_output=True, errors="replace", timeout=60)
        return done.stdout.split()
    return []
