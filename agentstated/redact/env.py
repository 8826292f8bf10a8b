"""Picks out the environment values that are credentials.

A miss leaks, but a false alarm masks the value in every stored file, which a host without the key
cannot undo. So both name and value are judged.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Literal
from urllib.parse import unquote

from agentstated import regex

#: A "key" is as likely to be a dictionary's as a lock's.
NameKind = Literal["password", "secret", "key"]

SHORTEST_SECRET = 12
SHORTEST_PASSWORD = 8
SHORTEST_NAMED = 6

_WORD = regex.lazy(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SECRET_WORD = regex.lazy(
    r"\w*(?:TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|(?:API|ACCESS|PRIVATE|SECRET|AUTH)KEY)S?"
    r"|KEYS?|(?:REQUIRE|STORE|KEY|DB|BIND)?PASS|PWD|PW|PAT|AUTH|AUTHORIZATION|BEARER|CREDS|JWT|COOKIE|WEBHOOK"
)
# A last word which says that the value describes a secret and is not one.
_ABOUT = regex.lazy(
    r"IDS?|NAME|USER(?:NAME)?|EMAIL|FILE|PATH|DIR|SOCK|HOST|DOMAIN|ARN|TYPE|MODE|METHOD|PROVIDER|HELPER|COMMAND|CMD"
    r"|REGION|PREFIX|ALGORITHM|FINGERPRINT|ISSUER|AUDIENCE|SCOPES?|TTL|MS|EXPIRY|EXPIRATION|AT|VERSION|BACKEND"
    r"|LEN(?:GTH)?|SIZE|COUNT|FORMAT|ENCODING|PATTERN|REGEX|RE|CHARS|LABEL|FIELD|PROMPT|ERROR|CLASS|POLICY"
)
_PUBLIC_KEY = regex.lazy(
    r"(?:PUBLIC|PUBLISHABLE|PUB|CACHE|PARTITION|SORT|PROJECT|IDEMPOTENCY|SITE|HOST|SOCKET) KEYS?\b"
    r"|\b(?:NEXT|PAGE|CONTINUATION|PAGINATION|CURSOR|SYNC|REQUEST|IDEMPOTENCY|KEY) TOKEN\b"
)
_SECRET_KEY = regex.lazy(
    r"(?:API|ACCESS|PRIVATE|ACCOUNT|APP|APPLICATION|CLIENT|CONSUMER|DEPLOY|ENCRYPTION|HMAC|LICENSE|MASTER"
    r"|ADMIN|ROLE|SERVICE|SHARED|SIGNING|SUBSCRIPTION|WRITE) KEY"
)
_PUBLIC_VALUE = regex.lazy(r"ssh-(?:rsa|ed25519) |-----BEGIN (?:PUBLIC|CERTIFICATE)|arn:aws|\$\{")
_FINGERPRINTS = regex.lazy(r"(?:\s*+(?:0x)?[0-9A-Fa-f]{8,40}+)++\s*+")
_WORDS = regex.lazy(r"(?:(?:[A-Z]?[a-z]{1,16}+|[A-Z]{1,16}+)(?:[-_., ]|\Z))++")
_BASE64 = regex.lazy(r"[A-Za-z0-9+/]{20,}+=*")
_URL = regex.lazy(r"(?i)[a-z][a-z0-9+.:-]{0,30}://")
_USER_INFO = regex.lazy(r"://([^\s/:@]*+)(?::([^\s/]*))?@")
_PARAMETER = regex.lazy(
    r"(?i)(?:password|pwd|token|secret|api_?key|accountkey|accesskey|[?&](?:key|sig))=([^\s&;]++)"
)
_HEADER = regex.lazy(r"(?i)(?:\b(?:bearer|basic) |(?:api-?key|token): ?)([\w.~+/=-]++)")
_JSON_SECRET = regex.lazy(r'(?i)(?:token|secret|password|private_key|auth)" ?: ?"([^"]++)"')


def live_secrets(env: Mapping[str, str], always: Collection[str] = ()) -> dict[bytes, str]:
    """Each secret value in `env`, with its variable. Those in `always` count whatever they look like."""
    found: dict[bytes, str] = {}
    for name in sorted(env):
        value = env[name].strip()
        secrets = list(_embedded(value))
        if len(value) >= SHORTEST_NAMED if name in always else _is_secret(name, value):
            secrets.append(value)
        for secret in secrets:
            found.setdefault(secret.encode(errors="surrogateescape"), name)
    return found


def name_kind(name: str) -> NameKind | None:
    """What a variable, a setting or a flag of this name holds. None if it is no secret."""
    words = _words(name)
    telling = [word for word in words if _SECRET_WORD.fullmatch(word)]
    if name == "PWD" or not telling or _ABOUT.fullmatch(words[-1]) or _PUBLIC_KEY.search(" ".join(words)):
        return None
    if any("PASS" in word or word in ("PWD", "PW") for word in telling):
        return "password"
    return (
        "key" if {"KEY", "KEYS"}.issuperset(telling) and not _SECRET_KEY.search(" ".join(words)) else "secret"
    )


def _words(name: str) -> list[str]:
    return [word.upper() for word in _WORD.findall(name)]


def _is_secret(name: str, value: str) -> bool:
    kind, words = name_kind(name), _words(name)
    if not kind or _PUBLIC_VALUE.match(value) or _is_path(value):
        return False
    if {"GPG", "PGP"} & set(words) and words[-1] in ("KEY", "KEYS") and _FINGERPRINTS.fullmatch(value):
        return False
    if _URL.match(value):
        return "WEBHOOK" in words and any(_is_random(part) for part in value.split("/")[3:])
    return is_distinctive(value, SHORTEST_PASSWORD if kind == "password" else SHORTEST_SECRET)


def _embedded(value: str) -> Iterator[str]:
    """The credentials inside a URL, a connection string, a header or a JSON document."""
    for user, password in _USER_INFO.findall(value):
        if is_distinctive(password, SHORTEST_PASSWORD) and not password.startswith("$"):
            yield from (password, unquote(password, errors="surrogateescape"))
        if _is_random(user):
            yield user
    for pattern in (_PARAMETER, _HEADER, _JSON_SECRET):
        for secret in pattern.findall(value):
            if is_distinctive(secret, SHORTEST_SECRET) and not _is_path(secret) and secret[0] != "$":
                yield secret


def is_distinctive(value: str, shortest: int) -> bool:
    """Whether ordinary text is unlikely to hold `value`. Words count only at a passphrase's length."""
    if len(value) < shortest or len(set(value)) < 4:
        return False
    if value.isdigit():
        return len(value) >= 16
    return len(value) >= 20 or not _WORDS.fullmatch(value)


def _is_random(value: str) -> bool:
    return len(value) >= 20 and not _WORDS.fullmatch(value)


def _is_path(value: str) -> bool:
    if not value.startswith(("/", "./", "../", "~/")):
        return False
    # One base64 key in 64 starts with a slash. It is about 40% capitals, which no path is.
    return not (_BASE64.fullmatch(value) and sum(map(str.isupper, value)) * 6 >= len(value))
