"""Made-up sessions, written straight into a store."""

import itertools
import json
from datetime import UTC, datetime

from msgspec.structs import replace

from agentstated.archive.compaction import compact
from agentstated.archive.layout import Layout
from agentstated.archive.records import Base, Changes, Entry, Provenance
from agentstated.archive.sink import StoreSink
from agentstated.archive.state import State
from agentstated.archive.writer import Writer

WORK = "/workspaces/shop"
LAYOUT = Layout("/home/agent/.claude/projects/-workspaces-shop", work=WORK, home="/home/agent")
START = 1_790_000_000
_ids = itertools.count()


class Script:
    """Makes transcript entries, each a second after the last and chained to it."""

    def __init__(self):
        self.now, self.last = START, None

    def entry(self, kind, **fields):
        self.now += 1
        parent, self.last = self.last, f"uuid-{next(_ids)}"
        stamp = datetime.fromtimestamp(self.now, UTC).isoformat()
        entry = {"type": kind, "uuid": self.last, "parentUuid": parent, "timestamp": stamp, "cwd": WORK}
        return json.dumps(entry | fields).encode() + b"\n"

    def prompt(self, text):
        return self.entry("user", message={"role": "user", "content": text})

    def assistant(self, block, message=None, output=10):
        usage = {"input_tokens": 100, "output_tokens": output}
        identity = {"id": message or f"msg-{next(_ids)}", "model": "claude-test"}
        return self.entry("assistant", message=identity | {"usage": usage, "content": [block]})

    def reply(self, text, **options):
        return self.assistant({"type": "text", "text": text}, **options)

    def tool(self, name, output="ok", *, error=False, outcome=None, **arguments):
        """A call and its result."""
        call = f"call-{next(_ids)}"
        result = {"type": "tool_result", "tool_use_id": call, "content": output, "is_error": error}
        asked = self.assistant({"type": "tool_use", "id": call, "name": name, "input": arguments})
        return asked + self.entry("user", message={"content": [result]}, toolUseResult=outcome or {})

    def compaction(self):
        facts = {"trigger": "auto", "preTokens": 167_000}
        return self.entry("system", subtype="compact_boundary", compactMetadata=facts)


class Recording(Script):
    """One writer of a session. Its clock is the script's."""

    def __init__(self, archive, session="s", workspace="shop", state=None, lane=""):
        super().__init__()
        self.archive, self.session = archive, session
        origin = Provenance("ci-runner-3", workspace, "9f2c41d07be35a68", "agent", "shop-dev:latest")
        sink = StoreSink(archive.store)
        self.writer = Writer(
            sink, archive.codec, session, state or State(), origin, lane=lane, clock=lambda: self.now + 0.5
        )

    def entry_for(self, data, kind="artifact", **fields):
        pieces = tuple(self.writer.packer.add(data[i : i + (1 << 20)]) for i in range(0, len(data), 1 << 20))
        fields = {"mode": 0o644, "mtime_ns": self.now * 10**9} | fields
        return Entry(kind, size=len(data), pieces=pieces, **fields)

    def commit(self, *lines, files=None, agents=None, skipped=None, rewrite=False, close=False, **summary):
        """Append lines to the transcript, or `rewrite` it. `files` are bytes or entries, by stored path."""
        changes, state = Changes(LAYOUT, skipped=skipped or {}), self.writer.state
        main = f"project/{self.session}.jsonl"
        folder = f"project/{self.session}/subagents"
        transcripts = {f"{folder}/agent-{agent}.jsonl": data for agent, data in (agents or {}).items()}
        for path, data in (transcripts | ({main: b"".join(lines)} if lines else {})).items():
            entry = self.entry_for(data, "transcript")
            if path in state.files and not rewrite:
                changes.appended[path] = replace(entry, size=entry.size + state.files[path].size)
            else:
                changes.files[path] = entry
        for path, data in (files or {}).items():
            changes.files[path] = data if isinstance(data, Entry) else self.entry_for(data)
        if rewrite:
            summary.setdefault("replaced", (*self.writer.summary.replaced, state.point.sequence + 1))
        self.writer.commit(changes, replace(self.writer.summary, **summary), close=close)


class Worker(Recording):
    """Writes each file halfway through the last call, and cuts a checkpoint at its end."""

    def start(self, prompt, **originals):
        self.commit(self.prompt(prompt))
        entries = {f"work/{name}": self.entry_for(data, mtime_ns=1) for name, data in originals.items()}
        self.writer.commit(Changes(originals=entries, bases={"work": Base("git", "a" * 40)}))
        return self

    def version(self, name, data, **fields):
        created = f"work/{name}" not in self.writer.state.originals
        return self.entry_for(
            data, **{"mtime_ns": self.now * 10**9 - 500_000_000, "created": created} | fields
        )

    def call(self, command, *before, mtime_ns=None, **files):
        lines = self.tool("Bash", command=command)
        call = lines.split(b'"tool_use_id": "')[1].split(b'"')[0].decode()
        fields = {"mtime_ns": mtime_ns} if mtime_ns else {}
        entries = {f"work/{name}": self.version(name, data, **fields) for name, data in files.items()}
        self.commit(*before, lines, files=entries, call=call)

    def snapshot(self):
        objects = self.archive.session(self.session).objects
        self.writer.adopt(compact(objects, StoreSink(self.archive.store), self.writer.state.copy()))
