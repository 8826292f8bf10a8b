"""A daemon, its containers and its store, with a check that the store has caught up with them."""

import contextlib
import os
from pathlib import Path

from agentstated import config
from agentstated.archive.archive import Archive
from agentstated.archive.maintenance import inventory, verification
from agentstated.archive.records import digest
from agentstated.archive.state import default_main
from agentstated.daemon import control
from agentstated.errors import NoDaemonError
from agentstated.spool import files as spool_files
from tests.rig.agents import WORK, Agent
from tests.rig.tools import require_root
from tests.rig.waiting import until


def soak_size(name, default):
    return int(os.environ.get(f"SOAK_{name}", default))


def watches(pid):
    """How many inotify watches a process has."""
    count = 0
    for info in Path(f"/proc/{pid}/fdinfo").iterdir():
        with contextlib.suppress(OSError):
            count += info.read_text().count("inotify wd:")
    return count


class Boxed(Agent):
    """An agent in a running container. It writes through /proc, which is far quicker than an exec."""

    def __init__(self, box, session=None):
        self.box, self._last = box, None
        super().__init__(f"/proc/{box.pid}/root", session=session)

    def source(self):
        """The digest of each of its files, by path."""
        if self._last is not None:
            return self._last
        paths = [self.path(self.transcript)]
        paths += (p for top in (WORK, self.project, self.scratchpad) for p in self.path(top).rglob("*"))
        return {f"/{p.relative_to(self.root)}": digest(p.read_bytes()) for p in paths if p.is_file()}

    def finish(self):
        """It will write no more, and its container may now go."""
        self._last = self.source()
        return self.box


class Scene:
    def __init__(self, cli, daemon, containers, bucket, wire=None):
        require_root()
        self.cli, self.containers, self._daemon = cli, containers, daemon
        cli.env |= (wire or bucket).env
        # Neither the wire's faults nor the spool come between this and the store.
        self.archive = Archive.from_settings(
            config.load(overrides={"store": bucket.url, "s3.endpoint_url": bucket.endpoint})
        )

    def agent(self, *flags):
        return Boxed(self.containers.run(*flags)).say()

    def start(self, *, wait=True, **options):
        """Start a daemon, and wait until it follows the running containers, healthy or not."""
        self.daemon = self._daemon(wait=False, **options)
        if wait:
            self.daemon.wait_until(lambda: self.status().get("ready"))
        return self.daemon

    def status(self):
        with contextlib.suppress(NoDaemonError):
            return control.ask(self.cli.env["AGENTSTATED_STATE_DIR"], {"ask": "status"})
        return {}

    def shows(self, problem):
        return until(lambda: problem in str(self.status().get("problems")), 60, f"status to say {problem!r}")

    def local(self, pattern):
        return sorted(Path(self.cli.env["AGENTSTATED_STATE_DIR"]).glob(pattern))

    def spooled(self, key="+"):
        """The spool's files, oldest first."""
        files = self.local(f"spool/*/*/*~*{key}*")
        return sorted((f for f in files if f.parent.name != spool_files.DAMAGED), key=lambda f: f.name)

    def spools(self, *agents, folder=""):
        """Have each agent say something, and wait until the spool has one more object of each session."""
        before = {file.name for file in self.spooled()}
        for agent in agents:
            agent.say()
        for agent in agents:
            key = f"sessions+{agent.id}+{folder}"
            until(lambda key=key: {file.name for file in self.spooled(key)} - before, what=f"a new {key}")

    def head(self, agent):
        """The session's newest state in the store itself, or None."""
        session = self.archive.session(agent.id)
        return session.state(session.at(None)) if session.exists else None

    def lacks(self, agent, *, closed=False):
        """What keeps the store from being equal to the container."""
        if (state := self.head(agent)) is None:
            return ["the session"]
        session = self.archive.session(agent.id)
        files = {path: entry for path, entry in state.files.items() if entry.type == "file"}
        pieces = session.read(state, (piece for entry in files.values() for piece in entry.pieces))
        stored = {
            state.layout.absolute(path): digest(b"".join(next(pieces) for _ in entry.pieces))
            for path, entry in files.items()
        }
        differing = sorted({path for path, _ in stored.items() ^ agent.source().items()})
        return differing + ["its end"] * (closed and not state.point.closed)

    def converges(self, agent, *, closed=False, branches=1):
        """Wait until the store equals the container, then hold the session to `sound`."""
        try:
            until(lambda: not self.lacks(agent, closed=closed), 60)
        except AssertionError:
            raise AssertionError(f"{self.lacks(agent, closed=closed)[:9]} differ: {self.status()}") from None
        until(lambda: (status := self.status()) and status["healthy"] and not status["spool"]["objects"])
        assert self.sound(agent, branches).header.summary.complete

    def sound(self, agent, branches=1):
        """It verifies, has not forked, and holds each byte of its transcript once. Returns its state."""
        assert verification.verify(inventory.list_session(self.archive, agent.id)).problems == {}
        session, path = self.archive.session(agent.id), default_main(agent.id)
        assert [branch.foreign for branch in session.branches] == [False] * branches, session.lineage.runs
        head = session.at(None)
        versions = [
            (checkpoint.changes.files | checkpoint.changes.appended).get(path)
            for checkpoint in session.checkpoints(session.history(head))
        ]
        state = session.state(head)
        assert sum(size for entry in versions if entry for _, size in entry.pieces) == state.files[path].size
        return state
