import os
import time
from pathlib import Path

import pytest
from msgspec.structs import replace

from agentstated.archive.codec import Codec
from agentstated.archive.compaction import compact
from agentstated.archive.layout import Layout
from agentstated.archive.records import Changes, Entry, Provenance
from agentstated.archive.sink import StoreSink
from agentstated.archive.state import State
from agentstated.archive.writer import Writer
from agentstated.fs.local import LocalFilesystem
from agentstated.restore.restorer import RestoreOptions, restore
from agentstated.runtimes.folder import folder_container
from agentstated.settings import Settings
from agentstated.spool.overlay import open_archive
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

    def begin(self, state=None, clock=time.time, **provenance):
        source = {"workspace": "w", "image": "source", "user": "agent", "workdir": LAYOUT.work} | provenance
        sink, codec = StoreSink(open_store(self.settings)), Codec.from_settings(self.settings.encryption)
        self.writer = Writer(sink, codec, ID, state or State(), Provenance("host", **source), clock=clock)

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

    def snapshot(self):
        objects = open_archive(self.settings).session(ID).objects
        compact(objects, StoreSink(open_store(self.settings)), self.writer.state.copy())

    def moved(self, **anchors):
        return replace(self.layout, **anchors)

    def restore(self, root, at=None, branch=None, image=lambda: None, **options):
        """Into a folder, in this process. Returns the report."""
        root.mkdir(exist_ok=True)
        session, target = open_archive(self.settings).find(ID), folder_container(root, None, "host")
        with LocalFilesystem.of_folder(root) as fs:
            point = session.at(at, branch)
            return restore(self.settings, session, point, target, fs, RestoreOptions(**options), image=image)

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


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"
