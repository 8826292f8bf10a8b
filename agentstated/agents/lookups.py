"""What every agent's finder asks of a container. In one pass, each question is put only once."""

from agentstated.fs.base import Process, Stat
from agentstated.paths import absolute
from agentstated.redact.known_secrets import KnownSecrets
from agentstated.runtimes.access import Access

_LONGEST_PASSWD = 1 << 20


class Lookups:
    def __init__(self, access: Access, secrets: KnownSecrets) -> None:
        self.access, self.secrets, self._fs = access, secrets, access.filesystem
        # The names of the folders that show a config directory. One search finds them all.
        self.landmarks: set[str] = set()
        # Some agent has state here.
        self.has_state = False
        self.forget()

    def forget(self) -> None:
        """Begin a new pass."""
        self._fs.forget()
        self._processes: list[Process] | None = None
        self._homes: set[str] | None = None
        self._found: list[str] | None = None

    def found_state(self) -> None:
        self.has_state = True
        self.access.found_state()

    def processes(self, *, fresh: bool = False) -> list[Process]:
        if fresh or self._processes is None:
            self._processes = self._fs.processes()
        return self._processes

    def homes(self) -> set[str]:
        """Those of the users who can log in, and whatever else lies in /home."""
        if self._homes is None:
            passwd = (self._fs.read("/etc/passwd", _LONGEST_PASSWD) or b"").decode(errors="surrogateescape")
            users = [fields for line in passwd.splitlines() if len(fields := line.split(":")) > 6]
            listed = (absolute(user[5]) for user in users if not user[6].endswith(("nologin", "false")))
            self._homes = {"/", "/root", *filter(None, listed)}
            if self.access.cheap_listing:
                self.access.watch("/home")
                self._homes.update(f"/home/{name}" for name in self.peek("/home"))
        return self._homes

    def search(self, landmark: str) -> list[str]:
        if self._found is None:
            self._found = self._fs.search(*sorted(self.landmarks))
        return [path for path in self._found if path.endswith(f"/{landmark}")]

    def peek(self, folder: str) -> dict[str, Stat]:
        """The entries of a folder that is not known to hold agent state, and so may be unreadable."""
        try:
            return self._fs.scan_changed(folder) or {}
        except OSError:
            return {}
