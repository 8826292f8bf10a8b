"""Searches every stored version of a session's files, with its seals opened, for what to redact."""

from collections.abc import Generator, Iterator, Mapping
from stat import S_IFREG

from agentstated.agents.base import Agent
from agentstated.agents.registry import agent_named
from agentstated.archive.content import StoredFile
from agentstated.archive.maintenance.rewriting import History
from agentstated.archive.records import Entry, SetupPart
from agentstated.archive.state import State
from agentstated.fs.base import File, Stat
from agentstated.jobs.redact_edits import Edits
from agentstated.redact import detection, jsonl, patterns
from agentstated.redact.env import is_distinctive
from agentstated.redact.jsonl import Span
from agentstated.redact.keyring import Keyring
from agentstated.redact.masker import Masker, Style, merge
from agentstated.redact.unsealer import Unsealer
from agentstated.saver import encoded, setup, sqlite

_STEP = 4 << 20
_SHORTEST_SPREAD = 8


class _Unsealed(File):
    def __init__(self, stored: StoredFile, unsealer: Unsealer) -> None:
        self.stat = Stat(S_IFREG, stored.entry.size, 0, 0, 0, 0, 0)
        self._stored, self._unsealer = stored, unsealer

    def read(self, offset: int, size: int) -> bytes:
        return self._unsealer.patch(self._stored.entry, self._stored.read(offset, size), offset)

    def close(self) -> None:
        pass


class Search:
    def __init__(self, keyring: Keyring, texts: Mapping[bytes, str] | None, *, detect: bool = False) -> None:
        self._keyring, self._masker = keyring, Masker(texts or {})
        self._detect, self._has_texts = detect or texts is None, bool(texts)
        # The values that rules found, and that ordinary text is unlikely to hold.
        self.detected: dict[bytes, str] = {}

    def run(self, history: History) -> Edits:
        edits, searched = Edits(self._keyring, self._masker, detect=self._detect), set[int]()
        lasts = {run.last for run in history.group.runs}
        # A file that only grows is searched once, when it has all of its pieces.
        growing: dict[str, Entry] = {}
        for point, checkpoint, state in history.walk():
            changes, agent = checkpoint.changes, agent_named(checkpoint.header.provenance.agent)
            state.change(changes)
            ended = (*changes.removed, *changes.deleted, *changes.files)
            versions = [(path, growing.pop(path)) for path in ended if path in growing]
            versions += changes.originals.items()
            growing.update((path, state.files[path]) for path in (*changes.files, *changes.appended))
            if point in lasts:
                versions += growing.items()
                growing = {}
            for path, entry in versions:
                self._search(history, agent, path, entry, edits, searched)
            for part in changes.setup.values():
                self._search_setup(history, part, edits)
        return edits

    def _search_setup(self, history: History, part: SetupPart, edits: Edits) -> None:
        """Only for given texts: a set-up is expected to hold credentials, which is why it is sealed."""
        if not (self._has_texts and part.file and all(key in history.places for key, _ in part.file.pieces)):
            return
        members = setup.unseal(StoredFile(history.objects, part.file, history.places), self._keyring)
        if members is None:
            edits.unopened.add(part.check.encode())
        elif found := {name for member in members for _, _, name in self._masker.known(member.data)}:
            edits.setup[part] = found

    def _search(
        self, history: History, agent: Agent, path: str, entry: Entry, edits: Edits, searched: set[int]
    ) -> None:
        """`searched` has a hash of each run of pieces from the start of a file that has been searched."""
        style = agent.style(f"/{path}", entry.kind)
        # A seal can change while the pieces stay.
        start, offset = None, 0
        seal_at = {mask[0]: seal.box for seal in entry.seals for mask in seal.masks}
        pending = sorted(seal_at, reverse=True)
        chain = hash(style)
        for key, size in entry.pieces:
            if key not in history.places:
                return self._search_remains(history, agent, path, entry, edits)
            while pending and pending[-1] < offset + size:
                chain = hash((chain, seal_at[pending.pop()]))
            chain = hash((chain, key))
            if start is None and chain not in searched:
                start = offset
            searched.add(chain)
            offset += size
        if start is not None:
            self._search_from(history, agent, path, entry, edits, start)
        return None

    def _search_from(
        self, history: History, agent: Agent, path: str, entry: Entry, edits: Edits, start: int
    ) -> None:
        style = agent.style(f"/{path}", entry.kind)
        unsealer = Unsealer(self._keyring, State(), everything=True)
        file = _Unsealed(StoredFile(history.objects, entry, history.places), unsealer)
        found: list[tuple[int, bytes, str]] = []
        if style != "transcript" and self._has_texts:
            spans: list[Span] = []
            if encoded.is_git_object(f"/{path}"):
                spans = _finished(encoded.in_git_objects(file, self._masker))
            elif sqlite.is_database(file.read(0, 16)):
                spans = _finished(encoded.across_sqlite_pages(file, self._masker))
            found += ((first, b"*" * (end - first), name) for first, end, name in spans)
        for base, data in self._windows(file, start, style):
            is_last = base + len(data) == entry.size
            found += ((base + at, new, name) for at, new, name in self._find(data, style, agent, is_last))
        edits.add(entry, found)

    def _search_remains(self, history: History, agent: Agent, path: str, entry: Entry, edits: Edits) -> None:
        """Thinning took some of this version's pieces. Each run of the others is searched by itself."""
        runs: list[list[tuple[str, int]]] = [[]]
        for piece in entry.pieces:
            if piece[0] in history.places:
                runs[-1].append(piece)
            elif runs[-1]:
                runs.append([])
        for run in filter(None, runs):
            part = Entry(entry.kind, entry.mode, 0, size=sum(size for _, size in run), pieces=tuple(run))
            self._search_from(history, agent, path, part, edits, 0)

    def _windows(self, file: File, start: int, style: Style) -> Iterator[tuple[int, bytes]]:
        """Overlapping ranges. In a transcript, each starts where a line does, unless that is too long."""
        margin = max(self._masker.reach("plain"), detection.LONGEST + detection.LOOKAHEAD)
        while start < file.stat.size:
            base = max(0, start - margin)
            data = file.read(base, start - base + _STEP)
            while style == "transcript" and base and len(data) < jsonl.LONGEST_LINE + _STEP:
                step = min(base, 1 << 20)
                before = file.read(base - step, step)
                line = before.rfind(b"\n") + 1
                base, data = base - step + line, before[line:] + data
                if line:
                    break
            yield base, data
            start += _STEP

    def _find(self, data: bytes, style: Style, agent: Agent, is_last: bool) -> list[tuple[int, bytes, str]]:
        """Offsets, with the bytes to put there and the name of what they replace."""
        spans = self._masker.known(data)
        if self._detect and (style != "plain" or b"\0" not in data):
            rules = patterns.in_files if style == "plain" else detection.find
            # The next window holds the whole of what this one cuts.
            detected = [span for span in rules(data) if is_last or span[1] < len(data)]
            for first, end, name in detected:
                if is_distinctive(data[first:end].decode(errors="replace"), _SHORTEST_SPREAD):
                    self.detected.setdefault(data[first:end], name)
            spans = merge([*spans, *detected])
        signed: list[Span] = []
        if style == "transcript":
            spans, signed = jsonl.narrow(data, spans, agent.signed_spans)
        found = [(first, b"*" * (end - first), name) for first, end, name in spans]
        # The signature would be void, and holds the text too, encrypted for the model's provider.
        for first, _, name in signed:
            line, end = data.rfind(b"\n", 0, first) + 1, data.find(b"\n", first)
            for block, block_end in agent.signed_spans(data[line : end if end >= 0 else len(data)]):
                if line + block_end > first >= line + block:
                    found.append((line + block, agent.unsigned_stand_in.ljust(block_end - block), name))
        return found


def _finished(search: Generator[None, None, list[Span]]) -> list[Span]:
    try:
        while True:
            next(search)
    except StopIteration as end:
        spans: list[Span] = end.value
        return spans
