"""What a redaction changes in one group's pieces, seals and records."""

import os
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import TypeVar

from msgspec.structs import asdict, replace

from agentstated.archive.layout import escape, unescape
from agentstated.archive.maintenance.rewriting import History
from agentstated.archive.records import Changes, Entry, Header, Mask, Seal, SetupPart
from agentstated.redact.detection import GIT_OBJECT, REDACTED
from agentstated.redact.keyring import Keyring
from agentstated.redact.masker import Masker, Window

T = TypeVar("T")

_STARS = re.compile(r"\*+")


@dataclass
class Occurrence:
    """Where something was found. It never holds the text itself."""

    path: str
    # "content", "seal", "name" or "title".
    part: str
    # The rules that found it, or the lines of the file of texts.
    what: list[str]
    first_checkpoint: str
    checkpoints: int = 0


class Edits:
    def __init__(self, keyring: Keyring, masker: Masker, *, detect: bool) -> None:
        self._keyring, self._masker, self._detect = keyring, masker, detect
        # By piece digest and by box: the new bytes at each offset, and the names of what they replace.
        self._edits: dict[str | bytes, dict[int, bytes]] = defaultdict(dict)
        self._names: dict[str | bytes, set[str]] = defaultdict(set)
        self._open, self._box, self._path = cache(keyring.open), cache(self._new_box), cache(self._new_path)
        self._tags: dict[str, str] = defaultdict(lambda: os.urandom(4).hex())
        self._touched: set[str] = set()
        self.unopened: set[bytes] = set()
        # The versions of parts of the set-up that hold something, with its names. Each goes whole.
        self.setup: dict[SetupPart, set[str]] = {}

    def add(self, entry: Entry, found: Iterable[tuple[int, bytes, str]]) -> None:
        """Take offsets in a version of a file, each with its new bytes and a name."""
        starts = [0, *accumulate(size for _, size in entry.pieces)]
        masks = sorted((mask, seal.box) for seal in entry.seals if not seal.name for mask in seal.masks)
        longest = max((mask[1] for mask, _ in masks), default=0)
        for offset, new, name in found:
            end = offset + len(new)
            for index in range(bisect_right(starts, offset) - 1, bisect_left(starts, end)):
                first, last = max(offset, starts[index]), min(end, starts[index + 1])
                self._note(
                    entry.pieces[index][0], first - starts[index], new[first - offset : last - offset], name
                )
            low = bisect_left(masks, offset - longest, key=lambda item: item[0][0])
            for (at, length, start, _, _), box in masks[low : bisect_left(masks, end, key=lambda i: i[0][0])]:
                first, last = max(offset, at), min(end, at + length)
                if first < last and box:
                    self._note(box, start + first - at, b"*" * (last - first), name)

    def _note(self, key: str | bytes, offset: int, new: bytes, name: str) -> None:
        if len(new) >= len(self._edits[key].get(offset, b"")):
            self._edits[key][offset] = new
        self._names[key].add(name)

    def occurrences(self, history: History) -> list[Occurrence]:
        """Call it once, after the last `add` and before any edit."""
        found: dict[tuple[str, str], Occurrence] = {}
        for point, checkpoint in history.checkpoints.items():
            changes, header, seen = checkpoint.changes, checkpoint.header, []
            for path, entry in (
                *changes.files.items(),
                *changes.appended.items(),
                *changes.originals.items(),
            ):
                in_content = self._names_in(key for key, _ in entry.pieces) | self._found(
                    unescape(entry.target)
                )
                seen += [(path, "content", in_content), (path, "seal", self._in_seals(entry))]
                if in_content:
                    self._touched.add(path)
            seen += [(name, "seal", self.setup.get(part, set())) for name, part in changes.setup.items()]
            seen += [(path, "name", self._found(unescape(path))) for path in _paths(changes)]
            seen += [("", "name", self._found(text)) for text in _other_texts(changes)]
            if self.header(header) != header:
                seen.append(("", "title", self._found(header.summary.title)))
                found.setdefault(("", "title"), Occurrence("", "title", [], point.id))
            for path, part, what in (item for item in seen if item[2]):
                place = found.setdefault((path, part), Occurrence(self._path(path), part, [], point.id))
                place.what, place.checkpoints = sorted(what.union(place.what)), place.checkpoints + 1
        return list(found.values())

    def _names_in(self, keys: Iterable[str | bytes]) -> set[str]:
        return {name for key in keys if key in self._names for name in self._names[key]}

    def _found(self, text: str) -> set[str]:
        return {name for _, _, name in self._masker.known(os.fsencode(text))} if text else set()

    def _in_seals(self, entry: Entry) -> set[str]:
        """A box may hold a path's name, or a value whose mask has since left the file."""
        boxes = [seal.box for seal in entry.seals if seal.box]
        for box in boxes:
            if (plaintext := self._open(box)) is None:
                self.unopened.add(box)
            for start, end, name in self._masker.known(plaintext or b""):
                self._note(box, start, b"*" * (end - start), name)
        return self._names_in(box for box in boxes if box not in self.unopened)

    def piece(self, key: str | bytes, data: bytes) -> bytes:
        if key not in self._edits:
            return data
        edited = bytearray(data)
        # The stand-in for a signed block goes over the masks inside it.
        for offset, new in sorted(self._edits[key].items(), key=lambda edit: bool(edit[1].strip(b"*"))):
            edited[offset : offset + len(new)] = new
        return bytes(edited[: len(data)])

    def changes(self, changes: Changes) -> Changes:
        def renamed(items: Mapping[str, T]) -> dict[str, T]:
            return {self._path(path): item for path, item in items.items()}

        def entries(items: Mapping[str, Entry]) -> dict[str, Entry]:
            return renamed({path: self._entry(path, entry) for path, entry in items.items()})

        layout = changes.layout
        if layout:
            folders = {name: value for name, value in asdict(layout).items() if str(value).startswith("/")}
            layout = replace(layout, **{name: self._path(value) for name, value in folders.items()})
        return replace(
            changes,
            layout=layout,
            removed=list(map(self._path, changes.removed)),
            deleted=list(map(self._path, changes.deleted)),
            files=entries(changes.files),
            appended=entries(changes.appended),
            skipped=renamed({p: replace(s, reason=self._text(s.reason)) for p, s in changes.skipped.items()}),
            originals=entries(changes.originals),
            bases=renamed(changes.bases),
            lagging=list(map(self._path, changes.lagging)),
            setup={
                name: SetupPart(origin=part.origin, problem="it was redacted") if part in self.setup else part
                for name, part in changes.setup.items()
            },
        )

    def header(self, header: Header) -> Header:
        summary, source = header.summary, header.provenance
        # A title is cut from a prompt, perhaps in the middle of the text.
        title = summary.title.rstrip(".…")
        masked = self._masker.mask(title.encode(errors="replace"), "output" if self._detect else "plain")[0]
        if masked != title.encode(errors="replace"):
            summary = replace(summary, title=masked.decode(errors="replace") + summary.title[len(title) :])
        summary = replace(
            summary,
            tags={self._text(name): self._text(value) for name, value in summary.tags.items()},
            gaps={name: self._text(reason) for name, reason in summary.gaps.items()},
            main=self._path(summary.main),
        )
        source = replace(source, name=self._text(source.name), workdir=self._path(source.workdir))
        return replace(header, summary=summary, provenance=source)

    def _entry(self, path: str, entry: Entry) -> Entry:
        target = escape(self._text(unescape(entry.target)))
        names = self._names_in(key for key, _ in entry.pieces)
        seals = [seal for old in entry.seals if (seal := self._seal(old, path in self._touched))]
        gone = {mask[3] for seal in entry.seals for mask in seal.masks}
        gone -= {mask[3] for seal in seals for mask in seal.masks}
        masked = {self._text(name) for name in entry.masked if name not in gone}
        if names or gone or path in self._touched:
            masked |= {REDACTED} | (names & {GIT_OBJECT})
        return replace(
            entry,
            target=target,
            hard_link=self._path(entry.hard_link),
            masked=tuple(sorted(masked)),
            seals=tuple(seals),
        )

    def _seal(self, seal: Seal, touched: bool) -> Seal | None:
        masks: Iterable[Mask] = seal.masks
        if seal.box in self._edits and (plaintext := self._open(seal.box)):
            plaintext = self.piece(seal.box, plaintext)
            masks = [m for m in masks if plaintext[m[2] : m[2] + m[1]].strip(b"*") and not seal.name]
            if not masks:
                return None
            seal = replace(seal, box=self._box(plaintext), key=self._keyring.id, check="")
        # A mask's context is a checksum of the bytes before it, which may have held the text.
        return replace(seal, masks=tuple((*m[:3], self._text(m[3]), 0 if touched else m[4]) for m in masks))

    def _new_box(self, plaintext: bytes) -> bytes:
        return self._keyring.seal(plaintext)

    def _text(self, text: str) -> str:
        raw = os.fsencode(text)
        spans = self._masker.known(raw) if raw else []
        return os.fsdecode(Window(raw, spans).masked()) if spans else text

    def _new_path(self, path: str) -> str:
        """A random tag keeps apart the names that differ only in the text. The anchor stays."""
        anchor, slash, rest = path.partition("/")
        raw = os.fsencode(unescape(rest))
        if not (spans := self._masker.known(raw)):
            return path
        masked, parts, start = Window(raw, spans).masked(), [], 0
        for part in raw.split(b"/"):
            name = escape(os.fsdecode(masked[start : start + len(part)]))
            if masked[start : start + len(part)] != part:
                name = _STARS.sub("*", name).replace("*", f"****{self._tags[os.fsdecode(part)]}", 1)
            parts.append(name)
            start += len(part) + 1
        return anchor + slash + "/".join(parts)


def _paths(changes: Changes) -> set[str]:
    entries = (*changes.files, *changes.appended, *changes.originals)
    return {*entries, *changes.removed, *changes.deleted, *changes.skipped, *changes.bases, *changes.lagging}


def _other_texts(changes: Changes) -> list[str]:
    folders = changes.layout.anchors.values() if changes.layout else ()
    return [*folders, *(skip.reason for skip in changes.skipped.values())]
