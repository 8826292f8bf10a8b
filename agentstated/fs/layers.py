"""An image, read from the layers of an overlay filesystem as the kernel would merge them."""

import errno
import os
from collections.abc import Iterable, Sequence
from stat import S_ISCHR, S_ISDIR, S_ISLNK

from agentstated.errors import EngineError
from agentstated.fs.base import MAX_ENTRIES, File, Filesystem, Stat, Write, too_many_entries
from agentstated.fs.idmap import Owners
from agentstated.fs.local import LocalFilesystem
from agentstated.fs.safe_open import fd_path
from agentstated.fs.symlinks import follow, join, split

# A deleted name is a character device or, for fuse-overlayfs, a file with this prefix.
_WHITEOUT = ".wh."
_OPAQUE_FILE = ".wh..wh..opq"
_CACHED_FOLDERS = 4096

Layers = tuple[LocalFilesystem, ...]


class LayeredFilesystem(Filesystem):
    """Read-only. A file's times are those that a container sees for as long as it leaves the file alone."""

    tick_ns = LocalFilesystem.tick_ns

    def __init__(self, roots: Sequence[int], owners: Owners | None, xattr_prefixes: Sequence[str]) -> None:
        """Takes over `roots`, the topmost layer first. The prefixes are such as "trusted.overlay."."""
        self._layers: Layers = tuple(LocalFilesystem(root, owners=owners) for root in roots)
        self._bottom = roots[-1]
        self._prefixes = xattr_prefixes
        # By real path, the layers that a folder merges.
        self._merged: dict[str, Layers] = {}

    def close(self) -> None:
        for layer in self._layers:
            layer.close()

    def forget(self) -> None:
        for layer in self._layers:
            layer.forget()

    def resolve(self, path: str) -> str:
        return follow(path, self._target)

    def stat(self, path: str) -> Stat | None:
        found = self._locate(path)
        return found and found[2]

    def scan(self, path: str) -> dict[str, Stat] | None:
        if not (found := self._locate(path)) or not S_ISDIR(found[2].mode):
            return None
        entries: dict[str, Stat] = {}
        deleted: set[str] = set()
        for layer in self._layers_of(found[0]):
            listing = layer.scan(found[0]) or {}
            for name, entry in listing.items():
                if not (name in deleted or name.startswith(_WHITEOUT) or S_ISCHR(entry.mode)):
                    entries.setdefault(name, entry)
            deleted.update(name.removeprefix(_WHITEOUT) for name in listing)
            if len(entries) > MAX_ENTRIES:
                raise too_many_entries(path)
        self._require_present()
        return entries

    def open(self, path: str) -> File:
        if not (found := self._locate(path)):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        real, layer, _ = found
        handle, _ = layer.handles.regular(real)
        try:
            if "metacopy" in self._marks(handle):
                raise OSError(errno.ENOTSUP, "the image keeps its content in another layer", path)
        finally:
            os.close(handle)
        return layer.open(real)

    def readlink(self, path: str) -> str:
        if not (found := self._locate(path)):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return found[1].readlink(found[0])

    def write(self, steps: Iterable[Write]) -> list[tuple[str, str]]:
        return [(step.path, "an image is read-only") for step in steps]

    def _locate(self, path: str) -> tuple[str, LocalFilesystem, Stat] | None:
        """The path with its parents resolved, the layer that supplies it, and what is there."""
        parent, name = split(path)
        if path != "/" and not self._layers_of(parent):
            try:
                path = join(self.resolve(parent), name)
            except OSError as error:
                if error.errno != errno.ELOOP:
                    raise
                return None
        if found := self._topmost(path):
            return path, *found
        self._require_present()
        return None

    def _topmost(self, path: str) -> tuple[LocalFilesystem, Stat] | None:
        for layer in self._layers_of(split(path)[0]):
            if found := layer.stat(path):
                return None if S_ISCHR(found.mode) else (layer, found)
            if _has_whiteout(layer, path):
                break
        return None

    def _target(self, path: str) -> str | None:
        found = self._topmost(path)
        return found[0].readlink(path) if found and S_ISLNK(found[1].mode) else None

    def _layers_of(self, folder: str) -> Layers:
        """Empty unless the path is a folder, with no symlink on the way."""
        unknown = []
        while folder != "/" and folder not in self._merged:
            unknown.append(folder)
            folder = split(folder)[0]
        layers = self._merged.get(folder, self._layers)
        if len(self._merged) > _CACHED_FOLDERS:
            self._merged.clear()
        for path in reversed(unknown):
            layers = self._merged[path] = self._merge(layers, path)
        return layers

    def _merge(self, of_parent: Layers, folder: str) -> Layers:
        merged = []
        for layer in of_parent:
            if found := layer.stat(folder):
                if not S_ISDIR(found.mode):
                    break
                merged.append(layer)
                marks = self._marks(layer.handles.exact(folder).fd)
                if "redirect" in marks:
                    raise OSError(errno.ENOTSUP, "the image keeps this folder under another name", folder)
                if marks.get("opaque") == b"y" or layer.stat(join(folder, _OPAQUE_FILE)):
                    break
            if _has_whiteout(layer, folder):
                break
        return tuple(merged)

    def _marks(self, handle: int) -> dict[str, bytes]:
        """Overlayfs's extended attributes on a file or folder, without their prefix."""
        path = fd_path(handle)
        return {
            name.removeprefix(prefix): os.getxattr(path, name)
            for name in os.listxattr(path)
            for prefix in self._prefixes
            if name.startswith(prefix)
        }

    def _require_present(self) -> None:
        if not os.fstat(self._bottom).st_nlink:
            raise EngineError("the container's image was removed while it was being read")


def _has_whiteout(layer: LocalFilesystem, path: str) -> bool:
    parent, name = split(path)
    try:
        return layer.stat(join(parent, _WHITEOUT + name)) is not None
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
        return False
