"""One registration with NRI, and the events that come of it.

NRI makes one call at a time for the whole node, and each start waits for ours. So a thread of its own
answers, and waits for nothing. It never answers with an error, which would fail another's container.
"""

import os
import threading
from collections.abc import Iterator, Sequence
from queue import SimpleQueue
from typing import Any, Protocol

from agentstated.errors import EngineError
from agentstated.logs import log
from agentstated.runtimes.events import Event
from agentstated.runtimes.nri.connection import Connection
from agentstated.runtimes.nri.describe import PodContainer, pod_container
from agentstated.runtimes.nri.messages import decode, encode

# From NRI's api.proto. Older versions send each event to `StateChange`, and newer ones to its own method.
START, STOP, REMOVE = 6, 10, 11
_METHODS = {"StartContainer": START, "StopContainer": STOP, "RemoveContainer": REMOVE}
PAUSED, RUNNING = 2, 3
_REGISTERS_WITHIN = 30.0


class Node(Protocol):
    def synchronized(self, running: Sequence[PodContainer]) -> None: ...

    def starting(self, container: PodContainer) -> Sequence[Event]:
        """Its first process is there, and runs its command once this returns."""

    def ended(self, container: str) -> Sequence[Event]: ...


class Plugin:
    def __init__(self, path: str, node: Node) -> None:
        """Returns once `node` has been told of the running containers."""
        self._connection, self._node = Connection(path), node
        self._queue: SimpleQueue[Event | None] = SimpleQueue()
        self._settled = threading.Event()
        self._failure: EngineError | None = None
        self._closed = False
        # A long list comes in several calls.
        self._pods: dict[bytes, Any] = {}
        self._listed: list[Any] = []
        self.version = ""
        threading.Thread(target=self._serve, name="nri", daemon=True).start()
        if not self._settled.wait(_REGISTERS_WITHIN):
            self.close()
            raise EngineError(f"NRI did not list the containers within {_REGISTERS_WITHIN:.0f} s")
        if self._failure:
            raise self._failure

    def __iter__(self) -> Iterator[Event]:
        yield from iter(self._queue.get, None)
        if self._failure and not self._closed:
            raise self._failure

    def close(self) -> None:
        self._closed = True
        self._connection.close()

    def _serve(self) -> None:
        try:
            self._connection.serve(self._handle)
        except EngineError as error:
            self._failure = error
        except Exception as error:
            log().error("cannot serve NRI", exc_info=True)
            self._failure = EngineError(f"cannot serve NRI: {error!r}")
        self._settled.set()
        self._queue.put(None)

    def _handle(self, method: str, payload: bytes) -> bytes | None:
        if method == "Configure":
            self.version = os.fsdecode(decode("Configure", payload).version)
            return encode("Configured", events=sum(1 << (event - 1) for event in _METHODS.values()))
        if method == "Synchronize":
            return self._synchronize(decode("Synchronize", payload))
        if method == "StateChange":
            change = decode("StateChange", payload)
            self._changed(change.event, change)
        elif method in _METHODS:
            self._changed(_METHODS[method], decode("Lifecycle", payload))
        elif method != "Shutdown":
            return None
        return b""

    def _synchronize(self, part: Any) -> bytes:
        self._pods |= {pod.id: pod for pod in part.pods}
        self._listed += (each for each in part.containers if each.state in (PAUSED, RUNNING))
        if not part.more:
            pods, listed, self._pods, self._listed = self._pods, self._listed, {}, []
            self._node.synchronized([pod_container(pods[c.pod], c) for c in listed if c.pod in pods])
            self._settled.set()
        return encode("Synchronized", more=part.more)

    def _changed(self, event: int, call: Any) -> None:
        events: Sequence[Event] = ()
        if event == START:
            events = self._node.starting(pod_container(call.pod, call.container))
        elif event in (STOP, REMOVE):
            events = self._node.ended(os.fsdecode(call.container.id))
        for each in events:
            self._queue.put(each)
