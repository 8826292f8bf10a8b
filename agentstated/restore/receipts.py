"""That a container has had its restore at start, so that neither its restart nor the daemon's repeats it."""

from pathlib import Path

from agentstated.archive.layout import unescape
from agentstated.fs.base import Filesystem
from agentstated.logs import log
from agentstated.restore import marker
from agentstated.runtimes.container import Container
from agentstated.state.directory import make_private
from agentstated.state.ledger import Ledgers


class Receipt:
    """A copy of the marker among the container's ledgers. Either one will do if the other is lost."""

    def __init__(self, ledgers: Path, container: Container) -> None:
        self._container, self._ledgers = container, Ledgers(ledgers, container.id)
        self._path = ledgers / container.id / "receipt"

    def keep(self, fs: Filesystem) -> None:
        text = marker.read(self._container, fs) or ""
        try:
            make_private(self._path.parent)
            self._path.write_text(f"{self._container.started_ns}\n{text}", errors="replace")
        except OSError as error:
            log().warning("cannot record a restore", container=self._container.name, cause=str(error))

    def is_valid(self, fs: Filesystem | None = None) -> bool:
        """Whether what was restored is still there. Without `fs`, only the state directory is asked."""
        if self._read() is None:
            return bool(fs and marker.read(self._container, fs))
        return not self.was_wiped()

    def was_wiped(self) -> bool:
        """Whether a restart has cleared what was restored."""
        kept = self._read()
        return bool(kept and kept[0] != str(self._container.started_ns) and self.is_lost_at_restart())

    def renew_marker(self, fs: Filesystem) -> None:
        """Put back a marker that a restart has wiped."""
        if (kept := self._read()) and kept[1] and not marker.read(self._container, fs):
            marker.write(fs, kept[1])

    def is_lost_at_restart(self) -> bool:
        """Whether the conversations lie on a tmpfs."""
        if not any(mount.type == "tmpfs" for mount in self._container.mounts):
            return False
        known = filter(None, map(self._ledgers.load, self._ledgers.sessions()))
        layouts = (entries.restored or entries.state.layout for entries in known)
        mounts = (self._container.mount_of(unescape(layout.project)) for layout in layouts)
        return any(mount and mount.type == "tmpfs" for mount in mounts)

    def _read(self) -> tuple[str, str] | None:
        """When the container had started, and the marker's text."""
        try:
            started, _, text = self._path.read_text(errors="replace").partition("\n")
        except OSError:
            return None
        return started, text
