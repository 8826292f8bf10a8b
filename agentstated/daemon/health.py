"""Gathers the daemon's status from the spool and the workers."""

import time
from collections.abc import Mapping

from agentstated.capture.result import SessionProgress
from agentstated.daemon.status import ContainerStatus, SessionStatus, SpoolStatus, StoreStatus
from agentstated.daemon.worker import Worker
from agentstated.settings import MINUTE, same_store
from agentstated.spool.destination import Destination, Destinations
from agentstated.spool.spool import Waiting

# No step of capture, and no attempt at an upload, takes this long unless it is stuck.
_STUCK = 5 * MINUTE


def stuck(destinations: Destinations, workers: list[Worker]) -> list[str]:
    """The stalls that a restart could fix. A failing store is not one, while uploads are retried."""
    now, found = time.monotonic(), []
    for worker in workers:
        if (capture := worker.state.capture) and capture.status().busy_for > _STUCK:
            found.append(f"the capture of container {worker.name} is stuck")
    untried = (each.spool for each in destinations if now - each.uploader.attempted > _STUCK)
    if any(time.time() - each.since > _STUCK for spool in untried for each in spool.waiting().values()):
        found.append("uploads are stuck")
    return found


def of_store(
    destinations: Destinations, destination: Destination, waiting: Mapping[str, Waiting], error: str | None
) -> StoreStatus:
    """`error` is why the store has yet to answer at all."""
    url, backlog = destination.store.url, _of_spool(destination, waiting)
    tenants = (tenant for tenant in destinations.settings.tenants if same_store(tenant.own.store, url))
    problems = list(dict.fromkeys(filter(None, (error, backlog.cause, destination.spool.trouble))))
    return StoreStatus(url, [pattern for each in tenants for pattern in each.workspaces], problems, backlog)


def total(spools: list[SpoolStatus]) -> SpoolStatus:
    return SpoolStatus(
        size=sum(each.size for each in spools),
        objects=sum(each.objects for each in spools),
        lag=max(each.lag for each in spools),
        cause=next((each.cause for each in spools if each.cause), None),
        objects_sent=sum(each.objects_sent for each in spools),
        bytes_sent=sum(each.bytes_sent for each in spools),
        failures=sum(each.failures for each in spools),
    )


def _of_spool(destination: Destination, waiting: Mapping[str, Waiting]) -> SpoolStatus:
    uploader, now = destination.uploader, time.time()
    return SpoolStatus(
        size=sum(each.size for each in waiting.values()),
        objects=sum(each.objects for each in waiting.values()),
        lag=round(max((now - each.since for each in waiting.values()), default=0), 3),
        cause=str(error) if (error := uploader.error) else None,
        objects_sent=uploader.objects_sent,
        bytes_sent=uploader.bytes_sent,
        failures=uploader.failures,
    )


def of_containers(
    workers: list[Worker], waiting: Mapping[str, Mapping[str, Waiting]]
) -> tuple[list[ContainerStatus], list[str]]:
    """The containers that are being captured, and the problems of all. `waiting` is by store and session."""
    containers, problems = [], list[str]()
    for worker in workers:
        state = worker.state
        found = [state.problem] if state.problem else []
        if (access := state.access) and (capture := state.capture):
            status, spooled = capture.status(), waiting.get(capture.store, {})
            found += status.problems
            containers.append(
                ContainerStatus(
                    id=worker.id,
                    name=worker.name,
                    workspace=access.container.workspace.name,
                    access=access.way,
                    reason=access.reason,
                    exposure=access.exposure,
                    left_alone=status.left_alone,
                    sessions=[_session(each, spooled.get(each.id)) for each in status.sessions],
                )
            )
        problems += (f"{worker.name}: {problem}" for problem in found)
    return containers, problems


def _session(session: SessionProgress, spooled: Waiting | None) -> SessionStatus:
    since = session.waiting_since
    lag = max(time.time() - spooled.since if spooled else 0, time.monotonic() - since if since else 0)
    return SessionStatus(session.id, round(lag, 3), spooled.size if spooled else 0, session.lost)
