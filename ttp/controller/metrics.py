"""Prometheus metrics. No label names a rank, so their number does not grow with the job."""

import contextlib
import threading
from collections import Counter as Tally
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ttp.core.incident import IncidentReport
from ttp.core.machine import Stage
from ttp.core.roster import Status
from ttp.core.seat import Seat
from ttp.errors import UsageError
from ttp.wire.addresses import split_address


class _JobCollector(Collector):
    def __init__(self, seat: Seat, heartbeats: Callable[[], int]) -> None:
        self._seat, self._heartbeats = seat, heartbeats

    def collect(self) -> Iterator[Metric]:
        job = self._seat.job
        yield CounterMetricFamily("ttp_heartbeats", "Heartbeats received.", value=self._heartbeats())
        yield GaugeMetricFamily("ttp_leader", "1 on the controller that leads.", value=job is not None)
        if job is None:
            return
        state = job.state
        yield GaugeMetricFamily("ttp_term", "Goes up with each new leader.", value=self._seat.term)
        yield GaugeMetricFamily("ttp_backups", "Backup controllers.", value=max(0, len(self._seat.enlisted) - 1))
        yield GaugeMetricFamily("ttp_step", "Steps committed, as of the latest heartbeat.", value=state.step)
        yield GaugeMetricFamily("ttp_generation", "Times that the ranks were stopped.", value=state.generation)
        ranks = GaugeMetricFamily("ttp_ranks", "Ranks by status.", labels=["status"])
        tally = Tally(member.status for member in state.members)
        for status in Status:
            ranks.add_metric([status.name.lower()], tally[status])
        yield ranks
        stages = GaugeMetricFamily("ttp_job_stage", "1 for the stage that the job is in.", labels=["stage"])
        for stage in Stage:
            stages.add_metric([stage], stage is job.stage)
        yield stages


class Metrics:
    def __init__(self, seat: Seat, heartbeats: Callable[[], int]) -> None:
        self._registry = registry = CollectorRegistry()
        registry.register(_JobCollector(seat, heartbeats))
        self._incidents = Counter("ttp_incidents", "Incidents by strategy.", ["strategy"], registry=registry)
        self._redone = Counter("ttp_steps_redone", "Steps that were run again.", registry=registry)
        self._recovery = Histogram(
            "ttp_recovery_seconds",
            "Time from noticing a fault until all ranks have committed a step.",
            buckets=(0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300),
            registry=registry,
        )

    def record(self, report: IncidentReport) -> None:
        self._incidents.labels(report.strategy or "none").inc()
        if report.recovered:
            self._redone.inc(report.steps_redone)
            self._recovery.observe(report.duration_s)

    @contextlib.contextmanager
    def serve(self, address: str) -> Iterator[str]:
        host, port = split_address(address)
        try:
            server, _ = start_http_server(port, host, self._registry)
        except OSError as error:
            raise UsageError(
                f"cannot serve metrics on {address}: {error.strerror}. Free the port, or change --metrics-listen."
            ) from None

        def close() -> None:
            server.shutdown()
            server.server_close()

        try:
            yield f"{address.rpartition(':')[0]}:{server.server_port}"
        finally:
            # The server polls for the request twice a second, which is not worth waiting for.
            threading.Thread(target=close, daemon=True).start()
