"""Refuses a prebuilt wheel whose name shows that it was built for another torch, CUDA or Python."""

import re
from collections.abc import Collection
from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from torchkiln import compat
from torchkiln.errors import ConfigError
from torchkiln.matrix.dependencies.declared import Selection, pin_in
from torchkiln.target import AMD64, Target
from torchkiln.wording import quoted

WAIVER = "extension-broken"

_TORCH = re.compile(r"(?:torch|pyt|(?<![a-z])pt)\.?([12])(\.[0-9]+|[0-9]+)")
_CUDA = re.compile(r"(?<![a-z])cu(?:da)?\.?(1[0-9]|[89])")
_CXX11_ABI = re.compile(r"cxx11\.?abi\.?(true|false)")


def check_prebuilt(wanted: str, torch: str, target: Target, selection: Selection) -> None:
    """Raise ConfigError if a requirement names a wheel that was built for another torch, CUDA or Python."""
    if "+" not in wanted and "://" not in wanted:
        return
    parsed = Requirement(wanted)
    shown, abis = wanted, set()
    local = (pin_in(parsed) or "").partition("+")[2].lower()
    if parsed.url:
        shown = unquote(urlsplit(parsed.url).path.rpartition("/")[2])
        try:
            _, version, _, tags = parse_wheel_filename(shown)
        except (InvalidWheelFilename, ValueError):
            return
        local, abis = version.local or "", {tag.abi for tag in tags}
    other = built_for_another(local, abis, torch, target, selection.python)
    if other and selection.marker_applies(str(parsed.marker or "")):
        raise ConfigError(
            f"{quoted(shown)} is built for {other}, and the row is torch {torch} for {target.description}, "
            f"with Python {selection.python}.",
            f'Name a wheel for this row, or compile it: source_packages = ["{parsed.name}"]\n'
            f'If it works anyway, set waive = ["{WAIVER}"].',
        )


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
    if is_new == (found[1] == "true"):
        return None
    return f"the other C++ ABI (cxx11abi{found[1].upper()})"


def _other_python(abis: Collection[str], python: str) -> str | None:
    named = {f"3.{found[1]}" for abi in abis if (found := re.match("cp3([0-9]+)", abi))}
    return f"Python {min(named)}" if named and compat.major_minor(python) not in named else None
