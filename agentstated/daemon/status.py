"""What the daemon tells `status` and the metrics."""

from msgspec import Struct


class StatusRequest(Struct, frozen=True, tag_field="ask", tag="status"):
    pass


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


class StoreStatus(Struct):
    store: str
    # The patterns of its tenants. Empty for the default store.
    workspaces: list[str]
    # Why it is not healthy.
    problems: list[str]
    spool: SpoolStatus


class Status(Struct):
    ready: bool
    healthy: bool
    # Why it is not healthy.
    problems: list[str]
    # What the user should know of recent restores and prunes.
    notices: list[str]
    pid: int
    # The default store, and the spools of all stores together.
    store: str
    spool: SpoolStatus
    containers: list[ContainerStatus]
    stores: list[StoreStatus] = []
