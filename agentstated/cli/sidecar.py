"""Run beside an agent in its Kubernetes pod: restore, report ready, capture, and store the end at SIGTERM.

Mount each of the agent's volumes under --root at the path that the agent has it, and run as the agent's user.
Give the agent's variables, its secrets above all, with AGENT_ before their names.

examples:
  agentstated sidecar --root /pod --workspace shop --restore latest --ready-file /run/agentstated/ready
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from agentstated.cli import capturing
from agentstated.jobs.deadline import Deadline
from agentstated.settings import DAY, Settings


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--root", metavar="DIR", required=True, help="the folder that stands for the agent's /"
    )
    capturing.add_restore_options(parser, needs_workspace=True)
    parser.add_argument("--ready-file", metavar="FILE", type=Path, help="made once the agent may start")
    capturing.add_options(parser, needs_session=False)


def run(args: Namespace, settings: Settings) -> int:
    from agentstated.jobs.sidecar import Sidecar

    labels = capturing.restore_labels(args)
    # The spool goes with the pod, so by default a failing store is tried until we are killed.
    deadline = Deadline(capturing.seconds(args.deadline, "--deadline") or DAY, leftovers=bool(args.leftovers))
    with capturing.open_job(args, settings, capturing.options(args, settings), deadline) as job:
        return Sidecar(job, args.root, args.ready_file).run(args.workspace, labels)
