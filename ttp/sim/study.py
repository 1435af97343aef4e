"""Chooses the plans to run, sweeps what the user has left open, and compares checkpoint-restart with ttp's policies."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass, field, replace

from ttp.core.policy import Policy
from ttp.core.strategies import RELOAD, SAVE, SHRINK, STRATEGY_NAMES
from ttp.sim.estimates import Estimate
from ttp.sim.faults import Recorded
from ttp.sim.restarting import checkpoint_steps
from ttp.sim.runs import Plan, Run, run
from ttp.sim.scenario import Scenario

BASELINE = "checkpoint-restart"
POLICIES = (
    STRATEGY_NAMES,
    tuple(name for name in STRATEGY_NAMES if name != SHRINK.name),
    (RELOAD.name, SAVE.name),
    (SAVE.name,),
)
_TOLERANCE = 0.0005  # of goodput, which is not worth a spare or a longer interval
_DEADLINE_TOLERANCE = 0.02
_INTERVALS_S = (120.0, 600.0, 1800.0, 7200.0)
_FACTORS = (1.0, 0.5, 0.7, 1.4, 2.0)
_ENOUGH_EVENTS = 1200  # faults and jobs, in all runs of one plan
_RUNS = range(3, 21)

Progress = Callable[[str, int, int], object]  # is told the stage, and how many of its runs are done and due


@dataclass(frozen=True)
class Choices:
    """None for what a sweep is to find."""

    policies: Sequence[tuple[str, ...]] = POLICIES
    spares: int | None = None
    checkpoint_every: tuple[int, float] | None = None  # steps or seconds
    settings: Policy = field(default_factory=Policy)  # but for its strategies and checkpoints
    runs: int | None = None


@dataclass(frozen=True)
class Row:
    policy: str
    spares: int
    checkpoint_s: float
    estimate: Estimate
    goodput_with_spares: float  # as a share of all nodes' time, the spares' too


@dataclass(frozen=True)
class Findings:
    runs: int
    policies: list[Row]  # checkpoint-restart first
    spares_sweep: list[Row]
    checkpoint_sweep: list[Row]


def study(scenario: Scenario, choices: Choices, progress: Progress) -> Findings:
    # Forked workers inherit the scenario, which may be large.
    context, workers = multiprocessing.get_context("fork"), min(len(os.sched_getaffinity(0)), 32)
    with ProcessPoolExecutor(workers, context, _adopt, (scenario,)) as pool:
        try:
            return _Study(scenario, choices, pool, progress).find()
        except BaseException:
            for worker in multiprocessing.active_children():
                worker.kill()
            raise


def first_as_good(rows: Sequence[Row]) -> Row:
    """As the best: in deadlines met, and then in goodput with the spares' time counted."""
    enough = (1 - _DEADLINE_TOLERANCE) * max(row.estimate.deadlines_met for row in rows)
    rows = [row for row in rows if row.estimate.deadlines_met >= enough]
    enough = max(row.goodput_with_spares for row in rows) - _TOLERANCE
    return next(row for row in rows if row.goodput_with_spares >= enough)


def name_policy(strategies: Iterable[str]) -> str:
    return "ttp" if (allowed := tuple(strategies)) == STRATEGY_NAMES else f"ttp {','.join(allowed)}"


_scenario: Scenario


def _adopt(scenario: Scenario) -> None:
    global _scenario
    _scenario = scenario
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _run(task: tuple[Plan, int]) -> Run:
    return run(_scenario, *task)


class _Study:
    def __init__(self, scenario: Scenario, choices: Choices, pool: Executor, progress: Progress) -> None:
        self._scenario, self._choices, self._pool, self._progress = scenario, choices, pool, progress
        events = scenario.faults.count(scenario.expected_s) + len(scenario.jobs)
        usual = min(max(round(_ENOUGH_EVENTS / events), _RUNS[0]), _RUNS[-1])
        self._count = 1 if isinstance(scenario.faults, Recorded) else choices.runs or usual
        self._runs: dict[Plan, list[Run]] = {}

    def find(self) -> Findings:
        choices = self._choices
        first, spares, every = choices.policies[0], choices.spares, choices.checkpoint_every
        spares_sweep, checkpoint_sweep, restart_spares = [], [], spares or 0
        if spares is None:
            rows = self._sweep_spares(lambda count: self._plan(first, count, every or (0, Policy.checkpoint_s)))
            spares, restart_spares = first_as_good(rows).spares, first_as_good(self._sweep_spares(Plan)).spares
            spares_sweep = self._rows("spares", [Plan(row.spares) for row in rows]) + rows
        if every is None:
            checkpoint_sweep = self._rows("intervals", [self._plan(first, spares, (0, each)) for each in _INTERVALS_S])
            every = 0, first_as_good(checkpoint_sweep).checkpoint_s
        restarts = self._rows(BASELINE, [Plan(restart_spares, factor=factor) for factor in _FACTORS])
        best = max(restarts, key=lambda row: row.estimate.goodput)
        policies = self._rows("policies", [self._plan(each, spares, every) for each in choices.policies])
        return Findings(self._count, [best, *policies], spares_sweep, checkpoint_sweep)

    def _plan(self, strategies: tuple[str, ...], spares: int, every: tuple[int, float]) -> Plan:
        policy = replace(self._choices.settings, strategies=strategies)
        return Plan(spares, replace(policy, checkpoint_steps=every[0], checkpoint_s=every[1]))

    def _sweep_spares(self, plan: Callable[[int], Plan]) -> list[Row]:
        """Up to the most nodes that are ever down at once, and then closer around the best."""
        most = 0
        for _ in range(2):  # Spares fail too.
            self._rows("spares", [Plan(most)])
            most = max(each.most_down for each in self._runs[Plan(most)])
        counts: list[int] = []
        new = {0, most // 4, most // 2, most}
        while new:
            counts = sorted({*counts, *new})
            rows = self._rows("spares", list(map(plan, counts)))
            at = counts.index(best := first_as_good(rows).spares)
            new = {
                (best + other) // 2 for other in counts[max(0, at - 1) : at + 2] if abs(other - best) > 1 + best // 8
            }
        return rows

    def _rows(self, stage: str, plans: Sequence[Plan]) -> list[Row]:
        tasks = [(plan, number) for plan in plans if plan not in self._runs for number in range(self._count)]
        for done, ((plan, _), result) in enumerate(zip(tasks, self._pool.map(_run, tasks), strict=True), start=1):
            self._runs.setdefault(plan, []).append(result)
            self._progress(stage, done, len(tasks))
        return list(map(self._row, plans))

    def _row(self, plan: Plan) -> Row:
        scenario, estimate = self._scenario, Estimate.of(self._runs[plan])
        with_spares = estimate.goodput * scenario.nodes / (scenario.nodes + plan.spares)
        name = name_policy(plan.policy.strategies) if plan.policy else BASELINE
        return Row(name, plan.spares, self._interval_s(plan), estimate, with_spares)

    def _interval_s(self, plan: Plan) -> float:
        """One that differs from job to job is given for the largest."""
        scenario, job = self._scenario, max(self._scenario.jobs, key=lambda job: job.nodes)
        if plan.policy:
            return plan.policy.checkpoint_s or plan.policy.checkpoint_steps * job.hardware.step_s
        steps = checkpoint_steps(job.hardware, scenario.faults.mtbf_s * scenario.nodes / job.nodes, plan.factor)
        return steps * job.hardware.step_s if scenario.faults.count(1) else 0
