"""Where the bytes of one of torchkiln's images are, from its history."""

from collections import Counter
from collections.abc import Sequence

from torchkiln.building.outline import WHEELS_IN_HISTORY
from torchkiln.wording import size_text

SMALLEST_SHOWN = 1e6


def breakdown(steps: Sequence[tuple[str, int]]) -> str:
    """The largest part first. `steps` are each step's text and size."""
    # The base may be one of torchkiln's images too.
    system = max((n for n, (text, _) in enumerate(steps) if "/run/torchkiln/system.sh packages" in text), default=None)
    if system is None:
        return ""
    sizes = Counter({"the base": sum(size for _, size in steps[:system]), "apt's packages": steps[system][1]})
    is_ours = True
    for text, size in steps[system + 1 :]:
        sizes[_part(text) if is_ours else "your Dockerfile"] += size
        is_ours = is_ours and "/run/torchkiln/login.py" not in text
    return ", ".join(f"{part} {size_text(size)}" for part, size in sizes.most_common() if size >= SMALLEST_SHOWN)


def _part(step: str) -> str:
    keyword, *words = step.split() or [""]
    if keyword == WHEELS_IN_HISTORY:
        name = words[0].partition("==")[0] if len(words) == 1 else ""
        if name.startswith("nvidia-"):
            return "NVIDIA's libraries"
        return name if name in ("torch", "triton") else "other packages"
    if step.startswith(("COPY / /", "COPY /out/bytecode/")):
        return "bytecode"
    return "packages that the builder installed" if step.startswith("COPY /out/") else "the rest"
