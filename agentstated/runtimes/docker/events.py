"""The engine's stream of container events."""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from agentstated.errors import EngineError
from agentstated.runtimes.docker.client import BROKEN, OWN_EXEC, Api
from agentstated.runtimes.docker.inspect import nanoseconds

ACTIONS = "create start restart pause unpause rename kill oom die stop destroy exec_start"


@dataclass(frozen=True)
class Event:
    id: str
    action: str
    time_ns: int
    # All of the container's labels, its image's too, mixed with details such as `name` and `signal`.
    labels: Mapping[str, str]


class Events(Iterator[Event]):
    """Ends when it is closed, which any thread may do. Raises `EngineError` if it breaks."""

    def __init__(self, api: Api, label: str | None) -> None:
        filters = {"type": ["container"], "event": ACTIONS.split()} | ({"label": [label]} if label else {})
        self._address = api.address
        self._closed = False
        with api.calling("report events") as client:
            # Docker answers before it subscribes. Asking for a replay from now covers that gap.
            now = time.time_ns() if api.socket_path else nanoseconds(client.info()["SystemTime"])
            since = f"{now // 10**9}.{now % 10**9:09}"
            self._stream = client.events(since=since, filters=filters, decode=True)

    def __next__(self) -> Event:
        with suppress(*BROKEN, ValueError, AttributeError):
            for found in self._stream:
                action, _, command = found["Action"].partition(": ")
                if OWN_EXEC not in command:
                    actor = found["Actor"]
                    return Event(actor["ID"], action, found["timeNano"], actor.get("Attributes") or {})
        if self._closed:
            raise StopIteration
        raise EngineError(f"Docker at {self._address} stopped sending events: check that it is running")

    def close(self) -> None:
        self._closed = True
        # The library reaches into a response that the reading thread may be tearing down.
        with suppress(*BROKEN, OSError, AttributeError):
            self._stream.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
