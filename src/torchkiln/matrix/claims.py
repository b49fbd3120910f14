"""Reads the flags of `check` into claims, with the same rules as the keys of versions.toml."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from torchkiln import compat
from torchkiln.errors import Mistakes
from torchkiln.matrix import platforms, values
from torchkiln.row import Claims
from torchkiln.target import AMD64

_Value = TypeVar("_Value")


def claims_from(
    cuda: str | None = None,
    torch: str | None = None,
    python: str | None = None,
    flavor: str | None = None,
    target_gpus: Iterable[str] = (),
    oldest_driver: str | None = None,
    waive: Iterable[str] = (),
    platform: str | None = None,
) -> Claims:
    """Return the claims that these flags make.

    Combinations of CUDA and torch are not validated, because the image already exists and the gate checks it.
    """
    mistakes = Mistakes("")

    def one(flag: str, read: Callable[[str], _Value], typed: str | None) -> _Value | None:
        with mistakes.at(flag):
            return None if typed is None else read(typed)
        return None

    def many(flag: str, read: Callable[[str], str], typed: Iterable[str]) -> tuple[str, ...]:
        results = (one(flag, read, each) for each in ([typed] if isinstance(typed, str) else typed))
        return tuple(dict.fromkeys(filter(None, results)))

    build, version = one("--cuda", values.cuda, cuda), one("--torch", values.torch, torch)
    if version and "+" in version:
        build = build or one("--torch", values.cuda, version.partition("+")[2])
    kind = one("--flavor", values.flavor, flavor) or "runtime"
    claims = Claims(
        cuda=build and compat.major_minor(build),
        torch=one("--torch", lambda version: values.torch_for(version, build), version),
        python=one("--python", values.python, python),
        flavor=kind,
        compiler=kind == "devel",
        target_gpus=many("--target-gpu", values.target_gpu, target_gpus),
        oldest_driver=one("--oldest-driver", values.driver, oldest_driver),
        waive=many("--waive", values.waiver, waive),
        platform=one("--platform", platforms.platform, platform) or AMD64.platform,
    )
    mistakes.raise_any()
    return claims
