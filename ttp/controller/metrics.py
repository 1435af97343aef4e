"""Prometheus metrics. No label names a rank or a node, so their number does not grow with the job."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ttp.core.incident import Category, IncidentReport
from ttp.core.machine import Stage
from ttp.core.messages import Summary
from ttp.core.overview import Overview
from ttp.core.status import NODE_STATES, RANK_STATES
from ttp.core.strategies import DRAIN, GROW, PHASE_NAMES, STRATEGY_NAMES
from ttp.errors import FaultKind

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BUCKETS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_NONE = "none"


@dataclass(frozen=True)
class Reading(Collector):
    overview: Overview | None  # None unless this controller leads
    heartbeats: int
    expiries: Mapping[str, float]  # by role: the first, in seconds since 1970
    leader: str

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("ttp_leader", "1 on the controller that leads.", self.overview is not None)
        yield CounterMetricFamily("ttp_heartbeats", "Heartbeats received.", self.heartbeats)
        text = "When the first certificate in use expires."
        yield _gauges("ttp_certificate_expiry_timestamp_seconds", text, "role", self.expiries)
        if self.overview:
            yield from _standing(self.overview)
            yield from _progress(self.overview)
            yield from _reserves(self.overview)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._incidents = Counter(
            "ttp_incidents", "Incidents that have ended.", ["cause", "strategy"], registry=registry
        )
        self._redone = Counter("ttp_steps_redone", "Steps that were run again.", registry=registry)
        self._moved = Counter("ttp_transferred_bytes", "State moved from rank to rank.", registry=registry)
        text = "Time from noticing a fault until all ranks have committed a step."
        self._recovery = Histogram("ttp_recovery_seconds", text, buckets=_BUCKETS, registry=registry)
        text = "Time in each phase of an incident."
        self._phases = Histogram("ttp_recovery_phase_seconds", text, ["phase"], buckets=_BUCKETS, registry=registry)
        # Prometheus sees no increase in a series that begins at 1.
        for labels in itertools.product((*Category, *FaultKind), (*STRATEGY_NAMES, DRAIN, GROW, _NONE)):
            self._incidents.labels(*labels)
        for name in ("undetected", *PHASE_NAMES):
            self._phases.labels(name)

    def record(self, report: IncidentReport) -> None:
        self._incidents.labels(report.category, report.strategy or _NONE).inc()
        self._moved.inc(report.transferred)
        for name, seconds in report.timeline().items():
            self._phases.labels(name).observe(seconds)
        if report.recovered:
            self._redone.inc(report.steps_redone)
            self._recovery.observe(report.duration_s)

    def expose(self, reading: Reading) -> bytes:
        return generate_latest(_Listed([*self._registry.collect(), *reading.collect()]))


@dataclass(frozen=True)
class _Listed(Collector):
    metrics: list[Metric]

    def collect(self) -> Iterable[Metric]:
        for metric in self.metrics:  # They would double the number of series.
            metric.samples = [sample for sample in metric.samples if not sample.name.endswith("_created")]
        return self.metrics


def _standing(overview: Overview) -> Iterator[Metric]:
    status, ranks = overview.status, overview.ranks
    yield GaugeMetricFamily("ttp_term", "Goes up with each new leader.", status.term)
    stages = {str(stage): stage == status.stage for stage in Stage}
    yield _gauges("ttp_job_stage", "1 for the stage that the job is in.", "stage", stages)
    yield _gauges("ttp_ranks", "Ranks by state.", "state", {state: ranks[state] for state in RANK_STATES})
    yield _gauges("ttp_nodes", "Nodes by state.", "state", {each: overview.nodes.get(each, 0) for each in NODE_STATES})


def _progress(overview: Overview) -> Iterator[Metric]:
    summary = overview.summary or Summary(0, 0, 0, 0, 0, 0)
    yield GaugeMetricFamily("ttp_step", "Steps committed, as of the latest heartbeat.", overview.status.step)
    yield CounterMetricFamily("ttp_steps_run", "Steps of this run, with those done again.", overview.steps_run)
    yield GaugeMetricFamily("ttp_step_duration_seconds", "Mean of the recent steps with no fault.", overview.step_s)
    yield GaugeMetricFamily("ttp_goodput_ratio", "Share of this run's training time not lost.", summary.goodput)
    yield CounterMetricFamily("ttp_training_seconds", "Time since training began, but for pauses.", summary.elapsed_s)
    lost = CounterMetricFamily("ttp_lost_seconds", "Training time that was lost.", labels=["reason"])
    for reason, seconds in overview.lost_s.items():
        lost.add_metric([reason], seconds)
    yield lost


def _reserves(overview: Overview) -> Iterator[Metric]:
    spares = {"node": overview.nodes.get("spare", 0), "process": overview.spare_processes}
    yield _gauges("ttp_spares", "Spare nodes, and the spare processes that each node keeps.", "kind", spares)
    saved_s = None if overview.unsaved_s is None else round(overview.time - overview.unsaved_s)
    for name, text, value in (
        ("ttp_backups", "Backup controllers.", max(0, len(overview.status.controllers) - 1)),
        ("ttp_checkpoint_step", "The step of the newest checkpoint.", overview.status.checkpoint),
        ("ttp_checkpoint_timestamp_seconds", "When this run last wrote a checkpoint, or else began.", saved_s),
        ("ttp_checkpoint_interval_seconds", "Time between checkpoints; 0 for none.", overview.checkpoint_interval_s),
        ("ttp_failure_budget_remaining", "Failures that the job can still go on after.", overview.budget_left),
    ):
        if value is not None:
            yield GaugeMetricFamily(name, text, value)


def _gauges(name: str, text: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(name, text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
