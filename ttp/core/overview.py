"""One look at a run: what the metrics and the status page show."""

import collections
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ttp.core.incident import IncidentReport
from ttp.core.ledger import HISTORY
from ttp.core.machine import Job
from ttp.core.messages import Summary
from ttp.core.requests import JobStatus
from ttp.core.status import rank_facts
from ttp.core.tally import Loss

DETAILED = 50  # incidents, the newest
_MAX_TRACEBACK = 12_000  # characters, the last


@dataclass(frozen=True)
class Span:
    """Neighbouring ranks of which the same is true."""

    first: int
    count: int
    state: str
    node: str
    carrier: int | None
    note: str


@dataclass(frozen=True)
class Overview:
    time: float  # seconds since 1970
    program: str
    status: JobStatus  # without its ranks and nodes
    spans: tuple[Span, ...]
    nodes: dict[str, int]  # by state
    spare_processes: int  # on each node
    summary: Summary | None
    lost_s: dict[Loss, float]
    age_s: float  # since training began
    step_s: float
    steps_run: int
    samples: tuple[tuple[float, int], ...]
    unsaved_s: float | None  # since the last checkpoint, or since training began
    checkpoint_interval_s: float
    budget_left: int | None
    incidents: tuple[IncidentReport, ...]

    @property
    def ranks(self) -> collections.Counter[str]:
        """By state."""
        counts: collections.Counter[str] = collections.Counter()
        for span in self.spans:
            counts[span.state] += span.count
        return counts


def survey(
    job: Job, history: Sequence[IncidentReport], controllers: tuple[str, ...], term: int, wall_s: float
) -> Overview:
    state, tally, policy = job.state, job.state.tally, job.state.policy
    status = replace(job.status(ranks=False), controllers=controllers, term=term)
    spans, first = [], 0
    for facts, ranks in itertools.groupby(rank_facts(state, status.stage, job.draining())):
        spans.append(Span(first, sum(1 for _ in ranks), *facts))
        first += spans[-1].count
    saved_s = tally.began_s if state.saved_s is None else state.saved_s
    return Overview(
        time=wall_s,
        program=state.program,
        status=replace(status, nodes=()),
        spans=tuple(spans),
        nodes=dict(collections.Counter(node.state for node in status.nodes)),
        spare_processes=state.spares,
        summary=tally.summary(state.now_s, state.step),
        lost_s=dict(tally.lost_s),
        age_s=tally.age_s(tally.counted_s),
        step_s=tally.step_s,
        steps_run=tally.steps_run,
        samples=tuple(tally.samples),
        unsaved_s=None if saved_s is None else state.now_s - saved_s,
        checkpoint_interval_s=policy.checkpoint_s or policy.checkpoint_steps * tally.step_s,
        budget_left=state.budget_left(),
        incidents=tuple(history),
    )


def remember(history: list[IncidentReport], report: IncidentReport) -> None:
    """Adds the report, and drops what an overview will no longer show."""
    history.append(replace(report, traceback=report.traceback[-_MAX_TRACEBACK:]))
    if len(history) > DETAILED:
        history[-DETAILED - 1] = replace(history[-DETAILED - 1], traceback="", ranks=())
    del history[:-HISTORY]
