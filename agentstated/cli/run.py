"""Like `docker run --rm`, but state is restored before the start and stored before the removal.

It exits as the container did, or with 124 if the state could not be stored: the container is then kept.

examples:
  agentstated run -- -it -e ANTHROPIC_API_KEY my-image claude
  agentstated run --workspace shop --restore latest -- my-image claude -p --continue 'Carry on'
  agentstated run --tag run=42 --deadline 30s --leftovers leftovers.tar -- my-image ./agent.sh
"""

from argparse import REMAINDER, ArgumentParser, Namespace

from agentstated.cli import capturing, terminal
from agentstated.errors import UsageError
from agentstated.runtimes import runner_label
from agentstated.runtimes.docker import run_args
from agentstated.settings import Settings


def configure(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] -- DOCKER-RUN-ARGS"
    parser.add_argument("--workspace", metavar="NAME", help="as the label agentstated.workspace")
    parser.add_argument("--restore", metavar="SESSION", help="an id, or `latest` in the workspace")
    capturing.add_options(parser)
    parser.add_argument(
        "docker", nargs=REMAINDER, metavar="DOCKER-RUN-ARGS", help="what follows `docker run`"
    )


def run(args: Namespace, settings: Settings) -> int:
    from agentstated.cli.cancellation import Cancellation, CancelledError
    from agentstated.cli.job import Job
    from agentstated.runtimes.docker import run_cli
    from agentstated.runtimes.labels import RESTORE, WORKSPACE

    if args.docker[:1] != ["--"]:
        raise UsageError("put -- before Docker's arguments, as in `agentstated run -- IMAGE`")
    for flag in ("workspace", "restore"):
        if getattr(args, flag) == "":
            raise UsageError(f"--{flag} is empty: give it a value, or omit it")
    labels = {WORKSPACE: args.workspace, RESTORE: args.restore}
    labels = {key: value for key, value in labels.items() if value} | {
        runner_label.LABEL: runner_label.label(settings)
    }
    arguments = run_args.parse(args.docker[1:]).labelled(labels)
    options, budget = capturing.options(args, settings), capturing.budget(args)
    run_cli.use_context()
    try:
        signals = Cancellation(budget, proxy=arguments.switch("--sig-proxy", default=True))
        with capturing.open_pipeline(settings, budget) as pipeline:
            return Job(args, pipeline, options, budget, signals).run(arguments)
    except CancelledError as cancelled:
        terminal.warn("cancelled before the container started")
        return cancelled.exit_code
