"""A restore from start to end: find the places, look at the target, plan, and only then write."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace as replace_options
from functools import partial
from itertools import chain
from posixpath import dirname

from msgspec.structs import replace

from agentstated.agents.registry import agent_named
from agentstated.agents.timeline import Moment
from agentstated.archive import names
from agentstated.archive.names import Point
from agentstated.archive.session import Session
from agentstated.archive.state import State
from agentstated.errors import RefusedError
from agentstated.fs.base import Filesystem, Write
from agentstated.paths import parents
from agentstated.redact.keyring import Keyring
from agentstated.redact.unsealer import Unsealer
from agentstated.restore import fingerprints, limits, writes
from agentstated.restore.conflicts import Classifier
from agentstated.restore.git.reconcile import Repositories
from agentstated.restore.options import RestoreOptions, RestoreReport
from agentstated.restore.plan import Plan, Verdict, decide, is_folder
from agentstated.restore.relocation import host_folder, place
from agentstated.restore.setup import SetupRestore, dependencies_to_install
from agentstated.restore.target import TargetItem, TargetScan
from agentstated.restore.undo import GIT_OBJECTS, is_git_ref, undo
from agentstated.restore.versions import Versions, leads_to
from agentstated.restore.writes import Progress
from agentstated.runtimes.container import Container
from agentstated.saver.sqlite import is_database
from agentstated.settings import Settings
from agentstated.state import ledger

__all__ = ["Restore", "RestoreOptions", "RestoreReport", "restore"]

# Opens the target's image, or gives None where there is none to read.
Image = Callable[[], Filesystem | None]


def restore(
    settings: Settings,
    session: Session,
    moment: Point | Moment,
    container: Container,
    fs: Filesystem,
    options: RestoreOptions,
    progress: Progress | None = None,
    image: Image = lambda: None,
) -> RestoreReport:
    """What does not arrive is in the report. Only a failure of the store or the engine raises."""
    if options.force and options.additive:
        raise RefusedError("an additive restore replaces nothing, so it cannot be forced")
    moment = moment if isinstance(moment, Moment) else Moment(moment)
    job = Restore(settings, session, moment, container, fs, options, image)
    if job.is_earlier and not options.additive:
        job.undo_where_ahead(session.state(job.head))
    items = job.find_items()
    plan = job.plan(items, job.classify(items))
    if not options.dry_run:
        if plan.forced:
            job.save(plan.forced)
        job.write(plan, progress)
    report = job.finish(plan)
    job.complete(report)
    return report


class Restore:
    """The stages of one restore, in the order of their use. `rewind` puts its own rules between them."""

    def __init__(
        self,
        settings: Settings,
        session: Session,
        moment: Moment,
        container: Container,
        fs: Filesystem,
        options: RestoreOptions,
        image: Image,
    ) -> None:
        point = moment.point
        self._checkpoint = moment.checkpoint(session)
        if options.here:
            options = replace_options(options, workdir=host_folder(self._checkpoint, fs, options))
        self._settings, self._session, self._moment = settings, session, moment
        self._container, self._fs, self._options, self._image = container, fs, options, image
        assert self._checkpoint.header
        self._header = self._checkpoint.header
        self.agent = agent_named(self._header.provenance.agent)
        self._keyring = Keyring.from_settings(settings)
        # A folder is for looking at, so its masks show.
        self._is_workplace = options.here or not container.is_folder
        self._unsealer = self._unsealer_for(self._checkpoint)
        # What the target is to become, and other states that it may be at now.
        self.state = self.revealed(moment.cut(session, self._checkpoint))
        self._others: Sequence[State] = ()
        self._git_options = options
        fs.forget()
        self.layout = place(self.agent, self.state, container, fs, options)
        self.scan = TargetScan(fs)

        heads = [branch.head for branch in session.branches if leads_to(session, point, branch.head)]
        self.head = next((head for head in heads if head.id == point.id), heads[0] if heads else point)
        self.is_earlier = self.head.id != point.id or moment.call is not None
        self._is_backup = session.lineage.runs[point.writer].start.lane == names.REPLACED
        self.host_folder = options.workdir if options.here else ""
        self.report = self._begin_report()

    def _unsealer_for(self, state: State) -> Unsealer:
        if not self._is_workplace:
            return Unsealer(self._keyring, state, everything=self._options.unseal)
        workspace, env = self._container.workspace.name, self._container.env
        return Unsealer(self._keyring, state, workspace=workspace, everything=self._options.unseal, env=env)

    def revealed(self, state: State) -> State:
        """The state with the secrets in its paths and link targets unsealed, as far as they may be."""
        if not any(entry.seals for entry in chain(state.files.values(), state.originals.values())):
            return state
        unsealer, state = self._unsealer_for(state), state.copy()
        state.files, state.originals = (
            {
                unsealer.path(path): replace(entry, target=unsealer.target(entry)) if entry.target else entry
                for path, entry in entries.items()
            }
            for entries in (state.files, state.originals)
        )
        state.deleted = set(map(unsealer.path, state.deleted))
        return state

    def _begin_report(self) -> RestoreReport:
        session, state, layout, point = self._session, self.state, self.layout, self._moment.point
        summary = self._header.summary
        report = RestoreReport(session.id, point.id, layout, self._options.dry_run, branch=self.head.writer)
        report.agent = self.agent.name
        report.skipped = {layout.absolute(path): skip.reason for path, skip in sorted(state.skipped.items())}
        report.gaps = [f"container {name[:12]}: {why}" for name, why in summary.gaps.items()]
        if summary.lost:
            report.gaps.append(f"{summary.lost} path(s) could not be stored")
        report.lagging = sorted(map(layout.absolute, state.lagging))
        report.doubts = list(self._moment.doubts)
        report.other_branches = [
            branch.name
            for branch in session.branches
            if branch.head != self.head and branch.lane != names.REPLACED
        ]
        return report

    def undo_where_ahead(self, head: State) -> None:
        """Undo what the session did later, if the target shows any of it."""
        head, versions = self.revealed(head), self._versions()
        later = (path for path, entry in head.files.items() if entry != self.state.files.get(path))
        files = (item for item in map(self._item, later) if item.found and not is_folder(item))
        # A fresh container holds the base's versions, which are no sign of later work.
        base = State(originals=head.originals, places=head.places)
        is_ahead = any(not (versions.in_state(i, self.state) or versions.in_state(i, base)) for i in files)
        gone = (self._item(path) for path in head.deleted - self.state.deleted)
        if is_ahead or any(not item.found and self.scan.look(dirname(item.path))[1] for item in gone):
            self.undo([head], overrules_git=False)

    def _item(self, stored: str) -> TargetItem:
        path, found = self.scan.look(self.layout.absolute(stored))
        return TargetItem(path, stored, None, found)

    def undo(self, others: Sequence[State], *, overrules_git: bool, omit: Collection[str] = ()) -> None:
        """Also undo what these states did. With `overrules_git`, a checkout that moved on is moved back."""
        self.state, unknown = undo(self.state, others)
        self._others = others
        self._options = replace_options(self._options, omit=self._options.omit.union(omit))
        self._git_options = replace_options(self._options, force=self._options.force or overrules_git)
        if "artifact" not in self._options.only:
            return
        items = [self._item(stored) for stored in sorted(unknown.keys() - self._options.omit)]
        items = [item for item in items if not GIT_OBJECTS.search(item.path)]
        later_versions = self._versions().in_history([item for item in items if item.found])
        for item in items:
            was_deleted = not item.found and any(item.stored in other.deleted for other in others)
            if was_deleted or item.path in later_versions:
                self.report.not_undone[item.path] = unknown[item.stored]

    def find_items(self) -> dict[str, TargetItem]:
        """The target's paths that are to be written or deleted, with what is there now."""
        state, layout, scan, report = self.state, self.layout, self.scan, self.report
        container, options = self._container, self._options
        items = scan.items(state, layout, options, self.agent)
        if (transcript := items.get(self.transcript)) and not options.additive:
            self._add_rivals(items, transcript)
        for path in options.inherited & items.keys():
            if (start := items[path]).entry and start.found and start.found.size < start.entry.size:
                items[path] = start._replace(found=None)
        self._attach_side_files(items)
        # A repository that is to be deleted as a whole is only files.
        doomed = {
            p.removesuffix("/HEAD") for p, i in items.items() if p.endswith("/.git/HEAD") and not i.entry
        }
        whole = {p: items.pop(p) for p in list(items) if doomed and doomed.intersection(parents(f"{p}/"))}
        self._repositories = Repositories(
            self._session, state, layout, container, self._fs, scan, self._git_options, report, self._unsealer
        )
        if self._others:
            # Other commits may need the later objects, and git ignores those that nothing needs.
            items = {p: item for p, item in items.items() if item.entry or not GIT_OBJECTS.search(p)}
        self._repositories.adjust(items, partial(self._is_own_copy, items))
        items |= whole
        left: dict[str, str] = {}
        if options.additive:
            sessions = self.agent.sessions_folder(layout)
            left, report.filled_volumes = limits.in_used_mounts(
                items, scan, container, layout, sessions, options
            )
        elif options.here:
            left = limits.outside(
                items, scan, options.workdir, self.agent.session_paths(report.session, layout)
            )
        report.left |= {path: why for path, why in left.items() if not _is_folder_entry(items[path])}
        for path, item in list(items.items()):
            if item.entry and state.thinned(item.entry):
                report.thinned.append(path)
            elif cause := scan.unreadable.get(path):
                report.failed[path] = cause
            elif path not in left:
                continue
            del items[path]
        return items

    def _is_own_copy(self, items: dict[str, TargetItem], folder: str) -> bool:
        """Whether a git folder is the one that the session stored, so that its files need no merging."""
        if self._is_backup:
            return True
        if not self._others or any(other.bases != self.state.bases for other in self._others):
            return False
        states, versions = (self.state, *self._others), self._versions()
        return all(
            any(versions.in_state(item, s) if item.found else item.stored not in s.files for s in states)
            for path, item in items.items()
            if path.startswith(f"{folder}/")
            and is_git_ref(path)
            and not _is_folder_entry(item)
            and not is_folder(item)
        )

    def last_seen(self) -> Point | None:
        """The checkpoint that this host last restored into the target, or took from it."""
        entries = ledger.Ledgers(ledger.root(self._settings), self._container.id).load(self._session.id)
        point = entries.state.point if entries else None
        run = point and self._session.lineage.runs.get(point.writer)
        return point if point and run and point.sequence <= run.last.sequence else None

    def _versions(self) -> Versions:
        return Versions(self._session, self.state, self._fs, self.agent, self._unsealer, self.last_seen)

    @property
    def transcript(self) -> str:
        """Where the main transcript goes. A session of included files alone has no place for one."""
        main = self.state.main
        has_place = main.partition("/")[0] in self.layout.anchors
        return self.scan.look(self.layout.absolute(main))[0] if has_place else ""

    def _add_rivals(self, items: dict[str, TargetItem], transcript: TargetItem) -> None:
        stored = transcript.stored
        for rival in self.agent.rival_transcripts(self.layout.absolute(stored), self.scan.listing):
            path, found = self.scan.look(rival)
            if not found or path in items:
                continue
            if self._options.here or ((mount := self._container.mount_of(path)) and mount.shared):
                why = "others may use this copy of the transcript; resuming in its folder finds it"
                self.report.left[path] = why
            else:
                items[path] = TargetItem(path, stored, None, found)

    def _attach_side_files(self, items: dict[str, TargetItem]) -> None:
        """A log that outlived its database would be applied to the restored one, and corrupt it."""
        for path, item in list(items.items()):
            if path not in items or not (sides := self.scan.side_files(item, self.state)):
                continue
            if item.found:
                head = self._fs.read(path, 16) or b""
            else:
                readable = item.entry and not self.state.thinned(item.entry)
                head = (
                    self._session.file(self.state, item.entry).read(0, 16) if item.entry and readable else b""
                )
            if is_database(head):
                items[path] = item._replace(side_files=sides)
                for side in sides:
                    items.pop(side.path, None)

    def classify(self, items: dict[str, TargetItem]) -> dict[str, Verdict]:
        return Classifier(
            self._versions(),
            (self.state, *self._others),
            self._repositories,
            self.agent,
            self._container,
            self._fs,
            self._image,
            self.layout,
            self._options,
            goes_back=self.is_earlier or bool(self._others),
        ).classify(items)

    def plan(self, items: dict[str, TargetItem], verdicts: dict[str, Verdict]) -> Plan:
        scan = self.scan
        return decide(items, verdicts, scan.links, scan.kept_folders, self._container, self._options)

    def save(self, items: Sequence[TargetItem], held: Collection[str] = ()) -> None:
        from agentstated.restore.backup import save

        target = (self._container, self._fs, self.layout, self._keyring)
        self.report.saved_branch = save(self._settings, self._session, self._checkpoint, items, *target, held)

    def write(self, plan: Plan, progress: Progress | None) -> None:
        session, layout, fs, container = self._session, self.layout, self._fs, self._container
        links = writes.hard_links(plan, container)
        files = writes.file_steps(
            plan,
            links,
            session,
            self.state,
            layout,
            self.agent,
            self._unsealer,
            self._options.touched_ns,
            progress,
        )
        if noted := not self._is_backup and bool(plan.writes or not self._options.additive):
            self._note(plan)
        removals = (Write(item.path, "absent", layout.uid, layout.gid) for item in plan.removals)
        folders = writes.folder_steps(plan, self.scan, container, layout, self._options)
        plan.failed.update(fs.write(chain(removals, folders, files)))
        fs.forget()
        marks = fingerprints.of_written(plan, fs) if self._options.before_capture else {}
        if (plan.failed or marks) and noted:
            # Capture would take a file that never arrived for one that the agent deleted.
            self._note(plan, marks)
        self.report.inexact = writes.inexact(plan, container, fs)
        self._repositories.check()

    def _note(self, plan: Plan, marks: dict[str, object] | None = None) -> None:
        """Tell capture which checkpoint it continues, as that was stored."""
        marks, items = marks or {}, chain(plan.writes, plan.unchanged)
        arrived = {i.stored for i in items if i.path not in plan.failed and i.stored not in marks}
        state, true_path = self._checkpoint, self._unsealer.path
        present = [path for path in state.files if true_path(path) in arrived]
        del arrived
        ledger.note_restore(
            self._settings, self._container.id, self._session.id, state, self.layout, present, marks
        )

    def finish(self, plan: Plan) -> RestoreReport:
        """The report, as it is with the plan carried out."""
        report, transcript = self.report, self.transcript
        report = replace(
            report,
            conflicts=report.conflicts | dict(sorted(plan.conflicts.items())),
            failed=report.failed | dict(sorted(plan.failed.items())),
            left=report.left | plan.left,
            written=[],
            masked={},
            masked_work=[],
            deleted=sorted(i.path for i in plan.removals if not i.entry and i.path not in plan.failed),
            forced=sorted(item.path for item in plan.forced),
        )
        for item in reversed(plan.writes):
            if (entry := item.entry) and entry.type != "dir" and item.path not in plan.failed:
                report.written.append(item.path)
                report.size += entry.size
                if entry.inherited:
                    report.inherited |= {item.path}
                self._add_masks(report, item)
        kept = [item for item in plan.unchanged if not is_folder(item)]
        versions = self._versions()
        for item in kept:
            if item.entry and self._unsealer.remaining(item.entry) and versions.likeness(item) == "same":
                self._add_masks(report, item)
        report.unchanged = len(kept)
        report.resumable = transcript in report.written or any(item.path == transcript for item in kept)
        return report

    def complete(self, report: RestoreReport) -> None:
        """Bring back the branch's last set-up, whatever the moment, and say what is left to do."""
        options, session, fs = self._options, self._session, self._fs
        if not self._is_workplace:
            return
        if "artifact" in options.only:
            report.todo += dependencies_to_install(report, fs)
        if options.setup and "memory" in options.only and self._settings.capture.setup:
            head = self._checkpoint if self.head.id == report.checkpoint else session.state(self.head)
            SetupRestore(session, head, self.agent, self._keyring, self._container, fs, options, report).run()

    def _add_masks(self, report: RestoreReport, item: TargetItem) -> None:
        if item.entry and item.entry.masked and (hidden := self._unsealer.remaining(item.entry)):
            report.masked[item.path] = hidden
            if self._is_workplace and item.entry.kind == "artifact":
                report.masked_work.append(item.path)


def _is_folder_entry(item: TargetItem) -> bool:
    return bool(item.entry and item.entry.type == "dir")
