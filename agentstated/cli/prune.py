"""Apply the retention policy. With none set, it only honours each session's own `retain` and thins old
intermediate versions of working files. Live and pinned sessions are never touched.

It exits with 3 if a damaged session had to be left alone.

examples:
  agentstated prune --dry-run
  agentstated prune --workspace acme/shop --max-per-workspace 20
  agentstated prune --max-age 90d --files-max-age 14d --all-hosts
"""

from argparse import ArgumentParser, Namespace
from collections import Counter

from agentstated import config
from agentstated.archive.archive import Archive
from agentstated.archive.maintenance import pruning
from agentstated.cli import terminal
from agentstated.cli.tenants import EachStore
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
    parser.add_argument("--workspace", metavar="NAME", help="only this workspace's sessions")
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
    def prune(own: Settings) -> pruning.PruneReport:
        archive = Archive.from_settings(own)
        host, spooled = config.host_id(own), SpooledStore(archive.store, own.state_dir).holds
        return pruning.prune(
            archive, own.retention, host, dry_run=args.dry_run, spooled=spooled, workspace=args.workspace
        )

    report, stores = pruning.PruneReport(args.dry_run), EachStore(settings, prune)
    for part in stores:
        report.add(part)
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
    return stores.exit_code or (Exit.PARTIAL if report.failed else Exit.OK)
