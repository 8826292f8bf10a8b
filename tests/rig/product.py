"""The agentstated command and its daemon, as real processes."""

import json
import os
import subprocess
import sysconfig
from pathlib import Path

from agentstated.daemon import control
from agentstated.errors import NoDaemonError
from tests.rig.host import UID
from tests.rig.processes import Background

EXECUTABLE = Path(os.environ.get("RIG_EXECUTABLE") or Path(sysconfig.get_path("scripts"), "agentstated"))


class Cli:
    """`env` may be changed for the rest of a test, or overridden in one call. None unsets a variable."""

    def __init__(self, folder, label):
        self.folder = Path(folder)
        self.store = self.folder / "store"
        self.state_dir = self.folder / "state"
        self.env = {
            "AGENTSTATED_STORE": str(self.store),
            "AGENTSTATED_STATE_DIR": str(self.state_dir),
            "AGENTSTATED_ONLY_LABEL": label,
        }
        self.prefix = []

    def use(self, engine, *, as_user=False):
        """From now on, run commands and daemons on a private engine's host, as root or as its user."""
        self.env |= engine.env
        self.prefix = engine.prefix(as_user=as_user)
        if as_user:
            os.chown(self.folder, UID, UID)

    def reader(self):
        """The same store with another state directory, as a second host has. It sees nothing of the spool."""
        reader = Cli(self.folder, None)
        reader.state_dir = self.folder / "reader"
        reader.env = self.env | {"AGENTSTATED_STATE_DIR": reader.state_dir}
        return reader

    def __call__(self, *args, env=None, check=False, text=True, timeout=120, **options):
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        done = subprocess.run(
            [*self.prefix, EXECUTABLE, *map(str, args)],
            env=self.environment(env),
            capture_output=True,
            errors="surrogateescape" if text else None,
            timeout=timeout,
            check=False,
            **options,
        )
        assert not check or done.returncode == 0, (
            f"{args} gave {done.returncode}:\n{done.stdout}{done.stderr}"
        )
        return done

    def ok(self, *args, **options):
        """Insist on exit code 0, and return what was printed."""
        return self(*args, check=True, **options).stdout

    def json(self, *args, **options):
        return json.loads(self.ok(*args, "--json", **options))

    def environment(self, env=None):
        merged = {**os.environ, **self.env, **(env or {})}
        return {name: str(value) for name, value in merged.items() if value is not None}


class Daemon(Background):
    def __init__(self, cli, log_path, *args, env=None, prefix=(), wait=True, **popen):
        """`prefix` is a command to run it under, such as setpriv."""
        command = [*cli.prefix, *prefix, EXECUTABLE, "daemon", *args]
        super().__init__(command, log_path, env=cli.environment(env), **popen)
        self._cli, self._env = cli, env
        if wait:
            self.wait_until(self._healthy)

    def ask(self):
        """Its status, straight from its socket, which is far quicker than a command."""
        return control.ask(self._cli.environment(self._env)["AGENTSTATED_STATE_DIR"], {"ask": "status"})

    def _healthy(self):
        try:
            return (status := self.ask())["ready"] and status["healthy"]
        except NoDaemonError:
            return False

    def status(self):
        """What `status --json` prints, healthy or not."""
        return json.loads(self._cli("status", "--json", env=self._env).stdout)
