"""Runs in a build: writes what decides which wheels this Python takes, and where their files go."""

import json
import os
import platform
import sys
import sysconfig


def glibc() -> str:
    try:
        return (os.confstr("CS_GNU_LIBC_VERSION") or "").rpartition(" ")[2]
    except (OSError, ValueError):
        return ""


if __name__ == "__main__":
    facts = {
        "implementation": sys.implementation.name,
        "minor": sys.version_info.minor,
        "abi_flags": sys.abiflags,
        "glibc": glibc(),
        "machine": platform.machine(),
        "folders": sorted({sysconfig.get_path("purelib"), sysconfig.get_path("platlib")}),
    }
    with open("/facts.json", "w", encoding="utf-8") as file:
        json.dump(facts, file)
