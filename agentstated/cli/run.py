"""Like `docker run --rm`, but state is restored before the start and stored before the removal.

It exits as the container did, or with 124 if the state could not be stored: the container is then kept.

examples:
  agentstated run -- -it -e ANTHROPIC_API_KEY my-image claude
  agentstated run --workspace shop --restore latest -- my-image claude -p --continue 'Carry on'
  agentstated run --tag run=42 --deadline 30s --leftovers leftovers.tar -- my-image ./agent.sh
"""

import shlex
from argparse import REMAINDER, ArgumentParser, Namespace
from contextlib import closing
from functools import partial

from msgspec.structs import asdict

from agentstated import regex
from agentstated.cli import capturing, terminal
from agentstated.errors import UsageError
from agentstated.jobs.job import Job
from agentstated.runtimes.labels import RESTORE
from agentstated.settings import Settings

# The restore label takes these itself. A title or a container's name is looked up first.
_ID_OR_LATEST = regex.lazy(r"latest|[0-9a-f]{1,8}|[0-9a-f]{8}-[0-9a-f-]*")


def configure(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] -- DOCKER-RUN-ARGS"
    capturing.add_restore_options(parser)
    parser.add_argument(
        "--grace", metavar="TIME", help="after a signal, stop the container and store it in this time"
    )
    capturing.add_options(parser)
    parser.add_argument(
        "--json", action="store_true", help="end the output with a line of JSON on what was stored"
    )
    parser.add_argument(
        "docker", nargs=REMAINDER, metavar="DOCKER-RUN-ARGS", help="what follows `docker run`"
    )


def run(args: Namespace, settings: Settings) -> int:
    from agentstated.agents.registry import is_agent_process
    from agentstated.jobs.cancellation import Cancellation, CancelledError
    from agentstated.jobs.ending import describe
    from agentstated.jobs.run import Run
    from agentstated.runtimes.docker.run import run_args, run_cli
    from agentstated.runtimes.factory import open_runtime

    if args.docker[:1] != ["--"]:
        raise UsageError("put -- before Docker's arguments, as in `agentstated run -- IMAGE`")
    labels = capturing.restore_labels(args)
    arguments = run_args.parse(args.docker[1:], run_cli.help_text)
    options, deadline = capturing.options(args, settings), capturing.deadline(args)
    grace = capturing.seconds(args.grace, "--grace")
    try:
        signals = Cancellation(deadline, grace, proxy=arguments.switch("--sig-proxy", default=True))
        with capturing.open_job(args, settings, options, deadline) as job:
            if args.restore and not _ID_OR_LATEST.fullmatch(args.restore):
                from agentstated.cli.selection import id_or_reference

                labels[RESTORE] = id_or_reference(job.settings, args.restore, args.workspace)
            runtime = open_runtime(job.host, is_agent_process, job.settings.state_dir)
            retry = partial(_retry, args, job, runtime.name.lower())
            with closing(runtime.launcher(arguments)) as launcher:
                running = Run(job, runtime, launcher, signals, retry)
                code = running.run(labels)
            if args.json and running.container:
                ended = describe(
                    running.container, job.destination.store.url, job.account.outcome, read=running.is_stored
                )
                # The container's output may lack a last newline.
                print()
                more = {"exit_code": running.code, "error": job.account.failure or None}
                terminal.print_json(asdict(ended) | more, indent=None)
            return code
    except CancelledError as cancelled:
        terminal.warn("cancelled before the container started")
        return cancelled.exit_code


def _retry(args: Namespace, job: Job, engine: str, container: str) -> str:
    settings = job.settings
    words = ["agentstated", "sync", container, "--store", settings.store, "--state-dir", settings.state_dir]
    given = {"tag": args.tag, "include": args.include, "mask-env": args.mask_env}
    given |= {"retain": [args.retain], "config": [args.config]}
    words += (f"--{flag}={value}" for flag, values in given.items() for value in values if value)
    return f"{shlex.join(words)} && {engine} rm -v {container}"
