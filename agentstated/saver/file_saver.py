"""Reads a file, folder or link, hides its credentials, packs its new pieces, and describes it as an entry."""

from collections.abc import Callable, Generator
from os import fsdecode, fsencode
from stat import S_IMODE, S_ISDIR, S_ISLNK

from msgspec import Struct
from msgspec.structs import replace

from agentstated.agents.base import Agent
from agentstated.archive.layout import escape
from agentstated.archive.packer import Packer
from agentstated.archive.records import Entry, Kind, Skip
from agentstated.fs.base import File, Filesystem, Stat
from agentstated.fs.lines import FileStart
from agentstated.redact.credential_files import CREDENTIAL_FILE, credential, is_git_config, is_private_key
from agentstated.saver import encoded, sqlite
from agentstated.saver.pieces import SCRUBBED, TAILED, MaskedFile, PieceReader, tail_start
from agentstated.saver.sealer import Sealer

_HEAD = 4096


class Source(Struct, frozen=True):
    path: str
    # As `Sealer.stored_name` gives it.
    stored: str
    kind: Kind
    stat: Stat
    # Git tracks it, so it is stored even if it is a credential file.
    tracked: bool = False
    # Gives the file as the pushed history has it. What that holds is no secret.
    pushed: Callable[[], bytes | None] | None = None
    # It is another session's transcript, of which only this many bytes are stored.
    inherited: int | None = None
    # Called once the file is open, to learn what else it may hold by then.
    catch_up: Callable[[], None] | None = None


class Saved(Struct, frozen=True):
    entry: Entry
    # The file's own, from just before it was read.
    stat: Stat
    # Only its end was read. The bytes before that were taken from the previous version.
    tailed: bool = False


# It pauses before each piece of a large file, so that the caller can do other work between them.
Saving = Generator[None, None, Saved | Skip]


class FileSaver:
    def __init__(self, packer: Packer, sealer: Sealer, agent: Agent, origin: str) -> None:
        self._packer, self._sealer, self._agent, self._origin = packer, sealer, agent, origin

    def save(
        self, fs: Filesystem, source: Source, previous: Entry | None = None, *, grown: bool = False
    ) -> Saving:
        """`grown` says that the file seems only to have grown since `previous`. Raises `OSError`."""
        if S_ISDIR(source.stat.mode) or S_ISLNK(source.stat.mode):
            return Saved(self._describe(fs, source, previous), source.stat)
        with fs.open(source.path) as file:
            return (yield from self.save_open(file, source, previous, grown=grown, fs=fs))

    def _describe(self, fs: Filesystem, source: Source, previous: Entry | None) -> Entry:
        stat, hidden = source.stat, self._sealer.gatherer(previous)
        entry = Entry(source.kind, S_IMODE(stat.mode), stat.mtime_ns, "dir", origin=self._origin)
        if S_ISLNK(stat.mode):
            window = self._sealer.secrets.masker.with_tokens.scan(fsencode(fs.readlink(source.path)), "plain")
            entry = replace(entry, mode=0o777, type="link", target=escape(fsdecode(hidden.add(window, 0))))
        masked, seals = self._sealer.seal(hidden, source.stored, previous)
        return replace(entry, masked=masked, seals=seals)

    def save_open(
        self,
        file: File,
        source: Source,
        previous: Entry | None = None,
        *,
        grown: bool = False,
        fs: Filesystem | None = None,
    ) -> Saving:
        """With `fs`, a SQLite database is read through a snapshot. Without, `file` is taken as it is."""
        if self._sealer.secrets.overflowed:
            return Skip("the container holds more secrets than can be masked", lost=True)
        style, stat = self._agent.style(source.path, source.kind), file.stat
        if source.inherited is not None:
            file = FileStart(file, source.inherited)
        # A log's start is not read again with each append. Nor is it a key or a database.
        is_log = grown and previous is not None and previous.size > TAILED and style != "plain"
        start = b"" if is_log else file.read(0, stat.size if stat.size <= TAILED else _HEAD)
        is_key, is_database = is_private_key(start[:_HEAD]), sqlite.is_database(start)
        if source.kind != "transcript" or style == "plain":
            if is_key and not source.tracked:
                return Skip(CREDENTIAL_FILE)
            if fs and is_database:
                with sqlite.snapshot(fs, source.path) as snapshot:
                    saved = yield from self.save_open(snapshot, source, previous)
                if isinstance(saved, Skip):
                    return saved
                return Saved(replace(saved.entry, sparse=False), stat)

        if source.catch_up:
            source.catch_up()
        secrets = self._sealer.secrets
        masker, spans = secrets.masker, []
        if is_database:
            style, spans = "plain", (yield from encoded.across_sqlite_pages(file, masker))
        elif (encoded.is_git_object if secrets.generation else encoded.is_reftable)(source.path):
            style, spans = "plain", (yield from encoded.in_git_objects(file, masker))
        elif stat.size > SCRUBBED and is_git_config(source.path):
            spans = yield from encoded.in_urls(file)
        elif secrets.git_ids and encoded.lists_git_ids(start):
            id_size = 32 if any(len(id) == 64 for id in secrets.git_ids) else 20
            spans = yield from encoded.beside_git_ids(file, start, masker, id_size)
        elif style == "plain" and (is_key or (source.tracked and credential(source.path))):
            style = "output"
        elif style == "plain" and b"\0" not in start:
            # In a binary file, nothing says where a token ends.
            masker = masker.with_tokens
        hidden = self._sealer.gatherer(previous)
        view = MaskedFile(
            file, source.path, style, masker, self._agent.signed_spans, hidden, spans, source.pushed, start
        )
        tail = None
        if is_log and previous:
            # A torn line is masked even if it turns out to be signed, so it is read again from its start.
            torn = previous.masked and style == "transcript" and file.read(previous.size - 1, 1) != b"\n"
            tail = None if torn else tail_start(previous, masker.reach(style))
        reader = PieceReader(view, self._packer, previous)
        yield from reader.steps(tail)
        masked, seals = self._sealer.seal(
            hidden, source.stored, previous, tailed=reader.tailed, fixed=style == "transcript", fs=fs
        )
        entry = Entry(
            source.kind,
            S_IMODE(stat.mode),
            stat.mtime_ns,
            size=reader.size,
            pieces=reader.pieces,
            masked=masked,
            origin=self._origin,
            sparse=stat.sparse,
            seals=seals,
            inherited=source.inherited is not None,
        )
        return Saved(entry, stat, reader.tailed)


def same_version(before: Entry, after: Entry) -> bool:
    """A new mtime alone is no change: a restore gives one to each of the agent's own files.

    `after` must have been saved with `before` as its previous version, or equal secrets get unequal seals.
    """
    return (
        before.pieces == after.pieces
        and (before.kind, before.type, before.mode) == (after.kind, after.type, after.mode)
        and (before.target, before.hard_link) == (after.target, after.hard_link)
        and before.seals == after.seals
    )
