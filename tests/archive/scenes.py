"""Sessions made to order, in a store whose clock and failures a test controls."""

import threading
from collections import Counter

import pyrage

from agentstated.archive import compaction
from agentstated.archive.archive import Archive
from agentstated.archive.codec import Codec
from agentstated.archive.layout import Layout
from agentstated.archive.maintenance import inventory, pruning, verification
from agentstated.archive.records import Base, Changes, Entry, Provenance, Summary
from agentstated.archive.sink import StoreSink
from agentstated.archive.state import State
from agentstated.archive.writer import Writer
from agentstated.errors import MissingObjectError
from agentstated.settings import DAY, RetentionSettings
from agentstated.stores.store import Listed, Store

KEY, OTHER_KEY = pyrage.x25519.Identity.generate(), pyrage.x25519.Identity.generate()
TRANSCRIPT = "project/s.jsonl"
BASE = Base("git", "c" * 40)
_KINDS = {"project": "transcript", "memory": "memory", "scratch": "scratchpad"}


def keyed(*keys):
    return Codec([key.to_public() for key in keys], keys)


def public(*keys):
    return Codec([key.to_public() for key in keys])


class MemoryStore(Store):
    """`before(method, subject)` runs ahead of each call, and may raise."""

    url = "memory"

    def __init__(self):
        self.data, self.times, self.now = {}, {}, 1.7e9
        self.calls = []
        self.before = None
        self._lock = threading.Lock()

    def copy(self):
        twin = MemoryStore()
        twin.data, twin.times, twin.now = dict(self.data), dict(self.times), self.now
        return twin

    def wait(self, days):
        self.now += days * DAY

    def keys(self, prefix=""):
        return sorted(key for key in list(self.data) if key.startswith(prefix))

    def counts(self):
        return Counter(method for method, _ in self.calls)

    def _call(self, method, subject):
        self.calls.append((method, subject))
        if self.before:
            self.before(method, subject)

    def put(self, key, data):
        self._call("put", key)
        with self._lock:
            assert self.data.get(key, data) == data, f"{key} was overwritten"
            self.now += 0.01
            self.times[key], self.data[key] = self.now, data

    def get(self, key, start=0, length=None):
        self._call("get", (key, start, length))
        if (data := self.data.get(key)) is None:
            raise MissingObjectError(key)
        return data[start:][:length]

    def objects(self, prefix, *, after="", limit=None):
        self._call("list", prefix)
        with self._lock:
            found = [Listed(k, len(self.data[k]), self.times[k]) for k in self.keys(prefix) if k > after]
        return iter(found[:limit])

    def folders(self, prefix, *, after=""):
        self._call("list", prefix)
        found = {key[: key.find("/", len(prefix)) + 1] for key in self.keys(prefix)}
        return iter(sorted(folder for folder in found if folder > after))

    def delete(self, keys):
        for key in reversed(keys):
            self._call("delete", key)
            with self._lock:
                self.data.pop(key, None)


class FileWriter:
    """A writer that takes whole files. `files` is what they should read back as."""

    def __init__(self, archive, session="s", *, host="h", workspace="w", retain=None, base=None, **options):
        self.archive, self.files, state = archive, {}, State()
        if base:
            self.files, state = dict(base.files), base.writer.state.copy()
        self._summary = Summary(title="a private title", retain=retain)
        self._sink = StoreSink(archive.store)
        if isinstance(archive.store, MemoryStore):
            options["clock"] = lambda: archive.store.now
        self.writer = Writer(
            self._sink, archive.codec, session, state, Provenance(host, workspace), **options
        )

    @property
    def point(self):
        return self.writer.state.point

    def write(self, files=None, *, close=False):
        """None deletes a file, and one that has grown is appended to."""
        changes = Changes(Layout("/p", memory="/m", scratch="/s", work="/w"))
        for path, data in (files or {}).items():
            before = self.files.pop(path, b"")
            if data is None:
                changes.removed.append(path)
                continue
            grown = bool(before) and data.startswith(before) and data != before
            fresh = data[len(before) :] if grown else data
            pieces = tuple(
                self.writer.packer.add(fresh[n : n + 300_000]) for n in range(0, len(fresh), 300_000)
            )
            entry = Entry(_KINDS.get(path.split("/")[0], "artifact"), 0o640, 1, size=len(data), pieces=pieces)
            (changes.appended if grown else changes.files)[path] = entry
            self.files[path] = data
        self.writer.commit(changes, self._summary, close=close)
        return self

    def say(self, line, files=None, *, close=False):
        return self.write({TRANSCRIPT: self.files.get(TRANSCRIPT, b"") + line, **(files or {})}, close=close)

    def snapshot(self, *, adopt=True):
        objects = self.archive.session(self.writer.session).objects
        compacted = compaction.compact(objects, self._sink, self.writer.state.copy())
        if adopt:
            self.writer.adopt(compacted)
        return self


def memory(codec=None):
    return Archive(MemoryStore(), codec or Codec())


def worked(archive, session="s", **options):
    """A closed session with drafts, a deleted file and a snapshot."""
    author = FileWriter(archive, session, **options)
    author.say(b"one\n", {"work/a": b"first draft", "work/gone": b"early", "memory/m": b"old memory"})
    author.say(b"two\n", {"work/a": b"second draft", "work/gone": b"last words", "scratch/n": b"note"})
    author.say(b"three\n", {"work/gone": None, "memory/m": b"new memory"}).snapshot()
    return author.say(b"four\n", {"work/a": b"final"}, close=True)


def entry(author, *parts, **fields):
    pieces = tuple(map(author.writer.packer.add, parts))
    return Entry("artifact", 0o644, 1, size=sum(map(len, parts)), pieces=pieces, **fields)


def edited(archive):
    """A closed session whose originals share objects, and pieces, with versions that thinning drops."""
    author = FileWriter(archive).say(b"one\n", {"work/a": b"draft"})
    changes = Changes(
        Layout("/p", work="/w"),
        deleted=["work/gone"],
        files={
            "work/b": entry(author, b"head ", b"new tail", sparse=True, hard_link="7"),
            "work/c": entry(author, b"passing", created=True),
        },
        originals={"work/b": entry(author, b"head ", b"old tail"), "work/gone": entry(author, b"was here")},
        bases={"work": BASE},
        lagging=["work/build"],
    )
    author.writer.commit(changes, Summary(call="call-1"))
    for turn in range(6):
        author.say(b"more\n", {"work/c": b"%d" % turn * 300})
    return author.snapshot().say(b"last\n", {"work/a": b"final"}).snapshot().say(b"end\n", close=True)


def read(archive, point=None, session="s"):
    """A state's files. A thinned one is None."""
    found = archive.session(session)
    state = found.state(point or found.branch().head)
    return {
        path: None if state.thinned(entry) else b"".join(found.read(state, entry.pieces))
        for path, entry in state.files.items()
    }


def history(archive, session="s"):
    found = archive.session(session)
    return [read(archive, point, session) for point in found.history(found.branch().head)]


def ids(archive):
    return [session for session in archive.ids() if archive.session(session).exists]


def prune(archive, host="h", *, dry_run=False, **policy):
    return pruning.prune(archive, RetentionSettings(**policy), host, dry_run=dry_run)


def verify(archive, session="s", head=None):
    return verification.verify(inventory.list_session(archive, session), head)
