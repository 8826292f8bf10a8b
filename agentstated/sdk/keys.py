"""From the SDK's keys, which are untrusted text, to lanes and stored paths."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from agentstated.archive import names
from agentstated.archive.layout import escape, unescape
from agentstated.archive.records import digest
from agentstated.archive.state import default_main
from agentstated.errors import UsageError

_LINES = ".jsonl"
_METADATA = ".meta.json"
_LONGEST_NAME = 255 - len(_METADATA)
_LONGEST_SUBPATH = 1024


class Key(NamedTuple):
    project: str
    session: str
    subpath: str | None = None

    @property
    def path(self) -> str:
        if self.subpath is None:
            return default_main(self.session)
        return self._folder + escape(self.subpath) + _LINES

    @property
    def metadata_path(self) -> str:
        return self.path.removesuffix(_LINES) + _METADATA

    @property
    def summary_path(self) -> str:
        """Where the SDK's own summary of the session is kept."""
        return self._folder + "sdk-summary.json"

    @property
    def main(self) -> "Key":
        return Key(self.project, self.session)

    def subpaths(self, paths: Iterable[str]) -> list[str]:
        found = {
            unescape(path[len(self._folder) : -len(ending)])
            for path in paths
            for ending in (_LINES, _METADATA)
            if path.startswith(self._folder) and path.endswith(ending)
        }
        return sorted(filter(_is_subpath, found))

    @property
    def _folder(self) -> str:
        return f"project/{escape(self.session)}/"


def lane(project: str) -> str:
    return "sdk" + digest(b"project " + project.encode(errors="surrogatepass"))[:9]


def parse(key: Mapping[str, object]) -> Key:
    project, session, subpath = key.get("project_key"), key.get("session_id"), key.get("subpath")
    if not isinstance(project, str) or not isinstance(session, str):
        raise UsageError("a session key needs a project_key and a session_id, both strings")
    if not _is_name(session):
        raise UsageError(f"the session id {session[:100]!r} cannot name a file: use a UUID")
    names.escape_id(session)
    if subpath is None or (isinstance(subpath, str) and _is_subpath(subpath)):
        return Key(project, session, subpath)
    raise UsageError(f"the subpath {str(subpath)[:100]!r} is not a relative path such as subagents/agent-1")


def _is_subpath(text: str) -> bool:
    return len(text) <= _LONGEST_SUBPATH and all(map(_is_name, text.split("/")))


def _is_name(text: str) -> bool:
    usable = text.isprintable() and "/" not in text and text not in ("", ".", "..")
    return usable and len(text.encode()) <= _LONGEST_NAME
