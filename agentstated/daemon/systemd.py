"""Where the system unit keeps things, and notifications to systemd. Without it, they go nowhere."""

import contextlib
import os
import socket
import time

# As deploy/agentstated.service has it: the state directory is `state` in here, and the local store `store`.
SERVICE_DIR = "/var/lib/agentstated"


def is_supervising() -> bool:
    """Our units start the daemon again whenever it exits."""
    return "NOTIFY_SOCKET" in os.environ


def notify(*assignments: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.setblocking(False)
            channel.sendto(
                "\n".join(assignments).encode(), "\0" + address[1:] if address[0] == "@" else address
            )


def reloading() -> None:
    notify("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
