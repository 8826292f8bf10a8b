"""Thaws the containers that a dead daemon left frozen:

    python -m agentstated.runtimes.thaw STATE_DIR

With --supervise, it is instead the process that a daemon keeps beside itself to freeze and thaw them.
"""

import sys
from functools import cache

from agentstated.runtimes.procfs.freezer import EngineSignals, thaw_all
from agentstated.runtimes.procfs.freezer_supervisor import supervise


@cache
def _engine() -> EngineSignals:
    """Only a container that was frozen through the engine's API needs the client, which is slow to load."""
    from agentstated.runtimes.docker.client import Api
    from agentstated.runtimes.docker.signals import DockerSignals

    return DockerSignals(Api())


def main(arguments: list[str]) -> str | None:
    match arguments:
        case ["--supervise", state_dir, deadline, containers_folder]:
            supervise(state_dir, float(deadline), containers_folder, _engine)
            return None
        case [state_dir]:
            return "\n".join(thaw_all(state_dir, _engine)) or None
    return "give the state directory"


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
