"""Giving the target's repository new refs and logs, in whichever form it keeps them."""

import os
from collections.abc import Mapping, Sequence
from stat import S_ISDIR

from agentstated.fs.base import Filesystem
from agentstated.git.parsing import read_whole
from agentstated.git.refs import MAX_REFS_FILE, Refs, log_line
from agentstated.git.reftable import LogEntry, write_table
from agentstated.paths import parents
from agentstated.restore.git.edits import Edits

Logs = Mapping[str, Sequence[LogEntry]]
# What makes git take a folder for a repository whose real HEAD is in a reftable.
_STUB_HEAD = b"ref: refs/heads/.invalid\n"


def merged_log(ours: Sequence[LogEntry], theirs: Sequence[LogEntry]) -> list[LogEntry]:
    """The target's own entries, then the session's, so that `@{1}` means what it did."""
    # A stored message may be masked.
    known = {(entry.new, entry.time) for entry in ours}
    own = (e for e in theirs if (e.new, e.time) not in known and not e.message.startswith(b"clone: "))
    return [*own, *ours]


def write_refs(
    edits: Edits, fs: Filesystem, refs: Refs, folder: str, values: Mapping[str, str], logs: Logs, id_size: int
) -> None:
    """Set those of the refs and logs that belong in `folder`. An empty value deletes a ref."""
    old_values, old_logs = (
        {name: held for name, held in refs.values().items() if refs.folder_of(name) == folder},
        {name: held for name, held in refs.logs().items() if refs.folder_of(name) == folder},
    )
    values = {name: value for name, value in values.items() if refs.folder_of(name) == folder}
    logs = {name: log for name, log in logs.items() if refs.folder_of(name) == folder}
    logs |= {name: [] for name, value in values.items() if not value}
    values = {name: value for name, value in values.items() if value != old_values.get(name, "")}
    logs = {name: log for name, log in logs.items() if log != old_logs.get(name, [])}
    if not refs.reftable:
        _write_files(edits, fs, folder, values, logs)
    elif values or logs:
        # One table takes the place of the whole stack. Git deletes the old ones when it next packs refs.
        update = max((table.last_update for table in refs.tables(folder).values()), default=0) + 1
        kept = {name: value for name, value in (old_values | values).items() if value}
        name, table = write_table(kept, old_logs | logs, update, id_size)
        edits.write(f"{folder}/reftable/{name}", table)
        edits.write(f"{folder}/reftable/tables.list", f"{name}\n".encode())
        if not edits.item(f"{folder}/HEAD").found:
            edits.write(f"{folder}/HEAD", _STUB_HEAD)


def _write_files(edits: Edits, fs: Filesystem, folder: str, values: Mapping[str, str], logs: Logs) -> None:
    contents = {name: os.fsencode(f"{value}\n") if value else b"" for name, value in values.items()}
    contents |= {f"logs/{name}": b"".join(map(log_line, log)) for name, log in logs.items()}
    for name in sorted(contents, key=lambda name: bool(contents[name])):
        path = f"{folder}/{name}"
        if not contents[name]:
            edits.delete(path)
            continue
        edits.write(path, contents[name])
        # A ref such as `a/b` may take the place of a deleted `a`, and the other way round.
        for parent in parents(name):
            if contents.get(parent) == b"":
                edits.replace_with_folder(f"{folder}/{parent}")
        if (found := edits.item(path).found) and S_ISDIR(found.mode):
            _delete_folders(edits, path)
    if gone := {os.fsencode(name) for name, value in values.items() if not value}:
        packed = read_whole(fs, f"{folder}/packed-refs", MAX_REFS_FILE)
        if (kept := _without(packed, gone)) != packed:
            edits.write(f"{folder}/packed-refs", kept)


def _delete_folders(edits: Edits, top: str) -> None:
    pending = [top]
    while pending:
        folder = pending.pop()
        for name, stat in edits.scan.listing(folder).items():
            if S_ISDIR(stat.mode):
                pending.append(f"{folder}/{name}")
                edits.delete(pending[-1])


def _without(packed: bytes, names: set[bytes]) -> bytes:
    kept, dropping = [], False
    for line in packed.splitlines(keepends=True):
        # A line that starts with "^" belongs to the tag before it.
        dropping = dropping if line.startswith(b"^") else line.rstrip().partition(b" ")[2] in names
        if not dropping:
            kept.append(line)
    return b"".join(kept)
