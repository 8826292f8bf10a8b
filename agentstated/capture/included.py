"""A session for a job whose agent never wrote a transcript. It holds only what `include` matches."""

import os
import posixpath
from collections.abc import Collection

from agentstated.agents.sessions import Conversation, Findings, SessionPaths, SessionRef
from agentstated.archive.layout import Layout, escape
from agentstated.archive.records import Kind, digest
from agentstated.capture.context import ContainerContext
from agentstated.capture.options import CaptureOptions
from agentstated.fs.base import Stat
from agentstated.paths import within
from agentstated.runtimes.access import Activity


class IncludedFiles:
    """A `SessionFinder` for that one session."""

    def __init__(self, context: ContainerContext, options: CaptureOptions) -> None:
        self._work = context.container.workdir
        if options.root and within(here := os.getcwd(), options.root):
            self._work = posixpath.normpath(posixpath.join("/", os.path.relpath(here, options.root)))
        self.id = "files-" + digest(repr((context.lifetime, sorted(options.tags.items()))).encode())[:16]
        now = int(context.clock.time() * 1e9)
        self._ref = SessionRef("", Stat(0, 0, now, now, 0, 0, 0), self._work, "", Conversation(), 0)

    def update(self, activity: Activity, *, deep: bool, trees: Collection[str]) -> Findings:
        return Findings({self.id: self._ref}, running=frozenset({self.id}), present=1)

    def paths(self, session: str, earlier: Layout | None) -> SessionPaths:
        return SessionPaths(Layout("", work=escape(self._work)), "", {}, {})

    def read(self, session: str, path: str, kind: Kind, stat: Stat) -> SessionRef:
        return self._ref
