"""The `ttp submit` commands that look after a job, given its id."""

import contextlib
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click

from ttp.cli.addressing import show_json
from ttp.cli.logs import selecting, show_logs
from ttp.cli.terminal import printable, reporting_errors, say
from ttp.errors import TtpError, UsageError

if TYPE_CHECKING:
    from ttp.submit.scheduler import Scheduler, State

_FIRST_POLL_S, _LAST_POLL_S = 0.5, 10
_OUTAGE_S = 1800  # of the scheduler, that following outlasts
_EXIT_CODES = {"finished": 0, "failed": 1, "cancelled": 1}
_LOST_EXIT_CODE = 3

_job_id = click.argument("job_id", metavar="ID")


def _find(job_id: str) -> "Scheduler":
    from ttp.submit import receipts

    return receipts.find(job_id)


def _state(scheduler: "Scheduler", job_id: str) -> "State":
    from ttp.submit import receipts

    return receipts.state_of(job_id, scheduler)


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@_job_id
def status(job_id: str, as_json: bool) -> None:
    """Show where the job stands with its scheduler."""
    from ttp.engine import Engine

    with reporting_errors():
        scheduler = _find(job_id)
        state, run_dir, training = _state(scheduler, job_id), scheduler.job.run_dir, None
    if state.word == "running" and scheduler.bundle.home.exists():
        with contextlib.suppress(TtpError, TimeoutError), Engine(run_dir, timeout=5) as engine:
            training = engine.status(ranks=False)
    if as_json:
        show_json({"id": job_id, "state": state.word, "detail": state.detail, "run_dir": run_dir, "job": training})
        return
    click.echo(printable(state.word + f" ({state.detail})" * bool(state.detail) + f"; run directory {run_dir}"))
    if training:
        ranks = f"{training.training_ranks} of {training.world_size} ranks"
        click.echo(f"{training.stage} at step {training.step}, with {ranks}; incidents: {training.incidents}")


@click.command()
@_job_id
def follow(job_id: str) -> None:
    """Show the job's output until it ends, and exit with its result."""
    with reporting_errors():
        wait_for(_find(job_id), job_id)


@click.command()
@_job_id
def cancel(job_id: str) -> None:
    """End the job, which saves a checkpoint first."""
    from ttp.submit import receipts

    with reporting_errors():
        scheduler = _find(job_id)
        state = _state(scheduler, job_id)
        scheduler.cancel(job_id)
    if not state.ended:
        receipts.note_ending(job_id, replace(state, word="cancelled", detail=""))
    click.echo(f"{job_id} had ended already" if state.ended else f"{job_id} is being cancelled")


@click.command()
@selecting
@_job_id
def logs(job_id: str, ranks: tuple[int, ...], roles: tuple[str, ...], tail: int | None, as_json: bool) -> None:
    """Print the output of all its ranks and side roles, dead ones too."""
    with reporting_errors():
        scheduler = _find(job_id)
        if scheduler.bundle.home.exists():
            show_logs(Path(scheduler.job.run_dir), ranks, roles, tail, as_json=as_json)
            return
        flags = [*(f"--rank={rank}" for rank in ranks), *(f"--role={role}" for role in roles)]
        flags += [f"--tail={tail}"] * (tail is not None) + ["--json"] * as_json
        click.echo(scheduler.run_near_files(["logs", f"--run-dir={scheduler.job.run_dir}", *flags]), nl=False)


def wait_for(scheduler: "Scheduler", job_id: str) -> NoReturn:
    output, shown, poll_s, failing_s = scheduler.output(job_id), None, _FIRST_POLL_S, None
    try:
        while True:
            try:
                state, news, failing_s = _state(scheduler, job_id), next(output, None), None
                if news is None:  # It has failed before.
                    news = next(output := scheduler.output(job_id))
            except UsageError:
                raise
            except TtpError as error:
                if not failing_s:
                    say(f"{error}; trying again")
                failing_s = failing_s or time.monotonic()
                if time.monotonic() - failing_s > _OUTAGE_S:
                    say(f"the scheduler has not answered for {_OUTAGE_S} s, so the job's result is not known")
                    raise SystemExit(_LOST_EXIT_CODE) from None
            else:
                click.echo(news, nl=False)
                if state != shown:
                    say(f"{job_id}: {state.word}" + f" ({state.detail})" * bool(state.detail))
                    shown, poll_s = state, _FIRST_POLL_S
                if state.ended:
                    raise SystemExit(_EXIT_CODES[state.word])
            time.sleep(poll_s)
            poll_s = min(_LAST_POLL_S, poll_s * 1.03)
    except KeyboardInterrupt:
        say(f"the job goes on; `ttp submit cancel {job_id}` ends it")
        raise SystemExit(130) from None
