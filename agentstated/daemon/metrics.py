"""The daemon's report as Prometheus metrics. No label names a container or a session, so series are few."""

from collections import Counter
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from agentstated.daemon.status import Status, StoreStatus
from agentstated.errors import UsageError
from agentstated.settings import MetricsSettings

_PREFIX = "agentstated_"


def serve(settings: MetricsSettings, report: Callable[[], Status]) -> Callable[[], None]:
    """Answer scrapes in the background. Returns the function that stops it."""
    assert settings.port
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_Collector(report))
    try:
        server, _ = start_http_server(settings.port, settings.address, registry)
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"cannot serve metrics on {settings.address}:{settings.port}: "
            f"{getattr(error, 'strerror', error)}; change metrics.port or metrics.address"
        ) from None

    def stop() -> None:
        server.shutdown()
        server.server_close()

    return stop


def families(report: Status) -> Iterator[Metric]:
    spool, containers = report.spool, report.containers
    sessions = [session for container in containers for session in container.sessions]
    lag = max([spool.lag, *(session.lag for session in sessions)])
    for name, value, text in (
        ("ready", report.ready, "1 once the containers that were running at start are followed."),
        ("healthy", report.healthy, "1 while `status` lists no problem."),
        ("lag_seconds", lag, "How long the oldest change has waited to be read and stored."),
        ("spool_lag_seconds", spool.lag, "How long the oldest object in the spool has waited."),
        ("spool_bytes", spool.size, "Bytes that the store has yet to acknowledge."),
        ("spool_objects", spool.objects, "Objects that the store has yet to acknowledge."),
        ("sessions", len(sessions), "Sessions being followed."),
        ("lost_paths", sum(s.lost for s in sessions), "Paths of those sessions that could not be stored."),
        (
            "exposed_containers",
            sum(bool(c.exposure and c.sessions) for c in containers),
            "Containers with sessions whose last writes could be lost.",
        ),
    ):
        yield GaugeMetricFamily(_PREFIX + name, text, value)
    for name, value, text in (
        ("uploaded_objects", spool.objects_sent, "Objects that the store has acknowledged."),
        ("uploaded_bytes", spool.bytes_sent, "Bytes that the store has acknowledged."),
        ("upload_failures", spool.failures, "Uploads that failed. Each is tried again."),
    ):
        yield CounterMetricFamily(_PREFIX + name, text, value)
    yield from _by_store(report.stores)
    ways = Counter(container.access for container in containers)
    followed = GaugeMetricFamily(_PREFIX + "containers", "Containers being followed.", labels=["access"])
    for way in ("direct", "exec"):
        followed.add_metric([way], ways[way])
    yield followed


def _by_store(stores: list[StoreStatus]) -> Iterator[Metric]:
    healthy, lag, size = (
        GaugeMetricFamily(_PREFIX + name, text, labels=["store"])
        for name, text in (
            ("store_healthy", "1 while the store and its spool have no problem."),
            ("store_lag_seconds", "How long the oldest object in the store's spool has waited."),
            ("store_spool_bytes", "Bytes that this store has yet to acknowledge."),
        )
    )
    for each in stores:
        healthy.add_metric([each.store], not each.problems)
        lag.add_metric([each.store], each.spool.lag)
        size.add_metric([each.store], each.spool.size)
    yield from (healthy, lag, size) if stores else ()


class _Collector(Collector):
    def __init__(self, report: Callable[[], Status]) -> None:
        self._report = report

    def collect(self) -> Iterator[Metric]:
        return families(self._report())
