"""Secrets known only by what precedes them: a setting's name, a flag, a header, or the start of a URL.

The text may lie in a JSON string, or in JSON that a JSON string quotes, so each quote and line break
may have backslashes before it.
"""

import re
from collections.abc import Callable, Iterator
from functools import cache, lru_cache

from agentstated import regex
from agentstated.redact.env import NameKind, name_kind
from agentstated.redact.jsonl import Span
from agentstated.redact.randomness import is_placeholder, is_random

Rule = Callable[[bytes, int], Iterator[Span]]

ASSIGNED, URL_PASSWORD, HEADER, FLAG = "assigned-secret", "url-password", "authorization", "password-flag"
NAMES = frozenset({ASSIGNED, URL_PASSWORD, HEADER, FLAG})
#: A value is judged by this much of its start, so that an append cannot change the verdict on much.
JUDGED = 64
_LONGEST_NAME = 64

_QUOTE = rb"""(?:\\{0,7}"|['`])"""
_SPACE = rb"(?:[ \t]|\\{1,4}t)"
# With the number that a tool puts before the next line.
_BREAK = rb"(?:(?:\\{1,4}r|\r)?(?:\\{1,4}n|\n)(?:[ ]{0,8}[0-9]{1,6}(?:\\{1,4}t|\t|\xe2\x86\x92|[:-]))?[+>]?)"
# Printable ASCII, up to a quote or an escape.
_VALUE = rb"(?:[!#-&(-\[\]-_a-~]|\\{1,4}/){6,128}+"
# What is left of a longer one. It is matched only once the start has been judged a secret.
_REST = regex.lazy(rb"(?:[\w+/=.~%:-]++|\\{1,4}/)*+")
_LONG, _LONGEST = 128, 8192
_PARTS = {
    b"QUOTE": _QUOTE,
    b"SPACE": _SPACE,
    b"BREAK": _BREAK,
    b"VALUE": _VALUE,
}

_ASSIGNMENT = rb"""(?x)
    (?P<name>[\w.-]{1,48}+)(?<![.-]) (?!\\{0,3}":[0-9]{1,9}[,}])
    (?: (?P<pair> QUOTE? [,>]? (?:</key>)? (?:SPACE|BREAK){0,40}+ QUOTE? <?
            (?i:[a-z]{0,12}value|default|string) QUOTE? SPACE{0,8}+ [:=>] )
      | QUOTE? [\])*]{0,2} SPACE{0,40}+
        (?: (?P<equals> (?::[ ]?[\w&'\[\]<>|? ]{2,24}?[ ]|\[[0-9]*\][ ]|string[ ])? (?::=|\?=|=>|<-|==?) )
          | (?P<colon> :\*{0,2} (?:[ ][|>]-?)? (?:BREAK[ ]{2,24}+)? )
          | (?P<tag> >(?:<!\[CDATA\[)? )
          | (?P<argument> (?:[,(]|\|\||\?\?|or[ ]) (?=SPACE?QUOTE) )
          | (?P<prose> (?:for|of|on)(?:[ ][\w@.'-]{1,32}){1,4}?(?::|[ ]is:?|[ ]was)[ ]
                     | (?:is(?:[ ]now)?|was|to):?[ ] | \|[ ] )
          | (?P<space> (?<=[ \t]) ) ) )
    SPACE{0,40}+ (?: (?:[bru@]|[A-Z][A-Za-z]{2,24}\(|\[\]byte\()? (?P<quote>QUOTE) )? (?P<value>VALUE)
"""
_USER_INFO = rb"""(?x) :(?:\\{0,4}/){2} (?P<user>[\w.%+@-]{0,100}?)
    (?: :(?![0-9]+,) (?P<value>[!#-&(-.0-\[\]-~]{4,200}) )? @[\w\[]
"""
# It ends at the next such header, so that no stretch is gone through twice.
_COOKIES = rb"(?i)cookie(?:QUOTE?:| ) ?QUOTE?(?P<all>(?:(?!cookie[: ])[ !#-&(-\[\]-~]){20,4096}+)"
_NAME_START = regex.lazy(rb"(?:(?<=\\[nrt])|(?<![\w.\\-]))[\w.-]*+\Z")
_WORD_BEFORE = regex.lazy(rb"(?i)(?:api|access|secret|private|license) \Z")
# What follows a value that is not in quotes, and is not part of it.
_END = regex.lazy(rb"</|\]\]>|[&;](?=[A-Za-z_ ]{2,24}=)|[,;.)\]}>]{1,8}\Z")
# The start of an expression, a template or a path.
_REFERENCE = regex.lazy(
    rb"\$[{(]|\{\{|[#%]\{|%\(|<[\w%]+[ >_-]|&(?:#|lt;|quot;)|[\[{(][\w.]*[\]})]?\Z|\([a-z-]+\)\Z|[~.]{0,2}/[a-z.]{2,12}/|[a-z][a-z0-9+]*://"
    rb"|[$%][A-Z][A-Z0-9]*_|0[xX][0-9A-Fa-f]{1,16}[uUlL]*\b|arn:aws|sha[0-9]+[:-]|pk_(?:live|test)_|ssh-|-----|\*{4}"
    rb"|(?i:string|text|int|id)!|\+[A-Za-z_][\w.]*[(+]"
    rb"|%[.*0-9]+s|[*&]*(?:u?int|float|char)(?:8|16|32|64)(?:_t)?\b"
    rb"|.*(?:\(\?[:!=P]|\[\^?(?:[a-zA-Z]-[a-zA-Z]|0-9)|%[sd]\b.*%[sd]\b)"
)
_CODE = regex.lazy(
    rb"[-!&*@$(\[{:]{0,2}(?:[a-z_]+[0-9]{0,3}|[A-Z_]+[0-9]{0,3}|_*[A-Za-z][a-z]+(?:[A-Z][a-z]+|[0-9]{1,3})*)"
    rb"(?:_[A-Za-z0-9]+)*(?:[(\[<,=]|(?:\??\.|->|::)[A-Za-z_])"
)
_OPERATORS = regex.lazy(rb"[(\[{].*[)\]},]|[)\]}].*[(\[{]|\|\||&&|==[^=]|,\w+[:=]|\A(?:\*\w+\(|/\^)")
_CALL = regex.lazy(rb"[a-z_][a-z0-9_.]{2,}\(")
_POINTER = regex.lazy(rb"[&*]+[a-z]\w*[A-Z][a-z]{2}\w*\{?\Z|[A-Za-z_][\w.]*\{\Z")
_BASE64_KEY = regex.lazy(rb"(?=.*[a-z])(?=.*[A-Z])[\w+/=.-]+")
_IDENTIFIER = regex.lazy(rb"[-$@&*:]{0,2}(?:[a-z0-9]*(?:[_.-]+[a-z0-9]+)+|[A-Z0-9]*(?:[_.-]+[A-Z0-9]+)+)_*")
_LONG_WORD = regex.lazy(rb"[A-Za-z0-9]{12}")
_VERB = regex.lazy(rb"pass|Pass[A-Z].*|.*[a-z]Pass")
_LAST_WORD = regex.lazy(rb"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_UUID = regex.lazy(rb"(?i)[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_WITH_DIGIT = regex.lazy(rb"(?=.*[A-Za-z]{2}).*[0-9]")
_CHOSEN = regex.lazy(rb"(?=.*[A-Za-z]{2})(?:.*[0-9]|.+[!#$%]\Z|.*[a-z][@$!][a-z])")
_OF_PASSWORDS = regex.lazy(rb"(?i)_pass|pass(?:word|wd)[0-9]\Z|\Z(?<=[a-z]64)|[(\[{]|%[0-9.]*[sdr]|utf-?8")


@cache
def _compiled(pattern: bytes) -> re.Pattern[bytes]:
    return re.compile(re.sub(b"|".join(_PARTS), lambda part: _PARTS[part[0]].replace(b"#", rb"\#"), pattern))


def _assignment(data: bytes, start: int) -> Iterator[Span]:
    match = _compiled(_ASSIGNMENT).match(data, start)
    if not match:
        return
    begins = _NAME_START.search(data, max(0, start - _LONGEST_NAME), start)
    name = (begins[0] if begins else b"") + match["name"]
    if name.lower() == b"key" and (qualifier := _WORD_BEFORE.search(data, max(0, start - 16), start)):
        name = qualifier[0] + name
    first = begins.start() if begins else start
    # On either side of `::` stands the name of a type.
    if (
        not (kind := _kind(name))
        or data.endswith(b"::", 0, first)
        or data.startswith(b"::", match.end("name"))
    ):
        return
    value, quoted = match["value"], bool(match["quote"])
    if not quoted and (end := _END.search(value)):
        value = value[: end.start()]
    # In a dotenv file, a password may hold any of the symbols that would be code elsewhere.
    quoted = quoted or (name.isupper() and match["equals"] == b"=" and _is_generated(value[:JUDGED]))
    is_flag = name.startswith(b"-")
    loose = match["prose"] is not None or match["argument"] is not None or match["tag"] is not None
    if match["space"] is not None and not is_flag:
        # The next argument after a command such as `htpasswd`, or after a path.
        if (value.startswith(b"-") and not _is_generated(value[:JUDGED])) or data.endswith(b"/", 0, first):
            return
        loose = True
    if (
        match["tag"]
        and len(value) < JUDGED
        and not data.startswith((b"<", b"]"), match.start("value") + len(value))
    ):
        return
    # A method's argument, as in `password.encode("latin1")`.
    if match["argument"] == b"(" and b"." in match["name"]:
        return
    if loose and (kind == "key" or _VERB.fullmatch(name) or not _ends_in_secret(name)):
        return
    if _is_secret(value[:JUDGED], kind, quoted, loose):
        yield _span(data, match.start("value"), len(value), ASSIGNED)


def _span(data: bytes, start: int, length: int, name: str) -> Span:
    rest = _REST.match(data, start + length, start + _LONGEST) if length >= _LONG else None
    return start, rest.end() if rest else start + length, name


@lru_cache(4096)
def _kind(name: bytes) -> NameKind | None:
    kind = name_kind(name.decode())
    # In an environment, any KEY is likely to be a secret. In code and data, few are.
    return "secret" if kind == "key" and name.isupper() and b"_" in name else kind


@lru_cache(4096)
def _ends_in_secret(name: bytes) -> bool:
    """`PasswordManager` and `TOKEN_PRESENT` are about secrets, and do not name one."""
    return name_kind(_LAST_WORD.findall(name)[-1].decode()) is not None


def _is_secret(value: bytes, kind: NameKind, quoted: bool = True, loose: bool = False) -> bool:
    """`loose` says that the name and the value may only happen to be neighbours."""
    if len(value) < {"password": 6, "secret": 10, "key": 20}[kind] or is_placeholder(value):
        return False
    if _REFERENCE.match(value):
        return False
    if _UUID.fullmatch(value):
        return kind != "key"
    if _IDENTIFIER.fullmatch(value) and not _LONG_WORD.search(value):
        # Such as `admin_2024` in quotes. Without them it is a variable.
        return kind == "password" and quoted and not loose and _is_chosen(value, loose)
    if not quoted and (
        _CALL.match(value)
        or _OPERATORS.search(value)
        or ((_CODE.match(value) or _POINTER.match(value)) and not _is_generated(value))
    ):
        return False
    if kind == "key":
        return _is_generated(value) and bool(_BASE64_KEY.fullmatch(value))
    if loose and kind == "secret":
        return len(value) >= 16 and _is_generated(value) and not _OPERATORS.search(value)
    if len(value) >= 8 and is_random(value) and not (loose and value.isalpha() and len(value) < 12):
        return True
    return kind == "password" and _is_chosen(value, loose) and (quoted or len(value) >= 7)


def _is_generated(value: bytes) -> bool:
    return is_random(value, sure=True)


def _is_chosen(value: bytes, loose: bool) -> bool:
    """Whether it is like a password that a person made up: a word, with a digit or a symbol."""
    return bool((_WITH_DIGIT if loose else _CHOSEN).match(value)) and not _OF_PASSWORDS.search(value)


def _following(pattern: bytes, kind: NameKind, name: str) -> Rule:
    """A rule for the `value` of a pattern that starts at its anchor."""

    def rule(data: bytes, start: int) -> Iterator[Span]:
        if (match := _compiled(pattern).match(data, start)) and _is_secret(match["value"][:JUDGED], kind):
            yield _span(data, match.start("value"), len(match["value"]), name)

    return rule


def _url(data: bytes, start: int) -> Iterator[Span]:
    if not (match := _compiled(_USER_INFO).match(data, start)):
        return
    if match["value"] and _is_secret(match["value"][:JUDGED], "password"):
        yield *match.span("value"), URL_PASSWORD
    # Hosts take a token in the user's place too.
    if len(match["user"]) >= 20 and b"." not in match["user"] and _is_secret(match["user"], "secret"):
        yield *match.span("user"), URL_PASSWORD


def _go_dsn(data: bytes, start: int) -> Iterator[Span]:
    """Go's MySQL driver takes `user:password@tcp(host)`, with no scheme."""
    match = _compiled(rb"\w:(?P<value>[!#-&(-9;-\[\]-~]{6,200})\Z").search(data, max(0, start - 202), start)
    if match and _is_secret(match["value"][:JUDGED], "password"):
        yield *match.span("value"), URL_PASSWORD


def _cookies(data: bytes, start: int) -> Iterator[Span]:
    if header := _compiled(_COOKIES).match(data, start):
        for cookie in _compiled(rb"(?<=[^=; ]=)[^; ]{16,}+").finditer(data, *header.span("all")):
            if is_random(cookie[0][:JUDGED], sure=True):
                yield *cookie.span(), HEADER


_SCHEME = _following(
    rb"(?i:bearer|basic|token|apikey|ssws) {1,4}(?P<value>[\w.~+/-]{12,128}+={0,2})", "secret", HEADER
)
_ARGUMENTS = rb"""(?:[ !#-%'-:<-\[\]-{]|QUOTE|\\{1,4}BREAK){0,300}?"""
_SHORT_FLAG = _following(
    rb"(?:mysql|mariadb|mongo|sshpass|sqlcmd|login|redis-cli|ldap)[\w-]*+(?= )"
    + _ARGUMENTS
    + rb" -(?:[pPaw] ?)QUOTE?(?P<value>VALUE)",
    "password",
    FLAG,
)
_USER_FLAG = _following(
    rb"(?:-u|--user|--proxy-user|--auth)[ =]QUOTE?[\w.@+-]{1,100}:(?P<value>VALUE)", "password", FLAG
)
_BASIC_AUTH = _following(
    rb"(?i:auth|login|credential)\w{0,12} ?[=(] ?\(?QUOTE[\w.@+-]{1,100}QUOTE, ?QUOTE(?P<value>VALUE)",
    "password",
    ASSIGNED,
)

#: By anchor, in lower case: the rules that are worth a call where it occurs.
RULES: dict[bytes, tuple[Rule, ...]] = {
    **dict.fromkeys((b"pass", b"pwd", b"_pw", b"secret", b"token", b"key", b"cred", b"_pat"), (_assignment,)),
    **dict.fromkeys((b"bearer ", b"basic ", b"ssws ", b"apikey "), (_SCHEME,)),
    **dict.fromkeys((b"mysql", b"mariadb", b"mongo", b"sshpass", b"sqlcmd", b"redis-cli"), (_SHORT_FLAG,)),
    **dict.fromkeys((b"-u ", b"--user", b"--proxy-user", b"--auth"), (_USER_FLAG,)),
    **dict.fromkeys((b"://", b":\\/\\/"), (_url,)),
    b"@tcp(": (_go_dsn,),
    b"ldap": (_SHORT_FLAG,),
    b"auth": (_assignment, _BASIC_AUTH),
    b"login": (_SHORT_FLAG, _BASIC_AUTH),
    b"credential(": (_BASIC_AUTH,),
    b"cookie": (_cookies,),
    b": token ": (lambda data, start: _SCHEME(data, start + 2),),
    b"identified by ": (_following(rb"(?i:identified by) QUOTE(?P<value>VALUE)", "password", ASSIGNED),),
    b"sig=": (_following(rb"(?<=[?&;])sig=(?P<value>[\w%+/=-]{20,512}+)", "secret", URL_PASSWORD),),
    b"-signature=": (_following(rb"-Signature=(?P<value>[0-9a-f]{40,1024}+)", "secret", URL_PASSWORD),),
}
