"""Capture every agent container on this host, until SIGTERM or Ctrl-C. SIGHUP reloads the settings.

examples:
  agentstated daemon
  agentstated daemon --store s3://my-bucket/agents
"""

import os
import signal
import sys
from argparse import ArgumentParser, Namespace

from agentstated import config
from agentstated.settings import Settings


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--wait-for-engine", action="store_true", help="wait for the engine if it is not up yet"
    )


def run(args: Namespace, settings: Settings) -> int:
    from agentstated.daemon.service import SIGNALS, Restart, Service

    try:
        return Service(
            settings, lambda: config.load(args.config, args.overrides), wait_for_engine=args.wait_for_engine
        ).run()
    except Restart:
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        os.execv(sys.executable, sys.orig_argv)
