"""Saving what a restore is about to replace, on a branch of its own."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from agentstated import config
from agentstated.agents.registry import agent_named
from agentstated.archive import names
from agentstated.archive.layout import Layout
from agentstated.archive.records import Base, Changes, Kind, Provenance, Skip, Summary
from agentstated.archive.session import Session
from agentstated.archive.sink import StoreSink
from agentstated.archive.state import State
from agentstated.archive.writer import Writer
from agentstated.errors import RefusedError
from agentstated.fs.base import Filesystem
from agentstated.redact.keyring import Keyring
from agentstated.redact.known_secrets import KnownSecrets
from agentstated.redact.learning import holds_credentials, learn_file, learn_home
from agentstated.restore.relocation import plain, tree_top
from agentstated.restore.target import TargetItem
from agentstated.runtimes.container import Container
from agentstated.saver.file_saver import FileSaver, Saved, Saving, Source
from agentstated.saver.sealer import Sealer
from agentstated.settings import Settings
from agentstated.spool.overlay import for_writing


def save(
    settings: Settings,
    session: Session,
    state: State,
    items: Sequence[TargetItem],
    container: Container,
    fs: Filesystem,
    layout: Layout,
    keyring: Keyring,
    held: Collection[str] = (),
) -> str:
    """Returns the branch's name once the store has acknowledged all of it.

    An item that found nothing is saved as a deletion. `held` are paths whose bytes the session has already.
    """
    assert state.header
    source, summary = state.header.provenance, state.header.summary
    agent, anchors = agent_named(source.agent), plain(layout)
    provenance = Provenance(
        config.host_id(settings),
        source.workspace,
        container.short_id,
        container.name,
        container.image,
        container.user,
        container.workdir,
        source.agent,
    )
    sink = StoreSink(for_writing(session.objects.store, settings))
    writer = Writer(sink, session.objects.codec, session.id, State(), provenance, lane=names.REPLACED)
    secrets = KnownSecrets(settings.capture.mask_env)
    for env in (container.env, *(process.env for process in fs.processes())):
        secrets.learn_environment(env)
    if folder := layout.anchors.get("config"):
        agent.learn_secrets(fs, folder, secrets)
    if home := layout.anchors.get("home"):
        learn_home(fs, home, secrets)
    for path in map(layout.absolute, state.skipped):
        if holds_credentials(path):
            learn_file(fs, path, secrets)
    sealer = Sealer(keyring, secrets, container.workspace.name)
    sealer.recall(fs, layout, state)
    branch, saver = writer.id, FileSaver(writer.packer, sealer, agent, container.short_id)

    changes = Changes(replace(anchors, git_base=""))
    if top := tree_top(state):
        # So that `--here` finds the same checkout again. No commit is named, since none is to be checked out.
        changes.bases[anchors.stored(layout.absolute(state.layout.stored(top)))] = Base("git")
    for item in items:
        # A rival copy of the transcript has the stored path of the one that it stands in for.
        is_rival = item.entry is None and item.stored == state.main
        stored = sealer.stored_name(anchors.stored(item.path if is_rival else layout.absolute(item.stored)))
        if not item.found:
            changes.deleted.append(stored)
            continue
        kind: Kind = "transcript" if is_rival else item.entry.kind if item.entry else _kind(item)
        saved = _finish(saver.save(fs, Source(item.path, stored, kind, item.found, item.path in held)))
        if isinstance(saved, Skip):
            raise RefusedError(f"{item.path} cannot be saved ({saved.reason}), so nothing was replaced")
        changes.files[stored] = saved.entry
    writer.commit(changes, Summary(summary.title, retain=summary.retain, main=summary.main), close=True)
    fs.forget()
    for item in items:
        now = fs.stat(item.path) if item.found else None
        if now and item.found and (now.size, now.mtime_ns) != (item.found.size, item.found.mtime_ns):
            raise RefusedError(
                f"{item.path} is still being written, so nothing was replaced: stop its writer"
            )
    return branch


def _kind(item: TargetItem) -> Kind:
    anchor = item.stored.partition("/")[0]
    if anchor in ("scratch", "temp"):
        return "scratchpad"
    return "memory" if anchor == "memory" else "transcript" if anchor in ("project", "config") else "artifact"


def _finish(saving: Saving) -> Saved | Skip:
    while True:
        try:
            next(saving)
        except StopIteration as stop:
            result: Saved | Skip = stop.value
            return result
