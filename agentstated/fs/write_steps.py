"""What every way in does alike with the steps of a restore."""

from collections.abc import Iterator

from agentstated.fs.base import Write

PARENT_MODE = 0o755
TEMPORARY_PREFIX = ".agentstated-"


class ContentError(Exception):
    """Carries an `OSError` of the content's source past the handlers for those of the destination."""

    def __init__(self, error: OSError) -> None:
        self.error = error


def safe_mode(mode: int, is_folder: bool) -> int:
    """Without the bits that would run a program as its owner or group."""
    return mode & (0o3777 if is_folder else 0o1777)


def pieces(step: Write) -> Iterator[bytes | memoryview]:
    try:
        yield from step.content
    except OSError as error:
        raise ContentError(error) from None


def cause(error: OSError) -> str:
    return error.strerror or str(error)
