"""Saving what a forced restore is about to replace, on a branch of its own."""

from collections.abc import Sequence
from stat import S_IMODE, S_ISLNK

from msgspec.structs import replace

from agentstated import config
from agentstated.agents.claude.processes import settings_env, tokens
from agentstated.archive import names
from agentstated.archive.layout import Layout, escape
from agentstated.archive.packer import BLOCK
from agentstated.archive.records import Changes, Entry, Header, Kind, Provenance, Summary
from agentstated.archive.session import Session
from agentstated.archive.sink import StoreSink
from agentstated.archive.state import State
from agentstated.archive.writer import Writer
from agentstated.errors import RefusedError
from agentstated.fs.base import File, Filesystem
from agentstated.redact.credential_files import is_git_config, scrub_git_config
from agentstated.redact.env import live_secrets
from agentstated.redact.masker import Masker, Style
from agentstated.restore.target import TargetItem
from agentstated.restore.versions import MAX_SCRUBBED, is_transcript
from agentstated.runtimes.container import Container
from agentstated.settings import MIB, Settings
from agentstated.stores.factory import open_store


def save(
    settings: Settings,
    session: Session,
    header: Header,
    items: Sequence[TargetItem],
    container: Container,
    fs: Filesystem,
    layout: Layout,
) -> str:
    """Returns the branch's name once the store has acknowledged all of it."""
    provenance = Provenance(
        host=config.host_id(settings),
        workspace=header.provenance.workspace,
        container=container.id,
        name=container.name,
        image=container.image,
        user=container.user,
        workdir=container.workdir,
    )
    sink = StoreSink(open_store(settings))
    writer = Writer(sink, session.objects.codec, session.id, State(), provenance, lane=names.REPLACED)
    branch, masker = writer.id, _masker(settings, container, fs, layout)
    changes = Changes(replace(layout, git_base=""))
    for item in items:
        assert item.found
        kind: Kind = item.entry.kind if item.entry else "transcript" if _is_copy(item) else "artifact"
        entry = Entry(kind, S_IMODE(item.found.mode), item.found.mtime_ns, origin=container.id[:12])
        if S_ISLNK(item.found.mode):
            entry = replace(entry, type="link", target=escape(fs.readlink(item.path)))
        else:
            with fs.open(item.path) as file:
                entry = _packed(writer, masker, item.path, file, entry)
        changes.files[layout.stored(item.path) if _is_copy(item) else item.stored] = entry
    writer.commit(changes, Summary(header.summary.title, retain=header.summary.retain), close=True)
    fs.forget()
    for item in items:
        now = fs.stat(item.path)
        if now and item.found and (now.size, now.mtime_ns) != (item.found.size, item.found.mtime_ns):
            raise RefusedError(
                f"{item.path} is still being written, so nothing was replaced: stop its writer"
            )
    return branch


def _is_copy(item: TargetItem) -> bool:
    """Whether it is the transcript under another slug."""
    return item.entry is None and item.stored.startswith("project/")


def _packed(writer: Writer, masker: Masker, path: str, file: File, entry: Entry) -> Entry:
    style: Style = (
        "transcript"
        if is_transcript(entry, path)
        else "plain"
        if entry.kind in ("artifact", "memory")
        else "output"
    )
    read, size = file.read, file.stat.size
    if is_git_config(path):
        clean = scrub_git_config(file.read(0, MAX_SCRUBBED))
        if size > MAX_SCRUBBED:
            raise RefusedError(f"{path} is too large to save without its credentials: move it away")
        read, size = lambda offset, size: clean[offset : offset + size], len(clean)
    pieces, masked = [], set[str]()
    for offset in range(0, size, BLOCK):
        data, found = masker.read(read, size, offset, BLOCK, style)
        masked |= found
        if data:
            pieces.append(writer.packer.add(data))
    return replace(entry, size=sum(n for _, n in pieces), pieces=tuple(pieces), masked=tuple(sorted(masked)))


def _masker(settings: Settings, container: Container, fs: Filesystem, layout: Layout) -> Masker:
    folder = layout.anchors.get("config", "")
    logins = tokens(fs.read(f"{folder}/.credentials.json", MIB) or b"")
    secrets = live_secrets(logins, always=logins)
    configured = settings_env(fs.read(f"{folder}/settings.json", MIB) or b"")
    for env in (container.env, configured, *(process.env for process in fs.processes())):
        secrets |= live_secrets(env, settings.capture.mask_env)
    return Masker(secrets)
