import os
from pathlib import Path

import pytest

from agentstated.archive.codec import Codec
from agentstated.archive.layout import Layout
from agentstated.archive.records import Changes, Entry, Provenance
from agentstated.archive.sink import StoreSink
from agentstated.archive.state import State
from agentstated.archive.writer import Writer
from agentstated.settings import Settings
from agentstated.stores.factory import open_store

ID = "11111111-2222-4333-8444-555555555555"
KINDS = {"project": "transcript", "config": "transcript", "memory": "memory", "scratch": "scratchpad"}
LAYOUT = Layout(
    project="/home/agent/.claude/projects/-workspaces-demo",
    memory="/home/agent/.claude/projects/-workspaces-demo/memory",
    config="/home/agent/.claude",
    scratch=f"/tmp/claude-1000/-workspaces-demo/{ID}",
    temp="/tmp/claude-1000",
    work="/workspaces/demo",
    home="/home/agent",
    uid=1000,
    gid=1000,
)


class Stored:
    """A session written checkpoint by checkpoint, so that a test decides exactly what the store holds."""

    id = ID
    layout = LAYOUT
    transcript = f"project/{ID}.jsonl"

    def __init__(self, cli):
        self.settings = Settings(store=str(cli.store), state_dir=str(cli.state_dir))
        self.begin()

    def begin(self, state=None, **provenance):
        source = {"workspace": "w", "image": "source", "user": "agent", "workdir": LAYOUT.work} | provenance
        sink, codec = StoreSink(open_store(self.settings)), Codec.from_settings(self.settings.encryption)
        self.writer = Writer(sink, codec, ID, state or State(), Provenance("host", **source))

    def entry(self, path, data, **fields):
        kind = KINDS.get(path.partition("/")[0], "artifact")
        pieces = tuple(self.writer.packer.add(data[at : at + 4096]) for at in range(0, len(data), 4096))
        return Entry(
            **{"kind": kind, "mode": 0o644, "mtime_ns": 10**18} | fields, size=len(data), pieces=pieces
        )

    def commit(self, files, summary=None, **changes):
        """A file is its bytes, or its bytes and the entry's other fields."""
        described = {path: (file, {}) if isinstance(file, bytes) else file for path, file in files.items()}
        entries = {path: self.entry(path, data, **fields) for path, (data, fields) in described.items()}
        self.writer.commit(Changes(self.layout, files=entries, **changes), summary)

    def under(self, root, stored):
        return Path(os.fspath(root) + self.layout.absolute(stored))

    def plant(self, root, stored, data):
        path = self.under(root, stored)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        return path


@pytest.fixture
def stored(cli):
    return Stored(cli)
