"""Remembers the secrets that this process has read, and masks them in text.

Code that reads a secret calls `add_secrets`. `cli` passes everything that it prints through `mask`.
"""

import base64
import html
import json
import re
import shlex
from collections.abc import Iterable, Iterator
from functools import cache
from urllib.parse import unquote, unquote_plus

MASK = "***"
SHORTEST = 4  # masking a shorter value would hide ordinary text
SHORTEST_TOKEN = 8
SHORTEST_TOKEN_AS_USER = 20
HOST = re.compile(r"(localhost|\[[0-9a-fA-F:.]+\]|[\w-]+(\.[\w-]+)+)(:\d+)?")
SECRET_PARAMETER = re.compile(r"auth|key|pass|secret|sig|token", re.IGNORECASE)
# These find logins that are in no setting, such as one that a build step prints. `$NAME` is a variable, not a password.
PASSWORD_IN_URL = re.compile(r"""://[^\s/:@"]*:(?!\$)([^\s/"]+)@(?!sha256:)""")
TOKEN_IN_URL = re.compile(rf"""://([^\s/:@"$]{{{SHORTEST_TOKEN_AS_USER},}})@(?!sha256:)""")
# Any query parameter may be a signature, so the whole query is masked. Trailing punctuation is not part of it.
QUERY_IN_URL = re.compile(r"""\bhttps?://[^\s?#"<>]{1,4000}\?([^\s#"<>`\\]*[^\s#"<>`\\'.,:;)])""", re.IGNORECASE)
HOST_AND_PATH = re.compile(r"""\bhttps?://(?:[^\s/@"]*@)?([^\s/:@"]+)(?::\d+)?(/[^\s?#"'<>`)]*)""", re.IGNORECASE)
# The words that index servers put in their paths. Any other long part of such a path may be a token.
PATH_WORD = re.compile(
    r"(api|apis|artifactory|artifacts|basic|cpu|cu|cuda|debian|dev|download|downloads|feed|group|groups|hosted|index"
    r"|internal|local|mirror|mirrors|nightly|packages|packaging|private|prod|project|projects|proxy|public|pypi|python"
    r"|pytorch|registry|release|releases|remote|repo|repositories|repository|rocm|simple|snapshots|stable|staging|test"
    r"|torch|ubuntu|v|virtual|wheels|whl|)[0-9]{0,3}",
    re.IGNORECASE,
)
NAME = re.compile(r"[\w./:-]*")
LONGEST_NAME = 400

_names: set[str] = set()
_known: dict[str, list[tuple[str, str]]] = {}  # each secret's encodings, each with its anchor
_path_secrets: dict[str, set[str]] = {}  # by host, the parts of an index's path that may be a token


def add_secrets(values: Iterable[str]) -> None:
    for value in values:
        for secret in (value, *map(str.strip, value.splitlines())):
            if len(secret.strip()) >= SHORTEST and secret not in _known:
                _known[secret] = [(form, _anchor(form)) for form in _encodings(secret)]


def add_index_secrets(url: str) -> None:
    """Register the secrets in an index's URL: its login, its query, and any part of its path that may be a token."""
    add_secrets(url_secrets(url))
    found = HOST_AND_PATH.search(url)
    if not found:
        return
    parts = {unquote(part) for part in found[2].split("/") if not _is_plain(unquote(part))}
    _path_secrets.setdefault(found[1].lower(), set()).update(parts)
    # A part that reads like a name may also be a package's or an image's, so it is masked only in that host's URLs.
    add_secrets(part for part in parts if len(part) >= SHORTEST_TOKEN and not _reads_as_name(part))


def add_public_names(names: Iterable[str]) -> None:
    """Register names that are never masked, such as tags and row ids, even if a password is a substring of one."""
    _names.update(names)


def mask(text: str) -> str:
    """Return the text with every known secret, and every login or query in a URL, replaced by `***`."""
    patterns = (PASSWORD_IN_URL, TOKEN_IN_URL, QUERY_IN_URL)
    spans = [match.span(1) for pattern in patterns for match in pattern.finditer(text)]
    spans += _secrets_in_paths(text)
    for encodings in list(_known.values()):  # a copy, as another thread may add one
        for form, anchor in encodings:
            if anchor in text:
                spans += [match.span() for match in _pattern(form).finditer(text) if not _is_in_a_name(match)]
    # All are found before any is replaced: two secrets may overlap.
    pieces, shown_from = [], 0
    for start, end in sorted(spans):
        if start >= shown_from:
            pieces += [text[shown_from:start], MASK]
        shown_from = max(shown_from, end)
    return "".join(pieces) + text[shown_from:]


def login_secrets(user: str, password: str) -> list[str]:
    """Return the strings to mask for a login.

    They include `user:password`, which basic authentication encodes and which covers a password too short to mask
    alone.
    """
    secrets = [password, f"{user}:{password}"] if password else []
    if len(user) >= (SHORTEST_TOKEN_AS_USER if password else SHORTEST):  # a token in place of a name
        secrets += [user, f"{user}:"]
    return secrets


def url_secrets(url: str) -> list[str]:
    """Return the strings to mask for a URL's login and query.

    The URL need not be valid, because invalid URLs are the ones that error messages most often quote.
    """
    rest = url.strip().split("://", 1)[-1]
    authority = re.split("[/?#]", rest)[0]
    login, _, host = authority.rpartition("@")
    longest_login = rest.rpartition("@")[0]  # where a password has a / ? or # that is not percent-encoded
    has_host = HOST.fullmatch(host) is not None
    secrets = []
    logins = [login]
    if ":" in longest_login or not has_host:
        logins.append(longest_login)
    for each in logins:
        user, _, password = each.partition(":")
        secrets += login_secrets(user, password) + login_secrets(unquote(user), unquote(password))
    if "[" in login or (longest_login != login and not has_host):
        # A URL parser splits such a password, and its error may quote one part.
        secrets += re.split(r"[/?#@:\[\]]", longest_login.partition(":")[2])
    return secrets + _query_secrets(rest.partition("?")[2])


def _is_plain(part: str) -> bool:
    """Return whether this part of a path is a short word or number, or is made of the words that servers use."""
    if len(part) < SHORTEST or (len(part) < SHORTEST_TOKEN and re.fullmatch(r"[a-z._+-]+|[0-9.]+", part)):
        return True
    words = re.split(r"[._+@-]", part)
    return all(map(PATH_WORD.fullmatch, words)) and any(word[:1].isalpha() for word in words)


def _reads_as_name(part: str) -> bool:
    """Return whether this is made of words and numbers, as my-project-123 is and a random token is not."""
    return all(re.fullmatch("[A-Z]?[a-z]*[0-9]*", word) for word in re.split("[._-]", part))


def _secrets_in_paths(text: str) -> Iterator[tuple[int, int]]:
    if not _path_secrets:
        return
    for url in HOST_AND_PATH.finditer(text):
        secrets = _path_secrets.get(url[1].lower(), ())
        for part in re.finditer(r"[^/]*[^/.,:;]", url[2]):
            if unquote(part[0]) in secrets:
                yield url.start(2) + part.start(), url.start(2) + part.end()


def _is_in_a_name(match: re.Match[str]) -> bool:
    """Return whether a matched secret is only a part of a registered public name."""
    text, start, end = match.string, match.start(), match.end()
    before = NAME.findall(text[max(start - LONGEST_NAME, 0) : start][::-1])[0][::-1]
    after = NAME.findall(text[end : end + LONGEST_NAME])[0]
    return f"{before}{match[0]}{after}".rstrip(".:") in _names


def _query_secrets(query: str) -> list[str]:
    secrets = [query]
    for parameter in query.partition("#")[0].split("&"):
        name, _, value = parameter.partition("=")
        # A short value, such as the `json` of `format=json`, is masked only together with its name.
        is_token = len(value) >= SHORTEST_TOKEN or (len(value) >= SHORTEST and SECRET_PARAMETER.search(name))
        secrets.append(value if is_token else parameter)
    return [form for secret in secrets for form in (secret, unquote(secret), unquote_plus(secret))]


def _encodings(secret: str) -> set[str]:
    """Return the forms in which programs may print a secret, such as JSON, base64 or shell quoting.

    Percent-encoding is handled by `_pattern`, because programs differ in which characters they encode.
    """
    data = secret.encode("utf-8", "replace")
    forms = {
        secret,
        " ".join(secret.split()),
        json.dumps(secret)[1:-1],
        json.dumps(secret, ensure_ascii=False)[1:-1],
        repr(secret)[1:-1],
        repr(f'"{secret}')[2:-1],  # inside a text that has both kinds of quote
        repr(data)[2:-1],
        shlex.quote(secret).removeprefix("'").removesuffix("'"),
        html.escape(secret),
        base64.b64encode(data).decode(),
    }
    if len(data) >= SHORTEST_TOKEN:
        forms |= {data.hex(), *_base64_pieces(data)}
    return {form for form in forms if len(form) >= SHORTEST}


def _base64_pieces(data: bytes) -> Iterator[str]:
    """Yield the pieces of base64 that reveal a secret inside longer data, at any alignment or split into lines."""
    for offset in range(3):
        groups = data[offset : len(data) - (len(data) - offset) % 3]
        yield base64.b64encode(groups).decode()
        yield base64.urlsafe_b64encode(groups).decode()
    yield from (line for line in base64.encodebytes(data).decode().split() if len(line) >= SHORTEST_TOKEN)


def _anchor(form: str) -> str:
    """Return a substring that every match must contain. Testing it first avoids compiling most of the patterns."""
    return max(re.split("[^A-Za-z0-9]", form), key=len)


@cache
def _pattern(form: str) -> re.Pattern[str]:
    pattern = "".join(map(_spellings, form))
    if len(form) < SHORTEST_TOKEN and (form.isalpha() or form.isdigit()):
        pattern = rf"(?<![\w-]){pattern}(?![\w-])"  # the password `torch` leaves `pytorch` alone
    return re.compile(pattern)


def _spellings(character: str) -> str:
    """Return a pattern that matches a character as it is, percent-encoded or as a JSON escape."""
    if character.isascii() and character.isalnum():
        return character
    percent = "".join(f"%(?:25)?{byte:02x}" for byte in character.encode("utf-8", "replace"))
    plus = r"|\+" if character == " " else ""
    return rf"(?:(?i:{percent}|\\u{ord(character):04x})|{re.escape(character)}{plus})"
