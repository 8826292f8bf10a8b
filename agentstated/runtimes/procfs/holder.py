"""A process that keeps the open files by which exits are delayed, and closes them on time.

Some engines wait for as long as such a file is open. So none may stay in the daemon, which could be stalled.
It runs as a script, on the standard library alone, with a socket as its standard input and the longest hold
as its argument. Each message carries a container's pidfd, a pipe whose closing ends the hold, and the files.
It exits when the socket closes.
"""

import math
import os
import select
import socket
import sys
import time


def main(limit: float) -> None:
    inbox = socket.socket(fileno=0)
    # By its descriptors, when a hold expires: never, until its container has ended.
    holds: dict[tuple[int, ...], float] = {}
    while True:
        poller = select.poll()
        poller.register(inbox, select.POLLIN)
        for (pidfd, pipe, *_), expires in holds.items():
            for fd in (pidfd, pipe) if expires == math.inf else (pipe,):
                poller.register(fd, select.POLLIN)
        timeout = min(holds.values(), default=math.inf) - time.monotonic()
        ready = {fd for fd, _ in poller.poll(None if timeout == math.inf else max(timeout, 0) * 1000)}
        for hold, expires in list(holds.items()):
            if hold[1] in ready or time.monotonic() >= expires:
                del holds[hold]
                for fd in hold:
                    os.close(fd)
            elif hold[0] in ready:
                holds[hold] = time.monotonic() + limit
        if inbox.fileno() in ready:
            message, fds, _, _ = socket.recv_fds(inbox, 1, 16)
            if not message:
                return
            holds[tuple(fds)] = math.inf


if __name__ == "__main__":
    main(float(sys.argv[1]))
