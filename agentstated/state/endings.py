"""How each recent container's capture ended, which `wait` can still read once the container is gone.

A container has a file `open/<id>` while it is captured, and `ended/<id>` afterwards. `names/<digest>` is a
copy for the last container that started under a name. None holds anything that the agent wrote.
"""

import json
import os
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from agentstated.archive.records import digest
from agentstated.settings import DAY, HOUR
from agentstated.state import directory

# Checked once an hour.
_KEPT_FOR, _MOST = 7 * DAY, 10_000
_OPEN, _ENDED, _NAMES = "open", "ended", "names"


class SessionEnd(Struct, frozen=True):
    id: str
    workspace: str
    # The container's last checkpoint of it, and that checkpoint's digest, which `verify --head` takes.
    checkpoint: str
    digest: str
    complete: bool


class Ending(Struct, frozen=True):
    container: str
    name: str
    store: str
    sessions: list[SessionEnd]
    # Whether the container's end was read in full, and nothing of any session is missing.
    complete: bool


class Record(Struct, frozen=True):
    """`ending` is None until the capture has ended."""

    container: str
    name: str
    # When the container had started, and the process that captures it.
    started_ns: int
    pid: int
    ending: Ending | None = None


class Endings:
    def __init__(self, state_dir: str) -> None:
        self._folder = Path(state_dir, "endings")

    def begin(self, container: str, name: str, started_ns: int) -> None:
        self._write(_OPEN, Record(container, name, started_ns, os.getpid()))

    def end(self, ending: Ending, started_ns: int) -> None:
        self._write(_ENDED, Record(ending.container, ending.name, started_ns, os.getpid(), ending))
        with suppress(OSError):
            (self._folder / _OPEN / ending.container).unlink(missing_ok=True)
            self._sweep()

    def open_containers(self) -> set[str]:
        return set(directory.entries(self._folder / _OPEN))

    def resolve(self, reference: str) -> list[str]:
        """The id of the last container that had this name, or else the ids that start so."""
        if record := _read(self._folder / _NAMES / _key(reference.removeprefix("/"))):
            return [record.container]
        ids = {*self.open_containers(), *directory.entries(self._folder / _ENDED)}
        return sorted(each for each in ids if reference and each.startswith(reference))

    def read(self, container: str) -> Record | None:
        """That of the container's last start."""
        found = filter(None, [_read(self._folder / part / container) for part in (_OPEN, _ENDED)])
        return max(found, key=lambda record: record.started_ns, default=None)

    def forget(self, sessions: Collection[str]) -> None:
        """Delete the records that name these sessions. A digest could confirm a guess at redacted text."""
        for folder in (self._folder / _ENDED, self._folder / _NAMES):
            for file in (folder / name for name in directory.entries(folder) if sessions):
                ending = record.ending if (record := _read(file)) else None
                if ending and any(each.id in sessions for each in ending.sessions):
                    file.unlink(missing_ok=True)

    def _write(self, part: str, record: Record) -> None:
        """A full disk must not stop capture. `wait` then says that it finds no record."""
        by_name = self._folder / _NAMES / _key(record.name)
        with suppress(OSError):
            directory.require_ours(self._folder)
            self._replace(self._folder / part / record.container, record)
            if not (last := _read(by_name)) or last.started_ns <= record.started_ns:
                self._replace(by_name, record)

    def _replace(self, path: Path, record: Record) -> None:
        directory.make_private(path.parent)
        draft = self._folder / f".{os.urandom(4).hex()}"
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
                # msgspec's own encoder refuses the surrogates by which a path that is not UTF-8 is held.
                json.dump(msgspec.to_builtins(record), file)
            draft.rename(path)
        finally:
            draft.unlink(missing_ok=True)

    def _sweep(self) -> None:
        stamp, now = self._folder / "swept", time.time()
        if stamp.exists() and abs(now - stamp.stat().st_mtime) < HOUR:
            return
        stamp.touch(0o600)
        for part in (_ENDED, _NAMES):
            by_age = sorted((now - file.stat().st_mtime, file) for file in (self._folder / part).iterdir())
            for place, (age, file) in enumerate(by_age):
                if age > _KEPT_FOR or place >= _MOST:
                    file.unlink(missing_ok=True)


def _read(path: Path) -> Record | None:
    """None also if a power cut has left it short."""
    try:
        return msgspec.convert(json.loads(path.read_bytes()), Record)
    except (OSError, ValueError, msgspec.ValidationError):
        return None


def _key(name: str) -> str:
    return digest(os.fsencode(name))[:16]
