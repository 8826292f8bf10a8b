"""That a container has had its restore at start, so that neither its restart nor the daemon's repeats it."""

from contextlib import suppress
from pathlib import Path

from agentstated.archive.layout import unescape
from agentstated.fs.base import Filesystem
from agentstated.restore import on_start
from agentstated.runtimes.container import Container
from agentstated.state.directory import make_private
from agentstated.state.ledger import Ledgers


class Receipt:
    """A copy of the marker among the container's ledgers. Either one will do if the other is lost."""

    def __init__(self, ledgers: Path, container: Container) -> None:
        self._container, self._ledgers = container, Ledgers(ledgers, container.id)
        self._path = ledgers / container.id / "receipt"

    def keep(self, fs: Filesystem) -> None:
        marker = on_start.read_marker(self._container, fs) or ""
        with suppress(OSError):
            make_private(self._path.parent)
            self._path.write_text(f"{self._container.started_ns}\n{marker}", errors="replace")

    def stands(self, fs: Filesystem | None = None) -> bool:
        """Given the container's files, it also puts back a marker that a restart has wiped."""
        try:
            started, _, marker = self._path.read_text(errors="replace").partition("\n")
        except OSError:
            return bool(fs and on_start.read_marker(self._container, fs))
        if started != str(self._container.started_ns) and self._was_in_memory():
            return False
        if fs and marker and not on_start.read_marker(self._container, fs):
            on_start.write_marker(fs, marker)
        return True

    def _was_in_memory(self) -> bool:
        """Whether a restart takes the conversations away."""
        if not any(mount.type == "tmpfs" for mount in self._container.mounts):
            return False
        known = filter(None, map(self._ledgers.load, self._ledgers.sessions()))
        layouts = (entries.restored or entries.state.layout for entries in known)
        mounts = (self._container.mount_of(unescape(layout.project)) for layout in layouts)
        return any(mount and mount.type == "tmpfs" for mount in mounts)
