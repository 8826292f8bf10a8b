"""Claude Code, behind the `Agent` protocol."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice

from agentstated.agents.claude import events, locations, processes, resume, steps, thinking
from agentstated.agents.claude.setup import LOGIN, LOGIN_VARIABLES, PARTS, kept, needed
from agentstated.agents.events import Line, Transcripts
from agentstated.agents.lookups import Lookups
from agentstated.agents.names import CLAUDE_CODE
from agentstated.agents.sessions import Import, SessionFinder
from agentstated.agents.steps import Step
from agentstated.archive.layout import Layout
from agentstated.archive.records import Kind
from agentstated.fs.base import Filesystem
from agentstated.redact.known_secrets import KnownSecrets
from agentstated.redact.masker import Style


class ClaudeCode:
    name = CLAUDE_CODE
    title = "Claude Code"
    unsigned_stand_in = b'{"type":"text","text":"[redacted]"}'
    stored_name = ""
    setup: tuple[str, ...] = PARTS
    login = LOGIN
    login_variables: tuple[str, ...] = LOGIN_VARIABLES

    def finder(self, lookups: Lookups, known: Collection[str], importing: Import | None) -> SessionFinder:
        from agentstated.agents.claude.finder import ClaudeFinder

        return ClaudeFinder(lookups, known, importing)

    def is_memory(self, folder: str, name: str, is_dir: bool) -> bool:
        return locations.is_memory(folder, name, is_dir)

    def kept_of_setup(self, name: str, data: bytes) -> bytes | None:
        return kept(name, data)

    def needed_by_setup(self, name: str, data: bytes) -> Iterable[str]:
        return needed(name, data)

    def is_temporary(self, path: str) -> bool:
        return locations.is_staging(path)

    def is_process(self, argv: Sequence[str]) -> bool:
        return processes.is_agent(argv)

    def state_folders(self, env: Mapping[str, str], cwd: str) -> Iterator[str]:
        yield from (path for path, _ in islice(locations.CONVENTION.config_dirs(env, cwd), 1))
        yield from islice(locations.temp_parents(env), 1)

    def relocate(self, old: Layout, new: Layout, env: Mapping[str, str], same_user: bool) -> Layout:
        return resume.relocate(old, new, env, same_user)

    def sessions_folder(self, layout: Layout) -> str:
        return resume.sessions_folder(layout)

    def session_paths(self, session: str, layout: Layout) -> list[str]:
        return resume.session_paths(session, layout)

    def rival_transcripts(self, transcript: str, listing: Callable[[str], Iterable[str]]) -> Iterator[str]:
        return resume.rival_transcripts(transcript, listing)

    def is_swept(self, stored: str) -> bool:
        return resume.is_swept(stored)

    def resume_command(self, session: str, layout: Layout) -> tuple[list[str], dict[str, str]]:
        return ["claude", "--resume", session], locations.CONVENTION.variables(layout)

    def style(self, path: str, kind: Kind) -> Style:
        if kind == "transcript" and locations.is_lines(path):
            return "transcript"
        is_output = kind == "scratchpad" or (kind == "transcript" and locations.is_output(path))
        return "output" if is_output else "plain"

    def steps(self, line: bytes) -> Iterable[Step]:
        return steps.steps(line)

    def read_line(self, line: bytes) -> Line:
        return events.read_line(line)

    def transcripts(
        self, main: str, stored: Collection[str], first_line: Callable[[str], bytes]
    ) -> Transcripts:
        return events.transcripts(main, stored)

    def signed_spans(self, line: bytes) -> Sequence[tuple[int, int]]:
        return thinking.signed_spans(line)

    def learn_secrets(self, fs: Filesystem, config: str, secrets: KnownSecrets) -> None:
        from agentstated.agents.claude.discovery import learn_secrets

        for name in (locations.CREDENTIALS, locations.SETTINGS):
            learn_secrets(fs, config, name, secrets)
