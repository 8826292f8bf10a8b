"""Putting a target's conversation and files back to a moment, after saving what they are now."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from math import inf
from stat import S_ISDIR

from agentstated.agents.registry import is_agent_process
from agentstated.agents.timeline import Call, Moment, Timeline
from agentstated.archive.records import Entry
from agentstated.archive.session import Session
from agentstated.archive.state import State
from agentstated.errors import RefusedError
from agentstated.fs.base import Filesystem, Process
from agentstated.paths import parents, within
from agentstated.restore.options import RestoreOptions, RestoreReport
from agentstated.restore.plan import Plan, Verdict, is_folder
from agentstated.restore.restorer import Image, Restore
from agentstated.restore.target import TargetItem, is_agent_file, is_working_path
from agentstated.restore.undo import is_git_ref
from agentstated.restore.versions import leads_to
from agentstated.restore.writes import Progress
from agentstated.runtimes.container import Container
from agentstated.saver.file_saver import same_version
from agentstated.settings import Settings

NOT_THE_AGENTS = "it was changed while no session ran"
_BOTH = "the session changed it after that moment, and so did someone else"
_GIT_MOVED = "git's state was changed while no session ran"
_UNKNOWN = (Verdict.PRECIOUS, Verdict.UNSAVABLE)
_KEPT_ASIDE = "/refs/agentstated/replaced/"
# A transcript that was last written this many seconds from its last line shares a clock with the files.
_SAME_CLOCK = 60
# The search for files that the session never saw gives up after this many entries.
_MOST_SCANNED = 100_000


def rewind(
    settings: Settings,
    session: Session,
    moment: Moment,
    container: Container,
    fs: Filesystem,
    options: RestoreOptions,
    progress: Progress | None = None,
    image: Image = lambda: None,
    processes: Callable[[], Iterable[Process]] | None = None,
) -> RestoreReport:
    """If it cannot be exact and is not forced, nothing changes, and the report is that of a dry run."""
    job = Restore(settings, session, moment, container, fs, options, image)
    _refuse_if_running((processes or fs.processes)(), job.host_folder)
    timeline = moment.timeline
    if timeline is None or timeline.state.point != job.head:
        timeline = Timeline(session, session.state(job.head))
    then, report = job.state, job.report
    others, idle = _later_states(job, session, timeline)
    job.undo(others, overrules_git=True, omit={path for path in idle if "/.git/" not in path})
    items = job.find_items()
    _judge_lost_commits(job, items, others, forced=options.force)
    verdicts = _judge(job, items, then, others, idle)
    spared = _deleted_while_idle(job, items, timeline, others[0])
    spared += [job.layout.absolute(path) for path in sorted(idle) if "/.git/" not in path]
    spared += _unseen_files(job, items, others, timeline, container)
    for path in spared:
        items.pop(path, None)
        report.left[path] = NOT_THE_AGENTS
    _add_unstored(job, then, others[0])

    plan = job.plan(items, verdicts)
    for path in plan.conflicts:
        if verdicts.get(path) is Verdict.PRECIOUS:
            plan.conflicts[path] = _GIT_MOVED if "/.git/" in path else _BOTH
    lagging = [job.layout.absolute(path) for path in then.lagging if is_working_path(path)]
    report.doubts += [f"{path} had changed, and was not yet stored" for path in lagging[:1]]
    if options.dry_run or (job.finish(plan).partial and not options.force):
        report.dry_run = True
        return job.finish(plan)
    if changed := _changed(plan):
        held = {item.path for item in changed if verdicts.get(item.path) is Verdict.EXPENDABLE}
        job.save(changed, held)
    job.write(plan, progress)
    return job.finish(plan)


def _refuse_if_running(processes: Iterable[Process], folder: str) -> None:
    """On the host, only an agent that works in the folder counts."""
    for process in processes:
        if is_agent_process(process.argv) and (not folder or within(process.cwd or "", folder)):
            raise RefusedError(f"the agent is still running there, as process {process.pid}: end it first")


def _later_states(job: Restore, session: Session, timeline: Timeline) -> tuple[list[State], set[str]]:
    """The head, then any other state that the target may be at; and the paths that others wrote in them."""
    then, head = job.state, job.revealed(timeline.state)
    others, idle = [head], _changed_while_idle(timeline, then, head)
    # An earlier restore or rewind may have left the target elsewhere, or on another branch.
    if (point := job.last_seen() or session.at(None)).id != job.head.id:
        state = session.state(point)
        others.append(job.revealed(state))
        if leads_to(session, point, job.head):
            # The session may later have deleted what someone else had written by then.
            idle |= _changed_while_idle(timeline, then, others[-1]) - _changed_since(others[-1], head)
        else:
            # Until its first call of its own, that branch's past is this one's.
            theirs = Timeline(session, state)
            own = (call.began[0] for call in theirs.calls.values() if call.id not in timeline.calls)
            idle |= _changed_while_idle(timeline, then, others[-1], until=min(own, default=inf))
            idle |= _changed_while_idle(theirs, then, others[-1])
    return others, idle


def _judge(
    job: Restore, items: dict[str, TargetItem], then: State, others: Sequence[State], idle: set[str]
) -> dict[str, Verdict]:
    """A restore's verdicts, but a path that the session left alone after the moment stays as it is."""
    transcript = job.scan.look(job.transcript)[1] if job.transcript else None
    sizes = {entry.size for state in others if (entry := state.files.get(state.main))}
    is_current = bool(transcript and transcript.size in sizes)
    settled = {path for path, item in items.items() if _is_settled(item, then, others)}
    unchanged = {path for path in settled if _looks_unchanged(items[path])}
    changed = {path: item for path, item in items.items() if path not in unchanged}
    verdicts = job.classify(changed) | dict.fromkeys(unchanged, Verdict.SAME)
    for path, item in changed.items():
        verdict = verdicts.get(path)
        if is_git_ref(path):
            if item.stored in idle and verdict is Verdict.EXPENDABLE:
                verdicts[path] = Verdict.PRECIOUS
        elif "/.git/" in path:
            # Git rewrites its index and its like even when it is only asked to look.
            if verdict is Verdict.PRECIOUS:
                verdicts[path] = Verdict.SAME if path in settled else Verdict.EXPENDABLE
        elif path in settled and (verdict in _UNKNOWN or (is_current and not item.found)):
            del items[path]
            job.report.left[path] = NOT_THE_AGENTS
            job.scan.kept_folders.add(path.rpartition("/")[0])
    return verdicts


def _deleted_while_idle(
    job: Restore, items: Mapping[str, TargetItem], timeline: Timeline, head: State
) -> list[str]:
    """The paths that outlived the agent's last work on their folder, and that a later checkpoint lacks."""
    by_call: dict[Call, list[TargetItem]] = {}
    last_call = cache(lambda time: timeline.last_ended((time, 0)) if timeline.was_idle(time) else None)
    for path, item in items.items():
        if item.found or item.stored in head.files or is_agent_file(item) or "/.git/" in path:
            continue
        # A deletion leaves no time but that of the folder.
        folder = next(filter(None, (job.scan.look(folder)[1] for folder in parents(path))), None)
        if folder and (call := last_call(folder.mtime_ns / 1e9)):
            by_call.setdefault(call, []).append(item)
    paths = []
    for call, missing in by_call.items():
        state = job.revealed(timeline.session.state(timeline.after(call)))
        of_the_base = (head.deleted & head.originals.keys()) - state.deleted
        paths += [item.path for item in missing if item.stored in state.files or item.stored in of_the_base]
    return sorted(paths)


def _changed_while_idle(timeline: Timeline, then: State, head: State, until: float = inf) -> set[str]:
    """The stored paths whose last version was written after the moment, between one turn and the next."""
    assert then.header
    files = {path: entry for path, entry in head.files.items() if entry.kind in ("artifact", "memory")}
    later = {
        path: entry.mtime_ns / 1e9
        for path, entry in files.items()
        if entry.type != "dir" and then.header.time < entry.mtime_ns / 1e9 < until
        if not any(_is_same(entry, known.get(path)) for known in (then.files, head.originals))
    }
    main = timeline.state.files.get(head.main)
    same_clock = (main and abs(main.mtime_ns / 1e9 - timeline.ended) < _SAME_CLOCK) or any(
        timeline.began <= (time := entry.mtime_ns / 1e9) <= timeline.ended and not timeline.was_idle(time)
        for entry in files.values()
    )
    if not (timeline.calls and same_clock):
        return set()
    return {path for path, time in later.items() if timeline.was_idle(time)}


def _changed_since(earlier: State, head: State) -> set[str]:
    return {path for path, entry in head.files.items() if not _is_same(entry, earlier.files.get(path))}


def _is_same(entry: Entry, other: Entry | None) -> bool:
    return other is not None and same_version(entry, other)


def _judge_lost_commits(
    job: Restore, items: dict[str, TargetItem], others: Sequence[State], *, forced: bool
) -> None:
    """In a clone, a commit that loses its branch gets a ref of its own. The session's need none."""
    for path in [path for path in items if _KEPT_ASIDE in path and not items[path].found]:
        folder, _, key = path.partition(_KEPT_ASIDE)
        stored = job.layout.stored(f"{folder}/objects/{key[:2]}/{key[2:]}")
        is_ours = any(stored in state.files for state in others)
        if is_ours:
            del items[path]
        elif not forced:
            job.report.conflicts[folder] = f"commit {key[:12]} was made while no session ran"
        if is_ours or not forced:
            job.report.notes = [note for note in job.report.notes if key not in note]


def _is_settled(item: TargetItem, then: State, others: Sequence[State]) -> bool:
    """Whether the session left the path alone after the moment."""
    if entry := then.files.get(item.stored):
        return item.data is None and all(_is_same(entry, state.files.get(item.stored)) for state in others)
    return all(item.stored in state.deleted for state in (then, *others))


def _looks_unchanged(item: TargetItem) -> bool:
    """A settled file stays whether or not it has changed, so this only spares reading it."""
    entry, found = item.entry, item.found
    if not (entry and found and entry.type == "file") or is_folder(item) or entry.hard_link:
        return False
    return (found.size, found.mtime_ns) == (entry.size, entry.mtime_ns)


def _unseen_files(
    job: Restore,
    items: Mapping[str, TargetItem],
    states: Sequence[State],
    timeline: Timeline,
    container: Container,
) -> Iterator[str]:
    """The files in the working directory that are newer than the conversation, and that it never stored."""
    header = timeline.state.header
    if not (header and job.transcript and (transcript := job.scan.look(job.transcript)[1])):
        return
    # In another place than the session ran in, all files may be newer than it, but not than its restore.
    ran_here = header.provenance.container == container.short_id
    since_ns = max(0 if ran_here else transcript.mtime_ns, int(timeline.ended * 1e9))
    layout = job.layout
    work, home = layout.anchors.get("work", ""), layout.anchors.get("home", "")
    skipped = {layout.absolute(path) for state in states for path in state.skipped}
    pending, room = [work] if work and not within(home or "/", work) else [], _MOST_SCANNED
    while pending and room > 0:
        folder = pending.pop()
        for name, found in (listing := job.scan.listing(folder)).items():
            path = f"{folder}/{name}"
            if name == ".git" or path in skipped:
                continue
            if S_ISDIR(found.mode):
                pending.append(path)
            elif found.mtime_ns > since_ns and path not in items:
                yield path
        room -= len(listing)


def _add_unstored(job: Restore, then: State, head: State) -> None:
    """What came later and was never stored cannot be saved, so it stays."""
    for stored in sorted(head.skipped.keys() - then.skipped.keys() - then.files.keys()):
        path, found = job.scan.look(job.layout.absolute(stored))
        if found:
            skip = head.skipped[stored]
            outcome = job.report.not_undone if skip.lost else job.report.left
            outcome[path] = f"it was never stored: {skip.reason}"


def _changed(plan: Plan) -> list[TargetItem]:
    """What the backup needs in order to undo the plan. A database is saved with its log applied."""
    sides = {side.path for item in (*plan.removals, *plan.writes) for side in item.side_files}
    changed = {item.path: item for item in (*plan.removals, *plan.writes) if item.path not in sides}
    return list(changed.values())
