"""Apply the retention policy. With none set, it only honours each session's own `retain` and thins old
intermediate versions of working files. Live and pinned sessions are never touched.

It exits with 3 if a damaged session had to be left alone.

examples:
  agentstated prune --dry-run
  agentstated prune --max-age 90d --files-max-age 14d --all-hosts
"""

from argparse import ArgumentParser, Namespace
from collections import Counter

from agentstated import config
from agentstated.archive.archive import Archive
from agentstated.archive.maintenance import pruning
from agentstated.cli import terminal
from agentstated.errors import Exit
from agentstated.settings import Settings
from agentstated.spool.overlay import SpooledStore
from agentstated.units import format_size

_LIMITS = (
    ("max_age", "AGE", "remove sessions this long after their last write, such as 90d"),
    ("files_max_age", "AGE", "drop their working files by then, and keep transcripts and memory"),
    ("max_per_workspace", "N", "keep the newest N sessions of each workspace"),
    ("max_size", "SIZE", "remove the oldest sessions beyond this total, such as 100GiB"),
    ("thin_after", "AGE", "drop intermediate versions of working files after this long"),
)


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="print the plan and change nothing")
    parser.add_argument("--json", action="store_true", help="print the report as an object")
    for name, metavar, text in _LIMITS:
        parser.add_argument(
            f"--{name.replace('_', '-')}", dest=f"set:retention.{name}", metavar=metavar, help=text
        )
    parser.add_argument(
        "--all-hosts",
        dest="set:retention.all_hosts",
        action="store_const",
        const=True,
        help="apply the policy to other hosts' sessions too",
    )


def run(args: Namespace, settings: Settings) -> int:
    archive = Archive.from_settings(settings)
    host, spooled = config.host_id(settings), SpooledStore(archive.store, settings.state_dir).holds
    report = pruning.prune(archive, settings.retention, host, dry_run=args.dry_run, spooled=spooled)
    if args.json:
        terminal.print_json(report)
    elif report.actions:
        terminal.print_table(
            ("WOULD" if args.dry_run else "DONE", "SESSION", "OBJECTS", "SIZE", "WHY"),
            ((a.action, a.session, a.objects, format_size(a.size), a.reason) for a in report.actions),
        )
    else:
        print("nothing to prune")
    for note in report.notes:
        terminal.warn(note)
    for reason, count in Counter(report.unthinned.values()).items():
        terminal.warn(f"cannot thin {count} {'session' if count == 1 else 'sessions'}: {reason}")
    for session, reason in report.failed.items():
        terminal.warn(f"left {session} alone: {reason}")
    return Exit.PARTIAL if report.failed else Exit.OK
