"""The process that answers on a local engine's socket."""

import os
import socket
import struct
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_CREDENTIALS = struct.Struct("iII")
_DOCKERD = "dockerd"
_ANSWERS_WITHIN = 5.0
# A dockerd that is still there this long after its events ended was not shutting down.
_SHUTDOWN = 60.0


class ServerProcess(NamedTuple):
    pid: int
    # Another process made the socket: systemd, which starts the engine for whoever connects.
    activated: bool


def server_process(socket_path: str) -> ServerProcess | None:
    """None if nothing answers, or its process cannot be seen from here."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_ANSWERS_WITHIN)
        # The kernel then names the sender of each message.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        connection.connect(socket_path)
        listener = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        connection.sendall(b"GET /_ping HTTP/1.0\r\nHost: engine\r\n\r\n")
        for _, _, sender in connection.recvmsg(1024, socket.CMSG_SPACE(_CREDENTIALS.size))[1]:
            if pid := _CREDENTIALS.unpack(sender)[0]:
                return ServerProcess(pid, pid != _CREDENTIALS.unpack(listener)[0])
    return None


def _name(pid: int | str) -> str:
    try:
        return Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
    except OSError:
        return ""


class SocketUnit:
    """Keeps us from starting a Docker that was stopped on purpose, by connecting to its socket unit.

    Podman's service is meant to be started that way.
    """

    def __init__(self, server: ServerProcess | None) -> None:
        self._pid = server.pid if server and server.activated and _name(server.pid) == _DOCKERD else 0
        self._disconnected: float | None = None

    def disconnected(self) -> None:
        self._disconnected = self._disconnected or time.monotonic()

    @property
    def would_start_engine(self) -> bool:
        if not self._pid or self._disconnected is None:
            return False
        running = {int(pid) for pid in os.listdir("/proc") if pid.isdigit() and _name(pid) == _DOCKERD}
        if time.monotonic() - self._disconnected < _SHUTDOWN:
            running.discard(self._pid)
        return not running
