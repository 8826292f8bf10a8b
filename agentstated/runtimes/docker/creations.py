"""Hearing of Podman's new containers before they start.

Podman reads its own event log a few times a second, so `create` often comes after the command has run. But
it makes a folder for each container in its storage first, and inotify reports that at once.
"""

import time
from collections.abc import Iterator
from functools import cache, partial
from queue import SimpleQueue

from agentstated.background import aside
from agentstated.logs import log
from agentstated.runtimes.docker.client import Api
from agentstated.runtimes.docker.events import event_of
from agentstated.runtimes.events import Event, EventKind, Events
from agentstated.runtimes.procfs.new_folders import NewFolders

# The pauses between looks for a new folder's container. They come to half a minute.
_PAUSES = [0.005 * 1.3**step for step in range(29)]


@cache
def containers_folder(api: Api) -> str:
    """Slow: Podman takes a quarter of a second to answer."""
    with api.calling("describe itself") as client:
        info = client.info()
    return f"{info['DockerRootDir']}/{info['Driver']}-containers"


def with_early_creations(api: Api, events: Events, label: str | None) -> Events:
    folder = containers_folder(api)
    try:
        return EarlyCreations(api, events, label, folder)
    except OSError as error:
        log().warning("restores at start will come late", cause=f"cannot watch {folder}: {error.strerror}")
        return events


class EarlyCreations:
    """The engine's events, with `CREATING` for each new folder, and then `CREATED` or `DISMISSED` once."""

    def __init__(self, api: Api, events: Events, label: str | None, folder: str) -> None:
        self._api, self._events, self._label = api, events, label
        # Each event, and whether it is the engine's own. None follows the engine's last.
        self._queue: SimpleQueue[tuple[Event, bool] | None] = SimpleQueue()
        # If Podman's storage is reset, ending the events has the caller subscribe again.
        self._folders = NewFolders(folder, self._on_new, events.close)

    def _on_new(self, container: str) -> None:
        self._queue.put((Event(container, EventKind.CREATING), False))

    def __iter__(self) -> Iterator[Event]:
        relay = aside(self._relay)
        undecided: set[str] = set()
        created: set[str] = set()
        for event, is_engines in iter(self._queue.get, None):
            if event.kind in (EventKind.CREATING, EventKind.CREATED) and event.id in created:
                continue
            if event.kind is EventKind.CREATING:
                undecided.add(event.id)
                aside(partial(self._decide, event.id))
            elif is_engines or event.id in undecided:
                undecided.discard(event.id)
            else:
                continue
            if event.kind is EventKind.CREATED:
                created.add(event.id)
            elif event.kind is EventKind.REMOVED:
                created.discard(event.id)
            yield event
        relay.result()

    def close(self) -> None:
        self._folders.close()
        self._events.close()

    def _relay(self) -> None:
        try:
            for event in self._events:
                self._queue.put((event, True))
        finally:
            self._queue.put(None)

    def _decide(self, container: str) -> None:
        """If this fails, so does the stream of events, and that is reported."""
        event = None
        try:
            event = self._created(container)
        finally:
            self._queue.put((event or Event(container, EventKind.DISMISSED), False))

    def _created(self, container: str) -> Event | None:
        """The event that the engine will send. None if it will send none: a build makes such folders too."""
        for pause in _PAUSES:
            for found in self._api.listing(id=container):
                labels = found["Labels"] or {}
                name, is_valued, value = (self._label or "").partition("=")
                if name and (name not in labels or (is_valued and labels[name] != value)):
                    return None
                details = labels | {"name": found["Names"][0].lstrip("/")}
                return event_of({"Action": "create", "Actor": {"ID": container, "Attributes": details}})
            time.sleep(pause)
        return None
