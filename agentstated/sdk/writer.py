"""From entries to the checkpoints of a project key's lane."""

import os
import time
from importlib.util import find_spec
from posixpath import join
from typing import Any

from msgspec.structs import replace

from agentstated.agents.claude import locations
from agentstated.agents.claude.facts import Facts
from agentstated.agents.claude.slug import slug
from agentstated.agents.claude.thinking import signed_spans
from agentstated.archive.branches import Branch
from agentstated.archive.layout import Layout, escape
from agentstated.archive.packer import BLOCK
from agentstated.archive.records import Changes, Entry, Provenance
from agentstated.archive.sink import Sink
from agentstated.archive.state import State
from agentstated.archive.writer import Writer
from agentstated.paths import absolute
from agentstated.redact.known_secrets import KnownSecrets
from agentstated.saver.sealer import Sealed, Sealer
from agentstated.sdk import entries, keys
from agentstated.sdk.context import StoreContext
from agentstated.sdk.entries import Item
from agentstated.sdk.keys import Key
from agentstated.sdk.reader import SessionReader

_EMPTY = Entry("transcript", 0o600, 0)


class EntryWriter:
    """Goes on from the captured head if there is one, since that holds the files, or else from the lane's."""

    def __init__(self, context: StoreContext, reader: SessionReader, key: Key, sink: Sink) -> None:
        self._context, self._key, self._changes = context, key.main, Changes()
        self._facts = Facts()
        self._sdk_summary: Any = None
        # By path, the identities of the entries that it holds.
        self._known: dict[str, set[int]] = {}
        # A captured transcript may end in a torn line, which must not swallow the next entry.
        self._torn: set[str] = set()
        # When `add` last took a new entry, if no checkpoint has recorded that yet.
        self._spoken = 0.0
        base = reader.captured or reader.own
        state = reader.state(base).copy() if base else State()
        source = state.header.provenance if state.header else Provenance("", "sdk:" + slug(key.project))
        workspace = context.workspace or source.workspace
        self.writer = Writer(
            sink,
            context.archive.codec,
            key.session,
            state,
            replace(source, host=context.host, workspace=workspace, container="", name=""),
            lane=keys.lane(key.project),
            after=reader.spoken(reader.own) if reader.own and reader.captured else 0,
        )
        self._sealer = Sealer(context.keyring, KnownSecrets(), workspace)
        for head in reader.heads:
            # A load has unsealed these secrets, so the conversation may repeat them.
            self._sealer.recall(None, reader.state(head).layout, reader.state(head))
        if base:
            for part in (self._key, *(key._replace(subpath=subpath) for subpath in reader.subpaths(key))):
                self._take_over(reader, base, part)
            self._spoken = 0.0

    def _take_over(self, reader: SessionReader, base: Branch, key: Key) -> None:
        """Learn one of the base's transcripts, and stage the entries that only the lane has."""
        held = reader.masked(base, key.path)
        self._note(key, held)
        if reader.is_torn(base, key.path):
            self._torn.add(key.path)
        if reader.own and base is not reader.own:
            pairs = zip(
                reader.masked(reader.own, key.path), reader.unsealed(reader.own, key.path), strict=False
            )
            lacking = [item for shown, item in pairs if entries.identity(shown) not in self._known[key.path]]
            if (
                key.subpath
                and key.metadata_path not in self.writer.state.files
                and (found := reader.metadata(key))
            ):
                lacking.append({**found, "type": entries.METADATA})
            self.add(key, lacking)

    @property
    def changed(self) -> bool:
        changes = self._changes
        return bool(changes.files or changes.appended or changes.removed)

    def add(self, key: Key, items: list[Item]) -> None:
        self._sealer.secrets.learn(self._context.secrets())
        if key.subpath is not None:
            metadata = [item for item in items if item.get("type") == entries.METADATA]
            items = [item for item in items if item.get("type") != entries.METADATA]
            if metadata:
                self._replace(
                    key.metadata_path, {name: v for name, v in metadata[-1].items() if name != "type"}
                )
        # Entries are compared as they are stored, which is masked.
        data, sealed = self._hide(key.path, items)
        shown = list(entries.decode(data.split(b"\n"))) if sealed.masked else items
        fresh = entries.unseen(shown, self._known.get(key.path, set()))
        if fresh:
            if len(fresh) < len(items):
                data, sealed = self._hide(key.path, [items[index] for index in fresh])
            self._append(key.path, data, sealed)
            self._torn.discard(key.path)
            self._note(key, [shown[index] for index in fresh], data)
            self._spoken = time.time()

    def remove(self, key: Key) -> None:
        for path in (key.path, key.metadata_path):
            self._changes.files.pop(path, None)
            self._changes.appended.pop(path, None)
            if path in self.writer.state.files:
                self._changes.removed.append(path)
        self._known.pop(key.path, None)

    def commit(self, *, close: bool = False) -> None:
        self._sealer.secrets.learn(self._context.secrets())
        if self._sdk_summary:
            self._replace(self._key.summary_path, self._sdk_summary["data"])
        layout, summary = self.writer.state.layout, self.writer.summary
        changes, self._changes = self._changes, Changes()
        # The SDK brings no captured file up to date.
        changes.lagging = self.writer.state.lagging
        if not layout.project or (self._facts.cwds and not layout.work):
            changes.layout = _layout(self._key.project, next(iter(self._facts.cwds), ""))
        spoken, self._spoken = self._spoken or summary.spoken, 0.0
        title = self._sealer.secrets.masker.text(self._facts.title)
        self.writer.commit(changes, replace(summary, title=title, spoken=spoken), close=close)

    def _note(self, key: Key, items: list[Item], data: bytes | None = None) -> None:
        """`data` is the entries as lines, where the caller has them."""
        self._known.setdefault(key.path, set()).update(map(entries.identity, items))
        if key.subpath is None and items:
            self._facts.learn(data or entries.encode(items))
            self._sdk_summary = _folded(self._sdk_summary, key, items)

    def _hide(self, path: str, items: list[Item]) -> tuple[bytes, Sealed]:
        """The masked lines that would follow a file's end, and their seals."""
        changes = self._changes
        before = changes.appended.get(path) or changes.files.get(path) or self.writer.state.files.get(path)
        data = (b"\n" if path in self._torn else b"") + entries.encode(items)
        return self._sealer.hide(data, "transcript", signed_spans, before.size if before else 0)

    def _append(self, path: str, data: bytes, sealed: Sealed) -> None:
        stored = self.writer.state.files.get(path)
        staged = self._changes.appended if stored else self._changes.files
        before = staged.get(path) or (replace(stored, pieces=(), seals=()) if stored else _EMPTY)
        staged[path] = self._extended(before, data, sealed)

    def _replace(self, path: str, item: Item) -> None:
        self._changes.files[path] = self._extended(
            _EMPTY, *self._sealer.hide(entries.encode([item]), "transcript")
        )

    def _extended(self, before: Entry, data: bytes, sealed: Sealed) -> Entry:
        view = memoryview(data)
        pieces = tuple(self.writer.packer.add(view[at : at + BLOCK]) for at in range(0, len(data), BLOCK))
        return replace(
            before,
            mtime_ns=time.time_ns(),
            size=before.size + len(data),
            pieces=before.pieces + pieces,
            masked=tuple(sorted({*before.masked, *sealed.masked})),
            seals=before.seals + sealed.seals,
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
    config, _ = next(locations.CONVENTION.config_dirs({**os.environ, "HOME": home}, work))
    return Layout(
        escape(join(config, locations.PROJECTS, slug(work or project) or "-")),
        config=escape(config),
        work=escape(work),
        home=escape(home),
        uid=os.getuid(),
        gid=os.getgid(),
    )
