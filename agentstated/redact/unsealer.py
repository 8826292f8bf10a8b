"""Gives a restore the bytes behind the masks: from seals, or else from the target's own variables."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from os import fsdecode, fsencode
from types import MappingProxyType
from typing import NamedTuple

from agentstated.archive import names
from agentstated.archive.layout import escape, unescape
from agentstated.archive.records import Entry, Seal
from agentstated.archive.state import State
from agentstated.redact.detection import GIT_CREDENTIALS, REDACTED
from agentstated.redact.env import live_secrets
from agentstated.redact.keyring import Keyring
from agentstated.redact.known_values import escaped_forms


class _Patches(NamedTuple):
    # Offsets and true bytes, sorted, and not overlapping.
    values: list[tuple[int, bytes]]
    remaining: tuple[str, ...]


class Unsealer:
    def __init__(
        self,
        keyring: Keyring,
        state: State,
        *,
        workspace: str | None = None,
        everything: bool = False,
        env: Mapping[str, str] = MappingProxyType({}),
    ) -> None:
        """It opens the seals that were made in `workspace`, or with `everything` all that it can."""
        self._state, self._everything, self._env = state, everything, env
        self._workspace = None if workspace is None else names.workspace_key(workspace)
        self._open = lru_cache(1024)(keyring.open)
        # Hashing an entry costs as much as it has masks, so they are told apart by identity.
        self._cache: dict[int, tuple[Entry, _Patches]] = {}

    def content(self, entry: Entry, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """A file's stored bytes with its masks undone, as far as they can be. The size stays."""
        offset = 0
        for chunk in chunks:
            yield self.patch(entry, chunk, offset)
            offset += len(chunk)

    def patch(self, entry: Entry, data: bytes, offset: int) -> bytes:
        """As `content`, for the stored bytes at one offset."""
        if not entry.seals:
            return data
        values, patched = self._patches(entry).values, None
        index = max(0, bisect_right(values, offset, key=lambda value: value[0]) - 1)
        while index < len(values) and values[index][0] < offset + len(data):
            at, value = values[index]
            start, end = max(at - offset, 0), min(at - offset + len(value), len(data))
            if start < end and data.count(b"*", start, end) == end - start:
                patched = patched or bytearray(data)
                patched[start:end] = value[start + offset - at : end + offset - at]
            index += 1
        return bytes(patched) if patched else data

    def target(self, entry: Entry) -> str:
        """A link's true target, escaped like the stored one."""
        return escape(fsdecode(self.patch(entry, fsencode(unescape(entry.target)), 0)))

    def path(self, stored: str) -> str:
        """The true form of a stored path. As any stored path, it must still pass `Layout.absolute`."""
        if "*" not in stored:
            return stored
        return "/".join(self._true_names.get(part, part) for part in stored.split("/"))

    def remaining(self, entry: Entry) -> tuple[str, ...]:
        """The names of the secrets that stay masked in an entry's bytes, target or path."""
        return self._patches(entry).remaining if entry.masked else ()

    def _plaintext(self, seal: Seal) -> bytes | None:
        return self._open(seal.box) if self._everything or seal.workspace == self._workspace else None

    @cached_property
    def _true_names(self) -> dict[str, str]:
        entries = (*self._state.files.values(), *self._state.originals.values())
        return {
            seal.name: escape(fsdecode(name))
            for entry in entries
            for seal in entry.seals
            if seal.name and (name := self._plaintext(seal)) and b"/" not in name
        }

    def _patches(self, entry: Entry) -> _Patches:
        if id(entry) not in self._cache:
            self._cache[id(entry)] = entry, self._find_patches(entry)
        return self._cache[id(entry)][1]

    def _find_patches(self, entry: Entry) -> _Patches:
        found: list[tuple[int, bytes]] = []
        shut: list[tuple[int, int, str]] = []
        remaining = {name for name in entry.masked if not name.startswith("thinking:")}
        remaining -= {GIT_CREDENTIALS, REDACTED, *(mask[3] for seal in entry.seals for mask in seal.masks)}
        for seal in entry.seals:
            plaintext = self._plaintext(seal) or b""
            for offset, length, start, name, _ in seal.masks:
                if seal.name:
                    remaining.update(() if plaintext else (name,))
                elif start + length <= len(plaintext):
                    found.append((offset, plaintext[start : start + length]))
                else:
                    shut.append((offset, length, name))
        found, filled = _joined(found), []
        for offset, length, name in shut:
            index = bisect_right(found, offset, key=lambda value: value[0]) - 1
            if index >= 0 and found[index][0] + len(found[index][1]) >= offset + length:
                continue
            if entry.kind != "transcript" and (value := self._variable(name, length)):
                filled.append((offset, value))
            else:
                remaining.add(name)
        return _Patches(_joined(found + filled), tuple(sorted(remaining)))

    def _variable(self, name: str, length: int) -> bytes | None:
        """The value of the target's variable, or the password within it, in a form of that length."""
        if name not in self._env:
            return None
        values = live_secrets({name: self._env[name]}, [name])
        forms = (form for value in values for form in escaped_forms(value))
        return next((form for form in forms if len(form) == length), None)


def _joined(values: list[tuple[int, bytes]]) -> list[tuple[int, bytes]]:
    """Sorted, with those that overlap or touch made one. An append may have completed a torn secret."""
    joined: list[tuple[int, bytearray]] = []
    for offset, value in sorted(values, key=lambda value: value[0]):
        if joined and (overlap := joined[-1][0] + len(joined[-1][1]) - offset) >= 0:
            joined[-1][1].extend(value[overlap:])
        else:
            joined.append((offset, bytearray(value)))
    return [(offset, bytes(value)) for offset, value in joined]
