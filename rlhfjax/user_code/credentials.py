"""Takes credentials out of what a user's code returns or raises, before a model, a file or the terminal gets it."""

import os
import re
import traceback
from functools import lru_cache
from urllib.parse import unquote

HIDDEN = "[redacted]"
_SECRET_NAME = re.compile(
    r"(?:(?:^|_)(?:KEYS?|PASS|AUTH|PAT|COOKIE)|_PWD|APIKEY|TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?)"
    r"(?![A-Z])(?!.*_(?:FILE|PATH|DIR|SOCK|URL|URI|HOST|ENDPOINT|NAME|USER|TYPE|METHOD|MODE|LIMIT|COUNT)$)"
)
_ORDINARY = re.compile(r".{0,5}|[A-Za-z][a-z]{1,14}(?:[-_][a-z]{1,15})?|[A-Z_]+|\d{1,7}")
"""A word, a placeholder or a small number."""
_VALUE = r"[\w.~+/%=:-]*[\w/=-]"
_COLON = r"""[\\"']{0,2}(?::|(?<=["']),) ?(?:b(?=["']))?[\\"']{0,2}"""  # on the wire, or in a printed dictionary
_URL_PASSWORD = re.compile(r"://[^\s/:@]*:(?P<secret>[^\s/\"<>]{1,512})@")
_CERTAIN = (
    _URL_PASSWORD,
    re.compile(r"://(?P<secret>[\w-]{20,512})@"),
    re.compile(r"[?&](?:password|passwd|client_secret)=(?P<secret>[^\s&#\"'<>\\]+)", re.IGNORECASE),
    re.compile(rf"\b(?:set-)?cookie{_COLON}(?P<secret>[\w.-]+=[^\n\"'\\]+)", re.IGNORECASE),
)
_LIKELY = (
    re.compile(
        r"[?&;](?:(?:api|app|access|auth|id|refresh|private|secret|subscription|x-amz|x-amz-security|x-goog)[-_]?)?"
        rf"(?:key|token|secret|signature|sig|credential|auth|appid)=(?P<secret>{_VALUE})",
        re.IGNORECASE,
    ),
    re.compile(
        rf"\b(?:authorization|(?:api|auth|access|private|subscription|security)-(?:key|token)){_COLON}"
        rf"(?:(?:bearer|basic|token|apikey|key) )?(?P<secret>{_VALUE})",
        re.IGNORECASE,
    ),
    re.compile(rf"\bBearer (?P<secret>{_VALUE})"),
)
"""Places where an ordinary word may stand too, as in ?key=colour."""


def redacted(text: str) -> str:
    """Without the values of secret-looking environment variables, nor credentials in URLs and headers."""
    # The variables are read each time, since a user's code may load its keys at any moment.
    text = _spellings(tuple(os.environ.items())).sub(HIDDEN, text)
    for place in _CERTAIN:
        text = place.sub(_hidden, text)
    for place in _LIKELY:
        text = place.sub(lambda found: found[0] if _ORDINARY.fullmatch(found["secret"]) else _hidden(found), text)
    return text


def quoted(value: object) -> str:
    """Its start, for a message. Cutting comes last, since half a key would not be recognised."""
    return redacted(repr(value))[:60]


def safe_cause(error: BaseException) -> BaseException | None:
    """For `raise ... from`, since Python prints a cause as it is."""
    shown = "".join(traceback.format_exception(error))
    return error if redacted(shown) == shown else None


def _hidden(found: re.Match[str]) -> str:
    return (
        found.string[found.start() : found.start("secret")] + HIDDEN + found.string[found.end("secret") : found.end()]
    )


@lru_cache(maxsize=1)
def _spellings(variables: tuple[tuple[str, str], ...]) -> re.Pattern[str]:
    secrets = set()
    for name, value in variables:
        if _SECRET_NAME.search(name.upper()) and not (os.path.isabs(value) and os.path.exists(value)):
            parts = (value, *value.splitlines(), *value.split(","))  # an error may quote one line, or one of several
            secrets |= {x for x in map(str.strip, parts) if len(x) >= 8 or not _ORDINARY.fullmatch(x)}
        passwords = (unquote(found["secret"]) for found in _URL_PASSWORD.finditer(value))
        secrets |= {x for x in passwords if not _ORDINARY.fullmatch(x)}
    longest_first = sorted(secrets, key=len, reverse=True)
    return re.compile("|".join("".join(map(_character, secret)) for secret in longest_first) or "(?!)")


def _character(character: str) -> str:
    """As it is, after a backslash, or URL-encoded once or twice."""
    if character.isascii() and character.isalnum():
        return character
    encoded = "".join(f"%(?:25)?{byte:02x}" for byte in character.encode(errors="replace"))
    return rf"(?:\\?{re.escape(character)}|(?i:{encoded})" + (r"|\+)" if character == " " else ")")
