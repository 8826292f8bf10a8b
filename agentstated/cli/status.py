"""Show each container and session, with its lag and backlog.

Exits 0 when a daemon is ready and healthy, 1 when it is not, and 9 when there is none.

examples:
  agentstated status
  agentstated status --json | jq .spool
"""

import os
from argparse import ArgumentParser, Namespace

from agentstated import config
from agentstated.cli import terminal
from agentstated.daemon import control
from agentstated.daemon.status import Status, StatusRequest, StoreStatus
from agentstated.daemon.systemd import SERVICE_DIR
from agentstated.errors import Exit, NoDaemonError
from agentstated.settings import Settings
from agentstated.units import format_duration, format_size


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: Namespace, settings: Settings) -> int:
    report = _ask(settings)
    if args.json:
        terminal.print_json(report)
    else:
        _print(report)
    return Exit.OK if report.ready and report.healthy else Exit.FAILED


def _ask(settings: Settings) -> Status:
    """With no daemon in the user's own default place, the system service is the one that is meant."""
    try:
        return control.ask_for(Status, settings.state_dir, StatusRequest())
    except NoDaemonError:
        places = {name: value for name, value in os.environ.items() if name in ("HOME", "XDG_STATE_HOME")}
        if (
            not os.path.isdir(SERVICE_DIR)
            or settings.state_dir != config.load(os.devnull, env=places).state_dir
        ):
            raise
    return control.ask_for(Status, f"{SERVICE_DIR}/state", StatusRequest())


def _print(report: Status) -> None:
    containers = report.containers
    if not report.healthy:
        state = terminal.paint("unhealthy", "red")
    else:
        state = terminal.paint("healthy", "green") if report.ready else terminal.paint("starting", "yellow")
    print(f"daemon   {state} (pid {report.pid})")
    for each in report.stores or [StoreStatus(report.store, [], [], report.spool)]:
        spool, whose = each.spool, f" ({', '.join(each.workspaces)})" if each.workspaces else ""
        backlog = f"{format_size(spool.size)} in {spool.objects} objects, for {format_duration(spool.lag)}"
        print(f"store    {terminal.safe(each.store + whose)}")
        print(f"backlog  {backlog if spool.objects else 'none'}")
    for label, lines in (("problem", report.problems), ("notice", report.notices)):
        for line in lines:
            print(f"{label:9}{terminal.safe(line)}")
    rows = [
        (
            c.name,
            c.access,
            s.id,
            format_duration(s.lag),
            format_size(s.backlog),
            s.lost or "",
        )
        for c in containers
        for s in c.sessions
    ]
    if rows:
        print()
        terminal.print_table(("CONTAINER", "ACCESS", "SESSION", "LAG", "BACKLOG", "NOT STORED"), rows)
    print()
    print(f"containers: {len(containers)}, with sessions: {sum(bool(c.sessions) for c in containers)}")
    for container in containers:
        name = terminal.safe(container.name)
        if container.left_alone:
            print(
                f"{name}: left alone {container.left_alone} sessions that ran elsewhere; "
                "`sync --claude-dir` imports them"
            )
        if container.exposure:
            print(terminal.paint(f"{name} is exposed: {terminal.safe(container.exposure)}", "yellow"))
