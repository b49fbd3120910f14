"""Reads the keys that say how an image starts: `user`, `workdir`, `labels`, `entrypoint` and `cmd`."""

import posixpath
import re
import shlex

from torchkiln.errors import ConfigError
from torchkiln.matrix import values
from torchkiln.row import User
from torchkiln.wording import quoted

USUAL_ID = 1000
_LARGEST_ID = 2**31 - 1  # the largest that Docker and Kubernetes accept
_USER_FORMS = 'Write "app", 1234, "1234:100", or { name = "app", uid = 1234, gid = 100 }.'
_OURS = "io.torchkiln."


def user(value: object) -> User:
    parts = value if isinstance(value, dict) else _user_parts(values.text(value))
    if not parts.keys() <= {"name", "uid", "gid"} or parts.keys().isdisjoint({"name", "uid"}):
        raise ConfigError("A user has a name or a uid, and may have a gid.", _USER_FORMS)
    name = values.text(parts["name"]) if "name" in parts else None
    if name and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_.-]{0,31}", name):
        raise ConfigError(f"{quoted(name)} cannot name a user.", "Use up to 32 letters, digits, _, . and -.")
    uid = _id(parts.get("uid", 0 if name == "root" else USUAL_ID))
    if name and (uid == 0) != (name == "root"):
        raise ConfigError("The id 0 is root's, and root has no other.", _USER_FORMS)
    return User(uid, _id(parts["gid"]) if "gid" in parts else None, name)


def _user_parts(typed: str) -> dict[str, str]:
    """Split "user" or "user:group", the form of Docker's USER, into a name or uid and a gid."""
    who, _, group = (part.strip() for part in typed.partition(":"))
    parts = {"uid" if who.isdecimal() else "name": who}
    if group.isdecimal():
        parts["gid"] = group
    elif group not in ("", who):  # a new user gets a group of the same name anyway
        raise ConfigError(f"The group {quoted(group)} must be given by its number.", _USER_FORMS)
    return parts


def _id(value: object) -> int:
    number = values.text(value)
    if not re.fullmatch("[0-9]{1,10}", number) or int(number) > _LARGEST_ID:
        raise ConfigError(f"{quoted(number)} is not an id from 0 to {_LARGEST_ID}.", _USER_FORMS)
    return int(number)


def workdir(value: object) -> str:
    path = values.text(value)
    if not path.startswith("/") or "$" in path:
        raise ConfigError(f"{quoted(path)} is not a literal absolute path.", 'Write it out, as in "/workspace".')
    return posixpath.normpath("/" + path.lstrip("/"))


def label_name(value: object) -> str:
    name = values.text(value)
    if not re.fullmatch(r"[A-Za-z0-9][\w./-]*", name, re.ASCII):
        raise ConfigError("This is not a label's name.", 'Write { "com.acme.team" = "vision" }.')
    if name.startswith(_OURS):
        raise ConfigError(f"Labels that start with {_OURS} are torchkiln's own.", "Choose another name.")
    return name


def dotted_names(table: object) -> object:
    """Flatten nested tables into dotted names, because TOML reads an unquoted com.acme.team = "x" as nested tables."""
    if not isinstance(table, dict):
        return table
    flat = {}
    waiting = list(table.items())
    for name, value in waiting:  # grows with each inner table
        if isinstance(value, dict):
            waiting += [(f"{name}.{inner}", each) for inner, each in value.items()]
        elif name in flat:
            raise ConfigError(f"{quoted(name)} is set twice.", "Keep one.")
        else:
            flat[name] = value
    return flat


def arguments(value: object) -> tuple[str, ...]:
    """Return a program and its arguments. A string is split into words as a shell would, but no shell runs it."""
    if isinstance(value, list):
        # A word may be a script of several lines.
        return tuple(
            "\n".join(map(values.line, each.split("\n") if isinstance(each, str) else [each])) for each in value
        )
    typed = values.command(value).replace("\\\n", "")
    if typed.startswith("["):
        raise ConfigError("The list is inside quotes.", 'Write it as ["python", "-m", "app"].')
    outside_single_quotes = re.sub(r"""\\.|'[^']*'|("(?:\\.|[^"\\])*")""", r"\1", typed)
    unquoted = re.sub(r'"(?:\\.|[^"\\])*"', "", outside_single_quotes)
    if re.search(r"[$`]", outside_single_quotes) or re.search(r"[|&;<>\n]|^\w+=", unquoted):
        raise ConfigError("No shell reads this command.", 'To have one, write ["sh", "-c", "THE COMMAND"].')
    try:
        return tuple(shlex.split(typed))
    except ValueError:
        raise ConfigError("A quote is not closed.", 'Write it as a list: ["python", "-m", "app"].') from None
