"""Creating and starting one container, for `run`."""

import subprocess
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Protocol

# As with `docker run`: the exit code when the engine fails, and those when the program cannot be run.
ENGINE_FAILED = 125
NOT_RUNNABLE = (126, 127)


class Launcher(Protocol):
    def create(
        self, labels: Mapping[str, str], lasting: Callable[[str], bool], cancelled: Callable[[], bool]
    ) -> str | None:
        """The new container's id. None if it was cancelled, or once the engine has said why there is none.

        `lasting` chooses, by its path, each tmpfs that `keeping_tmpfs` is to keep.
        """

    def keeping_tmpfs(self, container: str) -> AbstractContextManager[None]:
        """Meanwhile, those can be written before the container's start, and read after its end."""

    def start(self, container: str) -> subprocess.Popen[bytes]:
        """The client process that starts the container and joins it to our streams. It ends with them."""

    def close(self) -> None:
        """Remove what was made for the container, if that has gone."""
