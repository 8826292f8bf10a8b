"""The sessions of one container: a tracker for each, and which of them follow the working directory."""

import posixpath

from agentstated.agents.claude import locations
from agentstated.capture.attribution import SessionActivity, followers
from agentstated.capture.context import ContainerContext
from agentstated.capture.session import SessionCapture
from agentstated.logs import log
from agentstated.runtimes.access import Activity


class SessionTable:
    def __init__(self, site: ContainerContext) -> None:
        self._site, self._pipeline, self._access = site, site.pipeline, site.access
        self.trackers: dict[str, SessionCapture] = {}
        self._activity: dict[str, SessionActivity] = {}
        self._over_limit: set[str] = set()
        self._marked = False

    @property
    def fading(self) -> bool:
        """Whether a session will soon stop counting as running, with no event to say so."""
        return any(activity.fading for activity in self._activity.values())

    @property
    def refused(self) -> list[str]:
        return sorted(self._site.discovery.refused | self._over_limit)

    @property
    def left_alone(self) -> int:
        """How many sessions in a shared config directory ran elsewhere."""
        found = {session for session, files in list(self._site.discovery.transcripts.items()) if files}
        return len(found - self.trackers.keys() - self._over_limit)

    def observe(self, hints: Activity, *, deep: bool) -> None:
        """Find new sessions, and have each tracker look at what the hints point to."""
        site = self._site
        self._access.filesystem.forget()
        works = [activity.work for activity in self._activity.values() if activity.work]
        changed = site.discovery.update(hints, deep=deep, works=works)
        for session in sorted(changed):
            self._locate(session)
        # The CLI's own temp files are renamed within a millisecond.
        paths = {path for path in hints.paths if not locations.is_staging(path)}
        folders: dict[str, list[str]] = {}
        for path in paths:
            folders.setdefault(posixpath.dirname(path), []).append(path)
        following = followers(self._activity, site.discovery.presence, everything=site.options.everything)
        for session, tracker in self.trackers.items():
            if tracker.base_lost():
                log().warning("a session's stored base is gone: capturing it in full", session=session)
                tracker.reopen(trust=False)
            if deep:
                tracker.recheck()
            # One that stops following still gets the changes up to now.
            follows = session in following or tracker.sighting is None
            if follows and not tracker.following:
                tracker.following = tracker.stale = True
            if tracker.recorder is None:
                tracker.following = follows
                if tracker.opening.ready:
                    tracker.open()
            elif hints.everything:
                tracker.look(None)
            elif (hinted := tracker.concerns(paths, folders)) or tracker.stale or tracker.recorder.unsure:
                tracker.look(hinted)
            if tracker.following and not follows:
                tracker.following, tracker.stale = False, True

    def _locate(self, session: str) -> None:
        site, tracker = self._site, self.trackers.get(session)
        sighting = site.discovery.sighting(
            session, tracker.sighting.transcript if tracker and tracker.sighting else None
        )
        if sighting is None:
            # Another container has resumed it, in a config directory that the two share.
            if (
                tracker
                and tracker.idle
                and site.discovery.transcripts.get(session)
                and site.discovery.presence.ceded(session)
            ):
                tracker.commit(close=True)
                del self.trackers[session], self._activity[session]
                site.ledgers.drop(session)
            return
        if tracker is None:
            if len(self.trackers) >= self._pipeline.settings.capture.max_sessions:
                self._over_limit.add(session)
                return
            tracker = self.track(session, SessionCapture(site, session, sighting))
        moved = tracker.sighting != sighting or session not in self._activity
        tracker.sighting = sighting
        stat = site.discovery.transcripts[session][sighting.transcript]
        moved |= tracker.planner.learn(sighting.transcript, stat, site.vault.masker)
        tracker.stale |= (
            moved
            or bool(tracker.scope and tracker.scope.barriers < site.discovery.barriers)
            or bool(site.discovery.nameless)
        )
        registered = site.discovery.presence.cwds.get(session)
        work = tracker.planner.directories(sighting, registered)[1] if moved else self._activity[session].work
        self._activity[session] = SessionActivity.of(
            self._access.container, work, stat, imported=bool(site.options.claude_dir)
        )

    def track(self, session: str, tracker: SessionCapture) -> SessionCapture:
        if not self._marked and not self._site.ended and not self._site.options.root:
            self._marked = True
            self._site.ledgers.mark(self._access.container.started_ns, finished=False)
        tracker.opening.answer.add_done_callback(lambda _: self._access.wake())
        self.trackers[session] = tracker
        return tracker
