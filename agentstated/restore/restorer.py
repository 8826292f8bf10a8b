"""A restore from start to end: find the places, look at the target, plan, and only then write."""

import os
from collections.abc import Callable
from itertools import chain
from posixpath import basename, dirname

from agentstated.archive import names
from agentstated.archive.layout import Layout, unescape
from agentstated.archive.names import Point
from agentstated.archive.records import Header
from agentstated.archive.session import Session, transcript_path
from agentstated.archive.state import State
from agentstated.errors import DamagedError, RefusedError
from agentstated.fs.base import Filesystem, Write
from agentstated.paths import parents, within
from agentstated.restore import relocation
from agentstated.restore.conflicts import standings
from agentstated.restore.git.reconcile import Repositories
from agentstated.restore.options import RestoreOptions, RestoreReport
from agentstated.restore.plan import Plan, decide, is_folder
from agentstated.restore.target import TargetItem, TargetScan
from agentstated.restore.users import Accounts
from agentstated.restore.versions import Versions
from agentstated.restore.writes import Progress, file_steps, folder_steps
from agentstated.runtimes.container import Container
from agentstated.settings import MIB, Settings
from agentstated.state.ledger import note_restore

__all__ = ["RestoreOptions", "RestoreReport", "restore"]

_NO_ID = 2**32 - 1


def restore(
    settings: Settings,
    session: Session,
    point: Point,
    container: Container,
    fs: Filesystem,
    options: RestoreOptions,
    progress: Progress | None = None,
    image: Callable[[], Filesystem | None] = lambda: None,
) -> RestoreReport:
    """What does not arrive is in the report. Only a failure of the store or the engine raises."""
    if options.force and options.additive:
        raise RefusedError("an additive restore replaces nothing, so it cannot be forced")
    state = session.state(point)
    assert state.header
    fs.forget()
    layout = _layout(state, state.header, container, fs, options)
    report = _described(session, point, state, state.header, layout, options)

    survey = TargetScan(fs)
    items = survey.items(state, layout, options)
    # A session of included files alone has no place for one.
    transcript = survey.look(layout.absolute(transcript_path(session.id)))[0] if layout.project else ""
    if transcript in items and not options.additive:
        _add_copies(items, items[transcript], survey, container, layout, report)
    repositories = Repositories(session, state, layout, container, fs, survey, options, report)
    repositories.adjust(items)
    if options.additive:
        _spare_mounts(items, survey, container, layout, options, report)
    _drop_impossible(items, state, survey, report)
    worth = standings(items, Versions(session, state, fs), repositories, container, fs, layout, options)
    plan = decide(items, worth, survey.links, container, options)

    if not options.dry_run:
        if plan.forced:
            from agentstated.restore.backup import save

            report.saved_branch = save(settings, session, state.header, plan.forced, container, fs, layout)
        files = file_steps(plan, session, state, layout, options.touched_ns, progress)
        is_aside = session.lineage.runs[point.writer].start.lane == names.REPLACED
        if noted := not is_aside and bool(plan.writes or not options.additive):
            _note(settings, container, session, state, layout, plan)
        removals = (Write(item.path, "absent", layout.uid, layout.gid) for item in plan.removals)
        folders = folder_steps(plan, survey, container, layout)
        plan.failed.update(fs.write(chain(removals, folders, files)))
        fs.forget()
        if plan.failed and noted:
            # Capture would take a file that never arrived for one that the agent deleted.
            _note(settings, container, session, state, layout, plan)
        repositories.check()
    _add_outcome(report, plan, transcript)
    return report


def _note(
    settings: Settings, container: Container, session: Session, state: State, layout: Layout, plan: Plan
) -> None:
    arrived = (item.stored for item in chain(plan.writes, plan.unchanged) if item.path not in plan.failed)
    note_restore(settings, container.id, session.id, state, layout, state.files.keys() & arrived)


def _layout(
    state: State, header: Header, container: Container, fs: Filesystem, options: RestoreOptions
) -> Layout:
    old, source = state.layout, header.provenance
    if not (0 <= old.uid < _NO_ID and 0 <= old.gid < _NO_ID):
        raise DamagedError(f"session {header.session} is damaged: its files have no possible owner")
    if not container.created_ns and not (options.user or options.home or options.config or options.workdir):
        return old
    old_home, old_work = unescape(old.home), unescape(old.work)
    above = (f"{old.stored(folder)}/.git/" for folder in parents(old_work) if folder.startswith("/"))
    nested = tuple(above)
    passwd, group = (os.fsdecode(fs.read(f"/etc/{name}", MIB) or b"") for name in ("passwd", "group"))
    target = relocation.Placement(
        container,
        Accounts(passwd, group),
        has_home=_exists(fs, old_home),
        has_work=_exists(fs, old_work),
        work_is_nested=any(path.startswith(nested) for path in state.files),
    )
    account, kept = relocation.agent(old, source, target, options)
    work = options.workdir or relocation.working_directory(old, source, target, account.home)
    return relocation.relocated(old, target, account, kept, work and fs.resolve(work), options.config)


def _exists(fs: Filesystem, folder: str) -> bool:
    try:
        return folder.startswith("/") and fs.stat(folder) is not None
    except OSError:
        return False


def _described(
    session: Session, point: Point, state: State, header: Header, layout: Layout, options: RestoreOptions
) -> RestoreReport:
    report = RestoreReport(session.id, point.id, layout, options.dry_run)
    report.skipped = {layout.absolute(path): skip.reason for path, skip in sorted(state.skipped.items())}
    report.gaps = [f"container {name[:12]}: {why}" for name, why in header.summary.gaps.items()]
    if header.summary.lost:
        report.gaps.append(f"{header.summary.lost} path(s) could not be stored")
    report.lagging = sorted(map(layout.absolute, state.lagging))
    report.branch = next((b.name for b in session.branches if point.writer in b.writers), point.writer)
    report.other_branches = [
        branch.name
        for branch in session.branches
        if point.writer not in branch.writers and branch.lane != names.REPLACED
    ]
    return report


def _add_copies(
    items: dict[str, TargetItem],
    ours: TargetItem,
    survey: TargetScan,
    container: Container,
    layout: Layout,
    report: RestoreReport,
) -> None:
    """The CLI prefers a transcript under its own slug, and finds none if two lie under others."""
    projects = dirname(layout.anchors.get("project", "")).rstrip("/")
    for name in survey.listing(projects):
        path, found = survey.look(f"{projects}/{name}/{basename(ours.path)}")
        if found and path not in items:
            if (mount := container.mount_of(path)) and mount.shared:
                report.left[path] = (
                    "others may use this copy of the transcript; resuming in its folder finds it"
                )
            else:
                items[path] = TargetItem(path, ours.stored, None, found)


def _spare_mounts(
    items: dict[str, TargetItem],
    survey: TargetScan,
    container: Container,
    layout: Layout,
    options: RestoreOptions,
    report: RestoreReport,
) -> None:
    anchors = layout.anchors
    folders = (dirname(anchors.get("project", "")), anchors.get("temp"), anchors.get("work"))
    used = {container.mount_of(survey.real(f)) for f in folders if f and survey.listing(f.rstrip("/"))}
    # A volume may also be mounted further in, such as on one project's folder.
    inner = (m for m in container.mounts if any(f and f != "/" and within(m.path, f) for f in folders))
    used |= {mount for mount in inner if mount.type == "volume" and survey.listing(mount.path)}
    filled = set(options.filled_volumes)
    for path in list(items):
        mount = container.mount_of(path)
        if mount is None or mount.type == "tmpfs" or mount.path in filled:
            continue
        if mount.type == "bind" or mount in used:
            del items[path]
            report.left[path] = (
                "it lies in a bind mount" if mount.type == "bind" else "its volume holds state"
            )
        else:
            filled.add(mount.path)
    report.filled_volumes = frozenset(filled)


def _drop_impossible(
    items: dict[str, TargetItem], state: State, survey: TargetScan, report: RestoreReport
) -> None:
    for path, item in list(items.items()):
        if item.entry and state.thinned(item.entry):
            report.thinned.append(path)
        elif survey.unreadable and (cause := survey.unreadable.get(path)):
            report.failed[path] = cause
        else:
            continue
        del items[path]


def _add_outcome(report: RestoreReport, plan: Plan, transcript: str) -> None:
    report.conflicts |= dict(sorted(plan.conflicts.items()))
    report.failed |= dict(sorted(plan.failed.items()))
    report.left |= plan.left
    for item in reversed(plan.writes):
        if (entry := item.entry) and entry.type != "dir" and item.path not in plan.failed:
            report.written.append(item.path)
            report.size += entry.size
            if entry.masked and (hidden := tuple(n for n in entry.masked if not n.startswith("thinking:"))):
                report.masked[item.path] = hidden
    report.deleted = sorted(i.path for i in plan.removals if not i.entry and i.path not in plan.failed)
    report.forced = sorted(item.path for item in plan.forced)
    kept = [item.path for item in plan.unchanged if not is_folder(item)]
    report.unchanged = len(kept)
    report.resumable = transcript in kept or transcript in report.written
