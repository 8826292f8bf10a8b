"""What `restore` and `rewind` share: naming the target, and printing the report."""

import os
import shlex
from argparse import Namespace

import msgspec

from agentstated.agents.registry import agent_named
from agentstated.archive.layout import unescape
from agentstated.cli import terminal
from agentstated.errors import Exit
from agentstated.jobs.target import Target
from agentstated.restore.report import LISTED, report_lines, todo_line
from agentstated.restore.restorer import RestoreReport
from agentstated.runtimes.container import Container
from agentstated.settings import Settings
from agentstated.units import format_size


def target(args: Namespace, settings: Settings) -> Target:
    return Target(settings, args.container, getattr(args, "to", None), args.workspace)


def print_report(report: RestoreReport, args: Namespace, container: Container, heading: str) -> int:
    """Returns the exit code. `heading` says what was done, and is followed by the session's id."""
    resume = _resume_command(report, container, here=args.here) if report.resumable else None
    undo = _undo_command(report, args) if report.saved_branch else None
    differences = report_lines(report, limit=None if args.dry_run else LISTED)
    if args.json:
        terminal.print_json(
            msgspec.structs.asdict(report) | {"partial": report.partial, "resume": resume, "undo": undo}
        )
    else:
        lines = []
        if args.dry_run:
            lines += [f"would write: {path}" for path in report.written]
            lines += [f"would delete: {path}" for path in report.deleted]
            lines += [f"would save and replace: {path}" for path in report.forced]
        lines.append(
            f"{heading} session {report.session} at checkpoint {report.checkpoint}: "
            f"{len(report.written):,} written ({format_size(report.size)}), "
            f"{len(report.deleted):,} deleted, {report.unchanged:,} already there."
        )
        lines += differences
        if report.conflicts and not args.force:
            lines.append("--force saves conflicting files, and then replaces them.")
        if undo:
            lines.append(f"What was replaced is saved. To undo: {undo}")
        lines += todo_line([report])
        if resume and not report.dry_run:
            lines.append(f"To resume: {resume}")
        for line in lines:
            print(terminal.safe(line))
    # Whoever sends the output elsewhere must still hear of them.
    if args.json or not os.path.sameopenfile(1, 2):
        for line in differences:
            terminal.warn(line)
    return Exit.PARTIAL if report.partial else Exit.OK


def _undo_command(report: RestoreReport, args: Namespace) -> str:
    where = [args.container] if args.container else ["--here"] if args.here else ["--to", args.to, "--unseal"]
    words = ["agentstated", "restore", report.session, *where, "--branch", report.saved_branch, "--force"]
    words += (f"--{name.replace('_', '-')}={value}" for name, value in args.overrides.items())
    return shlex.join([*words, *([f"--config={args.config}"] if args.config else [])])


def _resume_command(report: RestoreReport, container: Container, *, here: bool) -> str:
    layout, agent = report.layout, agent_named(report.agent)
    work, home = unescape(layout.work) or "/", unescape(layout.home)
    if container.is_folder and not here:
        # The home and the other paths lie under the folder.
        root = container.name.rstrip("/")
        work, layout = root + work, msgspec.structs.replace(layout, config=root + layout.config)
    argv, variables = agent.resume_command(report.session, layout)
    if container.is_folder:
        assignments = (f"{name}={shlex.quote(value)}" for name, value in variables.items())
        return " ".join([f"cd {shlex.quote(work)} &&", *assignments, shlex.join(argv)])
    flags = ["-it", "-u", str(layout.uid), "-w", work, *(("-e", f"HOME={home}") if home else ())]
    for name, value in variables.items():
        if container.env.get(name) != value:
            flags += ["-e", f"{name}={value}"]
    command = shlex.join(["docker", "exec", *flags, container.name, *argv])
    return command if container.is_live else f"docker start {container.name} && {command}"
