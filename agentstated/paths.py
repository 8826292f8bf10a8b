"""Absolute, normalised paths as text."""

import posixpath
from collections.abc import Collection, Iterator

_PATH_MAX = 4096


def within(path: str, folder: str) -> bool:
    """Whether the path is the folder, or lies below it."""
    return folder == "/" or (path.startswith(folder) and path[len(folder) : len(folder) + 1] in ("", "/"))


def under(path: str, folders: Collection[str]) -> bool:
    """Whether the path, or an ancestor of it, is one of the folders."""
    while path not in folders:
        if path == "/":
            return False
        path = path[: path.rfind("/")] or "/"
    return True


def parents(path: str) -> Iterator[str]:
    """Innermost first, without the root."""
    while path := path.rpartition("/")[0]:
        yield path


def moved(path: str, old: str, new: str) -> str:
    """Where a path goes when the folder `old` becomes `new`."""
    if old in ("", "/") or not new or not within(path, old):
        return path
    return new.rstrip("/") + path[len(old) :] or "/"


def absolute(path: object, folder: str = "", home: str = "") -> str | None:
    """`path` resolved against `folder`, or `home` for `~/`; None unless that gives an absolute path."""
    if not isinstance(path, str) or not 0 < len(path) < _PATH_MAX or "\0" in path:
        return None
    path = f"{home}/{path[2:]}" if home and path.startswith("~/") else posixpath.join(folder, path)
    return posixpath.normpath("/" + path.lstrip("/")) if path.startswith("/") else None
