"""A stand-in for an agent: it writes what Claude Code would, under a folder that serves as `/`."""

import json
import os
import stat
import uuid
from pathlib import Path

from agentstated import config
from agentstated.agents.claude.slug import slug
from agentstated.spool.overlay import open_archive

WORK = "/workspaces/demo"


class Agent:
    def __init__(self, root, cwd=WORK, config="/home/agent/.claude", temp="/tmp/claude-1000", session=None):
        self.root, self.cwd, self.config = Path(root), cwd, config
        self.id = session or str(uuid.uuid4())
        self.project = f"{config}/projects/{slug(cwd)}"
        self.transcript = f"{self.project}/{self.id}.jsonl"
        self.scratchpad = f"{temp}/{slug(cwd)}/{self.id}/scratchpad"
        self.path(cwd).mkdir(parents=True, exist_ok=True)

    def path(self, inside):
        """Where a path of the container lies on the host. A relative one starts at the working directory."""
        return self.root / os.path.join(self.cwd, inside).lstrip("/")

    def write(self, inside, data="x", mode="wb"):
        path = self.path(inside)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open(mode) as file:
            file.write(data if isinstance(data, bytes) else data.encode())
        return path

    def append(self, inside, data):
        return self.write(inside, data, "ab")

    def record(self, **entry):
        entry = {"uuid": str(uuid.uuid4()), "sessionId": self.id, "cwd": self.cwd, **entry}
        self.append(self.transcript, json.dumps(entry, separators=(",", ":")) + "\n")
        return self

    def say(self, text="hello"):
        return self.record(type="user", message={"role": "user", "content": text})

    def use_write(self, inside, data="x"):
        """Write a file as the Write tool does, so that the transcript names it."""
        call = {"type": "tool_use", "id": "t", "name": "Write"}
        call["input"] = {"file_path": os.path.join(self.cwd, inside)}
        self.record(type="assistant", message={"role": "assistant", "content": [call]})
        return self.write(inside, data)


class Stored:
    """A session's newest state, by absolute path."""

    def __init__(self, cli, session, **choice):
        self.session = open_archive(config.load(env=cli.environment())).session(session)
        self.state = self.session.state(self.session.at(choice.pop("at", None), **choice))
        absolute = self.state.layout.absolute
        self.entries = {absolute(path): entry for path, entry in self.state.files.items()}
        self.skipped = {absolute(path): skip for path, skip in self.state.skipped.items()}
        self.deleted = {absolute(path) for path in self.state.deleted}
        self.summary = self.state.header.summary

    @classmethod
    def find(cls, cli, session):
        """None until the session is there."""
        exists = open_archive(config.load(env=cli.environment())).session(session).exists
        return cls(cli, session) if exists else None

    def __contains__(self, path):
        return os.path.join(WORK, path) in self.entries

    def __getitem__(self, path):
        return b"".join(self.session.file(self.state, self.entries[os.path.join(WORK, path)]).chunks())

    def contents(self):
        """The bytes of every file, read in one pass."""
        files = {path: entry for path, entry in self.entries.items() if entry.type == "file"}
        pieces = self.session.read(self.state, (piece for entry in files.values() for piece in entry.pieces))
        return {path: b"".join(next(pieces) for _ in entry.pieces) for path, entry in files.items()}

    def files(self, kind=None):
        return {
            path for path, entry in self.entries.items() if entry.type != "dir" and kind in (None, entry.kind)
        }


def tree(folder):
    """What a comparison of two folders cares about, by relative path."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in folders + files):
            mode = path.lstat().st_mode
            content = (
                path.read_bytes() if stat.S_ISREG(mode) else os.readlink(path) if stat.S_ISLNK(mode) else None
            )
            found[str(path.relative_to(folder))] = (mode, content)
    return found


def unpacked(*folders):
    """Every byte under the folders, and whatever the zstd frames among them hold."""
    import zstandard

    parts = []
    for path in (path for folder in folders for path in Path(folder).rglob("*")):
        data = path.read_bytes() if path.is_file() else b""
        parts += [os.fsencode(path), data]
        start = -1
        while (start := data.find(zstandard.FRAME_HEADER, start + 1)) >= 0:
            parts.append(zstandard.ZstdDecompressor().decompressobj().decompress(data[start:]))
    return b"\0".join(parts)
