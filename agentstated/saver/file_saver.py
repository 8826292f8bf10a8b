"""Reads a file, folder or link, hides its credentials, packs its new pieces, and describes it as an entry."""

from collections.abc import Generator
from functools import partial
from stat import S_IMODE, S_ISDIR, S_ISLNK
from typing import NamedTuple

from agentstated.agents.base import Agent
from agentstated.archive.layout import escape
from agentstated.archive.packer import Packer
from agentstated.archive.records import Entry, Kind, Skip
from agentstated.fs.base import File, Filesystem, Stat
from agentstated.redact.credential_files import CREDENTIAL_FILE, is_private_key
from agentstated.redact.known_secrets import KnownSecrets
from agentstated.saver.pieces import TAILED, MaskedFile, PieceReader, tail_start
from agentstated.saver.samples import Samples


class Source(NamedTuple):
    path: str
    stored: str
    kind: Kind
    stat: Stat
    # Git tracks it, so it is stored even if it is a credential file.
    tracked: bool = False


class Saved(NamedTuple):
    entry: Entry
    # The file's own, from just before it was read.
    stat: Stat
    # Only its end was read. The bytes before that were taken from the previous version.
    tailed: bool = False


# It pauses before each piece of a large file, so that the caller can do other work between them.
Saving = Generator[None, None, Saved | Skip]


class FileSaver:
    def __init__(
        self, packer: Packer, secrets: KnownSecrets, agent: Agent, origin: str, samples: Samples | None = None
    ) -> None:
        self._packer, self._secrets, self._agent, self._origin = packer, secrets, agent, origin
        self._samples = samples

    def save(
        self, fs: Filesystem, source: Source, previous: Entry | None = None, *, grown: bool = False
    ) -> Saving:
        """`grown` says that the file seems only to have grown since `previous`. Raises `OSError`."""
        kind, stat = source.kind, source.stat
        if S_ISDIR(stat.mode):
            return Saved(Entry(kind, S_IMODE(stat.mode), stat.mtime_ns, "dir", origin=self._origin), stat)
        if S_ISLNK(stat.mode):
            target = escape(self._secrets.masker.text(fs.readlink(source.path)))
            return Saved(Entry(kind, 0o777, stat.mtime_ns, "link", target=target, origin=self._origin), stat)
        with fs.open(source.path) as file:
            return (yield from self.save_open(file, source, previous, grown=grown))

    def save_open(
        self, file: File, source: Source, previous: Entry | None = None, *, grown: bool = False
    ) -> Saving:
        path, kind, stat = source.path, source.kind, file.stat
        style, masker = self._agent.style(path, kind), self._secrets.masker
        lasting = style == "transcript"
        samples = self._samples
        on_mask = partial(samples.note, file, self._secrets, source.stored, lasting) if samples else None
        masked = MaskedFile(file, path, style, masker, on_mask)
        if style == "plain" and is_private_key(masked.read(0, 4096)):
            return Skip(CREDENTIAL_FILE)
        tail = None
        if grown and previous and previous.size > TAILED and style != "plain":
            # A torn line is masked even if it turns out to be signed, so it is read again from its start.
            torn = previous.masked and style == "transcript" and file.read(previous.size - 1, 1) != b"\n"
            tail = None if torn else tail_start(previous, masker.reach(style))
        reader = PieceReader(masked, self._packer, previous)
        yield from reader.steps(tail)
        names = masked.masked.union(previous.masked) if previous and reader.tailed else masked.masked
        entry = Entry(
            kind,
            S_IMODE(stat.mode),
            stat.mtime_ns,
            size=reader.size,
            pieces=reader.pieces,
            masked=tuple(sorted(names)) if names else (),
            origin=self._origin,
            sparse=stat.sparse,
        )
        return Saved(entry, stat, reader.tailed)


def same_version(before: Entry, after: Entry) -> bool:
    """A new mtime alone is no change: a restore gives one to each of the agent's own files."""
    return (
        before.pieces == after.pieces
        and (before.kind, before.type, before.mode) == (after.kind, after.type, after.mode)
        and (before.target, before.hard_link) == (after.target, after.hard_link)
    )
