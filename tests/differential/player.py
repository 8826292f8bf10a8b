"""Plays a scenario on the engine: a container for each turn, restored and captured as the turn says."""

import errno
import json
import os
import shutil
import tempfile
import uuid
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

import docker

from agentstated.daemon import control
from agentstated.errors import NoDaemonError
from tests.differential import bases
from tests.differential.scenario import DAEMON_WAYS
from tests.differential.snapshot import Snapshot
from tests.rig.agents import WORK, Stored
from tests.rig.containers import Containers
from tests.rig.forked import Forked
from tests.rig.product import Cli
from tests.rig.waiting import until

CONFIG = "/home/agent/.claude"
# Written once more after the last look, as the container's last act.
LAST_WRITE = "last-write"
PLACE_FLAGS = {"image": [], "volume": [f"--volume={WORK}"], "tmpfs": [f"--tmpfs={WORK}:mode=1777,uid=1000"]}
PAUSES = ("start", "first", "second", "end")


class Player:
    def __init__(self, scenario):
        self.scenario, self.session = scenario, str(uuid.uuid4())
        self.transcript = f"{CONFIG}/projects/-workspaces-demo/{self.session}.jsonl"
        self.folder = Path(tempfile.mkdtemp(prefix="differential-"))
        self.containers = Containers()
        self.cli = Cli(self.folder, self.containers.label)
        # `sync` leaves a running container's session open, and the next turn need not wait for its end.
        self.cli.env["AGENTSTATED_RESTORE_WAIT_FOR_OPEN"] = "0s"
        self.api = docker.from_env().api
        self.commands, self.daemon, self.daemon_way = [], None, None
        self.number, self.turn, self.box = 0, None, None
        # A turn that the running daemon has yet to be seen to store.
        self.unconfirmed = None

    def play(self):
        """None if each turn began as the last had ended. Otherwise, what went wrong in turn `number`."""
        self.folder.chmod(0o755)
        self.rig.mkdir()
        self.rig.chmod(0o777)
        bases.make_origin(self.folder / "origin")
        ended = None
        try:
            for turn in self.scenario.turns:
                self.number, self.turn = self.number + 1, turn
                self._take_turn()
                assert (self.here / "end.txt").exists(), "the container ended before its work did"
                if ended and (differences := ended.differences(Snapshot.read(self.here / "begin"))):
                    return "\n".join(differences)
                ended = Snapshot.read(self.here / "end")
                ended.set_content(LAST_WRITE, f"after {self.number}\n".encode())
            self._stop_daemon()
        except AssertionError as failure:
            return str(failure)
        return None

    def logs(self):
        """Of the last two turns' scripts, and the last few commands."""
        errors = sorted(self.rig.glob("*/errors"))[-2:]
        logs = [(f"turn {file.parent.name}", file.read_text(errors="replace")) for file in errors]
        logs += [(command.args[0], command.log()) for command in self.commands[-4:]]
        return "".join(f"--- {name}\n{text[-1500:]}" for name, text in logs)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for command in self.commands:
            command.kill()
        self.containers.remove_all()
        self.api.close()
        shutil.rmtree(self.folder)

    @property
    def rig(self):
        return self.folder / "rig"

    @property
    def here(self):
        return self.rig / str(self.number)

    def _take_turn(self):
        turn = self.turn
        if turn.forgets or turn.way != self.daemon_way or turn.timing in ("late", "absent"):
            self._stop_daemon()
        if turn.forgets:
            self.cli.env["AGENTSTATED_STATE_DIR"] = self.folder / f"state-{self.number}"
        self.here.mkdir()
        self.here.chmod(0o777)
        for name in PAUSES:
            os.mkfifo(self.here / name)
        if self.scenario.place == "bind":
            bases.clone(self.folder / "origin", self.folder / f"clone-{self.number}")
        getattr(self, turn.timing if turn.way in DAEMON_WAYS else turn.way.replace(" ", "_"))()

    # With a daemon.

    def watched(self):
        """The daemon restores, and has stored the first step before the others begin."""
        self._start_with_label("first")
        with self._paused("first"):
            self._await_stored("first")
        self._end_under_daemon()

    def immediate(self):
        """The daemon restores, and the container works and exits without a pause."""
        self._start_with_label()
        self._end_under_daemon()

    def restarted(self):
        """The second step is taken between one daemon and the next."""
        self._start_with_label("first", "second")
        with self._paused("first"):
            self._await_stored("first")
            self.daemon.kill() if self.turn.killed else self.daemon.stop()
            self.daemon = None
        with self._paused("second"):
            self._start_daemon()
            self._await_session()
        self._end_under_daemon()

    def late(self):
        """Two steps are taken before the daemon's first look."""
        self._start_restored("second", *self._last_pause(), flags=self._removal())
        with self._paused("second"):
            self._start_daemon()
            self._await_session()
        self._end_under_daemon()

    def absent(self):
        """The whole turn passes with no daemon. The next one finds the stopped container."""
        self._start_restored()
        self.api.wait(self.box.id)
        self._start_daemon()
        self._await_stored("end", closed=True)
        self._remove()

    def _start_with_label(self, *pauses):
        self._start_daemon()
        # With exec access, the freeze can come late, and docs/patterns.md says to wait for the marker.
        self._write_script(*pauses, *self._last_pause(), waits=self.turn.way == "exec")
        self.box = self.containers.run(*self._removal(), **self._options({"agentstated.restore": "latest"}))

    def _removal(self):
        return [*self._flags(), *(["--rm"] if self.turn.way == "direct" else [])]

    def _last_pause(self):
        """Exec access cannot read a tmpfs after the exit, so such a container is synced just before it."""
        return ["end"] if (self.turn.way, self.scenario.place) == ("exec", "tmpfs") else []

    def _end_under_daemon(self):
        if self._last_pause():
            with self._paused("end"):
                self._command("sync", self.box.id).succeeds()
        with suppress(docker.errors.NotFound):
            self.api.wait(self.box.id, timeout=90)
        if self.turn.way == "direct":
            # If the next turn is this daemon's too, it starts at once.
            self.unconfirmed = self.number
        else:
            self._await_stored("end", closed=True)
            self._remove()

    def _start_daemon(self):
        if not self.daemon:
            self.daemon, self.daemon_way = self._command("daemon", access=self.turn.way), self.turn.way
            until(lambda: self._status().get("ready"), what="the daemon to be ready")

    def _stop_daemon(self):
        if self.unconfirmed:
            self._await_stored("end", closed=True, number=self.unconfirmed)
        if self.daemon:
            self.daemon.stop()
        self.daemon = self.daemon_way = self.unconfirmed = None

    def _status(self):
        try:
            return control.ask(str(self.cli.env["AGENTSTATED_STATE_DIR"]), {"ask": "status"})
        except NoDaemonError:
            return {}

    def _await_session(self):
        def found():
            return any(box["id"] == self.box.id and box["sessions"] for box in self._status()["containers"])

        until(found, what="the daemon to find the session")

    # With no daemon. These have two timings: "watched" has the first step stored by itself.

    def sync_running(self):
        self._start_restored(*self._first_pause(), "end")
        self._sync_first_step()
        with self._paused("end"):
            self._command("sync", self.box.id).succeeds()
            self._remove()

    def sync_stopped(self):
        self._start_restored(*self._first_pause())
        self._sync_first_step()
        self.api.wait(self.box.id)
        self._command("sync", self.box.id).succeeds()
        self._remove()

    def run(self):
        self._write_script(*self._first_pause())
        options = self._options({}) | {"labels": None}
        arguments = self.containers.arguments(*self._flags(), **options)
        running = self._command("run", "--workspace=w", "--restore=latest", "--", *arguments)
        self.box = None
        if self._first_pause():
            with self._paused("first", running.process.is_alive):
                self._await_stored("first")
        running.succeeds()

    def _first_pause(self):
        return ["first"] if self.turn.timing == "watched" else []

    def _sync_first_step(self):
        if self._first_pause():
            with self._paused("first"):
                self._command("sync", self.box.id).succeeds()

    def _start_restored(self, *pauses, flags=None):
        """`restore` writes before the start, or into the running container."""
        running = self.scenario.place == "tmpfs" or self.number % 2
        self._write_script(*pauses, *(["start"] if running else []))
        self.box = self.containers.create(*(flags or self._flags()), **self._options({}))
        if running:
            self.api.start(self.box.id)
            with self._paused("start"):
                self._restore()
        else:
            self._restore()
            self.api.start(self.box.id)

    def _restore(self):
        if self.number > 1:
            self._command("restore", "latest", self.box.id).succeeds()

    # The container.

    def _flags(self):
        bind = [f"--volume={self.folder}/clone-{self.number}:{WORK}"]
        mounts = [f"--volume={self.rig}:/rig", f"--volume={self.folder}/origin:{bases.ORIGIN}"]
        return [*mounts, *PLACE_FLAGS.get(self.scenario.place, bind)]

    def _options(self, labels):
        seeded = self.scenario.place in ("image", "volume")
        contents = "empty" if not seeded else "clone" if self.scenario.repository == "clone" else "none"
        return {
            "image": bases.image(contents),
            "labels": {"agentstated.workspace": "w", **labels},
            "command": ["sh", f"/rig/{self.number}/script"],
        }

    def _write_script(self, *pauses, waits=False):
        def pause(name):
            return [f"pause {name}"] if name in pauses else []

        registration = json.dumps({"pid": 1, "sessionId": self.session, "cwd": WORK})
        lines = [bases.LIBRARY, f"turn={self.number} transcript={self.transcript}; exec 2> /rig/$turn/errors"]
        lines += [*(["await_restore"] if waits else []), *pause("start"), "look begin"]
        lines += [f"mkdir -p {CONFIG}/sessions ${{transcript%/*}}"]
        lines += [f"echo '{registration}' > {CONFIG}/sessions/1.json", self._say("user", "Go on.")]
        lines += self._first_work() if self.number == 1 else []
        for name, step in zip(PAUSES[1:], self.turn.steps, strict=True):
            call = self._call(name)
            lines += [self._say("assistant", [{"type": "tool_use", "id": call, "name": "Bash", "input": {}}])]
            lines += [f"{{ {operation}; }} > /dev/null" for operation in step]
            if name == "end":
                lines += ["track_excluded_names", f"echo prior $turn > {LAST_WRITE}"]
            lines += [
                self._say("user", [{"type": "tool_result", "tool_use_id": call, "content": f"{call}."}])
            ]
            lines += ["look end", f"echo after $turn > {LAST_WRITE}"] if name == "end" else []
            lines += pause(name)
        (self.here / "script").write_text("\n".join([*lines, "exit 0\n"]))

    def _first_work(self):
        """A tmpfs starts empty, and the agent fills it."""
        repository, work = self.scenario.repository, []
        if self.scenario.place == "tmpfs":
            work = [f"git clone -q --no-local {bases.ORIGIN} ." if repository == "clone" else bases.FILES]
        return work + ([bases.INIT] if repository == "init" else [])

    def _call(self, step, number=None):
        return f"call-{number or self.number}-{step}"

    def _say(self, role, content):
        line = {"type": role, "uuid": str(uuid.uuid4()), "sessionId": self.session, "cwd": WORK}
        line |= {"timestamp": datetime.now(UTC).isoformat(), "message": {"role": role, "content": content}}
        return f"echo '{json.dumps(line, separators=(',', ':'))}' >> $transcript"

    @contextmanager
    def _paused(self, name, alive=None):
        """Wait until the script has come to a pause. It goes on when the block ends."""

        def opened():
            try:
                return os.open(self.here / name, os.O_WRONLY | os.O_NONBLOCK)
            except OSError as error:
                assert error.errno == errno.ENXIO, error
            assert (alive or self._runs)(), f"the container ended before the pause {name!r}"
            return None

        fifo = until(opened, 60, f"the pause {name!r}")
        try:
            yield
        finally:
            os.close(fifo)

    def _runs(self):
        return self.api.containers(filters={"id": self.box.id})

    def _remove(self):
        self.api.remove_container(self.box.id, v=True, force=True)

    # agentstated.

    def _command(self, *args, access=None):
        access = access or (self.daemon_way if self.daemon else self.turn.access)
        env = self.cli.environment({"AGENTSTATED_ACCESS": access})
        self.commands.append(Forked(env, self.folder / f"{len(self.commands)}.log", *args))
        return self.commands[-1]

    def _await_stored(self, step, *, closed=False, number=None):
        result = f"{self._call(step, number)}.".encode()

        def there():
            found = Stored.find(self.cli.reader(), self.session)
            spoken = found and self.transcript in found and result in found[self.transcript]
            return spoken and (found.state.point.closed or not closed)

        until(there, 60, f"the store to hold {result.decode()[:-1]}{', closed' if closed else ''}")
