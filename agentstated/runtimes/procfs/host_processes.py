"""The processes of this host that the user may look at."""

import os
from collections.abc import Iterator
from pathlib import Path

from agentstated.fs.base import Process


def host_processes() -> Iterator[Process]:
    """Without their environments."""
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            argv = tuple(map(os.fsdecode, (folder / "cmdline").read_bytes().split(b"\0")[:-1]))
            yield Process(int(folder.name), folder.stat().st_uid, argv, {}, os.readlink(folder / "cwd"))
        except OSError:
            # It has ended, or is another user's.
            continue
