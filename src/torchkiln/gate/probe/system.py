"""Examines the system around torch: Python's optional modules, its certificates, and what its user can write."""

from __future__ import annotations

import contextlib
import functools
import getpass
import glob
import importlib
import os
import pwd
import stat
import tempfile
from typing import Any, Container

from .isolation import Child, attempt

# Python builds without each of these if a header is absent, and says so only in its build's log.
OPTIONAL_MODULES = ("zlib", "bz2", "lzma", "ssl", "sqlite3", "ctypes", "pyexpat")


def module_errors() -> dict[str, str]:
    errors = {name: attempt(functools.partial(importlib.import_module, name)) for name in OPTIONAL_MODULES}
    return {name: error for name, error in errors.items() if error}


def certificates() -> dict[str, Any]:
    bundles = [name for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE") if os.environ.get(name)]
    return {
        "dangling_variables": [name for name in bundles if not os.path.exists(os.environ[name])],
        **Child(lambda: [{"trusts_any": _trusts_any()}]).wait().facts,
    }


def _trusts_any() -> bool:
    import ssl

    # OpenSSL reads its file at once, and its folder only when it needs a certificate, by the hash of its name.
    folder = ssl.get_default_verify_paths().capath
    hashed = glob.glob(f"{glob.escape(folder)}/*.[0-9]") if folder else []
    return ssl.create_default_context().cert_store_stats()["x509"] > 0 or any(map(os.path.isfile, hashed))


def describe_user(installed: Container[str]) -> dict[str, Any]:
    facts: dict[str, Any] = {"closed_caches": {}}
    with contextlib.suppress(KeyError):
        facts["name"] = pwd.getpwuid(os.getuid()).pw_name
    for variable, folder in _caches(installed).items():
        if not _can_make_files_in(folder):
            facts["closed_caches"][variable] = folder

    temporary = os.environ.get("TMPDIR") or "/tmp"
    facts["closed_tmp"] = None if os.path.isdir(temporary) and _can_make_files_in(temporary) else temporary
    everyone = stat.S_IWOTH | stat.S_IXOTH
    facts["tmp_is_for_all"] = os.path.isdir("/tmp") and os.stat("/tmp").st_mode & everyone == everyone
    return facts


def _caches(installed: Container[str]) -> dict[str, str]:
    """Return the cache folders of the installed libraries, by the variable that sets each."""
    env, home = os.environ, os.path.expanduser("~")
    cache = env.get("XDG_CACHE_HOME") or f"{home}/.cache"
    defaults = {"TORCH_HOME": f"{cache}/torch", "TORCH_EXTENSIONS_DIR": f"{cache}/torch_extensions"}
    if "triton" in installed or "pytorch-triton" in installed:
        defaults["TRITON_CACHE_DIR"] = f"{env.get('TRITON_HOME') or home}/.triton/cache"
        with contextlib.suppress(KeyError, OSError):  # no name, or no folder for temporary files: facts of their own
            defaults["TORCHINDUCTOR_CACHE_DIR"] = f"{tempfile.gettempdir()}/torchinductor_{getpass.getuser()}"
    if "huggingface-hub" in installed:
        defaults["HF_HUB_CACHE"] = f"{env.get('HF_HOME') or f'{cache}/huggingface'}/hub"
    return {variable: os.path.expanduser(env.get(variable) or default) for variable, default in defaults.items()}


def _can_make_files_in(folder: str) -> bool:
    """Return whether this user can write to a folder or, if it does not exist yet, to its nearest parent."""
    nearest = os.path.abspath(folder)
    while not os.path.lexists(nearest):
        nearest = os.path.dirname(nearest)
    if not os.path.isdir(nearest):
        return False
    is_read_only = os.statvfs(nearest).f_flag & os.ST_RDONLY  # the runner's choice, and not the image's
    return bool(is_read_only) or os.access(nearest, os.W_OK | os.X_OK)
