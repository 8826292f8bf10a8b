"""agentstated's commands as real processes that are forked with the package already imported.

That saves most of what a short command costs, for tests that run thousands.
"""

import multiprocessing
import os
import pkgutil
import sys
from functools import cache
from pathlib import Path

import agentstated


class Forked:
    def __init__(self, env, log_path, *args):
        self.args, self._log_path = [*map(str, args)], Path(log_path)
        self._log_path.write_bytes(b"")
        self.process = _context().Process(target=_run, args=(env, log_path, self.args))
        self.process.start()

    def log(self):
        return self._log_path.read_text(errors="replace")

    def succeeds(self, timeout=90):
        """Wait for its end, and insist on exit code 0."""
        self.process.join(timeout)
        code = self.process.exitcode
        self.kill()
        assert code == 0, f"`agentstated {self.args[0]}` gave {code}:\n{self.log()[-3000:]}"

    def stop(self):
        self.process.terminate()
        self.succeeds()

    def kill(self):
        self.process.kill()
        self.process.join()


@cache
def _context():
    context = multiprocessing.get_context("forkserver")
    modules = [module.name for module in pkgutil.walk_packages(agentstated.__path__, "agentstated.")]
    # Each child imports its parent's main module, which is pytest's.
    context.set_forkserver_preload(["pytest", *(name for name in modules if ".sdk" not in name)])
    return context


def _run(env, log_path, args):
    from agentstated.__main__ import start

    log = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = ["agentstated", *args]
    sys.exit(start())
