"""One function for each kind of value: from what a person typed to its one spelling, or a ConfigError."""

import datetime
import re
from urllib.parse import urlsplit

from packaging.version import InvalidVersion, Version

from torchkiln import compat
from torchkiln.dockerfile.secrets import parse_secret
from torchkiln.errors import ConfigError
from torchkiln.matrix import check_names
from torchkiln.row import Flavor
from torchkiln.runners.table import RUNNERS
from torchkiln.target import NO_CUDA
from torchkiln.wording import did_you_mean, listed, quoted

FLAVORS: tuple[Flavor, ...] = ("runtime", "devel", "manylinux")
OLDEST_PYTHON = (3, 7)  # what the gate's scripts need

_CONTROL = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_NUMBER = "(0|[1-9][0-9]{0,2})"


def _scalar(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str | int | datetime.date | datetime.time):
        return str(value)
    raise ConfigError(f"Expected text, not {'a table' if isinstance(value, dict) else 'a list'}.")


def line(value: object) -> str:
    """Return one line of text unchanged. Errors never quote it, because it may be a secret."""
    result = _scalar(value)
    if _CONTROL.search(result):
        raise ConfigError("The value has a line break or another control character.", "Keep it to one line.")
    return result


def trimmed(value: object) -> str:
    return line(_scalar(value).strip())


def text(value: object) -> str:
    if isinstance(value, bool):
        raise ConfigError(f"Expected text, not {_scalar(value)}.")
    result = trimmed(value)
    if not result:
        raise ConfigError("The value is empty.", "Give one, or leave the key out.")
    return result


def _matching(value: object, pattern: str, kind: str, hint: str) -> str:
    result = text(value)
    if not re.fullmatch(pattern, result, re.ASCII):
        raise ConfigError(f"{quoted(result)} is not {kind}.", hint)
    return result


def _one_of(value: object, choices: tuple[str, ...], kind: str) -> int:
    word = text(value).lower()
    if word not in choices:
        raise ConfigError(
            f"{quoted(word)} is not {kind}.", did_you_mean(word, choices, f"Use {listed(choices, 'or')}.")
        )
    return choices.index(word)


def cuda(value: object) -> str:
    """Return a dotted CUDA version, with its patch number if one was given, or "cpu"."""
    typed = text(value)
    if typed.lower() == NO_CUDA:
        return NO_CUDA
    number = re.sub(r"^(cuda|cu|v)[ _-]?", "", typed.lower())
    if re.fullmatch(rf"[1-9][0-9]?\.{_NUMBER}(\.{_NUMBER})?", number):
        return number
    if re.fullmatch(r"[12][0-9][0-9]|[7-9][0-9]", number):
        return f"{number[:-1]}.{number[-1]}"
    if re.fullmatch(r"[12][0-9](\.[x*])?", number):
        raise ConfigError(
            f"{quoted(typed)} is ambiguous: torch is built for one minor version of CUDA.",
            f'Give it too, as in "{number[:2]}.1".',
        )
    compat.refuse_other_stacks(typed)
    raise ConfigError(f"{quoted(typed)} is not a CUDA version.", 'Write it as "11.7" or "cu117", or "cpu" for none.')


def torch(value: object) -> str:
    """Return a full torch version. A local part such as "+cu118" is kept, for `torch_for` to check."""
    typed = text(value)
    try:
        version = Version(re.sub(r"^((py)?torch[ _-]?)?(==)?", "", typed.lower()))
    except (InvalidVersion, ValueError):
        version = None
    if version is None or version.epoch or len(version.release) > 3:
        raise ConfigError(
            f"{quoted(typed)} is not a release of torch.", f'Name exactly one, such as "{compat.newest_release()}".'
        )
    if len(version.release) < 3:
        prefix = version.base_version
        known = [f'"{each}"' for each in compat.releases() if each.startswith(f"{prefix}.")][-3:]
        guess = ".".join(map(str, (*version.release, 0, 0)[:3]))
        raise ConfigError(
            f"{quoted(typed)} is ambiguous: a release of torch has three numbers.",
            f"Write {listed(known, 'or')}." if known else f'Write "{guess}", for example.',
        )
    if version.local and not re.fullmatch(r"cpu|cu[12]?[0-9][0-9]", version.local):
        compat.refuse_other_stacks(typed)
        raise ConfigError(f"{quoted(typed)} names neither a CUDA build nor the CPU one.", f'Write "{version.public}".')
    return str(version)


def torch_for(version: str, cuda_version: str | None) -> str:
    """Return a torch version without its local part, after checking that the part agrees with the row's CUDA."""
    release, _, local = version.partition("+")
    if local and cuda_version and cuda(local) != compat.major_minor(cuda_version):
        raise ConfigError(
            f'"{version}" is a build for {local}, but cuda is "{cuda_version}".',
            f'Write "{release}": cuda alone chooses the build.',
        )
    return release


def python(value: object) -> str:
    typed = text(value)
    number = re.sub(r"^(python|py|cp|v)[ _-]?", "", typed.lower())
    if re.fullmatch(r"3[0-9]{1,2}", number):
        number = f"3.{number[1:]}"
    if not re.fullmatch(rf"[23]\.{_NUMBER}(\.{_NUMBER})?", number):
        raise ConfigError(f"{quoted(typed)} is not a Python version.", 'Write it as "3.10" or "3.10.15".')
    if compat.numbers(number) < OLDEST_PYTHON:
        hint = 'Did you mean "3.10"?' if number == "3.1" else "Use 3.7 or later."
        raise ConfigError(f"Python {number} is too old for the gate.", hint)
    return number


def flavor(value: object) -> Flavor:
    compat.refuse_other_stacks(text(value))
    return FLAVORS[_one_of(value, FLAVORS, "a flavor")]


def runner(value: object) -> str:
    names = tuple(RUNNERS)
    return names[_one_of(value, names, "a runner")]


def target_gpu(value: object) -> str:
    name = text(value)
    compat.capability(name)
    return name


def driver(value: object) -> str:
    number = re.sub(r"^[rRvV](?=[0-9])", "", text(value))
    return _matching(number, r"\d{3,4}(\.\d{1,3}){0,2}", "a driver version", 'Write it as "535" or "535.104.05".')


def waiver(value: object) -> str:
    name = re.sub(r"[ _]", "-", text(value).lower())
    waivable = check_names.CHECK_NAMES - check_names.UNWAIVABLE
    if name in check_names.UNWAIVABLE or name in ("train", "training", "mnist"):
        raise ConfigError(f'"{name}" cannot be waived.', "A published image always trains, and is what its row says.")
    if name not in waivable:
        raise ConfigError(
            f"There is no check named {quoted(name)}.",
            did_you_mean(name, waivable, "A failed check prints the line that waives it."),
        )
    return name


def command(value: object) -> str:
    """Return a shell command, which may have several lines."""
    text(re.sub(r"[\n\x1b]", " ", value) if isinstance(value, str) else value)
    return _scalar(value).strip()


def count(value: object, least: int = 1) -> int:
    number = int(_matching(value, r"-?\d{1,9}", "a whole number", "Write digits alone, with no unit."))
    if number < least:
        raise ConfigError(f"{number} is too small.", f"The least is {least}.")
    return number


def switch(value: object) -> bool:
    return bool(_one_of(_scalar(value), ("false", "true"), "true or false"))


def card(value: object) -> str:
    name = text(value)
    if name.lower() == "all":
        return "all"
    pattern = r"\d{1,3}(:\d{1,2})?|(?i:GPU|MIG)-[\w/-]+"
    _matching(
        name, pattern, "the index or UUID of a card, or all", "`nvidia-smi -L` lists them. Models go in target_gpus."
    )
    return name[:4].upper() + name[4:]


def apt_package(value: object) -> str:
    name, equals, version = text(value).partition("=")
    # To apt, a name that ends in a hyphen is a package to remove.
    pattern = r"[a-z0-9][a-z0-9+.-]*[a-z0-9+](:[a-z0-9]+)?(=\d[\w.+:~*-]*(?<!-))?"
    hint = 'List one package an entry, as "git" or "git=1:2.39.5-0+deb12u2".'
    return _matching(name.lower() + equals + version, pattern, "a Debian package", hint)


def variable_name(value: object) -> str:
    name = text(value)
    if "=" in name:
        raise ConfigError("A name cannot have an = in it.", 'Write { NAME = "value" }.')
    return _matching(name, r"[A-Za-z_]\w*", "a variable's name", "Use letters, digits and _, and no digit first.")


def docker_name(value: object) -> str:
    return _matching(value, r"[A-Za-z0-9][\w.-]*", "a name that Docker takes", "Use letters, digits, _, . and -.")


def namespace(value: object) -> str:
    pattern = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
    return _matching(value, pattern, "a Kubernetes namespace", "Use up to 63 lower-case letters, digits and hyphens.")


def url(value: object) -> str:
    address = text(value)
    try:
        parts = urlsplit(address)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or re.search(r"""[\s"\\`<>]""", address):
        raise ConfigError("This is not an http or https URL.", "In a login, percent-encode characters such as / and #.")
    return address.rstrip("/")


def torch_index(value: object) -> str:
    address = url(value)
    if last := re.search(r"/(cu[0-9]+|cpu)$", urlsplit(address).path):
        raise ConfigError(
            f"The URL ends in {last[0]}.", "Give the root above it: each row adds its own build's folder."
        )
    return address


def secret(value: object) -> str:
    return str(parse_secret(text(value)))
