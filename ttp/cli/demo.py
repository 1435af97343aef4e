"""The `ttp demo` command."""

import json
import os
import signal
import tempfile
from typing import TYPE_CHECKING

import click

from ttp.cli.own_jobs import require_torch, start_python

if TYPE_CHECKING:
    from rich.progress import Progress

_STEPS = 150
_KILLED_RANK, _KILL_STEP = 1, 50
_ERROR_RANK, _ERROR_STEP = 2, 100
_PROGRAM = "ttp.cli.demo_training"


@click.command()
def demo() -> None:
    """Train a small transformer through two real faults, and compare it with plain DDP."""
    require_torch()
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = ("{task.description:<10}", BarColumn(), MofNCompleteColumn(), "{task.fields[loss]}", TimeElapsedColumn())
    with tempfile.TemporaryDirectory(prefix="ttp-demo-") as directory, Progress(*columns) as progress:
        _show(progress, f"Training a character-level transformer on 4 ranks for {_STEPS} steps, twice.")
        plain = _train(progress, "plain DDP", [_PROGRAM, "plain", _STEPS, directory], kill=False)
        _show(
            progress,
            f"Now under ttp. Rank {_ERROR_RANK} will lose its weights to a memory error at step {_ERROR_STEP}.",
        )
        launcher = ["ttp", "run", "--nproc-per-node=4", f"--run-dir={directory}/run", "-m"]
        program = [_PROGRAM, "protected", _STEPS, _ERROR_RANK, _ERROR_STEP]
        protected = _train(progress, "ttp", [*launcher, *program], kill=True)
    click.echo(f"SHA-256 of the weights, plain DDP:       {', '.join(plain)}")
    click.echo(f"SHA-256 of the weights, ttp with faults: {', '.join(protected)}")
    if plain != protected or len(plain) != 1:
        raise click.ClickException("the weights differ.")
    click.secho("The weights are identical, bit for bit.", fg="green", bold=True)


def _train(progress: "Progress", title: str, arguments: list[object], *, kill: bool) -> set[str]:
    """Returns the digests of the ranks' final weights."""
    task = progress.add_task(title, total=_STEPS, loss="")
    pids, weights = {}, set()
    with start_python(arguments) as run:
        for line in run.stdout or ():
            match json.loads(line) if line.startswith('{"rank"') else None:
                case {"rank": rank, "pid": pid}:
                    pids[rank] = pid
                case {"weights": digest}:
                    weights.add(digest)
                case {"step": step, "loss": loss}:
                    progress.update(task, completed=step, loss=f"loss {loss:.3f}")
                    if kill and step >= _KILL_STEP:
                        kill = False
                        os.kill(pids[_KILLED_RANK], signal.SIGKILL)
                        _show(progress, f"Sent SIGKILL to rank {_KILLED_RANK} (process {pids[_KILLED_RANK]}).")
                case _ if not line.startswith("ttp: run directory"):
                    _show(progress, line.rstrip())
    if run.returncode:
        raise click.ClickException(f"the {title} run failed with status {run.returncode}; its output is above.")
    return weights


def _show(progress: "Progress", text: str) -> None:
    progress.console.print(text, markup=False, highlight=False, soft_wrap=True)
