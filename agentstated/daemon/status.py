"""What the daemon tells `status` and the metrics."""

import time

from msgspec import Struct

from agentstated.capture.session import SessionCapture
from agentstated.daemon.worker import Worker
from agentstated.spool.destination import Destination
from agentstated.spool.queue import QueuedObject


class SessionStatus(Struct):
    id: str
    # Seconds that its oldest change has waited for the store's acknowledgement.
    lag: float
    # Bytes in the spool.
    backlog: int
    # Paths that should have been stored and were not.
    lost: int


class ContainerStatus(Struct):
    id: str
    name: str
    workspace: str
    access: str
    reason: str
    exposure: str | None
    left_alone: int
    sessions: list[SessionStatus]


class SpoolStatus(Struct):
    size: int
    objects: int
    lag: float
    cause: str | None
    objects_sent: int
    bytes_sent: int
    failures: int


class Status(Struct):
    ready: bool
    healthy: bool
    # Why it is not healthy.
    problems: list[str]
    # What the user should know of recent restores and prunes.
    notices: list[str]
    pid: int
    store: str
    spool: SpoolStatus
    containers: list[ContainerStatus]


def spool_and_containers(
    pipeline: Destination, workers: list[Worker]
) -> tuple[SpoolStatus, list[ContainerStatus], list[str]]:
    """And the problems found on the way."""
    now, uploader = time.time(), pipeline.uploader
    with pipeline.spool.changed:
        queues = {session: list(queue) for session, queue in pipeline.spool.backlog.queues.items()}
    items = [item for queue in queues.values() for item in queue]
    cause = str(error) if (error := uploader.error) else None
    lag = max((now - item.since for item in items), default=0)
    spool = SpoolStatus(
        sum(item.size for item in items),
        len(items),
        round(lag, 3),
        cause,
        uploader.objects_sent,
        uploader.bytes_sent,
        uploader.failures,
    )
    problems, containers = [cause] if cause else [], []
    for worker in workers:
        container, access, follower = worker.container, worker.access, worker.follower
        name = container.name if container else worker.id[:12]
        if trouble := worker.problem or (follower and follower.trouble):
            problems.append(f"{name}: {trouble}")
        if container and access and follower:
            trackers, refused = list(follower.trackers.values()), follower.roster.refused
            if any(tracker.blocked for tracker in trackers):
                problems.append(f"{name}: files are waiting for room in the spool, or on its disk")
            if refused:
                problems.append(
                    f"{name}: {len(refused)} sessions have too long an id, or are over capture.max_sessions"
                )
            sessions = [_session(tracker, queues.get(tracker.session, [])) for tracker in trackers]
            containers.append(
                ContainerStatus(
                    container.id,
                    name,
                    container.workspace.name,
                    access.way,
                    access.reason,
                    access.exposure,
                    follower.roster.left_alone,
                    sessions,
                )
            )
    return spool, containers, problems


def _session(tracker: SessionCapture, items: list[QueuedObject]) -> SessionStatus:
    waits = [time.time() - item.since for item in items]
    recorder = tracker.recorder
    if since := tracker.waiting_since if recorder else tracker.opening.began:
        waits.append(time.monotonic() - since)
    lost = recorder.writer.summary.lost if recorder else 0
    return SessionStatus(
        tracker.session, round(max(waits, default=0), 3), sum(item.size for item in items), lost
    )
