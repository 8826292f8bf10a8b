"""Describe a session: where it ran, its branches, its token use, and what was and was not kept.

examples:
  agentstated show latest
  agentstated show 3f2a --files
  agentstated show 3f2a --checkpoints
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence

from agentstated.archive.records import KINDS, Provenance
from agentstated.cli import selection, terminal
from agentstated.cli.filters import local_time
from agentstated.errors import Exit
from agentstated.review import details
from agentstated.review.details import BranchDetails, Details, Step
from agentstated.review.files import File
from agentstated.settings import Settings
from agentstated.units import format_duration, format_size

SHOWN = 20
_NAMED_IN_A_STEP = 3


def configure(parser: ArgumentParser) -> None:
    selection.add_session(parser)
    parser.add_argument("--files", action="store_true", help=f"every file, not the first {SHOWN} of a list")
    parser.add_argument("--checkpoints", action="store_true", help="list the history instead")
    limit = format_size(details.SCAN_LIMIT)
    parser.add_argument("--scan", action="store_true", help=f"read the transcripts even if they pass {limit}")
    parser.add_argument("--json", action="store_true", help="print it all as JSON")


def run(args: Namespace, settings: Settings) -> int:
    session, point = selection.chosen(args, settings)
    if args.checkpoints:
        steps = details.steps(session, point)
        if args.json:
            terminal.print_json(list(steps))
        else:
            terminal.print_table(("CHECKPOINT", "TIME", "CONTAINER", "SIZE", "CHANGES"), map(_step, steps))
        return Exit.OK
    found = details.describe(session, point, scan_limit=None if args.scan else details.SCAN_LIMIT)
    if args.json:
        terminal.print_json(found)
    else:
        _print(found, None if args.files else SHOWN)
    if found.problem:
        terminal.warn(found.problem)
    return Exit.DAMAGED if found.problem else Exit.OK


def _print(found: Details, limit: int | None) -> None:
    def section(
        title: str, heading: Sequence[str], rows: Sequence[Sequence[object]], cut: bool = True
    ) -> None:
        if rows:
            shown = rows[:limit] if cut else rows
            print(f"\n{terminal.paint(title, 'cyan')}")
            terminal.print_table(heading, shown, "  ")
            if len(shown) < len(rows):
                print(f"  and {len(rows) - len(shown)} more: --files lists them")

    for label, value in _facts(found):
        if value:
            print(terminal.paint(f"{label:<11}", "bold"), terminal.safe(value))
    section("Gaps", ("CONTAINER", "WHY ITS END MAY BE MISSING"), list(found.gaps.items()), cut=False)
    heading = ("BRANCH", "LAST ACTIVITY", "WORKSPACE", "CONTAINER", "STATE")
    section("Branches", heading, [_branch(branch) for branch in found.branches], cut=False)
    models = [
        (use.model, use.messages, *(f"{n:,}" for n in (t.input, t.output, t.cache_read, t.cache_write)))
        for use in found.models
        for t in [use.tokens]
    ]
    section(
        "Tokens", ("MODEL", "MESSAGES", "INPUT", "OUTPUT", "CACHE READ", "CACHE WRITE"), models, cut=False
    )
    for kind in KINDS:
        title = f"{kind.capitalize()} files: {found.kinds[kind].files}, {format_size(found.kinds[kind].size)}"
        section(title, ("SIZE", "PATH"), [_file(file) for file in found.files if file.kind == kind])
    bases = [(top, base.kind, base.id, base.note) for top, base in found.bases.items()]
    section("Bases: the stored files are a difference from these", ("FOLDER", "BASE", "ID", ""), bases)
    section("Lagging: changed since the version stored here", ("PATH",), [(p,) for p in found.lagging])
    section("Deleted", ("PATH",), [(path,) for path in found.deleted])
    for title, lost in (("Lost: these should have been stored", True), ("Left out", False)):
        section(title, ("PATH", "WHY"), [(s.path, s.reason) for s in found.skipped if s.lost == lost])
    secrets = [
        (path, *name.rpartition("thinking:")) for path, names in found.masked.items() for name in names
    ]
    section("Masked", ("PATH", "SECRET"), [(path, name) for path, _, left, name in secrets if not left])
    exposed = [(path, name) for path, _, left, name in secrets if left]
    section(
        "Not masked, as they lie in signed thinking: rotate these", ("PATH", "SECRET"), exposed, cut=False
    )
    section("Thinned by prune", ("PATH",), [(path,) for path in found.thinned])
    missing = [(absence.path, absence.reason) for absence in found.missing]
    section("Named by the transcript, but not in the archive", ("PATH", "WHY"), missing, cut=False)
    if found.unscanned and not found.problem:
        size = format_size(found.unscanned)
        print(f"\n{size} of transcripts were not read: --scan adds token use and missing files")


def _facts(found: Details) -> Iterator[tuple[str, str]]:
    # Until its end is read, a session may be one whose container went unseen.
    whole = f"captured up to {local_time(found.time)}" if found.live else "complete"
    missing = found.gaps or any(absence.lost for absence in found.skipped)
    sound = found.complete or (found.live and not missing)
    states = ["live" if found.live else "ended", whole if sound else "incomplete"]
    yield "Session", found.id
    yield "Title", found.title
    if found.pending:
        states.append("pending in this host's spool")
    if found.pinned:
        states.append("pinned")
    yield "State", ", ".join(states)
    yield "Agent", found.agent
    yield "Workspace", found.workspace
    yield "Directory", found.working_directory
    yield "Host", found.provenance.host
    yield "Container", _container(found.provenance)
    yield "Image", found.provenance.image
    yield "Tags", " ".join(f"{key}={value}" for key, value in found.tags.items())
    yield "Retain", "" if found.retain is None else format_duration(found.retain)
    yield "Checkpoint", f"{found.checkpoint}, {local_time(found.time)}"
    yield "Digest", found.digest
    yield "Size", format_size(found.size)
    yield "Bad lines", ", ".join(f"{count} {fault}" for fault, count in sorted(found.passed_over.items()))


def _container(provenance: Provenance) -> str:
    return " ".join(filter(None, (provenance.name, provenance.container[:12])))


def _branch(branch: BranchDetails) -> tuple[str, ...]:
    notes = [
        "live" if branch.live else "closed" if branch.closed else "never closed",
        *(name for name in ("foreign", "replaced", "chosen") if getattr(branch, name)),
        *filter(None, [branch.problem]),
    ]
    origin = branch.provenance or Provenance("", "")
    return (
        branch.name,
        local_time(branch.last_activity),
        origin.workspace,
        _container(origin),
        ", ".join(notes),
    )


def _file(file: File) -> tuple[str, str]:
    if file.type == "file":
        return format_size(file.size), file.path
    return "", f"{file.path}/" if file.type == "dir" else f"{file.path} -> {file.target}"


def _step(step: Step) -> tuple[str, ...]:
    notes = []
    for verb in ("written", "appended", "removed", "skipped"):
        if paths := getattr(step, verb):
            rest = len(paths) - _NAMED_IN_A_STEP
            names = ", ".join(path.rpartition("/")[2] for path in paths[:_NAMED_IN_A_STEP])
            notes.append(f"{verb}: {names} and {rest} more" if rest > 0 else f"{verb}: {names}")
    summary = "; ".join([*notes, "closed"] if step.closed else notes)
    return step.id, local_time(step.time), _container(step.provenance), format_size(step.size), summary
