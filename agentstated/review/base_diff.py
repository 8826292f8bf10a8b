"""What a session changed against what it started from, as a reviewer wants it."""

import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice
from stat import S_ISDIR, S_ISLNK

from msgspec.structs import replace

from agentstated.archive.content import packing_order
from agentstated.archive.layout import escape, unescape
from agentstated.archive.records import Entry, Piece
from agentstated.archive.session import Session
from agentstated.archive.state import State
from agentstated.git.history import History
from agentstated.git.objects import SUBMODULE, GitObjects, TreeEntry, blob_id
from agentstated.git.parsing import UnreadableError
from agentstated.git.patterns import IgnoreRules
from agentstated.git.refs import Refs
from agentstated.paths import parents, under, within
from agentstated.review import files
from agentstated.review.diffs import Comparison
from agentstated.review.stored_fs import StoredFilesystem

_EARLIER_WRITERS = 8


@dataclass
class BaseDiff:
    comparison: Comparison
    # The top of the work tree, from which a patch names its files.
    top: str
    # Files that were changed or deleted, and whose earlier version is not stored. They are left out.
    unknown: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class _Before:
    """Reads the base's versions: the stored originals, and blobs out of a cloned repository."""

    def __init__(self, session: Session) -> None:
        self.id, self._session = session.id, session
        self.blobs: dict[str, bytes] = {}

    def read(self, state: State, pieces: Iterable[Piece]) -> Iterator[bytes]:
        for is_blob, group in groupby(pieces, lambda piece: piece[0] in self.blobs):
            run = list(group)
            yield from (self.blobs[key] for key, _ in run) if is_blob else self._session.read(state, run)


def against_base(
    session: Session, state: State, paths: Sequence[str] = (), since: State | None = None
) -> BaseDiff:
    """Working files only, without folders and git's own files. `paths` are as `cat` takes them.

    With `since`, the first side is that earlier state, laid over the base.
    """
    layout, reader = state.layout, _Before(session)
    work = unescape(layout.work) or "/"
    tops = (layout.absolute(stored) for stored, base in state.bases.items() if base.kind == "git")
    top = max((top for top in tops if within(work, top)), key=len, default=work)

    def shown(stored: str, entry: Entry) -> bool:
        if entry.type == "dir" or _in_git(stored):
            return False
        in_tree = stored.partition("/")[0] in ("work", "home", "root") and within(
            layout.absolute(stored), top
        )
        return entry.kind == "artifact" or (entry.kind == "memory" and in_tree)

    if since:
        sides = [_over_base(side, state, shown) for side in (since, state)]
        return BaseDiff(Comparison(session, sides[0], session, sides[1]), top)
    after = State(layout=layout, places=state.places)
    after.files = {stored: entry for stored, entry in state.files.items() if shown(stored, entry)}
    before = State(layout=layout, places=dict(state.places))
    before.files = {
        stored: entry
        for stored, entry in state.originals.items()
        if shown(stored, entry) and (stored in state.files or _is_deleted(state, stored))
    }
    notes, cloned = [], []
    for clone in _clones(state):
        try:
            if commit := _use_clone(session, state, clone, reader, before, after):
                cloned.append(layout.stored(clone))
                notes.append(
                    f"{clone} is compared with the cloned commit {commit[:12]}: apply the patch over that"
                )
        except (UnreadableError, OSError) as error:
            notes.append(f"{clone} is shown whole, since its repository cannot be read: {error}")

    in_git = {*cloned, *(stored for stored, base in state.bases.items() if base.kind == "git")}
    for stored, entry in before.files.items():
        # Git records no bit of a mode but that one, and the umask decides the others.
        now = after.files.get(stored)
        if now and now.mode & 0o100 == entry.mode & 0o100 and not in_git.isdisjoint(parents(stored)):
            before.files[stored] = replace(entry, mode=now.mode)

    unknown = {stored for stored, entry in after.files.items() if not entry.created}
    described = {path for stored in state.originals for path in (stored, *parents(stored))}
    unknown |= {stored for stored in state.deleted - described if not _in_git(stored)}
    unknown = {s for s in unknown - before.files.keys() if not any(within(s, clone) for clone in cloned)}
    if state.bases:
        unknown = _not_created(session, state, unknown)
    elif unknown:
        unknown -= after.files.keys()
        notes.append("the session does not record its base, so each stored file is shown as new")
    for stored in unknown:
        after.files.pop(stored, None)
    if paths:
        folders = {layout.absolute(files.ever_stored(state, path)) for path in paths}
        unknown = {stored for stored in unknown if under(layout.absolute(stored), folders)}
        for side in (before, after):
            side.files = {s: entry for s, entry in side.files.items() if under(layout.absolute(s), folders)}
    return BaseDiff(
        Comparison(reader, before, session, after), top, sorted(map(layout.absolute, unknown)), notes
    )


def _over_base(state: State, newest: State, shown: Callable[[str, Entry], bool]) -> State:
    """A state's files, and the base's version of those that it had yet to change."""
    found = {stored: entry for stored, entry in newest.originals.items() if not _is_deleted(state, stored)}
    found = {stored: entry for stored, entry in (found | state.files).items() if shown(stored, entry)}
    return State(layout=state.layout, files=found, places=newest.places | state.places)


def _is_deleted(state: State, stored: str) -> bool:
    return not state.deleted.isdisjoint((stored, *parents(stored)))


def _in_git(stored: str) -> bool:
    return "/.git/" in f"{stored}/"


def _not_created(session: Session, state: State, paths: set[str]) -> set[str]:
    """A file that an earlier container created is recorded as deleted, though no base ever had it."""
    assert state.point
    for run, last in islice(session.lineage.ancestry(state.point), 1, _EARLIER_WRITERS + 1):
        if paths:
            earlier = session.state(run.point(last)).files
            paths = {path for path in paths if not (path in earlier and earlier[path].created)}
    return paths


def _clones(state: State) -> list[str]:
    """The repositories that the session holds whole, outermost first."""
    found = []
    for stored in state.files:
        if stored.endswith("/.git/HEAD") and state.files[stored].created:
            top = stored.removesuffix("/.git/HEAD")
            if not (top in state.bases and state.bases[top].kind == "git" and state.bases[top].id):
                found.append(state.layout.absolute(top))
    return sorted(found, key=len)


def _cloned_commit(fs: StoredFilesystem, git: str, history: History) -> str:
    """Empty for a repository that began with `git init`, and has fetched nothing that HEAD builds on."""
    refs = Refs(fs, git, git, reftable=fs.stat(f"{git}/reftable") is not None)
    head, log = refs.resolve("HEAD"), refs.logs("HEAD").get("HEAD", [])
    if log and log[0].message.startswith(b"clone:"):
        return log[0].new
    remote = {refs.resolve(name) for name in refs.values() if name.startswith("refs/remotes/")} - {""}
    return history.newest_known(head, history.commits_among(remote)) if head and remote else ""


def _use_clone(session: Session, state: State, top: str, reader: _Before, before: State, after: State) -> str:
    """Make the cloned commit the base of the files under `top`, and give its id."""
    git = posixpath.join(top, ".git")
    fs = StoredFilesystem(session, state, git)
    objects = GitObjects(fs, git)
    history = History(objects)
    if not (commit := _cloned_commit(fs, git, history)):
        return ""
    tracked = {
        state.layout.stored(posixpath.join(top, path)): entry
        for path, _, entry in history.changes("", commit)
        if entry and not S_ISDIR(entry.mode) and entry.mode != SUBMODULE
    }
    same = set(_unchanged(session, after, tracked))
    # What capture left out, such as a credential file, was not deleted.
    changed = [s for s in tracked.keys() - same if state.skipped.keys().isdisjoint((s, *parents(s)))]
    blobs = {stored: objects.read(tracked[stored].id).data for stored in changed}
    ignored = _ignored(session, state, top, after.files.keys() - tracked.keys())
    for stored in (*same, *ignored):
        after.files.pop(stored)
    for stored, data in blobs.items():
        mode, key = tracked[stored]
        if S_ISLNK(mode):
            before.files[stored] = Entry("artifact", 0o777, 0, "link", target=escape(os.fsdecode(data)))
            continue
        entry = Entry("artifact", mode & 0o777, 0, size=len(data), pieces=((key, len(data)),) if data else ())
        before.files[stored], reader.blobs[key], before.places[key] = entry, data, ("", 0, 0, 0)
    return commit


def _unchanged(session: Session, state: State, tracked: dict[str, TreeEntry]) -> Iterator[str]:
    held = [(stored, entry) for stored in tracked if (entry := state.files.get(stored))]
    held = [(stored, entry) for stored, entry in held if not state.thinned(entry)]
    held.sort(key=lambda item: packing_order(item[1], state.places))
    data = session.read(state, (piece for _, entry in held for piece in entry.pieces))
    for stored, entry in held:
        mode, key = tracked[stored]
        if entry.type == "link":
            target = os.fsencode(unescape(entry.target))
            alike, found = S_ISLNK(mode), blob_id([target], len(target), len(key) // 2)
        else:
            alike = not S_ISLNK(mode) and mode & 0o100 == entry.mode & 0o100
            found = blob_id(islice(data, len(entry.pieces)), entry.size, len(key) // 2)
        if alike and found == key:
            yield stored


def _ignored(session: Session, state: State, top: str, untracked: Iterable[str]) -> list[str]:
    """Those that a stored .gitignore inside the repository covers."""
    folder = state.layout.stored(top)
    rules: dict[str, IgnoreRules] = {}
    for stored, entry in state.files.items():
        if stored.endswith("/.gitignore") and within(stored, folder) and not state.thinned(entry):
            text = os.fsdecode(session.file(state, entry).read(0, 1 << 20))
            rules[posixpath.dirname(stored)] = IgnoreRules(text.splitlines())
    return [
        stored
        for stored in untracked
        if any(rules[p].covers(unescape(stored[len(p) :]), False) for p in parents(stored) if p in rules)
    ]
