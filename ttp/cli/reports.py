"""The commands that report on a job."""

import collections
import contextlib
import dataclasses
import datetime
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING

import click

from ttp.cli.addressing import Target, addressing, show_json
from ttp.cli.importing import importing
from ttp.cli.terminal import describe, printable, reporting_errors, say, table
from ttp.errors import ControllerLost, TtpError, UsageError
from ttp.storage import checkpoints
from ttp.storage.journal import Mark
from ttp.storage.run_dir import RunDir

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.table import Table

    from ttp.engine import Engine, IncidentReport, JobStatus

_WATCH_S = 1.0
_MAX_ROWS = 64
_MAX_NAMES = 8


@click.command()
@click.option("--watch", is_flag=True, help="Go on showing it until the job ends. With --json, one object a line.")
@addressing
def status(target: Target, watch: bool) -> None:
    """Show what the job and each of its ranks are doing."""
    try:
        with target.connect(only_reading=True) as engine:
            statuses = _statuses(engine, watch=watch)
            if target.as_json:
                for each in statuses:
                    show_json(each)
            else:
                _show(statuses, in_place=watch)
    except ControllerLost as error:
        saved = checkpoints.steps(RunDir(target.run_dir).checkpoints) if target.run_dir else []
        raise ControllerLost(
            f"{error} Its newest checkpoint is of step {saved[-1]}." if saved else str(error)
        ) from None


@click.command()
@addressing
def incidents(target: Target) -> None:
    """List the job's incidents and planned moves. With --run-dir, also after it has ended."""
    from rich.console import Console

    if target.run_dir:
        run_dir = RunDir(target.run_dir)
        reports, damaged = run_dir.read_incidents()
        if not (reports or damaged or run_dir.checkpoints.is_dir()):
            raise UsageError(f"no job has run in {run_dir.path}. Give the run directory that ttp run printed.")
        if Mark.read(run_dir.checkpoints):  # The leader may write its log on another node.
            with contextlib.suppress(TtpError, TimeoutError), target.connect(only_reading=True) as engine:
                known = {(each.number, each.time) for each in reports}
                reports += [each for each in engine.incidents() if (each.number, each.time) not in known]
        if damaged:
            say(f"leaving out {len(damaged)} damaged lines of {run_dir.incidents}; the first is line {damaged[0]}")
    else:
        with target.connect(only_reading=True) as engine:
            reports = engine.incidents()
    if target.as_json:
        show_json(reports)
    elif reports:
        console = Console()
        Console(width=console.width if console.is_terminal else 400).print(_incident_table(reports))
    else:
        click.echo("no incidents")


@click.command()
@click.option(
    "--run-dir", type=Path, envvar="TTP_RUN_DIR", required=True, metavar="DIR", help="The job's run directory."
)
@click.option("--output", "-o", type=click.File("wb"), metavar="FILE", help="- for stdout.  [default: DIR/report.html]")
@click.option("--json", "as_json", is_flag=True, help="Print what the page shows, and write no page.")
def report(run_dir: Path, output: IO[bytes] | None, as_json: bool) -> None:
    """Write the status page of the newest run as one file. It works after the job has ended."""
    from ttp.page import render
    from ttp.storage import overviews

    with reporting_errors():
        overview = overviews.read(RunDir(run_dir))
    if as_json:
        show_json(overview)
        return
    with output or click.open_file(run_dir / "report.html", "wb", lazy=True) as file:
        file.write(render(overview, live=False))
    if overview.summary:
        say(describe(overview.summary))
    say(f"wrote {file.name}")


def _statuses(engine: "Engine", *, watch: bool) -> Iterator["JobStatus"]:
    """Each that differs from the last."""
    news = engine.reports() if watch else iter(())
    yield (last := engine.status())
    try:
        while watch and last.stage != "ended":
            time.sleep(_WATCH_S)
            if (new := engine.status()) != last:
                yield (last := new)
    except ControllerLost:
        collections.deque(news, maxlen=0)  # This raises too, unless the job ended in good order.
        yield dataclasses.replace(last, stage="ended", detail="", training_ranks=0, offer=None, ranks=())
    except KeyboardInterrupt:
        pass


def _show(statuses: Iterator["JobStatus"], *, in_place: bool) -> None:
    with importing():
        from rich.console import Console

    console = Console()
    if in_place and console.is_terminal:
        from rich.live import Live

        with Live(console=console, auto_refresh=False) as live:
            for each in statuses:
                live.update(_render(each), refresh=True)
    else:
        for each in statuses:
            console.print(_render(each))


def _render(status: "JobStatus") -> "RenderableType":
    from rich.console import Group
    from rich.text import Text

    checkpoint = "none" if status.checkpoint is None else f"step {status.checkpoint}"
    lines = [
        f"{status.stage} at step {status.step}, with {status.training_ranks} of {status.world_size} ranks",
        status.detail,
        f"checkpoint: {checkpoint}; incidents: {status.incidents}; strategies: {','.join(status.strategies)}",
    ]
    if len(status.nodes) > 1:
        states = collections.defaultdict(list)
        for node in status.nodes:
            states[node.state].append(node.name)
        lines.append("nodes: " + "; ".join(f"{state} {_some(names)}" for state, names in states.items()))
    if len(status.controllers) > 1 or len(status.nodes) > 1:
        leader, *backups = status.controllers or ["none"]
        lines.append(f"leader: {leader}, in term {status.term}; backups: {', '.join(backups) or 'none'}")
    # In a large job, the ranks that need a look come first.
    shown = sorted(status.ranks, key=lambda rank: rank.state == status.stage and not rank.note)[:_MAX_ROWS]
    rows: list[list[object]] = []
    for rank in sorted(shown, key=lambda rank: rank.rank):
        notes = [f"carried by rank {rank.carrier}" * (rank.carrier is not None), rank.note]
        rows.append(
            [rank.rank, rank.state, rank.host, rank.pid or "", rank.incarnation, "; ".join(filter(None, notes))]
        )
    ranks = table(["Rank", "State", "Node", "Pid", "Incarnation", "Note"], rows)
    rest = [Text(f"and {hidden} more ranks; --json has all")] if (hidden := len(status.ranks) - len(shown)) else []
    return Group(*(Text(printable(line)) for line in lines if line), ranks, *rest)


def _some(names: list[str]) -> str:
    return ", ".join(names[:_MAX_NAMES]) + f" and {len(names) - _MAX_NAMES} more" * (len(names) > _MAX_NAMES)


def _incident_table(reports: "list[IncidentReport]") -> "Table":
    rows: list[list[object]] = [
        [
            report.number,
            f"{datetime.datetime.fromtimestamp(report.time):%Y-%m-%d %H:%M:%S}",
            report.strategy or "none",
            "" if report.step is None else report.step,
            report.steps_redone,
            f"{report.duration_s:.3f}",
            report.cause + f"; NOT EXACT: {report.inexact}" * bool(report.inexact),
        ]
        for report in reports
    ]
    return table(["No.", "Ended", "Strategy", "Step", "Redone", "Seconds", "Cause"], rows)
