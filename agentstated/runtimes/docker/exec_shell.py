"""Running programs in a container through one long exec session, which is far cheaper than an exec each."""

import os
import socket
import struct
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, NamedTuple

from agentstated.runtimes.docker.client import OWN_EXEC, Api, RejectedError

TIMEOUT = 15.0
# xargs would split a longer command in two.
MAX_COMMAND = 24_000
MAX_ERRORS = 1 << 20

# A request is a line with a random mark and a length, then that many bytes of NUL-ended arguments.
# Nothing from it is ever parsed as shell text. The mark ends the answer on both streams.
LOOP = """
while read -r mark size; do
  head -c "$size" | xargs -0 sh -c '"$@" </dev/null' sh
  printf '%s%3d' "$mark" $?; printf %s "$mark" >&2
done
"""
# Root without CAP_DAC_OVERRIDE can read less of the agent's files than the agent can.
PROBE = """
for tool in find stat dd tar readlink mv rm rmdir; do command -v $tool >/dev/null || exit 1; done
stat -c %f / >/dev/null || exit 1
while read -r key value; do
  if [ "$key" = CapEff: ] && [ $((0x$value & 2)) = 0 ]; then echo weak; fi
done </proc/self/status
true
"""


class ShellLostError(Exception):
    """The session ended, hung or overran its bounds."""


class NoShellError(ShellLostError):
    """The image lacks a shell or one of the tools."""


class Answer(NamedTuple):
    ok: bool
    output: bytes
    errors: str


class _Exec:
    def __init__(self, api: Api, container: str, user: str, script: str) -> None:
        try:
            with api.calling("run a shell", container) as client:
                command = ["sh", "-c", script, OWN_EXEC]
                made = client.exec_create(
                    container, command, stdin=True, user=user, workdir="/", environment={"LC_ALL": "C"}
                )
                self._raw = client.exec_start(made, socket=True)
        except RejectedError as error:
            raise ShellLostError(error.explanation) from None
        self.socket = getattr(self._raw, "_sock", self._raw)

    def answer(self, mark: bytes, limit: int) -> Answer:
        deadline, output, errors = time.monotonic() + TIMEOUT, bytearray(), bytearray()
        while output[-len(mark) - 3 : -3] != mark or not errors.endswith(mark):
            stream, size = struct.unpack(">BxxxL", self._receive(8, deadline))
            if len(output) + size > limit + MAX_ERRORS or len(errors) > MAX_ERRORS:
                raise ShellLostError("too much output")
            (errors if stream == 2 else output).extend(self._receive(size, deadline))
        return Answer(
            output.endswith(b"  0"), bytes(output[: -len(mark) - 3]), os.fsdecode(bytes(errors[: -len(mark)]))
        )

    def close(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        with suppress(OSError, AttributeError, ValueError):
            self._raw._response.close()
        self.socket.close()

    def _receive(self, size: int, deadline: float) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            self.socket.settimeout(left)
            if not (more := self.socket.recv(size - len(data))):
                raise ShellLostError("the shell ended")
            data += more
        return data


class Shell:
    def __init__(self, api: Api, container: str, user: str | None = None) -> None:
        """Without a `user`, it takes the one that can read most, and makes sure of its tools."""
        self._api, self._container, self._user = api, container, user or "0"
        self._session = _Exec(api, container, self._user, LOOP)
        if user:
            return
        try:
            probe = self.run(["sh", "-c", PROBE], 100)
        except ShellLostError as error:
            raise NoShellError(*error.args) from None
        if not probe.ok:
            self.close()
            raise NoShellError("a tool is missing")
        if b"weak" in probe.output:
            self.close()
            self._user = ""
            self._session = _Exec(api, container, self._user, LOOP)

    @property
    def weak(self) -> bool:
        """It runs as the container's own user, since root there is bound by file modes too."""
        return not self._user

    def run(self, command: Sequence[str], limit: int) -> Answer:
        arguments = b"".join(os.fsencode(word) + b"\0" for word in command)
        if len(arguments) > MAX_COMMAND:
            return Answer(False, b"", "File name too long")
        mark = os.urandom(16).hex().encode()
        try:
            self._session.socket.sendall(b"%s %d\n%s" % (mark, len(arguments), arguments))
            return self._session.answer(mark, limit)
        except (OSError, ShellLostError) as error:
            self.close()
            raise ShellLostError(str(error) or "timed out") from None

    def unpack(self, archive: IO[bytes], size: int) -> Answer:
        """Extract a tar at the root."""
        mark = os.urandom(16).hex()
        # If tar fails early, the rest is still read. Otherwise sending it would block, and hide tar's error.
        extract = "tar -xpf - --numeric-owner; code=$?; dd bs=64k of=/dev/null 2>/dev/null; exit $code"
        script = f"head -c {size} | ({extract}); printf {mark}%3d $?; printf {mark} >&2"
        upload = _Exec(self._api, self._container, self._user, script)
        try:
            upload.socket.settimeout(TIMEOUT)
            while block := archive.read(1 << 20):
                upload.socket.sendall(block)
            return upload.answer(mark.encode(), 0)
        except OSError as error:
            raise ShellLostError(str(error)) from None
        finally:
            upload.close()

    def interrupt(self) -> None:
        """From any thread: fail the command in progress."""
        with suppress(OSError):
            self._session.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._session.close()
