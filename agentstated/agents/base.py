"""What the rest of the program asks of a coding agent."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Protocol

from agentstated.agents.events import Line, Transcripts
from agentstated.agents.lookups import Lookups
from agentstated.agents.sessions import Import, SessionFinder
from agentstated.agents.steps import Step
from agentstated.archive.layout import Layout
from agentstated.archive.records import Kind
from agentstated.fs.base import Filesystem
from agentstated.redact.known_secrets import KnownSecrets
from agentstated.redact.masker import Style


class Agent(Protocol):
    """It holds no state, and is safe to share between threads."""

    # As `ls` shows it, and as people call it.
    name: str
    title: str
    # What `redact` puts in place of a signed span, padded with spaces.
    unsigned_stand_in: bytes
    # As a checkpoint's `provenance.agent` has it. Empty for the format's default agent.
    stored_name: str
    # The stored paths of the files and folders that make up the user's set-up.
    # A `*` in the last name makes one part of all the files that match.
    setup: tuple[str, ...]
    # The stored path of its login, which stays behind, and the variables that make one needless.
    login: str
    login_variables: tuple[str, ...]

    def finder(self, lookups: Lookups, known: Collection[str], importing: Import | None) -> SessionFinder:
        """`known` are the sessions that the container has been seen to hold before."""

    def is_memory(self, folder: str, name: str, is_dir: bool) -> bool:
        """Whether an entry of a working folder holds instructions for the agent."""

    def kept_of_setup(self, name: str, data: bytes) -> bytes | None:
        """What is stored of one of the files in `setup`. None if it is only half written."""

    def needed_by_setup(self, name: str, data: bytes) -> Iterable[str]:
        """The programs and folders that one of the files in `setup` relies on, as it spells them."""

    def is_temporary(self, path: str) -> bool:
        """Whether this is a file that the agent is about to rename into place."""

    def is_process(self, argv: Sequence[str]) -> bool: ...

    def state_folders(self, env: Mapping[str, str], cwd: str) -> Iterator[str]:
        """Where a process with this environment would keep its sessions and its temporary files."""

    def relocate(self, old: Layout, new: Layout, env: Mapping[str, str], same_user: bool) -> Layout:
        """`new` with the agent's own anchors filled in, where a process with this environment looks.

        `new` has the working directory, the home, the owner, and perhaps a config directory to use.
        With `same_user`, the recorded places still hold unless the environment says otherwise.
        """

    def sessions_folder(self, layout: Layout) -> str:
        """The folder under which the transcripts of all sessions lie."""

    def session_paths(self, session: str, layout: Layout) -> list[str]:
        """The files and folders that hold a session's own state, and nothing that the agent would run."""

    def rival_transcripts(self, transcript: str, listing: Callable[[str], Iterable[str]]) -> Iterator[str]:
        """Where a copy of the main transcript would get in the way of resuming from this path."""

    def is_swept(self, stored: str) -> bool:
        """Whether the agent's own clean-up deletes this stored path once its modification time is old."""

    def resume_command(self, session: str, layout: Layout) -> tuple[list[str], dict[str, str]]:
        """Its arguments, and the variables that it needs besides `HOME`. It runs in the working directory."""

    def style(self, path: str, kind: Kind) -> Style:
        """How to mask one of a session's files. "transcript" also marks the logs of a conversation."""

    def steps(self, line: bytes) -> Iterable[Step]:
        """The prompts, replies, tool calls and results in a transcript's line. It never raises."""

    def read_line(self, line: bytes) -> Line:
        """All that a reader is shown of a transcript's line. It never raises, and needs no other line."""

    def transcripts(
        self, main: str, stored: Collection[str], first_line: Callable[[str], bytes]
    ) -> Transcripts:
        """What a session's transcripts are to its `main` one. Each call of `first_line` costs a request."""

    def signed_spans(self, line: bytes) -> Sequence[tuple[int, int]]:
        """The parts of a transcript's line that the model's provider has signed. A mask would void them."""

    def learn_secrets(self, fs: Filesystem, config: str, secrets: KnownSecrets) -> None:
        """Read the credentials in a config directory. Raises `OSError` if they are unreadable."""
