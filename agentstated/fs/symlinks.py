"""Following symlinks by their text, so that none leads out of the root."""

import errno
from collections.abc import Callable

MAX_LINKS = 40


def split(path: str) -> tuple[str, str]:
    """The parent and the name. The root is its own parent, under the name "."."""
    parent, _, name = path.rpartition("/")
    if name == "..":
        raise OSError(errno.EINVAL, "the path is not normalised", path)
    return parent or "/", name or "."


def join(folder: str, name: str) -> str:
    return f"/{name}" if folder == "/" else f"{folder}/{name}"


def follow(path: str, target_of: Callable[[str], str | None]) -> str:
    """The path without symlinks. `target_of` is only asked about paths whose parents are free of them."""
    done, rest, links = "/", path.split("/")[::-1], 0
    while rest:
        name = rest.pop()
        if name in ("", "."):
            continue
        if name == "..":
            done = split(done)[0]
        elif (target := target_of(join(done, name))) is None:
            done = join(done, name)
        else:
            links += 1
            if links > MAX_LINKS:
                raise OSError(errno.ELOOP, "too many levels of symbolic links", path)
            if target.startswith("/"):
                done = "/"
            rest += target.split("/")[::-1]
    return done
