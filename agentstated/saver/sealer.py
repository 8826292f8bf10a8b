"""Seals what masking hides, and keeps hidden what earlier turns hid."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from os import fsdecode, fsencode
from typing import NamedTuple

from msgspec.structs import replace

from agentstated import regex
from agentstated.archive import names
from agentstated.archive.layout import Layout, escape, unescape
from agentstated.archive.records import Entry, Mask, Seal
from agentstated.archive.state import State
from agentstated.errors import DamagedError
from agentstated.fs.base import Filesystem
from agentstated.redact import detection
from agentstated.redact.env import SHORTEST_NAMED, is_distinctive
from agentstated.redact.jsonl import SignedSpans, Span, unsigned
from agentstated.redact.keyring import Keyring
from agentstated.redact.known_secrets import KnownSecrets
from agentstated.redact.masker import Style, Window, clip
from agentstated.saver import carrying
from agentstated.saver.hidden import CONTEXT, MOST_SEALED, TOO_MANY, Hidden, Secret, context, covering

_NOT_VARIABLES = detection.RULES | {detection.GIT_OBJECT}
# What the seals of all of a container's files may take together, counting each mask as _MASK_COST bytes.
_BUDGET = 8 * MOST_SEALED
_MASK_COST = 200
_MOST_NAMES = 100
# Without a seal to open, this many of a file's masks are read again from the container.
_MOST_REREAD = 1000
_STARS = regex.lazy(r"\*+")
_SEALED_OBJECT = regex.lazy(r"(.*/objects)/([0-9a-f]{2})/(\*{4}[0-9a-f]{12})")


class Sealed(NamedTuple):
    """The fields of an entry that tell of its masks."""

    masked: tuple[str, ...] = ()
    seals: tuple[Seal, ...] = ()


_UNMASKED = Sealed()


class _Origin(NamedTuple):
    """A file of a recalled state that has foreign seals."""

    path: str
    seals: tuple[Seal, ...]


class Sealer:
    """One container's. A seal is *foreign* if a restore into this container would have left it shut."""

    def __init__(self, keyring: Keyring, secrets: KnownSecrets, workspace: str) -> None:
        self.secrets, self._keyring = secrets, keyring
        self._workspace = names.workspace_key(workspace)
        self._open = lru_cache(256)(keyring.open)
        self._opened: set[Seal] = set()
        # By the contexts of their masks: the files that a new one may have been renamed or copied from.
        self._origins: dict[Hashable, list[_Origin]] = defaultdict(list)
        # For the parts of paths that hold a secret.
        self._stored_names: dict[str, str] = {}
        self._true_names: dict[str, str] = {}
        self._name_seals: dict[str, Seal] = {}
        self._costs: dict[str, int] = {}
        self._cost = 0

    def recall(self, fs: Filesystem | None, layout: Layout, state: State) -> None:
        """Learn the secrets that `state` has masked: the container may hold them, and not know them."""
        for stored, entry in state.files.items():
            if not entry.seals:
                continue
            lengths = dict(sorted(mask[:2] for seal in entry.seals if not seal.name for mask in seal.masks))
            shut = []
            for seal in entry.seals:
                if not (seal.box and seal in self._opened):
                    shut += self._recall_seal(seal, lengths, entry.size)
            try:
                path = layout.absolute(self.true_name(stored))
            except DamagedError:
                continue
            if entry.kind != "transcript":
                # A clone has ids of its own in the same places. The true ones are found through its objects.
                shut = [mask for mask in shut if mask[3] != detection.GIT_ID]
            if fs and shut and entry.type == "file":
                self._reread(fs, path, entry, shut)
            foreign = tuple(seal for seal in entry.seals if not seal.name and self._is_foreign(seal))
            if foreign and entry.kind != "transcript":
                origin = _Origin(path, foreign)
                spots = [carrying.spot_of(mask) for seal in foreign for mask in seal.masks]
                for key in set(map(carrying.by_line, spots)):
                    if origin not in self._origins[key][-1:]:
                        self._origins[key].append(origin)

    def _recall_seal(self, seal: Seal, lengths: dict[int, int], size: int) -> list[Mask]:
        """Returns the masks whose secrets it cannot give. `lengths` has the longest mask at each offset."""
        masks = [mask for mask in _variables(seal) if seal.name or lengths[mask[0]] == mask[1]]
        plaintext = self._open(seal.box) if masks or seal.name else None
        if seal.name:
            self._name_seals[seal.name] = seal
            if plaintext and not self._is_foreign(seal):
                self._note_name(escape(fsdecode(plaintext)), seal.name)
        else:
            self.secrets.expect((name, length) for _, length, _, name, _ in masks)
        if plaintext is None:
            return [] if seal.name else masks
        self._opened.add(seal)
        for offset, length, start, name, _ in masks:
            self._relearn(plaintext[start : start + length], name, at_end=offset + length == size)
        return []

    def _relearn(self, value: bytes, name: str, *, at_end: bool) -> None:
        """A mask at a file's end may hide only the start of a secret, and that may be an ordinary word."""
        if b"****" not in value and (not at_end or is_distinctive(value.decode(errors="replace"), 8)):
            self.secrets.learn({value: name})

    def _reread(self, fs: Filesystem, path: str, entry: Entry, masks: list[Mask]) -> None:
        """Learn the secrets of seals that stay shut from where they lie, if the file still has them there."""
        every = sorted(mask[:2] for seal in entry.seals if not seal.name for mask in seal.masks)
        # One of each name and length first, in case there are too many.
        wanted = list(dict.fromkeys([*{(m[3], m[1]): m for m in masks}.values(), *reversed(masks)]))
        try:
            with fs.open(path) as file:
                for offset, length, _, name, expected in wanted[:_MOST_REREAD]:
                    base = max(0, offset - CONTEXT)
                    data = file.read(base, offset - base + length)
                    before, value = bytearray(data[: offset - base]), data[offset - base :]
                    index = bisect_left(every, (offset, 0))
                    for start, size in every[max(0, index - CONTEXT) : index]:
                        first, last = max(start - base, 0), min(start + size - base, len(before))
                        if first < last:
                            before[first:last] = b"*" * (last - first)
                    if context(bytes(before)) == expected and len(value) == length:
                        self._relearn(value, name, at_end=offset + length == entry.size)
        except OSError:
            # A file that is gone or unreadable cannot be stored unmasked either.
            return

    def stored_name(self, stored: str) -> str:
        """A stored path without its secrets. A keyed tag keeps apart the names that differ only in those."""
        masker = self.secrets.masker
        raw = fsencode(unescape(stored))
        if spans := masker.in_name(raw):
            window, start = Window(raw, spans), 0
            masked = window.masked()
            for part in raw.split(b"/"):
                hidden = masked[start : start + len(part)]
                if start and hidden != part and escape(fsdecode(part)) not in self._stored_names:
                    self._seal_name(part, hidden, clip(spans, start, start + len(part)))
                start += len(part) + 1
        if not self._stored_names:
            return stored
        stored = "/".join(self._stored_names.get(part, part) for part in stored.split("/"))
        if loose := _SEALED_OBJECT.fullmatch(stored):
            return f"{loose[1]}/{self._object_folder(loose[2], loose[3])}/{loose[3]}"
        return stored

    def _object_folder(self, true: str, stored_file: str) -> str:
        """A git object's folder is the start of its id, so each sealed object is stored in one of its own."""
        stored = f"{stored_file}.d"
        self._true_names[stored] = true
        if stored not in self._name_seals:
            seal = self._new_seal([(0, len(true), 0, detection.GIT_ID, 0)], true.encode(), True)
            self._name_seals[stored] = replace(seal, name=stored)
        return stored

    def true_name(self, stored: str) -> str:
        """The inverse of `stored_name`, for the names that this container has in their true form."""
        if "*" not in stored:
            return stored
        return "/".join(self._true_names.get(part, part) for part in stored.split("/"))

    def _seal_name(self, true: bytes, masked: bytes, spans: list[Span]) -> None:
        tag = self._keyring.check(self._workspace, b"name " + true)[:12]
        stored = _STARS.sub("*", escape(fsdecode(masked))).replace("*", f"****{tag}", 1)
        self._note_name(escape(fsdecode(true)), stored)
        if stored not in self._name_seals:
            masks = [(start, end - start, start, name, 0) for start, end, name in spans]
            sealable = all(_is_sealable(name) for _, _, name in spans)
            self._name_seals[stored] = replace(self._new_seal(masks, true, sealable), name=stored)

    def _note_name(self, true: str, stored: str) -> None:
        self._true_names[stored] = true
        # Other objects may share the folder of a sealed one.
        if len(true) > 2:
            self._stored_names[true] = stored

    def gatherer(self, previous: Entry | None) -> Hidden:
        """What to gather a file's secrets in, for `seal`."""
        is_restored = previous is not None and any(map(self._is_foreign, previous.seals))
        return Hidden(with_stars=is_restored or bool(self._origins))

    def hide(
        self, data: bytes, style: Style, signed: SignedSpans = unsigned, offset: int = 0
    ) -> tuple[bytes, Sealed]:
        """Mask and seal whole lines that are to be stored at `offset`, for a writer that has no file."""
        hidden = Hidden()
        masked = hidden.add(self.secrets.masker.scan(data, style, signed), offset)
        return masked, _sealed(hidden.flags, self._new_seals(hidden.secrets()))

    def seal(
        self,
        hidden: Hidden,
        stored: str,
        previous: Entry | None,
        *,
        tailed: bool = False,
        fixed: bool = False,
        fs: Filesystem | None = None,
    ) -> Sealed:
        """Each seal of `previous` that still holds is kept, so an unchanged file gives an equal entry.

        `tailed` says that only the file's end was read, and `fixed` that its masks never move, as in a log.
        """
        before = [seal for seal in previous.seals if not seal.name] if previous else []
        if not (hidden or before or tailed or "*" in stored):
            return _UNMASKED
        secrets, flags = hidden.secrets(), set(hidden.flags)
        if tailed and previous:
            kept = before
            flags.update(previous.masked)
        else:
            kept = self._still_holding(before, secrets, hidden.stars(), fixed, fs)
        own = kept if tailed else [seal for seal in kept if not (seal.box and self._is_foreign(seal))]
        covered = {mask[0] + mask[1]: mask[0] for seal in own for mask in seal.masks}
        fresh = [secret for secret in secrets if covered.get(secret.end, secret.end) > secret.offset]
        cost = sum(len(seal.box) + _MASK_COST * len(seal.masks) for seal in kept)
        growth = sum(len(secret.value) + _MASK_COST for secret in fresh)
        self._cost -= self._costs.pop(stored, 0)
        if fresh and self._cost + cost + growth > _BUDGET:
            fresh, growth = [], 0
            flags.add(TOO_MANY)
        if cost + growth:
            self._costs[stored] = cost + growth
            self._cost += cost + growth
        named = [self._name_seals[part] for part in stored.split("/") if part in self._name_seals]
        return _sealed(flags, [*named, *kept, *self._new_seals(fresh)])

    def _still_holding(
        self,
        before: list[Seal],
        secrets: list[Secret],
        stars: list[Secret],
        fixed: bool,
        fs: Filesystem | None,
    ) -> list[Seal]:
        holding = {index for index, seal in enumerate(before) if self._holds(seal, secrets)}
        foreign = [i for i, seal in enumerate(before) if i not in holding and self._is_foreign(seal)]
        seals = [before[index] for index in foreign]
        if not (foreign or fixed) and stars and self._origins:
            seals = self._origin(stars, fs)
            foreign = list(range(len(before), len(before) + len(seals)))
        carried = carrying.in_place(seals, stars) if fixed else carrying.moved(seals, stars)
        kept = {index: before[index] for index in holding}
        earlier = [text for seal in before if seals and (text := self._open(seal.box))]

        def is_kept(seal: Seal, mask: Mask) -> bool:
            """If the container has true bytes there, the seal stays only if a variable filled them in."""
            secret = covering(secrets, mask[0], 1)
            if secret is None:
                return True
            unchanged = not earlier or any(secret.value in text for text in earlier)
            is_filled = secret.name == mask[3] and mask[3] not in _NOT_VARIABLES and unchanged
            return is_filled and bool(seal.box) and self._open(seal.box) is None

        for index, seal, masks in zip(foreign, seals, carried, strict=True):
            if masks := [mask for mask in masks if is_kept(seal, mask)]:
                kept[index] = replace(seal, masks=tuple(masks))
        return [kept[index] for index in sorted(kept)]

    def _origin(self, stars: list[Secret], fs: Filesystem | None) -> list[Seal]:
        """The seals of the file that this one was copied from, or was renamed from and perhaps edited."""
        for spot in (spot for run in stars[:_MOST_REREAD] for spot in carrying.spots_in(run)):
            for origin in self._origins.get(carrying.by_line(spot), [])[:_MOST_NAMES]:
                is_copy = any(mask[4] == spot.context for seal in origin.seals for mask in seal.masks)
                if is_copy or (fs and spot.context & 0xFFFF and fs.stat(origin.path) is None):
                    return list(origin.seals)
        return []

    def _holds(self, seal: Seal, secrets: list[Secret]) -> bool:
        """Whether the file has the sealed bytes where the seal says, and this host would seal them so."""
        if seal.workspace != self._workspace:
            return False
        values: dict[int, bytes] = {}
        for offset, length, start, name, before in seal.masks:
            secret = covering(secrets, offset, length)
            if secret is None or (secret.offset == offset and context(secret.before) != before):
                return False
            if bool(seal.box) != (_is_sealable(secret.name) and bool(self._keyring.id)):
                return False
            value = secret.value[offset - secret.offset :][:length]
            if seal.box and values.setdefault(start, value) != value:
                return False
            if not seal.box and name != secret.name:
                return False
        if not seal.box:
            return True
        if self._keyring.check(self._workspace, b"".join(values[at] for at in sorted(values))) == seal.check:
            return True
        plaintext = self._open(seal.box)
        return plaintext is not None and all(plaintext.startswith(value, at) for at, value in values.items())

    def _is_foreign(self, seal: Seal) -> bool:
        if not seal.box or seal.workspace != self._workspace:
            return True
        return seal.key != self._keyring.id and self._open(seal.box) is None

    def _new_seals(self, secrets: list[Secret]) -> list[Seal]:
        seals = []
        for sealable in (True, False):
            starts: dict[bytes, int] = {}
            masks, size = list[Mask](), 0
            for offset, value, name, before in (s for s in secrets if _is_sealable(s.name) == sealable):
                if value not in starts:
                    starts[value], size = size, size + len(value)
                masks.append((offset, len(value), starts[value], name, context(before)))
            if masks:
                seals.append(self._new_seal(masks, b"".join(starts), sealable))
        return seals

    def _new_seal(self, masks: Sequence[Mask], plaintext: bytes, sealable: bool) -> Seal:
        if not (sealable and (box := self._keyring.seal(plaintext))):
            return Seal(tuple(masks), self._workspace)
        check = self._keyring.check(self._workspace, plaintext)
        return Seal(tuple(masks), self._workspace, box, self._keyring.id, check)


def _is_sealable(name: str) -> bool:
    return not name.startswith(detection.LOGIN)


def _variables(seal: Seal) -> list[Mask]:
    """The masks over known secrets. What a rule found, it will find again."""
    return [mask for mask in seal.masks if mask[3] not in _NOT_VARIABLES and mask[1] >= SHORTEST_NAMED]


def _sealed(flags: Iterable[str], seals: Sequence[Seal]) -> Sealed:
    masked = sorted({mask[3] for seal in seals for mask in seal.masks})[:_MOST_NAMES]
    others = sorted(set(flags).difference(masked), key=lambda flag: (flag != TOO_MANY, flag))[:_MOST_NAMES]
    return Sealed(tuple(sorted(masked + others)), tuple(seals))
