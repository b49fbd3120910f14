"""Picks the reader for a file by its name."""

import re
from pathlib import Path

from torchkiln.errors import ConfigError
from torchkiln.files import find
from torchkiln.matrix.dependencies import pylock, pyproject, uv_lock
from torchkiln.matrix.dependencies.declared import Declared, Selection
from torchkiln.matrix.dependencies.requirements_txt import RequirementsReader
from torchkiln.wording import listed, quoted

_WRITTEN_BY = {
    "poetry.lock": "poetry export --output requirements.txt",
    "pdm.lock": "pdm export --output requirements.txt",
    "Pipfile": "pipenv requirements > requirements.txt",
    "Pipfile.lock": "pipenv requirements > requirements.txt",
    "setup.py": "uv pip compile setup.py --output-file requirements.txt",
    "setup.cfg": "uv pip compile setup.cfg --output-file requirements.txt",
}


def is_pips_format(name: str) -> bool:
    return not re.search(r"(^|[/\\])uv\.lock$|\.toml$", name)


def read_file(root: Path, name: str, selection: Selection, *, as_constraints: bool = False) -> Declared:
    """Read a dependency file with the reader that its name calls for. Errors are returned in `mistakes`, not raised."""
    declared = Declared(selection)
    try:
        path = find(root, name)
        if path.name in _WRITTEN_BY or path.suffix in (".yml", ".yaml"):
            command = _WRITTEN_BY.get(path.name, "pip list --format=freeze > requirements.txt")
            advice = f"Run `{command}`, and name that file. A pyproject.toml, uv.lock or pylock.toml will do too."
            raise ConfigError(f"torchkiln does not read {path.name}.", advice)
        if is_pips_format(name):
            RequirementsReader(root, declared).read([path])
        elif path.name == "uv.lock" and as_constraints:
            uv_lock.read_as_constraints(path, declared)
        elif path.name == "uv.lock":
            uv_lock.read_uv_lock(path, declared)
        elif path.name.startswith("pylock"):
            pylock.read_pylock(path, declared)
        else:
            reader = pyproject.PyprojectReader(path, declared)
            reader.read(selection.extras, selection.groups)
            RequirementsReader(root, declared).read(reader.files)
            declared.overridable.update(declared.requirements)
    except ConfigError as error:
        declared.mistakes.append(error)
    except OSError as error:
        declared.mistakes.append(ConfigError(f"{quoted(str(error.filename))} cannot be read: {error.strerror}."))
    if 1 < len(declared.unlockable) == len(declared.mistakes):  # one `leave_out` line fixes them all
        names = list(dict.fromkeys(declared.unlockable))
        message = f"{name} takes {listed(names)} from a source checkout or a local file, which cannot be locked."
        declared.mistakes = [ConfigError(message, declared.advice_on_unlockable(names))]
    return declared
