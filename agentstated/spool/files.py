"""The spool on disk: `spool/<store>/<process>/<ticket>~<checksum>~<key>`, one file for each object.

Each process has a folder, and holds a lock on it while it lives. The next one takes over what it leaves.
"""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from agentstated.archive import names
from agentstated.archive.records import digest
from agentstated.state.directory import entries, for_store

CHECKSUM = 12
DAMAGED = "damaged"
_NAME = re.compile(r"([0-9a-f]{16})~([0-9a-f]{12})~(.+)")


class Spooled(NamedTuple):
    ticket: int
    checksum: str
    key: str

    @property
    def name(self) -> str:
        return f"{self.ticket:016x}~{self.checksum}~{self.key.replace('/', '+')}"

    def intact(self, data: bytes) -> bool:
        return digest(data).startswith(self.checksum)


def session_of(key: str) -> str:
    """The session that a checkpoint, pack or hint belongs to."""
    folder, _, rest = key.partition("/")
    escaped = rest.partition("/")[0] if f"{folder}/" == names.SESSIONS else rest.partition(".")[2]
    return names.unescape_id(escaped.partition(".")[0])


def root(state_dir: str, store_url: str) -> Path:
    return for_store(state_dir, "spool", store_url)


def folders(root: Path) -> list[Path]:
    return [root / name for name in entries(root) if name != DAMAGED and not name.startswith(".")]


def contents(folder: Path) -> list[Spooled]:
    """In the order of their tickets."""
    matches = filter(None, map(_NAME.fullmatch, entries(folder)))
    return sorted(Spooled(int(match[1], 16), match[2], match[3].replace("+", "/")) for match in matches)


def forget(root: Path, sessions: Collection[str]) -> None:
    """Delete what any process has spooled of these sessions."""
    for folder in (*folders(root), root / DAMAGED):
        for file in contents(folder):
            if session_of(file.key) in sessions:
                (folder / file.name).unlink(missing_ok=True)
