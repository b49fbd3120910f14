"""Provides the values that environment markers (PEP 508) have inside an image."""

from torchkiln import compat
from torchkiln.target import AMD64, Architecture

_LINUX = {
    "implementation_name": "cpython",
    "os_name": "posix",
    "platform_python_implementation": "CPython",
    "platform_system": "Linux",
    "sys_platform": "linux",
}


def marker_environment(python: str, architecture: Architecture = AMD64) -> dict[str, str]:
    """Return the marker values for a Linux image with this Python and architecture, regardless of this machine's."""
    short = compat.major_minor(python)
    full = f"{short}.0" if python == short else python
    return {**_LINUX, "platform_machine": architecture.uname, "python_version": short, "python_full_version": full}
