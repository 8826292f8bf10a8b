"""What the store has not taken, as a tar of spooled objects under their keys, in the order to store them."""

import io
import os
import re
import tarfile
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from agentstated.archive import hints, names
from agentstated.archive.records import digest
from agentstated.errors import DamagedError
from agentstated.settings import GIB
from agentstated.spool.files import CHECKSUM, session_of
from agentstated.spool.overlay import SpooledStore, opened
from agentstated.stores.store import Store

# A pax field that tar programs pass over in silence.
_CHECKSUM_FIELD = "comment"
# It comes last, so that an archive cut between two members is known to be.
_END = "agentstated-leftovers-1"
_LARGEST = GIB
_IN_SESSION = re.compile(names.SESSIONS + r"([^/]+)/(.+)")
_HINT = re.compile(
    rf"(?:{hints.HINTS}|{hints.WORKSPACES}[0-9a-f]{{16}}/)[0-9]{{13}}\.([^./]+)\.[0-9a-f]{{16}}(?:\.close)?"
)


def write(path: str, spooled: SpooledStore, sessions: Collection[str]) -> bool:
    """False, and no file, if nothing of these sessions waits. Other sessions are not the job's to publish."""
    ours = (found for key, found in spooled.waiting().items() if session_of(key) in sessions)
    waiting = sorted(ours, key=lambda found: found[0])
    if not waiting:
        return False
    target = Path(path).absolute()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as folder:
        draft = Path(folder, "draft")
        draft.touch(0o600)
        with tarfile.open(draft, "w", format=tarfile.PAX_FORMAT) as tar:
            for item, source in waiting:
                # An object leaves the spool only once the store has it.
                with suppress(FileNotFoundError), opened(source) as file:
                    _add(tar, item.key, file.read(), item.checksum)
            _add(tar, _END, b"", "")
        os.replace(draft, target)
    return True


def store_from(path: str, store: Store) -> dict[str, int]:
    """Returns how many objects each session gained. A bad archive stores nothing, and nothing is replaced."""
    with open(path, "rb") as file:
        sessions = {session_of(key) for key, _ in _objects(file, path)}
        present = {item.key for session in sessions for item in store.objects(names.session_prefix(session))}
        gained = dict.fromkeys(sorted(sessions), 0)
        for key, data in _objects(file, path):
            if key not in present:
                store.put(hints.restamp(key, time.time()), data)
                present.add(key)
                gained[session_of(key)] += key.startswith(names.SESSIONS)
    return gained


def _add(tar: tarfile.TarFile, name: str, data: bytes, checksum: str) -> None:
    member = tarfile.TarInfo(name)
    member.size, member.mode, member.mtime = len(data), 0o600, int(time.time())
    member.pax_headers = {_CHECKSUM_FIELD: checksum}
    tar.addfile(member, io.BytesIO(data))


def _objects(file: io.BufferedReader, path: str) -> Iterator[tuple[str, bytes]]:
    file.seek(0)
    try:
        with tarfile.open(fileobj=file, mode="r:") as tar:
            for member in tar:
                if member.name == _END:
                    return
                if not _is_spooled(member) or (source := tar.extractfile(member)) is None:
                    raise DamagedError(f"{path} holds {member.name[:200]!r}, which no capture writes")
                data = source.read()
                if digest(data)[:CHECKSUM] != member.pax_headers.get(_CHECKSUM_FIELD):
                    raise DamagedError(f"{path} is damaged at {member.name}: download it again")
                yield member.name, data
    except (tarfile.TarError, ValueError):
        pass
    raise DamagedError(f"{path} is not a whole archive of leftovers: if it came in a zip, unpack that first")


def _is_spooled(member: tarfile.TarInfo) -> bool:
    """Checkpoints, packs and hints. A tombstone, say, would delete a session."""
    if member.type != tarfile.REGTYPE or member.issparse() or not 0 <= member.size <= _LARGEST:
        return False
    if match := _IN_SESSION.fullmatch(member.name):
        return names.is_id(match[1]) and names.holds_data(match[2])
    return bool((match := _HINT.fullmatch(member.name)) and names.is_id(match[1]) and not member.size)
