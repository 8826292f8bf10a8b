"""One session as one project key sees it: its own lane, and what a container's capture adds."""

from posixpath import basename

from agentstated.agents.claude.events import read_line
from agentstated.agents.decoding import json_object
from agentstated.archive import names
from agentstated.archive.branches import Branch
from agentstated.archive.content import StoredFile
from agentstated.archive.layout import unescape
from agentstated.archive.names import Point
from agentstated.archive.parallel import once
from agentstated.archive.session import Session
from agentstated.archive.state import State
from agentstated.redact.keyring import Keyring
from agentstated.redact.unsealer import Unsealer
from agentstated.review.conversation_lines import Copy, Transcript
from agentstated.sdk import entries, keys
from agentstated.sdk.entries import Item
from agentstated.sdk.keys import Key


class SessionReader:
    def __init__(self, session: Session, project: str, workspace: str | None, keyring: Keyring) -> None:
        self.session, self._project, self._workspace = session, project, workspace
        self._lane, self._keyring = keys.lane(project), keyring
        self._states: dict[Point, State] = {}
        self._files: dict[tuple[Point, str], StoredFile] = {}

    @once
    def _visible(self) -> list[Branch]:
        found = self.session.branches
        if self._workspace is not None:
            found = [branch for branch in found if names.workspace_key(self._workspace) in branch.workspaces]
        return sorted(found, key=lambda branch: branch.demotion)

    @once
    def own(self) -> Branch | None:
        return next((branch for branch in self._visible if branch.lane == self._lane), None)

    @once
    def captured(self) -> Branch | None:
        """A container's head in this project, unless the lane already goes on from a later capture."""
        found = next((b for b in self._visible if b.captured and self._in_project(b)), None)
        if found is None or self.own is None:
            return found
        runs = (self.session.lineage.runs[writer] for writer in self.own.writers)
        base = next((run for run in runs if not run.start.lane), None)
        if base and (self.session.spoken(base.first.writer), base.modified) > (
            self.spoken(found),
            found.modified,
        ):
            return None
        if found.foreign and self._workspace is None and not self._share_an_entry(found, self.own):
            return None
        return found

    @once
    def heads(self) -> list[Branch]:
        """The newest first."""
        found = [branch for branch in (self.own, self.captured) if branch]
        return sorted(found, key=self.session.branches.index)

    def spoken(self, branch: Branch) -> float:
        return self.session.spoken(branch.name)

    def state(self, branch: Branch) -> State:
        if branch.head not in self._states:
            self._states[branch.head] = self.session.state(branch.head)
        return self._states[branch.head]

    def load(self, key: Key) -> list[Item] | None:
        items = self.merged(key.path)
        if key.subpath is not None and (metadata := self.metadata(key)) is not None:
            items.append({**metadata, "type": entries.METADATA})
        return items or None

    def subpaths(self, key: Key) -> list[str]:
        return key.subpaths(path for branch in self.heads for path in self.state(branch).files)

    def metadata(self, key: Key) -> Item | None:
        branches = self._heads_with(key.metadata_path)
        return json_object(self._unseal(branches[0], key.metadata_path)) if branches else None

    def merged(self, path: str) -> list[Item]:
        branches = self._heads_with(path)
        if len(branches) < 2:
            return [item for branch in branches for item in self.unsealed(branch, path)]
        # Read first, so that the merge is served from memory. Unsealing moves no line.
        ours, theirs = (self._unseal(branch, path) for branch in branches)
        first, second = (self._files[branch.head, path] for branch in branches)
        positions = (position for position, _ in Transcript(read_line, [first], [Copy(second, True)]).lines())
        return list(entries.decode(_line(ours if len(p) == 1 else theirs, p[-1] - 1) for p in positions))

    def masked(self, branch: Branch, path: str) -> list[Item]:
        """A transcript's entries as they are stored."""
        file = self._file(branch, path)
        return list(entries.decode(_whole(file).split(b"\n"))) if file else []

    def unsealed(self, branch: Branch, path: str) -> list[Item]:
        return list(entries.decode(self._unseal(branch, path).split(b"\n")))

    def _unseal(self, branch: Branch, path: str) -> bytes:
        """A store with no workspace of its own works in that of each session."""
        state = self.state(branch)
        if state.header is None or (file := self._file(branch, path)) is None:
            return b""
        workspace = self._workspace or state.header.provenance.workspace
        return Unsealer(self._keyring, state, workspace=workspace).patch(file.entry, _whole(file), 0)

    def is_torn(self, branch: Branch, path: str) -> bool:
        file = self._file(branch, path)
        return file is not None and _whole(file)[-1:] not in (b"", b"\n")

    def summary(self, key: Key) -> Item | None:
        """Every checkpoint of a lane names its summary anew, so the head alone is read."""
        if self.own is None:
            return None
        checkpoint = self.session.objects.checkpoint(self.own.head)
        entry = checkpoint.changes.files.get(key.summary_path)
        if entry is None or any(piece not in checkpoint.places for piece, _ in entry.pieces):
            return None
        return next(
            entries.decode([_whole(StoredFile(self.session.objects, entry, checkpoint.places))]), None
        )

    def _heads_with(self, path: str) -> list[Branch]:
        return [branch for branch in self.heads if path in self.state(branch).files]

    def _file(self, branch: Branch, path: str) -> StoredFile | None:
        state = self.state(branch)
        if path not in state.files:
            return None
        return self._files.setdefault((branch.head, path), self.session.file(state, state.files[path]))

    def _share_an_entry(self, one: Branch, other: Branch) -> bool:
        ours, theirs = (
            {item["uuid"] for item in self.masked(branch, self.state(branch).main) if entries.has_uuid(item)}
            for branch in (one, other)
        )
        return not ours.isdisjoint(theirs)

    def _in_project(self, branch: Branch) -> bool:
        """A layout changes when a writer starts, so one checkpoint or snapshot usually tells."""
        ancestry = list(self.session.lineage.ancestry(branch.head))
        if any(run.start.lane == self._lane for run, _ in ancestry):
            return True
        for run, last in ancestry:
            snapshot = max((sequence for sequence in run.snapshots if sequence <= last), default=None)
            point = run.first if snapshot is None else Point(run.first.writer, snapshot, snapshot=True)
            if layout := self.session.objects.checkpoint(point).changes.layout:
                return basename(unescape(layout.project)) == self._project
        return False


def _whole(file: StoredFile) -> bytes:
    return file.read(0, file.entry.size)


def _line(data: bytes, start: int) -> bytes:
    end = data.find(b"\n", start)
    return data[start:end] if end >= 0 else data[start:]
