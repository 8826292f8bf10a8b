"""The shapes of well-known tokens. Each begins with a literal, and matches a bounded stretch after it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

#: A torn secret is masked once this many of its bytes, or half of them, are there.
TORN_LENGTH = 12
#: No shape covers more than this.
LONGEST = 16 * 1024
#: No byte's masking depends on bytes further after it than this.
LOOKAHEAD = 128

PEM_HEADER = b"PRIVATE KEY-----"

_ALNUM = rb"[A-Za-z0-9]"
_URL_SAFE = rb"[\w-]"
# The start of a word, escapes such as \n included. This keeps short prefixes from matching inside base64.
# A mask does not end a word, or masking twice would find more than masking once.
_WORD_START = rb"(?:(?<![\w+/-])(?<!\*{4})|(?<=\\[nrt])|(?<=://)|(?<=\\u00[0-9a-f]{2})|(?<=[0-9\[]m))"
_BASE64_START = _WORD_START.replace(rb"|(?<=[0-9\[]m)", b"")


@dataclass(frozen=True, slots=True)
class Shape:
    name: str
    prefixes: bytes
    body: bytes
    shortest: int
    longest: int = 512
    before: bytes = b""
    after: bytes = b""


_SHAPES = (
    Shape("anthropic-key", b"sk-ant-", _URL_SAFE, 20),
    Shape("openai-key", b"sk-proj- sk-svcacct- sk-admin-", _URL_SAFE, 32, before=_WORD_START),
    Shape("openai-key", b"sk-", _ALNUM, 32, before=_WORD_START),
    Shape("openrouter-key", b"sk-or-v1-", _ALNUM, 32),
    Shape("github-token", b"ghp_ gho_ ghu_ ghs_ ghr_", _ALNUM, 30),
    Shape("github-token", b"github_pat_", rb"\w", 36),
    Shape("gitlab-token", b"glpat- glrt- gldt- glptt- glcbt-", rb"(?:[\w-]|\.(?=\w))", 20),
    Shape("aws-key-id", b"AKIA ASIA", rb"[A-Z0-9]", 16, 16, _BASE64_START, rb"(?![A-Za-z0-9]|\*{4})"),
    Shape("slack-token", b"xoxb- xoxp- xoxa- xoxr- xoxs- xoxe- xapp-", _URL_SAFE, 20),
    Shape("google-key", b"AIza", _URL_SAFE, 35, 64, _BASE64_START),
    Shape("google-token", b"ya29. GOCSPX-", rb"(?:[\w-]|\.(?=\w))", 24, 2048, _WORD_START),
    Shape("npm-token", b"npm_", _ALNUM, 36, before=_WORD_START),
    Shape("pypi-token", b"pypi-AgE", _URL_SAFE, 40, 1024),
    Shape("stripe-key", b"sk_live_ rk_live_ sk_test_ rk_test_ whsec_", _ALNUM, 20, before=_WORD_START),
    Shape("huggingface-token", b"hf_", _ALNUM, 34, before=_WORD_START),
    Shape("docker-token", b"dckr_pat_", _URL_SAFE, 24),
    Shape("vault-token", b"hvs.", _URL_SAFE, 24, before=_WORD_START),
    Shape("age-key", b"AGE-SECRET-KEY-1", _ALNUM, 50),
    Shape("jwt", b"eyJhbGciOi", rb"(?:[\w-]|\.(?=\w))", 40, 8192, _BASE64_START),
)
_BY_PREFIX = {prefix: shape for shape in _SHAPES for prefix in shape.prefixes.split()}

#: Where one of these occurs, `spans` is worth a call.
ANCHORS = (*_BY_PREFIX, PEM_HEADER)

NAMES = frozenset({"private-key", *(shape.name for shape in _SHAPES)})

_PEM_PIECE = re.compile(rb"(-----)|((?:[A-Za-z0-9+/=]++|\\/)++)|\\++(?:u[0-9a-fA-F]{4}|[^/])?")
_PEM_END = re.compile(rb"(?:\\{1,4}[nrt]|[^A-Za-z-]){0,24}-----END")
_PEM_LINE = 40
_PEM_GAP = 128


def spans(data: bytes, start: int, anchor: bytes) -> Iterator[tuple[int, int, str]]:
    """What to mask for the `anchor` found at `start`."""
    if anchor == PEM_HEADER:
        yield from _key_lines(data, start + len(anchor))
    elif token := _pattern(anchor).match(data, start):
        yield start, token.end(), _BY_PREFIX[anchor].name


@cache
def _pattern(prefix: bytes) -> re.Pattern[bytes]:
    shape = _BY_PREFIX[prefix]
    torn = max(1, min(TORN_LENGTH, (len(prefix) + shape.shortest) // 2) - len(prefix))
    whole = b"%s{%d,%d}+%s" % (shape.body, shape.shortest, shape.longest, shape.after)
    cut = rb"(?!(?<=ant-)[a-z]+[0-9]*-?\Z)%s{%d,%d}+\Z" % (shape.body, torn, shape.shortest)
    return re.compile(b"%s%s(?:%s|%s)" % (shape.before, re.escape(prefix), whole, cut))


def _key_lines(data: bytes, body: int) -> Iterator[tuple[int, int, str]]:
    """The base64 lines after a PEM header. Line numbers, quotes or escaped newlines may lie between them."""
    last = body
    for piece in _PEM_PIECE.finditer(data, body, body + LONGEST - len(PEM_HEADER)):
        start, end = piece.span()
        if piece[1] or start - last > _PEM_GAP:
            return
        torn = end == len(data) and (last > body or end - start >= TORN_LENGTH)
        if piece[2] and (
            end - start >= _PEM_LINE or torn or (last > body and _is_last_line(data, start, end))
        ):
            last = end
            yield start, end, "private-key"


def _is_last_line(data: bytes, start: int, end: int) -> bool:
    is_line_number = data[start:end].isdigit()
    return not is_line_number and bool(_PEM_END.match(data, end))


@cache
def public_prefix() -> re.Pattern[bytes]:
    """Matches the start that a secret shares with all others of its kind."""
    return re.compile(
        rb"[a-z][a-z0-9+.-]{0,30}:\\?/\\?/[^/@]*+(?:/|\Z)"
        rb"|-----BEGIN [A-Z ]++-----(?:\\+[rn]|\s)*+|sk-ant-[a-z]+[0-9]+-|"
        + b"|".join(map(re.escape, _BY_PREFIX))
    )
