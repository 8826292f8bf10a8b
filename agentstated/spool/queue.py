"""The order in which spooled objects may go to the store. No I/O and no locking."""

from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

from agentstated.archive import names
from agentstated.errors import StoreError
from agentstated.spool.files import Spooled, session_of

# Packs are large: this many in flight fill a link and bound memory.
_PACKS_AT_ONCE = 4
_LONGEST_PAUSE = 5.0


@dataclass(eq=False)
class QueuedObject:
    file: Spooled
    size: int
    container: str
    since: float
    # The keys of the packs that must be stored first.
    needs: Collection[str] = ()
    # See `Draft.twin`. It is forgotten with this process.
    twin: Callable[[], str | None] | None = None
    # Its bytes, while no file holds them.
    data: bytes | None = None
    sending: bool = False
    synced: bool = False
    # An fsync of its file has failed.
    suspect: bool = False
    gone: bool = False

    @cached_property
    def session(self) -> str:
        return session_of(self.file.key)

    @cached_property
    def point(self) -> names.Point | None:
        """The checkpoint or snapshot that it is, if any."""
        key = self.file.key
        return names.point(key.split("/", 2)[-1]) if key.startswith(names.SESSIONS) else None

    @cached_property
    def is_pack(self) -> bool:
        return self.file.key.startswith(names.SESSIONS) and self.file.key.split("/", 2)[2].startswith(
            names.PACKS
        )


@dataclass
class Queue:
    """One session's objects. Checkpoints go in order, so a stored one always has its ancestors."""

    checkpoints: deque[QueuedObject] = field(default_factory=deque)
    packs: dict[str, QueuedObject] = field(default_factory=dict)
    hints: deque[QueuedObject] = field(default_factory=deque)
    error: StoreError | None = None
    failures: int = 0
    not_before: float = 0

    def __iter__(self) -> Iterator[QueuedObject]:
        return chain(self.checkpoints, self.packs.values(), self.hints)

    def small(self) -> QueuedObject | None:
        first = self.checkpoints[0] if self.checkpoints else None
        if first and not first.sending and not any(key in self.packs for key in first.needs):
            return first
        hint = next((hint for hint in self.hints if not hint.sending), None)
        return hint if hint and (first is None or hint.file.ticket < first.file.ticket) else None

    def pack(self) -> QueuedObject | None:
        needs = self.checkpoints[0].needs if self.checkpoints else ()
        packs = chain((self.packs[key] for key in needs if key in self.packs), self.packs.values())
        return next((pack for pack in packs if not pack.sending), None)


class Backlog:
    def __init__(self) -> None:
        self.queues: dict[str, Queue] = {}
        self.size = 0
        self.in_memory: set[QueuedObject] = set()
        # A session is here once for each writer that is between a checkpoint and its ledger.
        self.held: list[str] = []
        self._sizes: dict[str, int] = {}
        self._packs_sending = 0

    def __iter__(self) -> Iterator[QueuedObject]:
        return chain.from_iterable(self.queues.values())

    def size_of(self, container: str) -> int:
        return self._sizes.get(container, 0)

    def add(self, item: QueuedObject) -> None:
        queue = self.queues.setdefault(item.session, Queue())
        if item.is_pack:
            queue.packs[item.file.key] = item
        elif item.file.key.startswith(names.SESSIONS):
            queue.checkpoints.append(item)
        else:
            queue.hints.append(item)
        if item.data is not None:
            self.in_memory.add(item)
        self._count(item, item.size)

    def take(self, now: float) -> QueuedObject | None:
        """The next object to send: checkpoints before packs, and the sessions in turn."""
        ready = [q for session, q in self.queues.items() if q.not_before <= now and session not in self.held]
        item = next(filter(None, map(Queue.small, ready)), None)
        if item is None and self._packs_sending < _PACKS_AT_ONCE:
            item = next(filter(None, map(Queue.pack, ready)), None)
        if item:
            item.sending = True
            if item.is_pack:
                self._packs_sending += 1
            self.queues[item.session] = self.queues.pop(item.session)
        return item

    def failed(self, item: QueuedObject, error: StoreError, now: float) -> None:
        self._sent(item)
        if queue := self.queues.get(item.session):
            queue.error = error
            queue.failures = min(queue.failures + 1, 10)
            queue.not_before = now + min(0.05 * 2**queue.failures, _LONGEST_PAUSE)

    def remove(self, item: QueuedObject) -> None:
        self._sent(item)
        if item.gone:
            return
        item.gone, queue = True, self.queues[item.session]
        self.in_memory.discard(item)
        if item.is_pack:
            del queue.packs[item.file.key]
        else:
            (queue.checkpoints if item.file.key.startswith(names.SESSIONS) else queue.hints).remove(item)
        # The pause ends with the error: an uploader that sees no error sleeps until something arrives.
        queue.error, queue.failures, queue.not_before = None, 0, 0
        self._count(item, -item.size)
        if next(iter(queue), None) is None:
            del self.queues[item.session]

    def error(self, sessions: Collection[str] | None = None) -> StoreError | None:
        """Why the last upload of one of these sessions failed, or of any."""
        queues = self.queues.values() if sessions is None else filter(None, map(self.queues.get, sessions))
        return next((queue.error for queue in queues if queue.error), None)

    def _sent(self, item: QueuedObject) -> None:
        if item.is_pack and item.sending:
            self._packs_sending -= 1
        item.sending = False

    def _count(self, item: QueuedObject, size: int) -> None:
        self.size += size
        self._sizes[item.container] = self.size_of(item.container) + size
        if not self._sizes[item.container]:
            del self._sizes[item.container]
