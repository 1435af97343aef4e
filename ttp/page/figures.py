"""The geometry of the page's grid and chart. Neither needs an element for each rank."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from ttp.core.incident import IncidentReport
from ttp.core.overview import Overview, Span

WIDTH, HEIGHT = 1000, 150  # of the chart's plot
_MAX_LISTED = 12
_TIME_UNITS = (("s", 1), ("min", 60), ("h", 3600), ("d", 86400))


@dataclass(frozen=True)
class Grid:
    columns: int
    rows: int
    paths: dict[str, str]  # by state, the commonest first, in units of cells
    culprits: str  # likewise, for the ranks in recent incidents
    spans: list[tuple[int, str, str, str]]  # for the script: first rank, state, node and remark
    listed: list[Span]  # the first of those that need a look
    unlisted: int  # ranks


@dataclass(frozen=True)
class Chart:
    line: str
    rates: list[tuple[float, str]]  # ticks: place and label
    times: list[tuple[float, str]]
    marks: list[tuple[float, float, IncidentReport]]  # place and width


def grid(job: Overview) -> Grid:
    size = job.status.world_size
    columns = max(32, 2 ** math.ceil(math.log2(math.sqrt(4 * size))))
    paths: dict[str, list[str]] = {state: [] for state, _ in job.ranks.most_common()}
    for state, group in itertools.groupby(job.spans, lambda span: span.state):
        spans = list(group)
        paths[state] += _cells(spans[0].first, spans[-1].first + spans[-1].count, columns)
    culprits = {rank for report in job.incidents for rank in report.ranks if rank < size}
    usual = job.ranks.most_common(1)[0][0]
    odd = [span for span in job.spans if remark(span) or span.state not in (usual, "training", "paused")]
    return Grid(
        columns,
        math.ceil(size / columns),
        {state: "".join(parts) for state, parts in paths.items()},
        "".join(f"M{rank % columns}.5 {rank // columns}.5h0" for rank in sorted(culprits)),
        [(span.first, span.state, span.node, remark(span)) for span in job.spans],
        odd[:_MAX_LISTED],
        sum(span.count for span in odd[_MAX_LISTED:]),
    )


def remark(span: Span) -> str:
    return "; ".join(filter(None, [f"carried by rank {span.carrier}" * (span.carrier is not None), span.note]))


def rate(job: Overview) -> float:
    """Steps a second, of late."""
    return rates[-1][2] if (rates := _rates(job)) and job.status.stage in ("training", "ended") else 0


def chart(job: Overview) -> Chart | None:
    if not (rates := _rates(job)):
        return None
    span_s, highest = max(job.age_s, rates[-1][1]), max(each for _, _, each in rates) or 1
    rate_step = _round_step(highest / 3)
    top = math.ceil(highest / rate_step) * rate_step
    unit, unit_s = next((each for each in reversed(_TIME_UNITS) if span_s >= 4 * each[1]), _TIME_UNITS[0])
    time_step = _round_step(span_s / unit_s / 8)
    x, y = WIDTH / span_s, HEIGHT / top
    return Chart(
        "".join(f"V{HEIGHT - each * y:.1f}H{end_s * x:.1f}" for _, end_s, each in rates),
        [(HEIGHT - value * y, f"{value:g}") for value in _ticks(rate_step, top)],
        [(value * unit_s * x, f"{value:g} {unit}") for value in _ticks(time_step, span_s / unit_s)],
        [
            (max(0, each.at_s - each.undetected_s) * x, max(2, (each.undetected_s + each.duration_s) * x), each)
            for each in job.incidents
        ],
    )


def _rates(job: Overview) -> list[tuple[float, float, float]]:
    """From, to, and the rate in between. A stall that still lasts is the last."""
    samples = list(job.samples)
    if len(samples) > 1:
        usual_s = max(samples[-1][0] / (len(samples) - 1), job.step_s, 1)
        samples += [(job.age_s, job.steps_run)] * (job.age_s - samples[-1][0] > 2.5 * usual_s)
    return [(a_s, b_s, (b - a) / (b_s - a_s)) for (a_s, a), (b_s, b) in itertools.pairwise(samples) if b_s > a_s]


def _cells(first: int, stop: int, columns: int) -> Iterator[str]:
    while first < stop:
        row, column = divmod(first, columns)
        width = min(stop - first, columns - column)
        yield f"M{column} {row}h{width}v1h-{width}z"
        first += width


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= least)


def _ticks(step: float, limit: float) -> list[float]:
    return [round(count * step, 12) for count in range(int(limit / step + 1e-9) + 1)]
