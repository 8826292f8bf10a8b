"""The Codex CLI, behind the `Agent` protocol. What reads its files is imported only once there are some."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice

from msgspec.structs import replace

from agentstated.agents.codex import locations
from agentstated.agents.codex.locations import CONVENTION
from agentstated.agents.events import Line, Transcripts
from agentstated.agents.lookups import Lookups
from agentstated.agents.names import CODEX
from agentstated.agents.sessions import Import, SessionFinder
from agentstated.agents.steps import Step
from agentstated.archive.layout import Layout, escape, unescape
from agentstated.archive.records import Kind
from agentstated.fs.base import Filesystem
from agentstated.redact.known_secrets import KnownSecrets
from agentstated.redact.masker import Style


class Codex:
    name = stored_name = CODEX
    title = "Codex"
    unsigned_stand_in = b"null"
    setup = tuple(f"config/{name}" for name in locations.SETUP)
    login = f"config/{locations.LOGINS[0]}"
    login_variables: tuple[str, ...] = ("OPENAI_API_KEY", "CODEX_API_KEY", "CODEX_ACCESS_TOKEN")

    def finder(self, lookups: Lookups, known: Collection[str], importing: Import | None) -> SessionFinder:
        from agentstated.agents.codex.finder import CodexFinder

        return CodexFinder(lookups, known, importing)

    def is_memory(self, folder: str, name: str, is_dir: bool) -> bool:
        return locations.is_memory(folder, name, is_dir)

    def kept_of_setup(self, name: str, data: bytes) -> bytes | None:
        return data

    def needed_by_setup(self, name: str, data: bytes) -> Iterable[str]:
        from agentstated.agents.codex.setup import needed

        return needed(name, data)

    def is_temporary(self, path: str) -> bool:
        return False

    def is_process(self, argv: Sequence[str]) -> bool:
        return locations.is_process(argv)

    def state_folders(self, env: Mapping[str, str], cwd: str) -> Iterator[str]:
        return (path for path, _ in islice(CONVENTION.config_dirs(env, cwd), 1))

    def relocate(self, old: Layout, new: Layout, env: Mapping[str, str], same_user: bool) -> Layout:
        config = escape(CONVENTION.relocated(old, new, env, same_user)) or old.config
        return replace(new, config=config, project=f"{config}/{locations.SESSIONS}")

    def sessions_folder(self, layout: Layout) -> str:
        return unescape(layout.project)

    def session_paths(self, session: str, layout: Layout) -> list[str]:
        return [unescape(layout.project), f"{unescape(layout.config)}/{locations.ARCHIVE}"]

    def rival_transcripts(self, transcript: str, listing: Callable[[str], Iterable[str]]) -> Iterator[str]:
        """A rollout's path never changes."""
        return iter(())

    def is_swept(self, stored: str) -> bool:
        """Codex deletes no rollout, but `resume --last` takes the one with the newest time."""
        return stored.startswith("project/")

    def resume_command(self, session: str, layout: Layout) -> tuple[list[str], dict[str, str]]:
        # Without `--cd`, it goes back to the directory that the rollout names.
        return ["codex", "resume", "--cd", ".", session], CONVENTION.variables(layout)

    def style(self, path: str, kind: Kind) -> Style:
        return "transcript" if kind == "transcript" and path.endswith(".jsonl") else "plain"

    def steps(self, line: bytes) -> Iterable[Step]:
        from agentstated.agents.codex.events import steps

        return steps(line)

    def read_line(self, line: bytes) -> Line:
        from agentstated.agents.codex.events import read_line

        return read_line(line)

    def transcripts(
        self, main: str, stored: Collection[str], first_line: Callable[[str], bytes]
    ) -> Transcripts:
        from agentstated.agents.codex.events import transcripts

        return transcripts(main, stored, first_line)

    def signed_spans(self, line: bytes) -> Sequence[tuple[int, int]]:
        from agentstated.agents.codex.records import signed_spans

        return signed_spans(line)

    def learn_secrets(self, fs: Filesystem, config: str, secrets: KnownSecrets) -> None:
        from agentstated.agents.codex import credentials

        for name in credentials.FILES:
            credentials.learn(fs, f"{config}/{name}", secrets)
