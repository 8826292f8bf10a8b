"""What capture needs to know from a transcript: its title, and where the session's files are."""

from collections.abc import Iterator

import msgspec

from agentstated import regex
from agentstated.agents.claude import prompts
from agentstated.agents.decoding import decode, field_of, items_of, json_object, seconds
from agentstated.agents.sessions import MAX_CWDS, MAX_NAMED, TITLE_SOURCE, Conversation, short_title
from agentstated.paths import absolute

MAX_OTHER_PATHS = 1_000

_WRITERS = {
    "Write": "file_path",
    "Edit": "file_path",
    "MultiEdit": "file_path",
    "NotebookEdit": "notebook_path",
}
_PLAN = regex.lazy(r"\w[\w.-]{0,200}\.md")
_CALL_ID = regex.lazy(rb'"tool_use_id": ?"([\w-]{1,200})"')
_SCRATCHPAD = regex.lazy(r"/claude-[0-9]+/s/[0-9]{12}/scratchpad(?=/)")
_ABSENT = msgspec.Raw(b"null")


class _Entry(msgspec.Struct, rename="camel", gc=False):
    """The top level of a line. Bulky parts stay raw, and are decoded only if a search finds cause."""

    type: object = None
    cwd: object = None
    timestamp: object = None
    team_name: object = None
    slug: object = None
    relocated_cwd: object = None
    custom_title: object = None
    ai_title: object = None
    last_prompt: object = None
    summary: object = None
    uuid: object = None
    leaf_uuid: object = None
    origin: object = None
    is_meta: object = None
    is_sidechain: object = None
    is_compact_summary: object = None
    tracking_path: object = None
    backup: object = None
    snapshot: object = None
    message: msgspec.Raw = _ABSENT
    attachment: msgspec.Raw = _ABSENT
    tool_use_result: msgspec.Raw = _ABSENT


_ENTRY = msgspec.json.Decoder(_Entry)


class Facts(msgspec.Struct):
    """Accumulates over a session's transcripts, in the order they were written."""

    cwds: list[str] = []
    relocated: str | None = None
    custom_title: str | None = None
    ai_title: str | None = None
    last_prompt: str | None = None
    summary: str | None = None
    first_prompt: str | None = None
    # A command is the first prompt only if the model answers it. `/model` and `/clear` say nothing.
    command: str | None = None
    # By the uuid of the entry that each ends at. Older versions also file those of other sessions here.
    summaries: dict[str, str] = {}
    last_uuid: str = ""
    plans: set[str] = set()
    named: set[str] = set()
    scratchpads: set[str] = set()
    # By the name of each copy in the file history, the path that it is a copy of. That may be relative.
    backups: dict[str, str] = {}

    # The folders given by `--add-dir`, `/add-dir` or a setting.
    added: list[str] = []
    teams: set[str] = set()
    # The last tool call to end, and its timestamp.
    call: tuple[str, str] = ("", "")
    mid_turn: bool = False
    # Where the main transcript's last message ends, and its timestamp.
    message: tuple[int, str] = (0, "")

    @property
    def title(self) -> str:
        """One line; empty before the first prompt."""
        return short_title(self._title_source())

    def conversation(self) -> Conversation:
        end, timestamp = self.message
        return Conversation(self._title_source(), self.call[0], self.mid_turn, end, seconds(timestamp))

    def _title_source(self) -> str:
        named = self.custom_title or self.ai_title or self.last_prompt or self.summary
        return named or self.first_prompt or self.command or ""

    def learn(self, lines: bytes, offset: int | None = None) -> bool:
        """Take in whole lines, skipping bad ones. True if anything that locates files changed.

        `offset` is where the lines start, if they are those of the main transcript.
        """
        before = self._locations()
        view = memoryview(lines)
        cwd: object = None
        plan: object = None
        last: tuple[_Entry, int, int] | None = None
        end = -1
        # Searching for the next brace passes over any number of blank lines at once.
        while (start := lines.find(b"{", end + 1)) >= 0:
            end = lines.find(b"\n", start)
            if end < 0:
                end = len(lines)
            entry = decode(_ENTRY, view[start:end]) if end - start > len(b'{"cwd":""}') else None
            if entry is None:
                continue
            if entry.cwd is not None and entry.cwd != cwd:
                cwd = entry.cwd
                _append(self.cwds, absolute(cwd))
            if entry.slug != plan and isinstance(entry.slug, str):
                plan = entry.slug
                self._learn_plan(f"{plan}.md")
            if isinstance(entry.team_name, str):
                _add(self.teams, entry.team_name[:200])
            if isinstance(entry.uuid, str) and not entry.is_sidechain:
                self.last_uuid = entry.uuid[:100]
                self.summary = self.summaries.pop(entry.uuid, self.summary)
            if entry.type == "assistant":
                last = entry, start, end
                self.first_prompt = self.first_prompt or self.command
                if lines.find(b'_path"', start, end) >= 0:
                    self._learn_writes(entry)
            elif entry.type == "user":
                last = entry, start, end
                self._learn_user(entry, lines, start, end)
            elif entry.type == "attachment":
                self._learn_attachment(json_object(entry.attachment))
            else:
                self._learn_metadata(entry)
        if last and offset is not None:
            entry, start, end = last
            self.message = offset + end + 1, str(entry.timestamp or "")[:40]
            self.mid_turn = lines.find(b'"tool_use', start, end) >= 0
        return self._locations() != before

    def _locations(self) -> tuple[object, ...]:
        # The collections only grow, so their sizes tell whether they changed.
        grown = (self.cwds, self.plans, self.named, self.scratchpads, self.backups, self.added, self.teams)
        return self.relocated, *map(len, grown)

    def _learn_user(self, entry: _Entry, lines: bytes, start: int, end: int) -> None:
        if self.first_prompt is None:
            self._learn_prompt(entry)
        if entry.tool_use_result is not _ABSENT and lines.find(b'"changedFiles"', start, end) >= 0:
            self._learn_bash_edits(entry)
        # Subagents have transcripts of their own, which are read in no particular order.
        result, timestamp = _CALL_ID.search(lines, start, end), str(entry.timestamp or "")[:40]
        if result and timestamp >= self.call[1]:
            self.call = result[1].decode(), timestamp

    def _learn_prompt(self, entry: _Entry) -> None:
        if entry.is_meta or entry.is_sidechain or entry.is_compact_summary:
            return
        if entry.tool_use_result is not _ABSENT or field_of(entry.origin, "kind") not in (None, "human"):
            return
        for text in _texts(json_object(entry.message).get("content")):
            parts = prompts.split(text if isinstance(text, str) else "")
            if parts.is_command:
                self.command = _title_text(parts.typed)
            else:
                self.first_prompt = self.first_prompt or _title_text(parts.typed)

    def _learn_plan(self, name: str) -> None:
        if _PLAN.fullmatch(name):
            _add(self.plans, name)

    def _learn_metadata(self, entry: _Entry) -> None:
        self.relocated = absolute(entry.relocated_cwd) or self.relocated
        if entry.custom_title is not None:
            self.custom_title = _title_text(entry.custom_title)
        self.ai_title = _title_text(entry.ai_title) or self.ai_title
        if isinstance(entry.last_prompt, str):
            self.last_prompt = _title_text(prompts.split(entry.last_prompt).typed) or self.last_prompt
        if summary := _title_text(entry.summary):
            if entry.leaf_uuid in (None, self.last_uuid):
                self.summary = summary
            elif len(self.summaries) < MAX_CWDS:
                self.summaries[str(entry.leaf_uuid)[:100]] = summary
        tracked = field_of(entry.snapshot, "trackedFileBackups")
        for path, backup in (
            *(tracked.items() if isinstance(tracked, dict) else ()),
            (entry.tracking_path, entry.backup),
        ):
            name = field_of(backup, "backupFileName")
            if isinstance(path, str) and isinstance(name, str) and len(self.backups) < MAX_NAMED:
                self.backups[name[:255]] = path[-1000:]

    def _learn_writes(self, entry: _Entry) -> None:
        for block in items_of(json_object(entry.message).get("content")):
            tool = field_of(block, "name")
            if field_of(block, "type") == "tool_use" and isinstance(tool, str) and tool in _WRITERS:
                self._learn_written(field_of(block, "input", _WRITERS[tool]), entry)

    def _learn_bash_edits(self, entry: _Entry) -> None:
        for path in items_of(field_of(json_object(entry.tool_use_result), "bashEditDiff", "changedFiles")):
            self._learn_written(path, entry)

    def _learn_written(self, value: object, entry: _Entry) -> None:
        if path := absolute(value, entry.cwd if isinstance(entry.cwd, str) else ""):
            _add(self.named, path, MAX_NAMED)
            if scratchpad := _SCRATCHPAD.search(path):
                _add(self.scratchpads, path[: scratchpad.end()])

    def _learn_attachment(self, attachment: dict[str, object]) -> None:
        if plan := absolute(attachment.get("planFilePath")):
            self._learn_plan(plan.rpartition("/")[2])
        if attachment.get("type") == "environment":
            for part in (attachment, *attachment.values()):
                _add(self.scratchpads, absolute(field_of(part, "scratchpadDirectory")))
                for folder in items_of(field_of(part, "additionalWorkingDirectories")):
                    _append(self.added, absolute(folder))


def _append(folders: list[str], folder: str | None) -> None:
    if folder and len(folders) < MAX_CWDS and folder not in folders:
        folders.append(folder)


def _add(paths: set[str], path: str | None, limit: int = MAX_OTHER_PATHS) -> None:
    if path and len(paths) < limit:
        paths.add(path)


def _title_text(value: object) -> str | None:
    text = value.lstrip()[:TITLE_SOURCE] if isinstance(value, str) else ""
    return text if any(c.isprintable() and not c.isspace() for c in text) else None


def _texts(content: object) -> Iterator[object]:
    yield content
    yield from (field_of(block, "text") for block in items_of(content) if field_of(block, "type") == "text")
