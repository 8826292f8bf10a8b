"""What the rest of the program asks of a coding agent."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

from agentstated.archive.records import Kind
from agentstated.fs.base import Filesystem
from agentstated.redact.known_secrets import KnownSecrets
from agentstated.redact.masker import Style


class Agent(Protocol):
    """It holds no state, and is safe to share between threads."""

    # As `ls` shows it, and as people call it.
    name: str
    title: str

    def is_process(self, argv: Sequence[str]) -> bool: ...

    def state_folders(self, env: Mapping[str, str], cwd: str) -> Iterator[str]:
        """Where a process with this environment would keep its sessions and its temporary files."""

    def style(self, path: str, kind: Kind) -> Style:
        """How to mask one of a session's files. "transcript" also marks the logs of a conversation."""

    def signed_spans(self, line: bytes) -> Sequence[tuple[int, int]]:
        """The parts of a transcript's line that the model's provider has signed. A mask would void them."""

    def learn_secrets(self, fs: Filesystem, config: str, secrets: KnownSecrets) -> None:
        """Read the credentials in a config directory. Raises `OSError` if they are unreadable."""
