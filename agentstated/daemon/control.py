"""The daemon's socket in the state directory: one line of JSON in, and one out."""

import contextlib
import json
import os
import socket
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec

from agentstated import errors
from agentstated.errors import Error, NoDaemonError, UsageError
from agentstated.state.directory import SOCKET, socket_address

_LONGEST_REQUEST = 4 << 20

Request = TypeVar("Request")
Answer = TypeVar("Answer")


class _Failure(msgspec.Struct):
    # The name of a class in `errors`, which has the exit code.
    error: str
    message: str

    @classmethod
    def of(cls, error: Exception) -> "_Failure":
        kind = next((kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__), Error)
        return cls(kind.__name__, str(error) or repr(error))


def _line(message: object) -> bytes:
    # msgspec's own encoder refuses the surrogates by which a path that is not UTF-8 is held.
    return json.dumps(msgspec.to_builtins(message)).encode() + b"\n"


def ask_for(kind: type[Answer], state_dir: str, request: object, timeout: float | None = 10) -> Answer:
    """As `ask`, with the answer in its type."""
    try:
        return msgspec.convert(ask(state_dir, request, timeout), kind)
    except msgspec.ValidationError:
        raise NoDaemonError(f"the daemon on {state_dir} is of another release: restart it") from None


def ask(state_dir: str, request: object, timeout: float | None = 10) -> dict[str, Any]:
    """The answer as JSON. Raises `NoDaemonError` if none answers, or the error that the daemon ran into."""
    try:
        with socket.socket(socket.AF_UNIX) as connection, socket_address(state_dir) as address:
            connection.settimeout(timeout)
            connection.connect(address)
            connection.sendall(_line(request))
            with connection.makefile("rb") as stream:
                answer: dict[str, Any] = json.loads(stream.readline())
    except PermissionError:
        raise NoDaemonError(f"the state directory {state_dir} belongs to another user: try sudo") from None
    except TimeoutError:
        raise NoDaemonError(f"the daemon on {state_dir} does not answer") from None
    except (OSError, ValueError):
        raise NoDaemonError(f"no daemon is running on {state_dir}: start `agentstated daemon`") from None
    if "error" in answer:
        failure = _Failure(**answer)
        raise getattr(errors, failure.error, Error)(failure.message)
    return answer


class Server(Generic[Request]):
    """The caller holds the state directory's lock."""

    def __init__(self, state_dir: str, requests: Any, handle: Callable[[Request], object]) -> None:
        """`requests` is the union of the structs that `handle` takes."""
        self._requests = requests
        self._path, self._handle = os.path.join(state_dir, SOCKET), handle
        self._socket = socket.socket(socket.AF_UNIX)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path)
        with socket_address(state_dir) as address:
            self._socket.bind(address)
        os.chmod(self._path, 0o600)
        self._socket.listen(64)
        threading.Thread(target=self._accept, name="control", daemon=True).start()

    @property
    def reachable(self) -> bool:
        return os.path.exists(self._path)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        with contextlib.suppress(OSError):
            os.unlink(self._path)

    def _accept(self) -> None:
        while self._socket.fileno() >= 0:
            try:
                connection, _ = self._socket.accept()
            except OSError:
                threading.Event().wait(0.1)
                continue
            threading.Thread(target=self._serve, args=(connection,), name="control", daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError, ValueError), connection, connection.makefile("rb") as stream:
            connection.sendall(_line(self._answer(json.loads(stream.readline(_LONGEST_REQUEST)))))

    def _answer(self, message: object) -> object:
        try:
            return self._handle(msgspec.convert(message, self._requests))
        except msgspec.ValidationError as error:
            return _Failure.of(UsageError(f"the daemon is of another release, so restart it: {error}"))
        except Exception as error:
            if not isinstance(error, Error):
                from agentstated.logs import log

                log().error("cannot answer a request", exc_info=True)
            return _Failure.of(error)
