"""From entries to the checkpoints of a project key's lane."""

import os
import time
from importlib.util import find_spec
from posixpath import join
from typing import Any

from msgspec.structs import replace

from agentstated.agents.claude.facts import Facts
from agentstated.agents.claude.paths import absolute
from agentstated.agents.claude.slug import slug
from agentstated.agents.claude.thinking import signed_spans
from agentstated.archive.layout import Layout, escape
from agentstated.archive.packer import BLOCK
from agentstated.archive.records import Changes, Entry, Provenance
from agentstated.archive.sink import Sink
from agentstated.archive.state import State
from agentstated.archive.writer import Writer
from agentstated.redact.masker import Masker
from agentstated.sdk import entries, keys
from agentstated.sdk.entries import Item
from agentstated.sdk.keys import Key
from agentstated.sdk.reader import SessionReader


class EntryWriter:
    """Goes on from the view's captured head if it has one, since that holds the files, or else its own."""

    def __init__(
        self, view: SessionReader, key: Key, sink: Sink, host: str, workspace: str | None, masker: Masker
    ):
        self._key, self._changes = key.main, Changes()
        self._facts = Facts()
        self._summary: Any = None
        # By path, the entries that it holds.
        self._known: dict[str, set[int]] = {}
        base = view.captured or view.own
        state = view.state(base).copy() if base else State()
        source = state.header.provenance if state.header else Provenance(host, "sdk:" + slug(key.project))
        provenance = replace(
            source, host=host, workspace=workspace or source.workspace, container="", name=""
        )
        after = view.spoken(view.own) if view.own and view.captured else 0
        codec = view.session.objects.codec
        self.writer = Writer(
            sink, codec, key.session, state, provenance, lane=keys.lane(key.project), after=after
        )
        # When `add` last took a new entry, if no checkpoint has recorded that yet.
        self._spoken = 0.0
        # A captured transcript may end in a torn line, which must not swallow the next entry.
        self._torn: set[str] = set()
        if base is None:
            return
        for part in (self._key, *(key._replace(subpath=subpath) for subpath in view.subpaths(key))):
            held = view.held(base, part.path)
            self._note(part, held, entries.encode(held) if part.subpath is None else b"")
            if view.is_torn(base, part.path):
                self._torn.add(part.path)
            if base is not view.own and view.own:
                known = self._known[part.path]
                lacking = [i for i in view.held(view.own, part.path) if entries.identity(i) not in known]
                if part.subpath and part.metadata_path not in state.files and (found := view.metadata(part)):
                    lacking.append({**found, "type": entries.METADATA})
                self.add(part, lacking, masker)
        # Entries carried over from the other branch are not new.
        self._spoken = 0.0

    @property
    def changed(self) -> bool:
        changes = self._changes
        return bool(changes.files or changes.appended or changes.removed)

    def add(self, key: Key, items: list[Item], masker: Masker) -> None:
        if key.subpath is not None:
            metadata = [item for item in items if item.get("type") == entries.METADATA]
            items = [item for item in items if item.get("type") != entries.METADATA]
            if metadata:
                data = entries.encode([{name: v for name, v in metadata[-1].items() if name != "type"}])
                self._write(key.metadata_path, *masker.mask(data, "transcript"), whole=True)
        data, masked = masker.mask(entries.encode(items), "transcript", signed_spans)
        if masked:
            items = list(entries.decode(data.split(b"\n")))
        fresh = entries.unseen(items, self._known.get(key.path, set()))
        if fresh:
            data = data if len(fresh) == len(items) else entries.encode(fresh)
            self._write(key.path, b"\n" * (key.path in self._torn) + data, masked)
            self._torn.discard(key.path)
            self._note(key, fresh, data)
            self._spoken = time.time()

    def remove(self, key: Key) -> None:
        for path in (key.path, key.metadata_path):
            self._changes.files.pop(path, None)
            self._changes.appended.pop(path, None)
            if path in self.writer.state.files:
                self._changes.removed.append(path)
        self._known.pop(key.path, None)

    def commit(self, masker: Masker, *, close: bool = False) -> None:
        state = self.writer.state
        if self._summary:
            data = entries.encode([self._summary["data"]])
            self._write(self._key.summary_path, *masker.mask(data, "transcript"), whole=True)
        changes, self._changes = self._changes, Changes()
        if not state.layout.project or (self._facts.cwds and not state.layout.work):
            changes.layout = _layout(self._key.project, next(iter(self._facts.cwds), ""))
        spoken, self._spoken = self._spoken or self.writer.summary.spoken, 0.0
        summary = replace(self.writer.summary, title=masker.text(self._facts.title), spoken=spoken)
        self.writer.commit(changes, summary, close=close)

    def _note(self, key: Key, items: list[Item], data: bytes) -> None:
        self._known.setdefault(key.path, set()).update(map(entries.identity, items))
        if key.subpath is None and items:
            self._facts.learn(data)
            self._summary = _folded(self._summary, key, items)

    def _write(self, path: str, data: bytes, masked: frozenset[str], *, whole: bool = False) -> None:
        changes, view = self._changes, memoryview(data)
        pieces = tuple(self.writer.packer.add(view[at : at + BLOCK]) for at in range(0, len(data), BLOCK))
        stored = None if whole else self.writer.state.files.get(path)
        target = changes.appended if stored else changes.files
        staged = None if whole else target.get(path)
        before = staged or stored or Entry("transcript", 0o600, 0)
        target[path] = replace(
            before,
            mtime_ns=time.time_ns(),
            size=before.size + len(data),
            pieces=(staged.pieces if staged else ()) + pieces,
            masked=tuple(sorted(masked.union(before.masked))),
        )


def has_sdk() -> bool:
    return find_spec("claude_agent_sdk") is not None


def _folded(summary: Any, key: Key, items: Any) -> Any:
    if not has_sdk():
        return None
    from claude_agent_sdk import fold_session_summary

    return fold_session_summary(summary, {"project_key": key.project, "session_id": key.session}, items)


def _layout(project: str, work: str) -> Layout:
    """Where the CLI would keep the session for this process's user. A restore moves it from there."""
    home = absolute(os.path.expanduser("~")) or "/"
    config = absolute(os.environ.get("CLAUDE_CONFIG_DIR")) or join(home, ".claude")
    return Layout(
        escape(join(config, "projects", slug(work or project) or "-")),
        config=escape(config),
        work=escape(work),
        home=escape(home),
        uid=os.getuid(),
        gid=os.getgid(),
    )
