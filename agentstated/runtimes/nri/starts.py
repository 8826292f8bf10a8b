"""What NRI does not tell of a container's start, read from /proc."""

import os
import time
from pathlib import Path

import msgspec
from msgspec import Struct

from agentstated.fs.idmap import owners_of
from agentstated.logs import log


class Start(Struct, frozen=True):
    started_ns: int
    user: str
    workdir: str
    read_only: bool


def read_start(pid: int) -> Start:
    """Raises `OSError`. Before the command has run, the user and the folder are still the configured ones."""
    process = Path(f"/proc/{pid}")
    ticks = int((process / "stat").read_bytes().rpartition(b")")[2].split()[19])
    boot_ns = time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME)
    status = dict(line.partition(b":")[::2] for line in (process / "status").read_bytes().split(b"\n"))
    uid, gid = (int(status[name].split()[0]) for name in (b"Uid", b"Gid"))
    if owners := owners_of(pid):
        uid, gid = owners.users.inward(uid), owners.groups.inward(gid)
    return Start(
        started_ns=boot_ns + ticks * 10**9 // os.sysconf("SC_CLK_TCK"),
        user=f"{uid}:{gid}",
        workdir=os.fsencode(os.readlink(process / "cwd")).decode(errors="replace"),
        read_only=bool(os.statvfs(process / "root").f_flag & os.ST_RDONLY),
    )


class StartRecords:
    """Keeps each start for the next daemon, whose ledgers and receipts go by its exact time."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def first(self, name: str, start: Start | None) -> Start | None:
        """The start that is kept under this name. If there is none, the given one is kept."""
        path = self._folder / name
        try:
            return msgspec.json.decode(path.read_bytes(), type=Start)
        except (FileNotFoundError, ValueError):
            pass
        if start:
            try:
                self._folder.mkdir(0o700, parents=True, exist_ok=True)
                path.write_bytes(msgspec.json.encode(start))
            except OSError as error:
                log().warning("cannot record a container's start", cause=str(error))
        return start

    def keep_only(self, names: set[str], unused_for: float) -> None:
        """A container that crashes is started again only after a while, so recent records stay too."""
        for path in self._folder.glob("*"):
            if path.name in names:
                path.touch()
            elif time.time() - path.stat().st_mtime > unused_for:
                path.unlink()
