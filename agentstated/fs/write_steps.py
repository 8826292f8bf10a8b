"""What every way in does alike with the steps of a restore."""

from collections.abc import Iterator

from agentstated.fs.base import Write

# Without the setuid and setgid bits.
SAFE_MODE = 0o1777
PARENT_MODE = 0o755
TEMPORARY_PREFIX = ".agentstated-"


class ContentError(Exception):
    """Carries an `OSError` of the content's source past the handlers for those of the destination."""

    def __init__(self, error: OSError) -> None:
        self.error = error


def pieces(step: Write) -> Iterator[bytes | memoryview]:
    try:
        yield from step.content
    except OSError as error:
        raise ContentError(error) from None


def cause(error: OSError) -> str:
    return error.strerror or str(error)
