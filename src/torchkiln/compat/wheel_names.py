"""What a wheel's name says that it was built for, as in 2.8.3+cu12torch2.8cxx11abiTRUE or 2.1.2+pt28cu128."""

import re
from collections.abc import Collection

from torchkiln import compat
from torchkiln.target import AMD64, Target

_TORCH = re.compile(r"(?:torch|pyt|(?<![a-z])pt)\.?([12])(\.[0-9]+|[0-9]+)")
_CUDA = re.compile(r"(?<![a-z])cu(?:da)?\.?(1[0-9]|[89])")
_CXX11_ABI = re.compile(r"cxx11\.?abi\.?(true|false)")


def built_for_another(local: str, abis: Collection[str], torch: str, target: Target, python: str) -> str | None:
    """Return what a wheel was built for, such as "torch 2.8", if that differs from the row.

    `local` is the part of the wheel's version after the plus sign, such as cu12torch2.8cxx11abiTRUE or pt28cu128.
    """
    return (
        _other_torch(local, torch, is_stable_abi="abi3" in abis)
        or _other_cuda(local, target)
        or _other_cxx11_abi(local, torch, target)
        or _other_python(abis, python)
    )


def _other_torch(local: str, torch: str, *, is_stable_abi: bool) -> str | None:
    found = _TORCH.search(local)
    if not found:
        return None
    major, digits = int(found[1]), found[2]
    # With no dots, 210 is 2.10 or 2.1.0.
    minors = [digits[1:]] if digits.startswith(".") else [digits, digits[:-1]]
    named = [(major, int(minor)) for minor in minors if re.fullmatch("[0-9]|[12][0-9]", minor)]
    ours = compat.numbers(torch)[:2]
    if not named or ours in named or (is_stable_abi and min(named) < ours):
        return None
    return "torch {}.{}".format(*min(named, key=lambda each: each > compat.numbers(compat.newest_release())))


def _other_cuda(local: str, target: Target) -> str | None:
    """Return the wheel's CUDA major version if it is not the row's. Minor versions are compatible."""
    found = _CUDA.search(local)
    if found and found[1] != (target.cuda or "").partition(".")[0]:
        return f"CUDA {found[1]}"
    return None


def _other_cxx11_abi(local: str, torch: str, target: Target) -> str | None:
    found, release = _CXX11_ABI.search(local), compat.numbers(torch)[:2]
    if not found:
        return None
    is_new = release >= (2, 7) or (release == (2, 6) and target.cuda == "12.6")
    if not is_new and target.architecture != AMD64:  # builds for other architectures changed ABI in other releases
        return None
    return None if is_new == (found[1] == "true") else f"the other C++ ABI (cxx11abi{found[1].upper()})"


def _other_python(abis: Collection[str], python: str) -> str | None:
    named = {f"3.{found[1]}" for abi in abis if (found := re.match("cp3([0-9]+)", abi))}
    return f"Python {min(named)}" if named and compat.major_minor(python) not in named else None
