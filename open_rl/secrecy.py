"""Keeps secrets out of all that is stored, shown or sent, and a model's escape sequences out of the terminal.

A secret is a value that `${env:NAME}` has read, the credentials in a URL, or text under a name that says so.
docs/reference/settings.md states the rule for names.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from urllib.parse import quote

HIDDEN = "<secret>"
REFERENCE = re.compile(r"\$\{env:([A-Za-z_]\w*)\}")

_SECRET_WORDS = {
    *("password", "passwd", "passphrase", "pwd", "secret", "secrets", "credential", "credentials"),
    *("auth", "authorization", "cookie", "webhook"),
}
_CREDENTIAL = re.compile(
    r"(api|access|secret|private|auth|bearer|license|subscription|account|service|session|refresh|hf|hub)(key|token)"
)
# A name with one of these endings says where a secret is.
_POINTERS = {"variable", "var", "env", "file", "path", "name", "column", "header"}
_PLAIN_HEADERS = {"accept", "accept-language", "content-type", "user-agent"}
_SWITCHES = {"", "none", "null", "true", "false", "on", "off"}
# With one of these before it, a token is one of the model's.
_KINDS_OF_TEXT_TOKEN = {
    *("stop", "eos", "bos", "eot", "pad", "unk", "sep", "cls", "mask", "special", "start", "begin", "end", "open"),
    *("close", "think", "answer", "first", "last", "next", "per", "image", "newline", "target", "yes", "no"),
}
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=.-]{16,}")
_SNAKE_CASE = re.compile(r"[a-z0-9]{1,12}(_[a-z0-9]{1,12})+")
_LONGER_THAN_A_TOKEN = re.compile(r"\S{8,}|(?=.*\d)\S{6,}")
_CONTROL_TOKEN = re.compile(r"\s*(<.*>|\[.*\])\s*", re.DOTALL)

# A password may hold a slash, but a port is no password.
_IN_A_URL = re.compile(r"(?<=://)([^/\s?#]{1,1000}|[^/\s:@]{1,200}:(?!\d+[/?#])[^\s@]{1,1000})(?=@)")
_NAME = r"(?<![\w-])(?P<name>[\w-]{1,80})"
_VALUE = r"""(?P<value>[^\s"'&;,\\]+)"""
_IN_TEXT = (
    re.compile(rf"""{_NAME}=["']?{_VALUE}"""),  # In a command or a URL's query.
    re.compile(rf"""(?<![\w-])--(?P<name>[\w-]{{1,80}}) +["']?(?!--){_VALUE}"""),
    re.compile(rf"{_NAME}: *(?:Bearer|Basic|Token) +{_VALUE}"),
    re.compile(rf"(?<![\w-])(?P<name>\w{{1,40}}-[\w-]{{1,40}}): *{_VALUE}"),  # A header, such as X-API-Key.
)
_QUOTED = re.compile(rf"""["']{_NAME}\\?["']: *\\?["'](?P<value>[^"']*[^"'\\])""")
_IN_YAML = re.compile(rf"""{_NAME}: +["']?(?![|>&*{{\[#]){_VALUE}""")
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

SHORTEST_SECRET = 6
"""Shorter values are not looked for in messages, where they would match by chance."""
_known: dict[str, str] = {}
"""This process's secrets, with what stands in for each."""


def is_secret(name: str, value: str) -> bool:
    """Whether text under a name of the user's is a secret. A reference to a variable is none."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    last = words[-1] if words else ""
    before = words[-2] if len(words) > 1 else ""
    if value.strip().lower() in _SWITCHES or REFERENCE.search(value) or HIDDEN in value or last in _POINTERS:
        return False
    if (
        last in _SECRET_WORDS
        or (before, last) in (("webhook", "url"), ("db", "pass"))
        or _CREDENTIAL.search("".join(words))
    ):
        return True
    if last == "token" and before not in _KINDS_OF_TEXT_TOKEN and not _CONTROL_TOKEN.fullmatch(value):
        return bool(_LONGER_THAN_A_TOKEN.fullmatch(value))
    # Most keys name a column.
    return last == "key" and (
        value.startswith("sk-") or bool(_RANDOM.fullmatch(value) and not _SNAKE_CASE.fullmatch(value))
    )


def hidden(value: Any, found: Callable[[str], object] = lambda secret: None) -> Any:
    """Returns a setting's value with a placeholder for each secret that it spells out, and tells `found` of each."""
    return _hide(value, "", found)


def secrets_in(value: Any) -> list[str]:
    secrets: list[str] = []
    hidden(value, secrets.append)
    return secrets


def secrets_in_yaml(text: str) -> list[str]:
    """Returns the secrets in YAML without parsing it, so that those in commented-out lines are found too."""
    secrets: list[str] = []
    _hide_in_text(text, (*_IN_TEXT, _QUOTED, _IN_YAML), secrets.append)
    return secrets


def _hide(value: Any, name: str, found: Callable[[str], object]) -> Any:
    if isinstance(value, Mapping):
        # All of a mapping such as `credentials` is secret.
        is_all_secret = is_secret(name, "text")
        if name == "headers":  # A service may call its key anything.
            return {key: _hide(item, _kind_of_header(str(key)), found) for key, item in value.items()}
        return {key: _hide(item, name if is_all_secret else str(key), found) for key, item in value.items()}
    if isinstance(value, list | tuple):
        names = _names_of_items(value, name)
        return [_hide(item, item_name, found) for item, item_name in zip(value, names, strict=True)]
    # A short number is more likely a game's secret than a service's.
    is_long_number = type(value) is int and (abs(value) >= 10 ** (SHORTEST_SECRET - 1) or "pass" in name.lower())
    if is_long_number and is_secret(name, "text"):
        value = str(value)
    if not isinstance(value, str):
        return value
    if is_secret(name, value):
        found(value)
        found(value.split()[-1])  # Without a scheme, such as Bearer.
        return HIDDEN
    if isinstance(content := _as_json(value), dict):
        without = _hide(content, "", found)
        return value if without == content else json.dumps(without)
    return _hide_in_text(value, (*_IN_TEXT, _QUOTED), found)


def _names_of_items(items: Sequence[Any], list_name: str) -> list[str]:
    """Returns the name under which each item of a list is judged. Usually that is the list's own."""
    is_a_header = len(items) == 2 and str(items[0]).lower().startswith(("authorization", "x-"))
    if is_a_header:
        return [list_name, items[0]]
    names = []
    previous = None
    for item in items:
        follows_a_flag = isinstance(previous, str) and previous.startswith("--")  # As in ["--api-key", "..."].
        names.append(str(previous) if follows_a_flag else list_name)
        previous = item
    return names


def _kind_of_header(name: str) -> str:
    return name if name.lower() in _PLAIN_HEADERS else "authorization"


def _as_json(text: str) -> Any:
    try:
        return json.loads(text) if text.lstrip().startswith("{") else None
    except (ValueError, RecursionError):
        return None


def _hide_in_text(text: str, patterns: tuple[re.Pattern, ...], found: Callable[[str], object]) -> str:
    def credentials(match: re.Match) -> str:
        password = match[0].rpartition(":")[2]
        if password == HIDDEN or match[0].endswith("}"):  # It ends with a reference.
            return match[0]
        found(match[0])
        found(password)
        return HIDDEN

    def named(match: re.Match) -> str:
        if not is_secret(match["name"], match["value"]):
            return match[0]
        found(match["value"])
        return match[0][: match.start("value") - match.start()] + HIDDEN

    text = _IN_A_URL.sub(credentials, text)
    for pattern in patterns:
        text = pattern.sub(named, text)
    return text


def keep_secret(stand_ins: Mapping[str, str]) -> None:
    """Has `scrubbed` replace these values from now on, in this process."""
    for value, stand_in in stand_ins.items():
        if len(value) >= SHORTEST_SECRET:
            # An error may quote it as Python, JSON or a URL does.
            spellings = [value, repr(value)[1:-1], json.dumps(value)[1:-1], quote(value, safe="", errors="replace")]
            _known.update(dict.fromkeys(spellings, stand_in))


def scrubbed(text: str) -> str:
    """Returns a message without the known secrets, and without any that it plainly marks as such."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, _known[secret])
    return _hide_in_text(text, (_QUOTED,), lambda secret: None)


def for_people(text: str) -> str:
    """Returns a message as it may be printed or logged: scrubbed, and with its control characters spelt out."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], scrubbed(text))
