"""The engine's stream of container events."""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from agentstated.errors import EngineError
from agentstated.runtimes.docker.client import BROKEN, OWN_CONTAINER, OWN_EXEC, Api
from agentstated.runtimes.docker.inspect import nanoseconds
from agentstated.runtimes.events import Event, EventKind

KINDS = {
    "create": EventKind.CREATED,
    "start": EventKind.STARTED,
    "exec_start": EventKind.EXEC,
    "kill": EventKind.STOPPING,
    "oom": EventKind.STOPPING,
    "pause": EventKind.PAUSED,
    "unpause": EventKind.UNPAUSED,
    "die": EventKind.EXITED,
    "destroy": EventKind.REMOVED,
    # Podman's names for these events.
    "exec": EventKind.EXEC,
    "died": EventKind.EXITED,
    "remove": EventKind.REMOVED,
}


def event_of(found: Mapping[str, Any]) -> Event | None:
    """None for what is of no interest, such as our own commands and containers."""
    action, _, command = found["Action"].partition(": ")
    details = found["Actor"].get("Attributes") or {}
    if action not in KINDS or OWN_EXEC in command or details.get("name", "").startswith(OWN_CONTAINER):
        return None
    signal = details.get("signal", "") if action == "kill" else ""
    number = int(signal) if signal.isdecimal() else 0
    return Event(found["Actor"]["ID"], KINDS[action], details, number, details.get("name", ""))


class DockerEvents:
    def __init__(self, api: Api, label: str | None) -> None:
        filters = {"type": ["container"], "event": list(KINDS)} | ({"label": [label]} if label else {})
        self._api = api
        self._closed = False
        with api.calling("report events") as client:
            # Docker answers before it subscribes. Asking for a replay from now covers that gap.
            now = time.time_ns() if api.socket_path else nanoseconds(client.info()["SystemTime"])
            since = f"{now // 10**9}.{now % 10**9:09}"
            self._stream = client.events(since=since, filters=filters, decode=True)

    def __iter__(self) -> Iterator[Event]:
        with suppress(*BROKEN, ValueError, AttributeError):
            yield from filter(None, map(event_of, self._stream))
        if not self._closed:
            api = self._api
            api.socket_unit.disconnected()
            raise EngineError(f"{api.name} at {api.address} stopped sending events: check that it is running")

    def close(self) -> None:
        self._closed = True
        # The library reaches into a response that the reading thread may be tearing down.
        with suppress(*BROKEN, OSError, AttributeError):
            self._stream.close()
