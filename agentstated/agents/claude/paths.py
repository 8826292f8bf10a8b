"""Checks the paths that Claude Code's files name."""

import posixpath

_PATH_MAX = 4096


def absolute(path: object, folder: str = "", home: str = "") -> str | None:
    """`path` resolved against `folder`, or `home` for `~/`; None unless that gives an absolute path."""
    if not isinstance(path, str) or not 0 < len(path) < _PATH_MAX or "\0" in path:
        return None
    path = f"{home}/{path[2:]}" if home and path.startswith("~/") else posixpath.join(folder, path)
    return posixpath.normpath("/" + path.lstrip("/")) if path.startswith("/") else None
