"""Reads this machine's settings for pip and uv, and its .netrc."""

import configparser
import netrc
import os
from collections.abc import Iterator
from pathlib import Path

import tomli
from pydantic import BaseModel, Field, ValidationError

from torchkiln.errors import ConfigError


class UvIndex(BaseModel):
    url: str = ""
    name: str = ""
    default: bool = False
    explicit: bool = False


class UvTable(BaseModel):
    index: list[UvIndex] = []
    index_url: str = Field("", alias="index-url")
    extra_index_url: list[str] = Field([], alias="extra-index-url")

    @property
    def urls(self) -> list[str]:
        return [*(index.url for index in self.index), self.index_url, *self.extra_index_url]


class _UvSettings(UvTable):
    pip: UvTable | None = None


class _Tools(BaseModel):
    uv: _UvSettings | None = None


class _Pyproject(BaseModel):
    tool: _Tools = _Tools()


def _config_folders() -> list[Path]:
    """Return the system's and the user's configuration folders, from the lowest precedence to the highest."""
    system = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    user = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    return [*map(Path, system), Path.home() / "Library" / "Application Support", Path(user)]


def pip_files() -> list[Path]:
    """Return the paths of pip's configuration files, from the lowest precedence to the highest."""
    files = [Path("/etc/pip.conf"), *(folder / "pip" / "pip.conf" for folder in _config_folders())]
    files.insert(-1, Path.home() / ".pip" / "pip.conf")
    if venv := os.environ.get("VIRTUAL_ENV"):
        files.append(Path(venv, "pip.conf"))
    if chosen := os.environ.get("PIP_CONFIG_FILE"):
        files = [] if chosen == os.devnull else [*files, Path(chosen)]
    return files


def pip_settings() -> dict[str, str]:
    parser = configparser.RawConfigParser()
    for file in pip_files():
        try:
            parser.read(file, encoding="utf-8-sig")
        except (configparser.Error, UnicodeError):  # its text may quote a password
            raise ConfigError(f"{file} is not a valid pip configuration.", "Try `pip config list`.") from None
    pairs = [pair for section in ("global", "install") if parser.has_section(section) for pair in parser.items(section)]
    pairs += [(name[4:], value) for name, value in os.environ.items() if name.startswith("PIP_") and value]
    return {key.lower().replace("_", "-"): value.strip() for key, value in pairs}


def uv_files(root: Path) -> list[Path]:
    """Return the paths of uv's configuration files, from the highest precedence to the lowest."""
    files = [root / "uv.toml", root / "pyproject.toml"]
    files += [folder / "uv" / "uv.toml" for folder in [*reversed(_config_folders()), Path("/etc")]]
    if chosen := os.environ.get("UV_CONFIG_FILE"):
        files = [Path(chosen)]
    return files


def uv_tables(root: Path) -> Iterator[UvTable]:
    for file in uv_files(root):
        if file.is_file() and not os.environ.get("UV_NO_CONFIG") and (settings := _uv_settings(file)):
            yield from filter(None, [settings.pip, settings])


def _uv_settings(file: Path) -> _UvSettings | None:
    try:
        document = tomli.loads(file.read_text(encoding="utf-8-sig"))
        if file.name == "pyproject.toml":
            return _Pyproject.model_validate(document).tool.uv
        return _UvSettings.model_validate(document)
    except (tomli.TOMLDecodeError, UnicodeError, RecursionError) as error:
        raise ConfigError(f"{file} is not valid TOML: {error}") from error
    except ValidationError as error:  # its text may quote a password
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise ConfigError(f"In {file}, {key} is not a valid setting of uv.", "Correct it, or leave it out.") from None


def netrc_logins() -> dict[str, tuple[str, str]]:
    """Return the user name and password for each host in .netrc."""
    try:
        hosts = netrc.netrc(os.environ.get("NETRC") or str(Path.home() / ".netrc")).hosts
    except (OSError, netrc.NetrcParseError, UnicodeError, RuntimeError):  # the last: no home folder
        return {}
    return {host: (user, password or "") for host, (user, _, password) in hosts.items()}
