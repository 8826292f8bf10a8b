"""What capture needs to know from a transcript: its title, and where the session's files are."""

import re
from collections.abc import Iterator

import msgspec

from agentstated.agents.claude.decoding import decode, json_object
from agentstated.agents.claude.paths import absolute

TITLE_LENGTH = 100
MAX_NAMED = 50_000
MAX_CWDS = 256
MAX_OTHER_PATHS = 1_000

_WRITERS = {
    "Write": "file_path",
    "Edit": "file_path",
    "MultiEdit": "file_path",
    "NotebookEdit": "notebook_path",
}
_PLAN = re.compile(r"\w[\w.-]{0,200}\.md")
_SCRATCHPAD = re.compile(r"/claude-[0-9]+/s/[0-9]{12}/scratchpad(?=/)")
# The CLI records its own notices and commands as prompts.
NOTICES = ("<local-command-", "<system-reminder", "<ide_", "<session-start", "<task-notif", "[Request interr")
_NOT_TYPED = (*NOTICES, "<command-")
_ABSENT = msgspec.Raw(b"null")


class _Entry(msgspec.Struct, rename="camel", gc=False):
    """The top level of a line. Bulky parts stay raw, and are decoded only if a search finds cause."""

    type: object = None
    cwd: object = None
    slug: object = None
    relocated_cwd: object = None
    custom_title: object = None
    ai_title: object = None
    last_prompt: object = None
    summary: object = None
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
    plans: set[str] = set()
    named: set[str] = set()
    scratchpads: set[str] = set()
    # By the name of each copy in the file history, the path that it is a copy of. That may be relative.
    backups: dict[str, str] = {}

    @property
    def title(self) -> str:
        """One line; empty before the first prompt."""
        return (
            self.custom_title or self.ai_title or self.last_prompt or self.summary or self.first_prompt or ""
        )

    def learn(self, lines: bytes) -> bool:
        """Take in whole lines, skipping bad ones. True if anything that locates files changed."""
        before = self._locations()
        view = memoryview(lines)
        cwd: object = None
        plan: object = None
        start, size = 0, len(lines)
        while start < size:
            end = lines.find(b"\n", start)
            if end < 0:
                end = size
            entry = decode(_ENTRY, view[start:end]) if end - start > len(b'{"cwd":""}') else None
            if entry is not None:
                if entry.cwd is not None and entry.cwd != cwd:
                    cwd = entry.cwd
                    self._learn_cwd(cwd)
                if entry.slug != plan and isinstance(entry.slug, str):
                    plan = entry.slug
                    self._learn_plan(f"{plan}.md")
                if entry.type == "assistant":
                    if lines.find(b'_path"', start, end) >= 0:
                        self._learn_writes(entry)
                elif entry.type == "user":
                    if self.first_prompt is None:
                        self.first_prompt = _typed_prompt(entry)
                    if (
                        entry.tool_use_result is not _ABSENT
                        and lines.find(b'"changedFiles"', start, end) >= 0
                    ):
                        self._learn_bash_edits(entry)
                elif entry.type == "attachment":
                    self._learn_attachment(json_object(entry.attachment))
                else:
                    self._learn_metadata(entry)
            start = end + 1
        return self._locations() != before

    def _locations(self) -> tuple[object, ...]:
        # The collections only grow, so their sizes tell whether they changed.
        sizes = map(len, (self.cwds, self.plans, self.named, self.scratchpads, self.backups))
        return self.relocated, *sizes

    def _learn_cwd(self, value: object) -> None:
        if len(self.cwds) < MAX_CWDS and (cwd := absolute(value)) and cwd not in self.cwds:
            self.cwds.append(cwd)

    def _learn_plan(self, name: str) -> None:
        if _PLAN.fullmatch(name):
            _add(self.plans, name)

    def _learn_metadata(self, entry: _Entry) -> None:
        self.relocated = absolute(entry.relocated_cwd) or self.relocated
        if entry.custom_title is not None:
            self.custom_title = _one_line(entry.custom_title)
        self.ai_title = _one_line(entry.ai_title) or self.ai_title
        self.last_prompt = _one_line(entry.last_prompt) or self.last_prompt
        self.summary = _one_line(entry.summary) or self.summary
        tracked = _field(entry.snapshot, "trackedFileBackups")
        for path, backup in (
            *(tracked.items() if isinstance(tracked, dict) else ()),
            (entry.tracking_path, entry.backup),
        ):
            name = _field(backup, "backupFileName")
            if isinstance(path, str) and isinstance(name, str) and len(self.backups) < MAX_NAMED:
                self.backups[name[:255]] = path[-1000:]

    def _learn_writes(self, entry: _Entry) -> None:
        for block in _items(json_object(entry.message).get("content")):
            tool = _field(block, "name")
            if _field(block, "type") == "tool_use" and isinstance(tool, str) and tool in _WRITERS:
                self._learn_written(_field(block, "input", _WRITERS[tool]), entry)

    def _learn_bash_edits(self, entry: _Entry) -> None:
        for path in _items(_field(json_object(entry.tool_use_result), "bashEditDiff", "changedFiles")):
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
                _add(self.scratchpads, absolute(_field(part, "scratchpadDirectory")))


def _add(paths: set[str], path: str | None, limit: int = MAX_OTHER_PATHS) -> None:
    if path and len(paths) < limit:
        paths.add(path)


def _field(value: object, *keys: str) -> object:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _items(value: object) -> list[object]:
    return value if isinstance(value, list) else []


def _one_line(value: object) -> str | None:
    if not isinstance(value, str):
        return None
    words = value.lstrip()[: 10 * TITLE_LENGTH].split()
    line = " ".join(words)
    if len(line) > TITLE_LENGTH:
        # A secret that is cut in two can no longer be recognised and masked, so no word is.
        whole_words = line[: TITLE_LENGTH + 1].rpartition(" ")[0]
        line = whole_words or line[:TITLE_LENGTH]
    return (line if line.isprintable() else "".join(filter(str.isprintable, line))) or None


def _texts(content: object) -> Iterator[object]:
    yield content
    yield from (_field(block, "text") for block in _items(content) if _field(block, "type") == "text")


def _typed_prompt(entry: _Entry) -> str | None:
    if (
        entry.is_meta
        or entry.is_sidechain
        or entry.is_compact_summary
        or entry.tool_use_result is not _ABSENT
    ):
        return None
    texts = map(_one_line, _texts(json_object(entry.message).get("content")))
    return next((text for text in texts if text and not text.startswith(_NOT_TYPED)), None)
