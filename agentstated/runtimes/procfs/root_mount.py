"""The overlay mount that is a container's root, as its engine sees it.

The engine's mount table is read through the first process's parent, which is containerd's shim or conmon.
The container's own table could name any folder of the host as a layer.
"""

import io
import os
import posixpath
import re
import select
import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

from agentstated.fs.idmap import Owners
from agentstated.fs.layers import LayeredFilesystem
from agentstated.fs.safe_open import Handles
from agentstated.runtimes.procfs.process_table import parent_of
from agentstated.runtimes.procfs.user_namespace import CAP_SYS_ADMIN, has_capability, is_initial

_KERNEL, _FUSE = "overlay", "fuse.fuse-overlayfs"


class _Entry(NamedTuple):
    path: str
    type: str
    options: list[str]


class RootMount:
    def __init__(self, pid: int, root: int, *, needs_layer_marks: bool = True) -> None:
        """`root` is a handle on the container's root. It keeps the device number from being reused.

        Where the engine cannot be asked for the image, layers whose marks are hidden are better than none:
        at worst, a file that the image itself has deleted is recorded as deleted.
        """
        self._needs_layer_marks = needs_layer_marks
        device = os.fstat(root).st_dev
        self._line = re.compile(rb"^\d+ \d+ %d:%d / .*" % (os.major(device), os.minor(device)), re.MULTILINE)
        self._lock = threading.Lock()
        self._entry: _Entry | None = None
        self._mounted = False
        self._resources = ExitStack()
        # What cannot be learned here, about the mount or the image, is asked of the engine.
        with suppress(OSError):
            parent = parent_of(pid)
            # The open mount table and root stay usable once the parent has exited.
            self._table = self._resources.enter_context(io.FileIO(f"/proc/{parent}/mountinfo"))
            entry = self._find()
            self._mounted = entry is not None
            self._engine_root = os.open(f"/proc/{parent}/root", os.O_PATH | os.O_DIRECTORY)
            self._resources.callback(os.close, self._engine_root)
            self._entry = entry

    @property
    def mounted(self) -> bool:
        """True proves that no file is removed yet, since engines unmount before they delete."""
        with self._lock:
            # The kernel flags the open table whenever a mount changes.
            if self._mounted:
                changes = select.poll()
                changes.register(self._table, select.POLLPRI)
                self._mounted = not changes.poll(0) or self._find() is not None
            return self._mounted

    def has_layers(self, reported: Sequence[str]) -> bool:
        return bool(self._layers(reported)[0])

    def _layers(self, reported: Sequence[str]) -> tuple[Sequence[str], list[str]]:
        """Their folders, and the prefixes of the extended attributes that mark what is in them."""
        if self._entry is None:
            return [], []
        if self._entry.type == _FUSE:
            return reported, ["trusted.overlay.", "user.overlay.", "user.fuseoverlayfs."]
        if "userxattr" in self._entry.options:
            return _lower_folders(self._entry), ["user.overlay."]
        # Otherwise trusted attributes are hidden, and an opaque folder would seem to hold deleted files.
        if not self._needs_layer_marks or (has_capability(CAP_SYS_ADMIN) and is_initial()):
            return _lower_folders(self._entry), ["trusted.overlay."]
        return [], []

    def image(self, owners: Owners | None, reported: Sequence[str]) -> LayeredFilesystem | None:
        """The lower layers, if they can be read in full. For FUSE, those that the engine `reported`."""
        paths, prefixes = self._layers(reported)
        if not paths:
            return None
        try:
            with closing(Handles(os.dup(self._engine_root))) as handles, ExitStack() as opened:
                roots = []
                for path in paths:
                    roots.append(os.dup(handles.folder(path).fd))
                    opened.callback(os.close, roots[-1])
                # Podman's id-mapped layers leave only empty mount points behind.
                if not any(os.listdir(f"/proc/self/fd/{root}") for root in roots):
                    return None
                image = LayeredFilesystem(roots, owners, prefixes)
                opened.pop_all()
                return image
        except OSError:
            return None

    def close(self) -> None:
        with self._lock:
            self._mounted, self._entry = False, None
            self._resources.close()

    def _find(self) -> _Entry | None:
        self._table.seek(0)
        if not (line := self._line.search(self._table.readall())):
            return None
        fields = os.fsdecode(line[0]).split(" ")
        kind, _, options = fields[fields.index("-") + 1 :]
        if kind not in (_KERNEL, _FUSE):
            return None
        return _Entry(_unescaped(fields[4]), kind, [_unescaped(option) for option in options.split(",")])


def _unescaped(text: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), text)


def _lower_folders(entry: _Entry) -> list[str]:
    """Topmost first. Empty for data-only layers, whose files go by other names."""
    lower, upper = [], ""
    for name, _, value in (option.partition("=") for option in entry.options):
        if name == "datadir+" or "::" in value:
            return []
        if name in ("lowerdir", "lowerdir+"):
            lower += value.split(":")
        elif name == "upperdir":
            upper = value
    # To fit many layers in the options, engines name them relative to the folder that holds them all.
    home = posixpath.dirname(posixpath.dirname(upper if upper.startswith("/") else entry.path))
    return [posixpath.normpath(posixpath.join(home, path)) for path in lower]
