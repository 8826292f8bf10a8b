"""Name the session, the prompt and the tool call that last changed each line of a file.

With no --session, the newest sessions that hold the file are asked in turn. If the file is also in the
current folder, those are the lines that it explains.

examples:
  agentstated blame src/main.py
  agentstated blame src/main.py:42 --session 3f2a --json
"""

import io
import os
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import msgspec

from agentstated.archive.parallel import ahead
from agentstated.archive.session import UNREADABLE, Session
from agentstated.archive.state import State
from agentstated.cli import selection, terminal
from agentstated.cli.tenants import EachStore
from agentstated.errors import Exit, NotFoundError, UsageError
from agentstated.review import files
from agentstated.review.attribution import Author
from agentstated.review.blame import MAX_FILE, Blame, blame, carried
from agentstated.review.catalog import Catalog
from agentstated.review.conversation import Conversation
from agentstated.settings import Settings
from agentstated.spool.overlay import open_archive

SESSIONS = 50
_GIST = 100


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH[:LINE]", help="absolute, or from the working directory")
    parser.add_argument("--session", help=f"only this session (default: the newest {SESSIONS})")
    parser.add_argument("--workspace", metavar="NAME", help="only sessions that this workspace wrote to")
    selection.add_moment(parser)
    parser.add_argument("--json", action="store_true", help="an array with an object for each line")
    parser.set_defaults(tag=[])


def run(args: Namespace, settings: Settings) -> int:
    split = re.fullmatch(r"(.+):([0-9]{1,9})", args.path, re.DOTALL)
    path, only = (split[1], int(split[2])) if split else (args.path, None)
    if args.session:
        session, point = selection.chosen(args, settings)
        state = session.state(point)
        found = blame(Conversation(session, state), files.locate(state, path)[0])
    elif args.at or args.before or args.branch:
        raise UsageError("--at, --before and --branch need --session")
    else:
        found = _across_sessions(path, args.workspace, settings)
    rows = list(enumerate(zip(found.lines, found.authors, strict=True), 1))
    if only is not None:
        if not 1 <= only <= len(rows):
            raise UsageError(f"{path} has {len(rows)} lines, and so no line {only}")
        rows = [rows[only - 1]]
    lines = [(n, data.decode(errors="backslashreplace").rstrip("\r\n"), author) for n, (data, author) in rows]
    if args.json:
        terminal.print_json([_record(*line) for line in lines])
    else:
        _print(lines)
    return Exit.OK


def _across_sessions(path: str, workspace: str | None, settings: Settings) -> Blame:
    local = _local_lines(path)
    result = None if local is None else Blame(local, [None] * len(local))
    workspaces: list[str] = []
    for session, state, stored, its_workspace in _holders(path, workspace, settings):
        if local is None and workspaces and its_workspace not in workspaces:
            continue
        found = blame(Conversation(session, state), stored)
        result = result or found
        # Another project may have a file of this name, with a blank line or a brace in common.
        wanted, held = ({line for line in each.lines if len(line.strip()) > 1} for each in (result, found))
        if 2 * len(wanted & held) < min(len(wanted), len(held)):
            continue
        workspaces.append(its_workspace)
        theirs = carried(found, result.lines, None).authors
        # A fork has no checkpoints of the calls that it inherited, so an older session may know better.
        pairs = zip(result.authors, theirs, strict=True)
        result = Blame(result.lines, [max(pair, key=_certainty) for pair in pairs])
        if all(author and not author.doubt for author in result.authors):
            break
    if not (result and workspaces):
        raise NotFoundError(
            f"none of the newest {SESSIONS} sessions holds {path}: try --workspace or --session"
        )
    return result


def _certainty(author: Author | None) -> tuple[bool, ...]:
    return (bool(author.call), not author.doubt) if author else ()


def _holders(
    path: str, workspace: str | None, settings: Settings
) -> Iterator[tuple[Session, State, str, str]]:
    """Newest first, with the file's stored path and the workspace."""
    names = _names(path)

    def holder(session: Session) -> tuple[Session, State, str, str] | None:
        try:
            state = session.state(session.at(None, None, workspace))
        except UNREADABLE as error:
            terminal.warn(str(error))
            return None
        assert state.header
        stored = (
            stored for name in names for stored in files.spellings(state, name) if stored in state.files
        )
        found = next(stored, None)
        return (session, state, found, state.header.provenance.workspace) if found else None

    def newest(own: Settings) -> list[tuple[float, Session]]:
        archive = open_archive(own)
        rows = Catalog(archive, own).rows(workspace, limit=SESSIONS)
        return [(row.time, archive.session(row.id)) for row in rows if not row.problem]

    dated = sorted(chain.from_iterable(EachStore(settings, newest)), key=lambda pair: -pair[0])
    return filter(None, ahead(holder, [session for _, session in dated[:SESSIONS]], 8))


def _names(path: str) -> list[str]:
    """A checkout lies at another path in a container, so a file in one is also named from its top."""
    local = Path(os.path.abspath(path))
    top = next((folder for folder in local.parents if os.path.lexists(folder / ".git")), None)
    return [str(local.relative_to(top)), path] if top and local.is_file() else [path]


def _local_lines(path: str) -> list[bytes] | None:
    if os.path.isabs(path) or not os.path.isfile(path) or os.path.getsize(path) > MAX_FILE:
        return None
    return io.BytesIO(Path(path).read_bytes()).readlines()


def _record(number: int, text: str, author: Author | None) -> dict[str, object]:
    fields = msgspec.structs.asdict(author or Author(session=""))
    return {"line": number, "content": text, **fields}


def _print(lines: list[tuple[int, str, Author | None]]) -> None:
    tags = {author: _tag(author) for _, _, author in lines}
    width, digits = max(map(len, tags.values()), default=0), len(str(lines[-1][0])) if lines else 0
    for number, text, author in lines:
        tag = terminal.paint(terminal.safe(tags[author]).ljust(width), "yellow" if author else "dim")
        print(f"{tag} {number:>{digits}}  {terminal.safe(text, lines=True)}")
    for author in sorted(filter(None, tags), key=lambda author: author.time or 0):
        heading = f"{tags[author]}  {author.tool} {_gist(author.text)}".rstrip()
        print("\n" + terminal.paint(terminal.safe(heading), "yellow"))
        for label, text in (
            ("session", author.session),
            ("prompt", _gist(author.prompt)),
            ("unsure", author.doubt),
        ):
            if text:
                print(terminal.safe(f"  {label}: {text}"))


def _tag(author: Author | None) -> str:
    if author is None:
        return "-"
    who = (
        f"#{author.number}" if author.number else author.call or f"at {author.checkpoint.rpartition('.')[2]}"
    )
    return f"{author.session[:8]} {who}{'?' if author.doubt else ''}"


def _gist(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _GIST else f"{line[:_GIST]}..."
