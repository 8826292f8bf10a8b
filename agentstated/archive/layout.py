"""Stored paths. Each starts with an anchor, so that a session can move to another home, slug or folder."""

import os
from functools import cached_property
from urllib.parse import unquote_to_bytes

from msgspec import Struct

from agentstated import regex
from agentstated.errors import DamagedError

_UNSAFE = regex.lazy("[%\x00-\x1f\x7f\udc80-\udcff]")
_ESCAPING = regex.lazy(r"(?:^|/)\.{0,2}(?:/|$)|\x00")


def escape(path: str) -> str:
    """Percent-encode what JSON or a line of text cannot carry: bytes that are not UTF-8, and controls."""
    if path.isprintable() and "%" not in path:
        return path
    return _UNSAFE.sub(lambda match: f"%{ord(match[0]) & 0xFF:02X}", path)


def unescape(text: str) -> str:
    return os.fsdecode(unquote_to_bytes(text)) if "%" in text else text


class Layout(Struct, frozen=True, omit_defaults=True, dict=True):
    """Where the anchors lay in the container, as escaped absolute paths. An empty one is unused."""

    # The folder of the transcript.
    project: str
    # The auto memory folder.
    memory: str = ""
    config: str = ""
    # The session's own folder under `temp`.
    scratch: str = ""
    # The agent's folder for temporary files.
    temp: str = ""
    # The working directory.
    work: str = ""
    home: str = ""
    uid: int = 0
    gid: int = 0
    # The commit checked out in `work` when the session was first seen there.
    git_base: str = ""

    @cached_property
    def anchors(self) -> dict[str, str]:
        """Each anchor's folder, unescaped and with no slash at the end, innermost first."""
        names = ("project", "memory", "config", "scratch", "temp", "work", "home")
        folders = {name: unescape(folder).rstrip("/") for name in names if (folder := getattr(self, name))}
        return dict(sorted({**folders, "root": ""}.items(), key=lambda item: -len(item[1])))

    def stored(self, path: str) -> str:
        """The stored form of an absolute path."""
        for name, folder in self.anchors.items():
            if path.startswith(folder) and path[len(folder) : len(folder) + 1] in ("", "/"):
                return name + escape(path[len(folder) :].rstrip("/"))
        raise ValueError(f"not an absolute path: {path!r}")

    def absolute(self, stored: str) -> str:
        """The absolute path of a stored one. The store is untrusted, so this is where escapes are refused."""
        name, slash, rest = stored.partition("/")
        if name in self.anchors:
            path = self.anchors[name] + slash + unescape(rest)
            if not path:
                return "/"
            plain = not ("/." in path or "//" in path or "\0" in path or path[-1] == "/")
            if path[0] == "/" and (plain or not _ESCAPING.search(path[1:])):
                return path
        raise DamagedError(f"the stored path {stored!r} does not lie inside its container")
