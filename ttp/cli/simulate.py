"""The `ttp simulate` command."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ttp.cli.addressing import show_json
from ttp.cli.terminal import printable, reporting_errors, table
from ttp.core.policy import Policy
from ttp.core.roster import MAX_WORLD_SIZE
from ttp.core.strategies import CHOICE_OF_STRATEGIES, allowed_strategies
from ttp.errors import UsageError
from ttp.storage.run_dir import RunDir

if TYPE_CHECKING:
    from ttp.sim.report import Report
    from ttp.sim.scenario import Scenario
    from ttp.sim.study import Choices, Progress

_HARDWARE = {
    "layout": ("TEXT", "ddp, fsdp, replicas=N, or one copy's sizes, such as tp=8,pp=16.", "ddp"),
    "ranks-per-node": ("N", "The most that a node takes.", "8"),
    "step-time": ("TIME", "With no ttp.", "5s"),
    "state-size": ("SIZE", "One copy of the weights and the optimizer's state.", "10GB for each rank of a copy"),
    "bandwidth": ("SIZE", "A second, from rank to rank.", "10GB"),
    "host-bandwidth": ("SIZE", "A second, from a device to host memory.", "5GB"),
    "storage-bandwidth": ("SIZE", "A second, for the whole job.", "100GB"),
    "start-time": ("TIME", "To start the whole job again, before it loads.", "by its size"),
    "set-up-time": ("TIME", "For a replacement's set-up.", "20s"),
    "stop-time": ("TIME", "For the ranks to stop.", "2s"),
    "rebuild-time": ("TIME", "To rebuild the process groups.", "by the job's size"),
    "overhead": ("SHARE", "That ttp adds to a step.", "0.01"),
}
_PLOTS = (".png", ".svg", ".pdf")
_FILE: dict[str, Any] = {"type": Path, "metavar": "FILE"}


def _hardware_options(command: Callable[..., None]) -> Callable[..., None]:
    for name, (metavar, text, default) in reversed(_HARDWARE.items()):
        command = click.option(f"--{name}", metavar=metavar, help=text, show_default=default)(command)
    return command


@click.command()
@click.argument("file", type=Path, required=False)
@click.option("--ranks", type=click.IntRange(1, MAX_WORLD_SIZE), metavar="N", help="The size of one job.")
@click.option(
    "--days",
    type=click.FloatRange(0, 36500, min_open=True),
    metavar="N",
    help="For how long it trains.",
    show_default="30",
)
@click.option(
    "--mtbf", metavar="TIME", help="Mean time between faults, on all nodes together.", show_default="240d for each"
)
@click.option("--repair", metavar="TIME", help="Until a lost node is back.", show_default="6h on average")
@click.option("--trace", **_FILE, help="Faults to replay: InfiniteHBD, Bamboo, or a run's incident log.")
@click.option(
    "--trace-nodes",
    type=click.IntRange(1, MAX_WORLD_SIZE),
    metavar="N",
    help="The nodes that an InfiniteHBD trace covers.",
    show_default="400",
)
@click.option(
    "--calibrate", type=Path, metavar="RUN", help="Take times and faults from a run directory or its incident log."
)
@click.option(
    "--spares", type=click.IntRange(0, 1024), metavar="N", help="Spare nodes.", show_default="found by a sweep"
)
@click.option("--checkpoint-every", metavar="N|TIME", help="Steps, or a time.", show_default="found by a sweep")
@click.option(
    "--strategies",
    metavar="LIST",
    multiple=True,
    help="A policy to compare; give it again for more. The sweeps use the first.",
)
@click.option(
    "--shrink-after", metavar="TIME", default=f"{Policy.shrink_after_s:g}", show_default=True, help="As for ttp run."
)
@click.option(
    "--max-repeats",
    type=click.IntRange(2),
    metavar="N",
    default=Policy.max_repeats,
    show_default=True,
    help="As that setting.",
)
@_hardware_options
@click.option("--runs", type=click.IntRange(1, 1000), metavar="N", help="For each plan.", show_default="3 to 20")
@click.option("--seed", type=int, help="For the jobs and the faults.", show_default="the file's, or 1")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option("--plot", **_FILE, help="Draw it too, as .png, .svg or .pdf.")
@click.option("--write-jobs", **_FILE, help="Write the jobs that were drawn, one JSON object a line.")
@click.option("--write-faults", **_FILE, help='Write the first run\'s faults, for ttp run --inject "$(cat FILE)".')
def simulate(
    as_json: bool, plot: Path | None, write_jobs: Path | None, write_faults: Path | None, **options: Any
) -> None:
    """Find how many spares, which strategies and what checkpoint interval a job needs, by simulation.

    FILE describes a workload, hardware or faults. The common question needs none:

    ttp simulate --ranks 16384 --mtbf 3h --days 54
    """
    from ttp.sim import exports
    from ttp.sim.report import Report
    from ttp.sim.study import study

    with reporting_errors():
        _check_outputs(plot, [write_jobs, write_faults], [options[name] for name in ("file", "trace", "calibrate")])
        scenario = _scenario(options)
        choices = _choices(options)
        for path, export in ((write_faults, exports.faults_as_injections), (write_jobs, exports.jobs_as_lines)):
            if path:
                with _writing(path):
                    path.write_text(export(scenario))
        with _progress_bar() as progress:
            report = Report(scenario, study(scenario, choices, progress))
        show_json(report.as_data()) if as_json else _show(report)
        if plot:
            from ttp.sim.plot import draw

            with _writing(plot):
                draw(report, plot)


def _check_outputs(plot: Path | None, others: list[Path | None], inputs: list[Path | None]) -> None:
    if plot and plot.suffix.lower() not in _PLOTS:
        raise UsageError(f"cannot draw {plot}. Give --plot a name that ends in {', '.join(_PLOTS)}.")
    if plot and not importlib.util.find_spec("matplotlib"):
        raise UsageError("--plot needs Matplotlib. Install it with: pip install matplotlib")
    used = {each.resolve() for path in inputs if path for each in (path, RunDir(path).incidents, RunDir(path).overview)}
    for path in filter(None, [plot, *others]):
        if not path.parent.is_dir():
            raise UsageError(f"cannot write {path}, as there is no directory {path.parent}. Make it first.")
        if path.resolve() in used:
            raise UsageError(f"{path} is named twice, and would be written over. Give another name.")
        used.add(path.resolve())


def _flag(place: str) -> str:
    return f"--{place.partition('.')[0].replace('_', '-')}"


def _scenario(options: dict[str, Any]) -> "Scenario":
    from ttp.sim.description import HardwareSection
    from ttp.sim.reading import validated
    from ttp.sim.scenario import Question, build

    given = options | {"hardware": {name: options[name] for name in HardwareSection.model_fields}}
    return build(validated(Question, given, lambda place: _flag(place.removeprefix("hardware."))))


def _choices(options: dict[str, Any]) -> "Choices":
    from ttp.controller import quantities
    from ttp.sim.reading import validated
    from ttp.sim.samples import Time
    from ttp.sim.study import POLICIES, Choices

    every = options["checkpoint_every"]
    try:
        every = None if every is None else quantities.checkpoint_every(every)
    except ValueError as error:
        raise UsageError(f"--checkpoint-every {every!r} is not valid: {error}.") from None
    if options["trace"] and options["runs"]:
        raise UsageError("a trace is the same in every run. Drop --runs.")
    policies = tuple(dict.fromkeys(map(_policy, options["strategies"])))
    shrink_after = validated(Time, options["shrink_after"], lambda _: "--shrink-after")
    settings = Policy(shrink_after_s=shrink_after.mean, max_repeats=options["max_repeats"])
    return Choices(policies or POLICIES, options["spares"], every, settings, options["runs"])


def _policy(text: str) -> tuple[str, ...]:
    if not (allowed := allowed_strategies(text)):
        raise UsageError(f"--strategies {text!r} is not valid. Choose {CHOICE_OF_STRATEGIES}.")
    return allowed


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}. Give another name.") from None


@contextlib.contextmanager
def _progress_bar() -> Iterator["Progress"]:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    # With no thread of its own, as the workers are forked while it shows.
    with Progress(console=console, transient=True, auto_refresh=False, disable=not console.is_terminal) as bar:
        task = bar.add_task("simulating", total=None)
        yield lambda stage, done, due: bar.update(task, description=stage, completed=done, total=due, refresh=True)


def _show(report: "Report") -> None:
    from rich.console import Console

    from ttp.sim.report import NOTICE

    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 130
    console.print(NOTICE, style="bold")
    console.print(table(["", ""], [list(line) for line in report.assumptions.items()]))
    for title, columns, rows in report.tables():
        console.print(f"\n{title}", style="bold")
        console.print(table(columns, rows))
    console.print(f"\n{printable(report.advice())}", style="bold")
