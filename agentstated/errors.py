"""Failures that a user can act on. Each carries the exit code that the command line gives it."""

from enum import IntEnum


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    PARTIAL = 3
    NOT_FOUND = 4
    STORE = 5
    ENGINE = 6
    DAMAGED = 7
    KEY = 8
    NO_DAEMON = 9
    # `run` passes the container's exit code through, so its own failure sits beside Docker's 125 to 127.
    NOT_STORED = 124


class Error(Exception):
    """The message is one line: what failed, on what, and what to do."""

    exit_code = Exit.FAILED


class UsageError(Error):
    """A flag, setting or label cannot be honoured."""

    exit_code = Exit.USAGE


class TenantError(UsageError):
    """The `[[tenants]]` entries cannot be honoured."""

    def __init__(self, message: str, workspaces: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        # The patterns that could be read from them.
        self.workspaces = workspaces


class NotFoundError(Error):
    """No such session, checkpoint, branch, file or container."""

    exit_code = Exit.NOT_FOUND


class ThinnedError(NotFoundError):
    """This version of a file existed, and `prune` removed its bytes."""


class RefusedError(Error):
    """The request would cross from one workspace into another, or destroy something."""


class StoreError(Error):
    """The store refused a request. Trying again at once will not help."""

    exit_code = Exit.STORE


class StoreUnavailableError(StoreError):
    """The store did not answer, or asked us to come back later."""


class MissingObjectError(StoreError):
    """The store has no object under that key."""


class SpoolError(Error):
    """The spool cannot be written."""

    exit_code = Exit.STORE


class EngineError(Error):
    """The container engine cannot be reached, or refused."""

    exit_code = Exit.ENGINE


class RemovedError(EngineError):
    """The container's files are gone, or about to go."""


class DamagedError(Error):
    """Stored bytes are missing, or do not match their digest."""

    exit_code = Exit.DAMAGED


class NewerFormatError(Error):
    """A later release wrote this."""

    exit_code = Exit.DAMAGED


class DecryptionError(Error):
    """The private key is missing or wrong."""

    exit_code = Exit.KEY


class TimedOutError(Error):
    """What was waited for has not happened yet. The exit code is that of `timeout`."""

    exit_code = Exit.NOT_STORED


class NoDaemonError(Error):
    exit_code = Exit.NO_DAEMON
