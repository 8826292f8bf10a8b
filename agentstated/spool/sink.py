"""The way into the spool."""

import contextlib
import io
import os
import time
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager

from blake3 import blake3

from agentstated.archive.sink import Draft, Sink
from agentstated.errors import SpoolError
from agentstated.spool.files import CHECKSUM, Spooled
from agentstated.spool.queue import QueuedObject
from agentstated.spool.spool import DISK_FULL, Spool


class SpoolSink(Sink):
    """For one session in one container."""

    def __init__(self, spool: Spool, container: str, session: str) -> None:
        self.spool, self.container, self._session = spool, container, session
        self.clock = spool.clock
        # How many losses its writer has taken account of.
        self.losses = spool.losses_of(session)

    @property
    def broken(self) -> bool:
        """Something that was written here is lost, so nothing may be built on it."""
        return self.spool.losses_of(self._session) != self.losses

    def draft(self) -> Draft:
        return _SpoolDraft(self)

    def holding(self) -> AbstractContextManager[None]:
        """Nothing of the session leaves meanwhile, so after a crash the spool has what a ledger lacks."""
        return self.spool.holding(self._session)


class _SpoolDraft(Draft):
    """A hidden file, until the disk is found full. From then on it is in memory."""

    def __init__(self, sink: SpoolSink) -> None:
        self._sink, self._spool = sink, sink.spool
        self._file: io.FileIO | io.BytesIO = io.BytesIO()
        self._path: str | None = None
        self._checksum = blake3()
        self._counted = 0
        with self._writing():
            try:
                descriptor, self._path = self._spool.create()
                self._file = io.FileIO(descriptor, "r+")
            except OSError as error:
                self._move_to_memory(error)

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        with self._writing():
            while rest:
                try:
                    rest = rest[self._file.write(rest) :]
                except OSError as error:
                    self._move_to_memory(error)
        self._checksum.update(data)
        self.size += len(data)
        self._count(self.size)

    def finish(self, key: str, needs: Collection[str] = ()) -> None:
        file = Spooled(0, self._checksum.hexdigest()[:CHECKSUM], key)
        item = QueuedObject(file, self.size, self._sink.container, time.time(), needs, self.twin)
        if isinstance(self._file, io.BytesIO):
            item.data = self._file.getvalue()
        with self._writing():
            self._file.close()
            self._spool.publish(item, self._path, self._sink.losses)
        self._count(0)

    def discard(self) -> None:
        self._count(0)
        self._remove_file()

    def _move_to_memory(self, error: OSError) -> None:
        if error.errno not in DISK_FULL:
            raise error
        self._spool.note_trouble(error)
        self._file.seek(0)
        memory = io.BytesIO()
        memory.write(self._file.read())
        self._remove_file()
        self._file, self._path = memory, None

    def _remove_file(self) -> None:
        # One that stays is hidden, and goes with this process's folder.
        with contextlib.suppress(OSError):
            if self._path:
                os.unlink(self._path)
        with contextlib.suppress(OSError):
            self._file.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Keeps a failure here apart from one to read the container."""
        try:
            yield
        except OSError as error:
            raise SpoolError(f"cannot write to the spool in {self._spool.root}: {error.strerror}") from None

    def _count(self, size: int) -> None:
        self._spool.count_drafted(size - self._counted)
        self._counted = size
