"""Sessions written straight to a store, and the commands that read them, run in this process."""

import json
import time
from pathlib import Path
from typing import NamedTuple

from agentstated import config
from agentstated.archive import compaction
from agentstated.archive.archive import Archive
from agentstated.archive.codec import Codec
from agentstated.archive.layout import Layout
from agentstated.archive.records import Changes, Entry, Provenance, Summary
from agentstated.archive.sink import StoreSink
from agentstated.archive.state import State, default_main
from agentstated.archive.writer import Writer
from agentstated.cli.main import main
from agentstated.stores.folder import FolderStore

PROJECT = "/home/agent/.claude/projects/-app"
LAYOUT = Layout(PROJECT, config="/home/agent/.claude", work="/app", home="/home/agent")
KINDS = {"project": "transcript", "config": "memory", "work": "artifact"}
PIECE = 1 << 20


def said(text, kind="user", **message):
    entry = {"type": kind, "cwd": "/app", "message": {"role": kind, "content": text, **message}}
    return json.dumps(entry).encode() + b"\n"


class Author:
    def __init__(
        self, store, id, workspace="w", *, codec=None, state=None, sink=None, clock=time.time, lane=""
    ):
        self.store, self.id, self.codec = store, id, codec or Codec()
        self.transcript = default_main(id)
        provenance = Provenance("host", workspace, "c" * 64, "box", "image:1")
        sink = sink or StoreSink(store)
        self.writer = Writer(sink, self.codec, id, state or State(), provenance, clock=clock, lane=lane)

    def entry(self, path, data, mode=0o644, before=0, **fields):
        pieces = tuple(self.writer.packer.add(data[at : at + PIECE]) for at in range(0, len(data), PIECE))
        return Entry(KINDS[path.partition("/")[0]], mode, 0, size=before + len(data), pieces=pieces, **fields)

    def commit(self, files=None, append=None, *, close=False, summary=None, layout=None, **changes):
        state = self.writer.state
        files = {p: self.entry(p, d) if isinstance(d, bytes) else d for p, d in (files or {}).items()}
        appended = {p: self.entry(p, d, before=state.files[p].size) for p, d in (append or {}).items()}
        layout = layout or (None if state.point else LAYOUT)
        changes = Changes(layout, files=files, appended=appended, **changes)
        self.writer.commit(changes, summary and Summary(**summary), close=close)
        return self

    def compact(self):
        objects = Archive(self.store, self.codec).session(self.id).objects
        self.writer.adopt(compaction.compact(objects, StoreSink(self.store), self.writer.state.copy()))


class Output(NamedTuple):
    code: int
    data: bytes
    err: str

    @property
    def out(self):
        return self.data.decode()


class Shelf:
    def __init__(self, folder, capsysbinary, monkeypatch):
        self.folder, self._capture, self._monkeypatch = Path(folder), capsysbinary, monkeypatch
        self.root, self.state_dir = self.folder / "store", self.folder / "state"
        self.store = FolderStore(str(self.root))
        monkeypatch.setenv("AGENTSTATED_STORE", str(self.root))
        monkeypatch.setenv("AGENTSTATED_STATE_DIR", str(self.state_dir))
        self.reads = []
        get = FolderStore.get

        def counted(store, key, *span):
            self.reads.append((key, len(data := get(store, key, *span))))
            return data

        monkeypatch.setattr(FolderStore, "get", counted)

    @property
    def settings(self):
        return config.load()

    def author(self, id, workspace="w", **options):
        return Author(self.store, id, workspace, **options)

    def closed(self, id, text="hello", workspace="w", files=None, codec=None, **summary):
        author = self.author(id, workspace, codec=codec)
        files = {author.transcript: said(text), **(files or {})}
        return author.commit(files, close=True, summary={"title": text[:50], **summary})

    def key(self):
        """Makes a key, gives it to the commands, and returns a codec that encrypts to it."""
        import pyrage

        identity = pyrage.x25519.Identity.generate()
        (self.folder / "key").write_text(str(identity))
        self._monkeypatch.setenv(config.variable("encryption.identity_file"), str(self.folder / "key"))
        return Codec([identity.to_public()], [identity])

    def lose_key(self):
        self._monkeypatch.delenv(config.variable("encryption.identity_file"))

    def objects(self, id):
        return sorted(path for path in (self.root / "sessions" / id).rglob("*") if path.is_file())

    def caches(self):
        return sorted(path for path in (self.state_dir / "cache").rglob("*") if path.is_file())

    def cached_bytes(self):
        return b"".join(path.read_bytes() for path in self.caches())

    def read_sessions(self):
        return {key.split("/")[1] for key, _ in self.reads}

    def __call__(self, *args):
        self.reads.clear()
        code = main([str(arg) for arg in args])
        captured = self._capture.readouterr()
        return Output(code, captured.out, captured.err.decode())

    def json(self, *args):
        output = self(*args, "--json")
        assert output.code == 0, output.err
        return json.loads(output.out)

    def ids(self, *args):
        return [row["id"] for row in self.json("ls", *args)]
