"""Changes in the form that `git apply` takes."""

import base64
import os
import re
import string
import zlib

from agentstated.archive.layout import unescape
from agentstated.archive.records import Entry
from agentstated.git.objects import blob_id
from agentstated.review import diffs, files

_NEEDS_QUOTES = re.compile(rb'["\\\x00-\x1f\x7f-\xff]')
_ABSENT = b"0" * 40
# Each line of a binary patch starts with the letter for its length.
_LENGTHS = string.ascii_uppercase + string.ascii_lowercase


def git_patch(path: str, before: Entry | None, after: Entry | None, old: bytes, new: bytes) -> bytes:
    """`path` is relative to the work tree. Empty if git would see no change."""
    if before and after and before.type != after.type:
        return git_patch(path, before, None, old, b"") + git_patch(path, None, after, b"", new)
    old, new = _content(before, old), _content(after, new)
    modes = [_mode(entry) if entry else b"" for entry in (before, after)]
    if old == new and modes[0] == modes[1]:
        return b""
    a, b = (_quoted(side + os.fsencode(path)) for side in (b"a/", b"b/"))
    lines = [b"diff --git %s %s" % (a, b)]
    if not (before and after):
        lines.append(b"new file mode " + modes[1] if after else b"deleted file mode " + modes[0])
    elif modes[0] != modes[1]:
        lines += (b"old mode " + modes[0], b"new mode " + modes[1])
    if old != new or not (before and after):
        ids = (_id(old) if before else _ABSENT, _id(new) if after else _ABSENT)
        lines.append(b"index %s..%s" % ids + (b" " + modes[0] if modes[0] == modes[1] else b""))
    if old == new:
        return b"\n".join([*lines, b""])
    if files.is_binary(old) or files.is_binary(new) or max(len(old), len(new)) > diffs.MAX_TEXT:
        return b"\n".join([*lines, b"GIT binary patch", *_literal(new), *_literal(old), b""])
    # A tab ends a name that holds a space.
    end = b"\t" if " " in path else b""
    lines += (b"--- " + (a + end if before else b"/dev/null"), b"+++ " + (b + end if after else b"/dev/null"))
    return b"\n".join([*lines, diffs.hunks(old, new)[0]])


def _content(entry: Entry | None, data: bytes) -> bytes:
    return os.fsencode(unescape(entry.target)) if entry and entry.type == "link" else data


def _mode(entry: Entry) -> bytes:
    return b"120000" if entry.type == "link" else b"100755" if entry.mode & 0o100 else b"100644"


def _id(data: bytes) -> bytes:
    return blob_id([data], len(data), 20).encode()


def _quoted(name: bytes) -> bytes:
    escaped = _NEEDS_QUOTES.sub(lambda found: b"\\%03o" % found[0][0], name)
    return name if escaped == name else b'"%s"' % escaped


def _literal(data: bytes) -> list[bytes]:
    packed, width = zlib.compress(data), len(_LENGTHS)
    rows = (packed[at : at + width] for at in range(0, len(packed), width))
    encoded = (_LENGTHS[len(row) - 1].encode() + base64.b85encode(row, pad=True) for row in rows)
    return [b"literal %d" % len(data), *encoded, b""]
