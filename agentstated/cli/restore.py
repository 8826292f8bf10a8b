"""Put a session's transcript, memory and files into a container, or into a folder that stands for its `/`.

Nothing is overwritten that exists nowhere else. The exit code is 3 if something could not be restored.

examples:
  agentstated restore latest my-container
  agentstated restore 3f2a --to ./recovered --at 2027-01-31T14:30
  agentstated restore 3f2a my-container --only transcript,memory --dry-run
"""

import gc
import os
import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from agentstated import config
from agentstated.agents.claude.paths import absolute
from agentstated.archive.layout import unescape
from agentstated.archive.records import KINDS, Kind
from agentstated.cli import selection, terminal
from agentstated.errors import Exit, RefusedError, UsageError
from agentstated.fs.base import Filesystem
from agentstated.restore.report import LISTED, partial_line, report_lines
from agentstated.restore.restorer import RestoreOptions, RestoreReport, restore
from agentstated.runtimes.container import Container
from agentstated.settings import Settings
from agentstated.spool.overlay import open_archive
from agentstated.units import format_size


def configure(parser: ArgumentParser) -> None:
    selection.add_session(parser)
    parser.add_argument("container", metavar="CONTAINER", nargs="?", help="running, created or stopped")
    parser.add_argument("--to", metavar="DIR", help="restore into this folder instead")
    parser.add_argument("--only", metavar="KINDS", help=f"some of {','.join(KINDS)}")
    parser.add_argument("--force", action="store_true", help="replace conflicting files, after saving them")
    parser.add_argument("--dry-run", action="store_true", help="show what would change, and change nothing")
    parser.add_argument("--workdir", metavar="DIR", help="the agent's working directory in the target")
    parser.add_argument("--user", metavar="USER[:GROUP]", help="who will run the agent in the target")
    parser.add_argument("--json", action="store_true", help="print the whole report as JSON")


def run(args: Namespace, settings: Settings) -> int:
    if bool(args.container) == bool(args.to):
        raise UsageError("name either a container or a folder with --to; see `agentstated restore --help`")
    if args.workdir is not None and not absolute(args.workdir):
        raise UsageError(f"--workdir takes an absolute path in the target, not {args.workdir!r}")
    # A plan is many small records that all live until the end, so looking for cycles among them is wasted.
    gc.set_threshold(200_000)
    options = RestoreOptions(
        force=args.force,
        dry_run=args.dry_run,
        only=_kinds(args.only),
        workdir=absolute(args.workdir) or "",
        user=args.user or "",
    )
    if args.to:
        session, point = selection.chosen(args, settings)
        target = _folder(args, settings)
    else:
        from agentstated.runtimes.factory import open_runtime

        engine = open_runtime(config.host_id(settings))
        container = engine.inspect(args.container)
        workspace = _workspace(container, args.workspace)
        session = open_archive(settings).find(args.session, workspace)
        point = session.at(args.at, args.branch, workspace)

        @contextmanager
        def attached() -> Iterator[tuple[Container, Filesystem]]:
            with engine.attach(container, settings.access) as access:
                access.found_state()
                yield access.container, access.filesystem

        target = attached()
    with target as (container, fs), terminal.Progress("restoring") as progress:
        report = restore(settings, session, point, container, fs, options, progress.update)
    resume = _resume_command(report, container) if report.resumable else None
    if args.json:
        terminal.print_json(msgspec.structs.asdict(report) | {"partial": report.partial, "resume": resume})
    else:
        _print(report, args, resume)
    if report.partial:
        terminal.warn(partial_line(report))
    return Exit.PARTIAL if report.partial else Exit.OK


def _kinds(text: str | None) -> frozenset[Kind]:
    named = set(KINDS) if text is None else {name.strip() for name in text.split(",")}
    if unknown := sorted(named.difference(KINDS)):
        raise UsageError(f"--only takes some of {','.join(KINDS)}, not {unknown[0]!r}")
    return frozenset(kind for kind in KINDS if kind in named)


def _workspace(container: Container, asked: str | None) -> str | None:
    if container.workspace.origin != "label":
        return asked
    if asked not in (None, container.workspace.name):
        raise RefusedError(
            f"{container.name} is labelled with workspace {container.workspace.name}, not {asked}"
        )
    return container.workspace.name


@contextmanager
def _folder(args: Namespace, settings: Settings) -> Iterator[tuple[Container, Filesystem]]:
    from agentstated.fs.local import LocalFilesystem
    from agentstated.runtimes.folder import folder_container

    container = folder_container(args.to, args.workspace, config.host_id(settings))
    if args.dry_run and not os.path.lexists(args.to):
        from tempfile import TemporaryDirectory

        with TemporaryDirectory() as empty, LocalFilesystem.of_folder(empty) as fs:
            yield container, fs
        return
    if not os.path.lexists(args.to):
        os.makedirs(args.to)
    with LocalFilesystem.of_folder(args.to) as fs:
        yield container, fs


def _resume_command(report: RestoreReport, container: Container) -> str:
    layout = report.layout
    work, home, folder = unescape(layout.work) or "/", unescape(layout.home), unescape(layout.config)
    claude = ["claude", "--resume", report.session]
    if not container.created_ns:
        root = container.name.rstrip("/")
        work, folder = shlex.quote(root + work), shlex.quote(root + folder)
        return f"cd {work} && CLAUDE_CONFIG_DIR={folder} {shlex.join(claude)}"
    flags = ["-it", "-u", str(layout.uid), "-w", work, *(("-e", f"HOME={home}") if home else ())]
    if folder != f"{home.rstrip('/')}/.claude" and folder != container.env.get("CLAUDE_CONFIG_DIR"):
        flags += ["-e", f"CLAUDE_CONFIG_DIR={folder}"]
    command = shlex.join(["docker", "exec", *flags, container.name, *claude])
    return (
        command if container.state in ("running", "paused") else f"docker start {container.name} && {command}"
    )


def _print(report: RestoreReport, args: Namespace, resume: str | None) -> None:
    lines = []
    if report.dry_run:
        lines += [f"would write: {path}" for path in report.written]
        lines += [f"would delete: {path}" for path in report.deleted]
        lines += [f"would save and replace: {path}" for path in report.forced]
    lines.append(
        f"{'Would restore' if report.dry_run else 'Restored'} session {report.session} at checkpoint "
        f"{report.checkpoint}: {len(report.written):,} written ({format_size(report.size)}), "
        f"{len(report.deleted):,} deleted, {report.unchanged:,} already there."
    )
    lines += report_lines(report, limit=None if report.dry_run else LISTED)
    if report.conflicts and not args.force:
        lines.append("--force saves conflicting files, and then replaces them.")
    if report.saved_branch:
        where = ["--to", args.to] if args.to else [args.container]
        again = ["agentstated", "restore", report.session, *where, "--branch", report.saved_branch]
        lines.append(f"Saved and replaced {len(report.forced):,}. To get those back: {shlex.join(again)}")
    if resume and not report.dry_run:
        lines.append(f"To resume: {resume}")
    for line in lines:
        print(terminal.safe(line))
