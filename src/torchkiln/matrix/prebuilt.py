"""Refuses a prebuilt wheel whose name says that it is for another row."""

from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from torchkiln.compat.wheel_names import built_for_another
from torchkiln.errors import ConfigError
from torchkiln.matrix.dependencies.declared import Selection, pin_in
from torchkiln.target import Target
from torchkiln.wording import quoted

WAIVER = "extension-broken"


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
