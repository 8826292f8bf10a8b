"""How git turns a blob into a file of the work tree, as .gitattributes and the configuration decide."""

import codecs
import re
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import NamedTuple

from agentstated import regex
from agentstated.git.config import Config
from agentstated.git.parsing import Budget
from agentstated.git.patterns import Patterns, lines_of

MAX_RULES = 1 << 20
# Git skips a longer line.
_MAX_LINE = 2048
_WANTED = (b"text", b"crlf", b"eol", b"filter", b"ident", b"working-tree-encoding")
_SET, _UNSET, _UNSPECIFIED = b"+", b"-", b"!"
_LINE = regex.lazy(rb'\s*+(?:"((?:[^"\\]|\\.)*+)"|(\S++))(.*)')
_LFS_POINTER = regex.lazy(rb"version https://git-lfs\S++\noid sha256:([0-9a-f]{64})\nsize (\d{1,18})\n")
_CONTROL = bytes({*range(32), 127} - {*b"\b\t\x1b\f\r\n"})

Rules = dict[bytes, Patterns[bytes]]


class Conversion(Enum):
    NONE = auto()
    # Checkout changes nothing, but `git add` may drop carriage returns.
    LF = auto()
    CRLF = auto()
    CRLF_IF_TEXT = auto()
    LFS = auto()
    # It takes a program, or a conversion that is not implemented here.
    UNKNOWN = auto()


class LfsPointer(NamedTuple):
    sha256: str
    size: int

    @property
    def path(self) -> str:
        """Where the content lies in a git folder."""
        return f"lfs/objects/{self.sha256[:2]}/{self.sha256[2:4]}/{self.sha256}"


def lfs_pointer(blob: bytes) -> LfsPointer | None:
    found = _LFS_POINTER.fullmatch(blob)
    return LfsPointer(found[1].decode(), int(found[2])) if found else None


def with_line_endings(blob: bytes, conversion: Conversion) -> bytes:
    if conversion is Conversion.CRLF or (conversion is Conversion.CRLF_IF_TEXT and _is_plain_text(blob)):
        return blob.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n")
    return blob


def _is_plain_text(blob: bytes) -> bool:
    """Git's guess. It also leaves alone a text that already has carriage returns."""
    if b"\0" in blob or b"\r" in blob:
        return False
    kept = blob.translate(None, _CONTROL)
    control = len(blob) - len(kept) - blob.count(b"\x1a", -1)
    return (len(kept) - kept.count(b"\n")) >> 7 >= control


class Attributes:
    """May raise `UnreadableError`."""

    def __init__(self, read: Callable[[str], bytes], overrides: bytes, config: Config) -> None:
        """`read` gives the .gitattributes of a folder, and `overrides` is info/attributes."""
        self._read, self._config = read, config
        self._budget = Budget(MAX_RULES, "the total of the .gitattributes files")
        self._macros = {b"binary": {b"text": _UNSET}}
        top = read("")
        for pattern, words in (*_lines(top), *_lines(overrides)):
            if pattern.startswith(b"[attr]"):
                self._macros[pattern.removeprefix(b"[attr]")] = self._settings(words)
        self._overrides = self._parse(overrides)
        # By folder, the rules in force with the length of their own folder's path, innermost first.
        self._in_force: dict[str, tuple[tuple[int, Rules], ...]] = {"": ((0, self._parse(top)),)}

    def conversion(self, path: str) -> Conversion:
        found: dict[bytes, bytes] = {}
        for start, rules in ((0, self._overrides), *self._rules(path.rpartition("/")[0])):
            for name, patterns in rules.items():
                if name not in found and (value := patterns.match(path[start:], False)):
                    found[name] = value
        found = {name: value for name, value in found.items() if value != _UNSPECIFIED}
        if found.get(b"ident") == _SET or found.get(b"working-tree-encoding", _UNSET) != _UNSET:
            return Conversion.UNKNOWN
        if (driver := found.get(b"filter", _UNSET)) not in (_SET, _UNSET):
            return Conversion.LFS if driver == b"=lfs" else Conversion.UNKNOWN
        text, eol = found.get(b"text") or found.get(b"crlf"), found.get(b"eol")
        autocrlf = self._config.get("core.autocrlf").lower()
        always = self._config.is_true("core.autocrlf")
        if text == _UNSET or not (text or eol in (b"=lf", b"=crlf") or always or autocrlf == "input"):
            return Conversion.NONE
        by_default = always or (autocrlf != "input" and self._config.get("core.eol").lower() == "crlf")
        if eol != b"=crlf" and (eol == b"=lf" or text == b"=input" or not by_default):
            return Conversion.LF
        return Conversion.CRLF_IF_TEXT if text == b"=auto" or not (text or eol) else Conversion.CRLF

    def _rules(self, folder: str) -> tuple[tuple[int, Rules], ...]:
        missing = []
        while folder not in self._in_force:
            missing.append(folder)
            folder = folder.rpartition("/")[0]
        found = self._in_force[folder]
        if len(self._in_force) > 5000:
            # Folders without a file of their own are cheap to work out again.
            self._in_force = {
                f: rules for f, rules in self._in_force.items() if not f or rules[0][0] > len(f)
            }
        for folder in reversed(missing):
            if data := self._read(folder):
                found = ((len(folder) + 1, self._parse(data)), *found)
            self._in_force[folder] = found
        return found

    def _parse(self, data: bytes) -> Rules:
        self._budget.spend(len(data) + 1024)
        rules: dict[bytes, list[tuple[bytes, bytes]]] = {}
        for pattern, words in _lines(data):
            if not pattern.startswith((b"[attr]", b"!")):
                for name, value in self._settings(words).items():
                    rules.setdefault(name, []).append((pattern, value))
        return {name: Patterns(found) for name, found in rules.items()}

    def _settings(self, words: list[bytes]) -> dict[bytes, bytes]:
        settings: dict[bytes, bytes] = {}
        for word in words:
            name, equals, value = word.lstrip(b"-!").partition(b"=")
            if name in _WANTED:
                settings[name] = word[:1] if word[:1] in (_UNSET, _UNSPECIFIED) else equals + value or _SET
            else:
                settings |= self._macros.get(word, {})
        return settings


def _lines(data: bytes) -> Iterator[tuple[bytes, list[bytes]]]:
    for line in lines_of(data):
        if len(line) < _MAX_LINE and not line.lstrip().startswith(b"#") and (found := _LINE.match(line)):
            yield found[2] or _unquoted(found[1]), found[3].split()


def _unquoted(quoted: bytes) -> bytes:
    def decode(escape: re.Match[bytes]) -> bytes:
        return codecs.decode(escape[0], "unicode_escape").encode("latin-1")

    return re.sub(rb'\\(?:[0-3][0-7]{2}|[abfnrtv"\\])', decode, quoted)
