"""Runs the systems in turn through one case, and reports on cases."""

import statistics
from dataclasses import dataclass
from pathlib import Path

from systems import PEERS, command
from trials import Trial, run_trial


@dataclass(frozen=True)
class Case:
    model: str
    fault: str
    systems: tuple[str, ...]
    repeats: int
    ranks: int = 4
    framework: str | None = None

    def __str__(self) -> str:
        return f"{self.fault}: {self.model}, {self.ranks} ranks" + f", {self.framework}" * bool(self.framework)


@dataclass(frozen=True)
class Outcome:
    """Of one system."""

    trials: list[Trial]
    failed: int
    exact: int

    @property
    def times_s(self) -> list[float]:
        return sorted(seconds for trial in self.trials for seconds in trial.recoveries_s)

    @property
    def median_s(self) -> float:
        return statistics.median(self.times_s or [0])

    @property
    def high_s(self) -> float:
        """The 95th percentile, which is the worst of fewer than twenty."""
        times = self.times_s or [0]
        return times[-1 - len(times) // 20]

    def usual(self, field: str) -> float:
        return statistics.median([getattr(trial, field) for trial in self.trials] or [0])


Results = dict[str, Outcome]  # by system
_plain_weights: dict[tuple[object, ...], set[str]] = {}


def measure(case: Case) -> Results:
    def run(system: str, fault: str, repeat: int) -> Trial | None:
        return run_trial(command(system, fault, case.framework), case.model, case.ranks, fault, repeat % case.ranks)

    key = case.model, case.ranks, case.framework
    if key not in _plain_weights:
        if not (plain := run("plain", "none", 0)):
            raise SystemExit(f"plain DDP did not finish {case}")
        _plain_weights[key] = plain.weights
    rounds = [{system: run(system, case.fault, repeat) for system in case.systems} for repeat in range(case.repeats)]
    finished = {system: [each[system] for each in rounds if each[system]] for system in case.systems}
    return {
        system: Outcome(trials, case.repeats - len(trials), sum(t.weights == _plain_weights[key] for t in trials))
        for system, trials in finished.items()
    }


def table(case: Case, results: Results) -> str:
    """In Markdown."""
    best_s = min((each.median_s for system, each in results.items() if system in PEERS and each.median_s), default=0)
    columns = "System | Faults | Median s | 95% s | Of the best peer | Lost s | Step ms | Start s | Plain bits"
    lines = [f"### {case}", "", f"| {columns} | Batches lost | Unfinished |", "|---" * 11 + "|"]
    for system, each in results.items():
        figures = [(each.median_s, 3), (each.high_s, 3), (best_s and each.median_s / best_s, 2)]
        figures += [(each.usual("lost_s"), 3), (each.usual("step_s") * 1000, 1), (each.usual("start_s"), 1)]
        cells = [system, len(each.times_s), *(f"{value:.{digits}f}" if value else "-" for value, digits in figures)]
        cells += [f"{each.exact} of {len(each.trials)}", f"{each.usual('batches_lost'):g}", each.failed]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines) + "\n"


def plot(cases: dict[Case, Results], path: Path) -> None:
    from matplotlib.figure import Figure

    cases = {case: results for case, results in cases.items() if case.fault != "none"}
    figure = Figure((9, 0.34 * len(cases) + 1.5), layout="constrained")
    axes = figure.subplots()
    systems = dict.fromkeys(system for results in cases.values() for system in results)
    for system in systems:
        found = [(row, each[system]) for row, each in enumerate(cases.values()) if system in each]
        found = [(row, each) for row, each in found if each.median_s]
        errors = [[0] * len(found), [each.high_s - each.median_s for _, each in found]]
        medians, rows = [each.median_s for _, each in found], [row for row, _ in found]
        axes.errorbar(medians, rows, xerr=errors, fmt="s" if system in PEERS else "o", label=system, alpha=0.8)
    axes.set_yticks(range(len(cases)), list(map(str, cases)))
    axes.set(xscale="log", xlabel="Seconds from the fault until all ranks commit: median and 95th percentile")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=len(systems), fontsize=8)
    figure.savefig(path)
