"""Finds credentials. Only names and places leave this module, never a value."""

from __future__ import annotations

import glob
import os
import re
import sys
from typing import Iterable, Iterator, Mapping

_SECRET_NAME = (
    r"(?:[\w.-]*(?:password|passwd|passphrase|secret|token|credentials?|(?:api|access|secret|private)[_-]?key)"
    r"|[\w.-]*_(?:pass|pat))"
)
_VALUE = r"""["']?(?P<value>[^\s"'&;,]+)"""
_PARAMETER = r"(?i)(?:\?|(?<=[^\s&])&(?:amp;)?|\\u0026)"  # what comes before a name in a URL's query
_SIGNATURE_NAME = r"(?:[\w.-]*signature|(?:[\w.-]*[_.-])?(?:sig|hmac)|hdnts)"
# Under these names, a short word or a file's name is no credential: `?key=name`, `?auth=basic`, `?key=a/b.pt`.
_KEY_NAME = rf"(?:_*{_SECRET_NAME}_*|(?:[\w.-]*[_.-]|auth|rl)?key|(?:temp)?auth|authorization|jwt|sas|pwd|pass)"
_NOT_A_WORD = r"""(?!(?-i:[a-z]{1,7}|[\w%/.-]+\.[a-z]{2,11})(?:[\s"'&;,#]|$))"""
_ANYWHERE = [
    ("a signed URL", rf"{_PARAMETER}{_SIGNATURE_NAME}={_VALUE}"),
    ("a token in a URL", rf"{_PARAMETER}{_KEY_NAME}={_NOT_A_WORD}{_VALUE}"),
    ("a token in a URL", rf"{_PARAMETER}code=(?P<value>[\w%=-]{{30,}})"),  # as Azure Functions has it
    ("a token in a URL", r"://dl\.cloudsmith\.io/(?P<value>[\w.-]{8,})/"),  # `public` and `basic` are shorter
    ("a password in a URL", r"://[^\s/:\"']*:(?P<value>[^\s/\"']+)@"),
    ("a token in a URL", r"://(?P<value>(?=[\w-]*\d)[\w-]{20,}):?@(?![\w.-]*sentry)"),
    ("a token in a URL", r"://[^\s/]+/t/(?P<value>[\w-]{20,})/"),
    ("a token", r"\b(?P<value>gh[pousr]_\w{30,}|github_pat_\w{30,}|hf_[A-Za-z0-9]{30,}|(?:glpat|nvapi)-[\w-]{20,})"),
    ("a token", r"\b(?P<value>pypi-AgE[\w-]{30,}|xox[abp]-[\w-]{20,})"),
    ("a private key", r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----(?P<value>.{20,})"),
    ("an Authorization header", r"(?i)authorization: *(?:bearer|basic|token) +" + _VALUE),
]
_IN_COMMANDS = [
    ("the value of {name}", rf"(?i)(?<![\w.-])(?P<name>{_SECRET_NAME})={_VALUE}"),
    (
        "the value of {name}",
        rf"(?P<name>--(?:(?:http|proxy|auth|access|api)-)?(?:password|token|api-key)) +(?!-){_VALUE}",
    ),
    ("a password for curl", r"\bcurl\b[^|;&]* (?:-u|--user) *[\"']?[^\s:]+:" + _VALUE),
]
_IN_SETTINGS = [
    ("the value of {name}", rf"(?im)(?<![\w.-])(?P<name>{_SECRET_NAME}|auth)\"?[ \t]*[=:][ \t]*{_VALUE}"),
    ("a password", r"(?s)\b(?:machine|default)\s.*?\bpassword\s+" + _VALUE),
]
_IN_OUTPUT = [("the value of {name}", rf"""(?i)["'](?P<name>{_SECRET_NAME})["']: *(?=["']){_VALUE}""")]
_NOT_A_VALUE = re.compile(
    r"""
      \$\w+ | \$[A-Z_({].* | [`\\].* | [a-z_.]+[(\[].*      # a reference to a secret, in a shell or a program
    | %(?![0-9A-Fa-f]{2}).*                                # the same, unless it is a URL-encoded character
    | [<\[{(].* | (?i:[*x.]+ | change.?me | your[_-].*)    # a placeholder, or a model's token such as <eos>
    | (?i:true|false|yes|no|on|off|none|null|unset|empty|[01])
    | [~.]?/[a-z0-9_./-]* | [~.]?/.*\..* | .*\.(json|txt|pem|ya?ml)  # the file that holds it
    """,
    re.VERBOSE,
)

_SYSTEM_SETTINGS = (
    "/etc/pip.conf /etc/xdg/pip/pip.conf /etc/uv/uv.toml /etc/conda/.condarc /etc/conda/condarc /opt/*/.condarc "
    "/etc/apt/auth.conf /etc/apt/auth.conf.d/* /etc/apt/apt.conf /etc/apt/apt.conf.d/* /etc/apt/sources.list "
    "/etc/apt/sources.list.d/* /etc/yum.conf /etc/dnf/dnf.conf /etc/yum.repos.d/* /etc/gitconfig /etc/npmrc "
    "/etc/environment"
)
_USER_SETTINGS = (
    ".pip/pip.conf .config/pip/pip.conf .config/uv/uv.toml .local/share/uv/credentials/* .pypirc .pydistutils.cfg "
    ".config/pypoetry/auth.toml .condarc .mambarc .conda/.condarc .npmrc .netrc .git-credentials .gitconfig "
    ".docker/config.json .aws/credentials .cache/huggingface/token .huggingface/token .ssh/id_*"
)
_SETTINGS_VARIABLES = ("PIP_CONFIG_FILE", "PIP_CONSTRAINT", "UV_CONFIG_FILE", "CONDARC", "NETRC")


def _matches(text: str, patterns: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    for what, pattern in patterns:
        for match in re.finditer(pattern, text):
            name, value = match.groupdict().get("name", ""), match.group("value")
            is_count = name.lower().endswith("token") and value.isdigit() and len(value) < 8
            if not is_count and not _NOT_A_VALUE.fullmatch(value):
                yield what.format(name=name), value


def _in_variable(name: str, value: str) -> Iterator[tuple[str, str]]:
    return _matches(f"{name}={value}", _ANYWHERE + _IN_COMMANDS)


def in_variables(variables: Mapping[str, str]) -> list[str]:
    """Return the names of the variables that contain a credential."""
    return sorted(name for name, value in variables.items() if any(_in_variable(name, value)))


def in_command(command: str) -> str | None:
    """Return the kind of credential that a line of an image's history contains, if any."""
    return next((what for what, _ in _matches(command, _ANYWHERE + _IN_COMMANDS)), None)


def in_settings(text: str) -> str | None:
    # A login that was commented out is still published, but a comment that shows the syntax is not a login.
    text = re.sub(r"(?im)^\s*(?:[#;]|//\s)(?:.*:pass(?:word)?@.*|(?!.*://).*)", "", text)
    found = list(_matches(text, _ANYWHERE + _IN_SETTINGS))
    return found[0][0] if found else None


def scrub(text: str, variables: Mapping[str, str]) -> str:
    """Return the text with `***` for anything that looks like a credential, and for the secrets among `variables`."""
    values = {value for name in variables for _, value in _in_variable(name, variables[name])}
    values.update(value for _, value in _matches(text, _ANYWHERE + _IN_COMMANDS + _IN_OUTPUT))
    for value in sorted(values, key=len, reverse=True):
        # A short one would otherwise be found inside ordinary words.
        text = re.sub(re.escape(value) if len(value) > 7 else rf"(?<!\w){re.escape(value)}(?!\w)", "***", text)
    return text


def in_files(paths: Iterable[str]) -> dict[str, str]:
    """Return the kind of credential in each of these files that has one."""
    found = {}
    for path in paths:
        if os.path.isfile(path) and os.access(path, os.R_OK):
            with open(path, errors="replace") as file:
                what = in_settings(file.read(1 << 16))
            if what:
                found[path] = what
    return found


def settings_files(env: Mapping[str, str]) -> list[str]:
    """Return the files in which package managers, git and similar tools keep logins."""
    homes = {"/root", "/home/*", glob.escape(os.path.expanduser("~"))}
    patterns = _SYSTEM_SETTINGS.split() + [f"{home}/{name}" for home in homes for name in _USER_SETTINGS.split()]
    patterns += [f"{glob.escape(sys.prefix)}/{name}" for name in ("pip.conf", ".condarc")]
    patterns += [f"{glob.escape(folder)}/*.dist-info/direct_url.json" for folder in sys.path]
    named = {env[name] for name in _SETTINGS_VARIABLES if env.get(name)}
    return sorted(named.union(os.path.normpath(path) for pattern in patterns for path in glob.glob(pattern)))
